"""data.unlabelled: self-training, its check, and what it may see. All data is synthetic."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from irmanet import Annotator
from irmanet.core.files import read_csv, write_csv
from irmanet.data.dataset import read_source
from irmanet.data.demo import draw_demo
from irmanet.data.sources import FolderSource, TableSource
from irmanet.data.splits import Split, SplitSettings
from irmanet.data.unlabelled import list_unlabelled, read_unlabelled
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.models.discriminant.adaptation import Labelled, most_confident, self_train
from irmanet.models.discriminant.prototypes import NearestPrototype, Whitening
from tests.harness import BEST, FOREST, metrics_of

CLASSES = torch.arange(4)


def test_self_training_learns_a_site_whose_features_are_shifted():
    torch.manual_seed(0)
    centres, labels = torch.randn(4, 32), CLASSES.repeat(40)
    examples = Labelled.of(centres[labels[:40]] + 0.7 * torch.randn(40, 32), labels[:40])
    archive = centres[labels] + 0.4 * (centres[0] - centres[1]) + 0.7 * torch.randn(160, 32)

    def fit(rows):
        return NearestPrototype.fit(rows.features, rows.classes, rank=16, shrinkage=0.3)

    adapted = self_train(start := fit(examples), fit, examples, archive, CLASSES, CLASSES)
    before, after = (one.cosines(archive).argmax(1) for one in (start, adapted.classifier))
    assert (before == labels).sum() < (after == labels).sum()
    assert adapted.changed == pytest.approx((before != after).float().mean().item())


def test_an_image_near_the_boundary_is_labelled_like_its_neighbours():
    # Alone in its class, the first image would be that class's most confident, and so be learnt from.
    angles = torch.cat([torch.tensor([44.5]), torch.linspace(47, 60, 12)]).deg2rad()
    archive, two = torch.stack([angles.cos(), angles.sin()], dim=1), CLASSES[:2]
    start, examples, learnt = (
        NearestPrototype(Whitening(2, 0), torch.eye(2)),
        Labelled.of(torch.eye(2), two),
        [],
    )
    self_train(start, lambda rows: learnt.append(rows.classes[2:]) or start, examples, archive, two, two)
    assert start.cosines(archive[:1]).argmax() == 0
    assert torch.cat(learnt).unique().tolist() == [1]


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(0, 1, width=32)), min_size=1), st.floats(0.1, 1))
def test_every_answer_is_learnt_from_by_its_most_confident_images(rows, share):
    answers, confidences = map(torch.tensor, zip(*rows, strict=True))
    chosen = torch.zeros(len(rows), dtype=torch.bool).index_fill(
        0, most_confident(answers, confidences, share), True
    )
    for answer in answers.unique():
        taken, left = (confidences[(answers == answer) & (chosen == wanted)] for wanted in (True, False))
        assert 1 <= len(taken) <= 25
        assert (left <= taken.min()).all()


@pytest.fixture(scope="module")
def other_site(tmp_path_factory):
    draw_demo(folder := tmp_path_factory.mktemp("site") / "archive", 24, seed=5)
    return folder


def test_held_out_pictures_and_patients_are_never_adapted_on(demo_table, tmp_path, monkeypatch):
    monkeypatch.setattr("irmanet.data.unlabelled._LEAST_IMAGES", 1)
    images = sorted(demo_table.parent.rglob("*.png"))
    ours, theirs = images[:5], images[5:9]
    splits = ("test", "val", "train", "train", "train")
    rows = [
        (path, f"p{at}", split, "ab"[at % 2])
        for at, (path, split) in enumerate(zip(ours, splits, strict=True))
    ]
    write_csv(tmp_path / "labels.csv", ("image", "patient", "split", "label"), rows)
    Image.open(ours[0]).convert("L").save(tmp_path / "copy.jpg", quality=90)
    archive = {
        tmp_path / "copy.jpg": "q0",  # A copy of the test image,
        theirs[0]: "q0",  # and so this is its patient too.
        theirs[1]: "p1",  # The validation image's patient.
        ours[2]: "p2",  # Labelled already.
        theirs[2]: "p2",
        theirs[3]: "q3",
    }
    write_csv(tmp_path / "archive.csv", ("image", "patient"), archive.items())
    source = TableSource(name="table", file=tmp_path / "labels.csv", unlabelled=tmp_path / "archive.csv")
    dataset, scheme = read_source(source, tmp_path / "cache"), Scheme(name="column", column="label")
    drawn = dataset.splits(
        SplitSettings(
            validation=0.1, test=0.2, folds=1, refit=False, seed=0, train_fraction=1.0, balance_on=None
        ),
        scheme,
    )
    usable = read_unlabelled(source, dataset, scheme, drawn, tmp_path / "cache", reduced=False)
    assert {record.path for record in usable} == set(theirs[2:4])


@pytest.mark.parametrize("naming", [{"patient_pattern": r"(p\d)/"}, {"group": "folder"}])
def test_a_test_images_patient_or_study_is_recognised_by_its_folder(
    demo_table, tmp_path, monkeypatch, naming
):
    monkeypatch.setattr("irmanet.data.unlabelled._LEAST_IMAGES", 1)
    names = ["a/p0/0.png", "b/p1/0.png", "a/p0/later.png", "b/p1/later.png"]
    for name, image in zip(names, sorted(demo_table.parent.rglob("*.png")), strict=False):
        (tmp_path / "all" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, tmp_path / "all" / name)
    write_csv(
        archive := tmp_path / "archive.csv", ("image", "label"), [(f"all/{name}", "") for name in names[2:]]
    )
    settings = {"exclude": "*later*", "class_folders": True, "unlabelled": archive, **naming}
    source = FolderSource(name="folder", root=tmp_path / "all", columns=("label",), **settings)
    dataset, scheme = read_source(source, tmp_path / "cache"), Scheme(name="column", column="label")
    split = Split(np.array([1]), np.empty(0, int), np.array([0]))
    usable = read_unlabelled(source, dataset, scheme, [split], tmp_path / "cache", reduced=False)
    assert [record.id for record in usable] == ["all/b/p1/later.png"]


@pytest.mark.parametrize("heading", ["", "File name\n"])
def test_the_archive_may_be_a_plain_list_of_files(demo_table, tmp_path, monkeypatch, heading):
    monkeypatch.setattr("irmanet.data.unlabelled._LEAST_IMAGES", 1)
    images = sorted(demo_table.parent.rglob("*.png"))[:5]
    (archive := tmp_path / "archive.csv").write_text(heading + "\n".join(map(str, images)))
    for settings in ({}, {"header": False, "image": "1", "patient": "2"}):
        listed = list_unlabelled(TableSource(name="table", file=demo_table, unlabelled=archive, **settings))
        assert sorted(record.path for record in listed) == images


@pytest.mark.parametrize("text", ["Doe, J/1.png\nDoe, J/2.png", "file,site\n1.png,a\n2.png,b"])
def test_advice_on_the_archives_table_leaves_the_training_table_alone(demo_table, tmp_path, text):
    (tmp_path / "Doe, J").mkdir()
    for name in ("1.png", "2.png", "Doe, J/1.png", "Doe, J/2.png"):
        (tmp_path / name).touch()
    (archive := tmp_path / "archive.csv").write_text(text)
    with pytest.raises(IrmanetError, match=r"column of images 'image'.*comma") as refusal:
        list_unlabelled(TableSource(name="table", file=demo_table, unlabelled=archive))
    assert not re.search(r"data\.(header|image)", str(refusal.value))


def test_an_archive_without_the_column_of_groups_is_pointed_out(demo_table, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("irmanet.data.unlabelled._LEAST_IMAGES", 1)
    images = sorted(demo_table.parent.rglob("*.png"))
    write_csv(tmp_path / "labels.csv", ("image", "site", "label"), zip(images, "xy", "ab", strict=False))
    (archive := tmp_path / "archive.csv").write_text("\n".join(map(str, images[2:5])))
    source = TableSource(name="table", file=tmp_path / "labels.csv", unlabelled=archive, group="site")
    dataset, scheme = read_source(source, tmp_path / "cache"), Scheme(name="column", column="label")
    split = Split(np.array([1]), np.empty(0, int), np.array([0]))
    read_unlabelled(source, dataset, scheme, [split], tmp_path / "cache", reduced=False)
    assert "3 unlabelled images have no 'site'" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("most_changed", "kept"), [(1.0, True), (-1.0, False)])
def test_a_run_keeps_the_adapted_model_only_if_the_check_passes_and_evaluate_says_so(
    irmanet, work, trained, other_site, monkeypatch, most_changed, kept
):
    monkeypatch.setattr("irmanet.data.unlabelled._LEAST_IMAGES", 1)
    monkeypatch.setattr("irmanet.models.discriminant.adaptation.MOST_CHANGED", most_changed)
    told = irmanet("train", *BEST, f"data.unlabelled={other_site}", "hydra.run.dir=run").err
    assert ("The model is adapted" in told, "stays unadapted" in told) == (kept, not kept)
    assert metrics_of(work / "run")["adaptation/kept"] == kept
    plain, model = Annotator.load(trained("best")), Annotator.load("run")
    assert (model.fingerprint() != plain.fingerprint()) == kept
    told = irmanet("evaluate", "run", other_site / "labels.csv", "--out", "tested").err
    assert ("was adapted on" in told) == kept
    tests = sum(row["split"] == "test" for row in read_csv(other_site / "labels.csv"))
    assert json.loads((work / "tested/metrics.json").read_text())["test/images"] == tests


def test_mistakes_are_refused_before_training(irmanet, work, demo_table):
    for settings, folder, message in (
        (FOREST, demo_table.parent, "only experiment=best"),
        (BEST, "nowhere", "does not exist"),
        (BEST, demo_table.parent, "at least 50"),
    ):
        assert message in irmanet("train", *settings, f"data.unlabelled={folder}", expect=1).err
