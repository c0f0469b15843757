import hashlib
import random
import re
import shlex
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from irmanet.core.files import read_csv
from irmanet.data.dataset import DataSet
from irmanet.data.patient_clues import ask_about_patients
from irmanet.data.patients import with_patients_from_paths
from irmanet.data.records import Record
from irmanet.data.splits import find_leaks, related_groups
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.launch.hydra.data_overrides import data_at
from tests.harness import AUTOENCODER

PART = Scheme(name="column", column="part")
IMAGES = 48


def md5(value):
    return hashlib.md5(str(value).encode()).hexdigest()


def records_of(name="{n}.png", split=None, **columns):
    """Three images of each patient ``p``, numbered ``k``."""
    records = []
    for n in range(IMAGES):
        part = ("hand", "knee")[n % 2]
        path = name.format(n=n, p=n // 3, k=n % 3, part=part, in_class=n // 2, hash=md5(n), who=md5(n // 3))
        labels = {"part": part} | {column: str(value(n)) for column, value in columns.items()}
        records.append(Record(path, f"line {n}", Path("/data", path), labels, split))
    return records


def offered(message):
    return shlex.split(re.search(r"Add (.*) to keep", message)[1])[0]


@pytest.mark.parametrize(
    "name",
    [
        "{part}/person{p}_virus_{n}.jpeg",
        "{part}/P{p:03}/{n}.png",
        "{who}/study{k}/view.png",
        "{p:08}_{k:03}.png",
        "IM-{p:04}-{k:04}.jpeg",
        "{part}_P{p:03}_{k}.png",
        "{who}_{k}.png",
        "xr {p} ({k}).png",
        "view{k}_10{p:03}.png",
        "2020010{k}_10{p:03}_ap.png",
        "10{p:03}({k}).png",
        "view{k}/P{p:03}.png",
    ],
)
def test_patients_in_paths_are_asked_about_with_a_pattern_that_finds_them(name):
    records = records_of(name)
    with pytest.raises(IrmanetError, match=r"data\.patient_pattern=.*data\.patient=none") as question:
        ask_about_patients(records, PART)
    source, _ = data_at(Path("t.csv"), [offered(str(question.value))])
    patients = [record.patient for record in with_patients_from_paths(records, source.patient_pattern)]
    assert patients == [patient for patient in dict.fromkeys(patients) for _ in range(3)]


@pytest.mark.parametrize(
    "name",
    [
        "{part}/{in_class}.png",
        "{part}/{part}_{in_class}.png",
        "{part}.{in_class}.jpg",
        "{part}/scan ({n}).png",
        "{hash}.png",
        "1.2.826.0.1.{n}.{hash}.dcm",
        "202001{p:02}_{n}.png",
        "scan{p}_png.rf.{hash}.jpg",
        "batch{k}/{n}.png",
        "{part}/scan1{in_class:02}.png",
        "{part}/{in_class}_{part}.png",
        "{part}/image_{in_class}_resized.png",
        "{part}/{part}_{in_class:05}.png",
    ],
)
def test_ordinary_names_raise_no_question(name, capsys):
    ask_about_patients(records_of(name), PART)
    assert not capsys.readouterr().err


@given(st.integers(0, 1000), st.integers(10, 400))
def test_random_names_raise_no_question(seed, count):
    draw = random.Random(seed).getrandbits
    names = [f"{draw(32):08x}-{draw(16):04x}-{draw(48):012x}.png" for _ in range(count)]
    assert ask_about_patients([Record(name, "", Path(name), {}) for name in names], None) is None


def test_small_class_folders_are_no_patients():
    assert (
        ask_about_patients(records_of("class{p}/{n}.png", kind=lambda n: f"k{'x' * (n // 3) * 4}"), PART)
        is None
    )


def test_a_publishers_split_is_not_refused_for_its_names(capsys):
    ask_about_patients(records_of("person{p}_{n}.png", split="train"), PART)
    assert "data.patient_pattern=" in capsys.readouterr().err


@pytest.mark.parametrize(
    "value",
    [
        lambda n: f"H{70000 + n // 3}",
        lambda n: md5(n // 2),
        lambda n: 4000000 + 7919 * min(n, n // 2 + 18),
        lambda n: n // 3 + 1,
        lambda n: n // 3 * 3 + 101,
        lambda n: f"H{70000 + n // 3}" if n > 8 else "",
        lambda n: f"Doe, {'abcdefghijklmnop'[n // 3]}",
    ],
)
def test_a_column_of_ids_that_a_few_images_share_is_asked_about(value):
    with pytest.raises(
        IrmanetError, match=r"in 'admin_no', .* data\.patient=admin_no .* data\.patient=none"
    ) as question:
        ask_about_patients(records_of(admin_no=value), PART)
    assert f"{value(IMAGES - 1)} " not in str(question.value)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("age", lambda n: n // 3),
        ("years", lambda n: 40 + n // 3),
        ("kl", lambda n: n % 5),
        ("taken", lambda n: f"2020-01-{n // 3 + 1:02}"),
        ("mm", lambda n: f"0.1{n // 3}5"),
        ("width", lambda n: 2000 + n // 3),
        ("site", lambda n: f"site{n % 3}"),
        ("key", md5),
        ("zip", lambda n: 52070 + n % 7),
        ("annotator", lambda n: f"rad{n % 7}"),
        ("cobb", lambda n: 10 + n * 7 % 23),
        ("region", lambda n: ("skull", "spine", "chest", "arm", "leg", "pelvis")[n % 6]),
    ],
)
def test_measurements_and_classes_raise_no_question(column, value):
    assert ask_about_patients(records_of(**{column: value}), PART) is None


def test_an_exports_files_of_one_source_stay_together_or_are_named(capsys):
    name = "scan{p}_png.rf.{hash}.jpg"
    assert {len(group) for group in related_groups(records_of(name))} == {3}
    given = [*records_of(name, split="train")[:2], records_of(name, split="test")[2]]
    ask_about_patients(given, PART)
    assert not find_leaks(given)
    assert "are in two splits: scan0_png.rf.*" in capsys.readouterr().err


def test_the_label_in_use_is_no_patient():
    records = records_of(code=lambda n: f"S{52000 + n // 3}")
    assert ask_about_patients(records, Scheme(name="column", column="code")) is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.patient_pattern=p\\d+"], "round brackets"),
        (["data.patient_pattern=(p"], "no regular expression"),
        (["data.patient_pattern=(p)", "data.patient=mrn"], "not both"),
        (["data.patient_pattern=(person\\d+)"], "matches no path, such as a.png"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused(tmp_path, overrides, message):
    (tmp_path / "t.csv").write_text("image,part\na.png,hand\n")
    with pytest.raises(IrmanetError, match=message):
        data_at(tmp_path / "t.csv", overrides)[0].listed(with_images=False)


def test_training_asks_and_then_keeps_each_patient_in_one_split(irmanet, archive, work):
    for n, row in enumerate(read_csv(archive)):
        (folder := work / "data" / ("hand", "knee")[n % 2] / f"P{n // 4:03}").mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(archive.parent / row["image"], folder / f"{n}.png")
    command = ["train", *AUTOENCODER[1:], "trainer.max_epochs=1", "data=folder", "data.root=data"]
    asked = irmanet(*command, expect=1).err
    assert "No patient is named" in asked
    assert "No patient is named" not in irmanet(*command, offered(asked), "hydra.run.dir=run").err
    splits = {(row["image_id"].split("/")[1], row["split"]) for row in read_csv(work / "run/split.csv")}
    assert len(splits) == len(dict(splits)) == 12


@pytest.mark.parametrize(
    ("table", "overrides"),
    [
        ("unifesp/train_df.csv", ["data.image=image_path", "scheme.column=Target", "scheme.separator= "]),
        ("fracatlas/dataset.csv", ["data.image=image_id", "scheme.column=fractured"]),
        ("fracatlas/labels.csv", ["scheme.column=part"]),
        ("knees/labels.csv", ["scheme.column=grade"]),
        ("table-forms/chexpert_path.csv", ["data.image=Path", "scheme.columns=[Edema]"]),
        ("table-forms/one_row_per_box.csv", ["scheme.column=Target"]),
        ("table-forms/names_without_suffix.csv", ["scheme.column=view"]),
    ],
)
def test_real_tables_raise_no_question(real_data, table, overrides, capsys):
    source, scheme = data_at(real_data / table, overrides)
    DataSet(records := source.listed()).require_learnable_labels(scheme)
    ask_about_patients(records, scheme)
    assert not capsys.readouterr().err
