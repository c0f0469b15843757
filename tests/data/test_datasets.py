import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from irmanet.data.dataset import read_source, require_sound
from irmanet.data.irma_files import read_irma
from irmanet.data.records import Record
from irmanet.data.sources import DemoSource, IrmaSource
from irmanet.data.splits import SplitSettings, make_splits
from irmanet.errors import IrmanetError

TRAIN, TEST = "ImageCLEFmed2009_train.02", "ImageCLEFmed2009_test.03"
LAYOUTS = {
    "RWTH": ("unpacked/{folder}", "unpacked", "{}.png"),
    "Kaggle": ("{folder}/{folder}", ".", "{}.png"),
    "by year": ("2009/{part} Data/{folder}/{folder}", "2009/{part} Data", "{:08}.PNG"),
}


def write_irma(root, layout="Kaggle"):
    image_folder, label_folder, name = LAYOUTS[layout]
    for folder, part, numbers in ((TRAIN, "Training", (1, 2, 3)), (TEST, "Testing", (11,))):
        images = root / image_folder.format(folder=folder, part=part)
        images.mkdir(parents=True)
        for number in (*numbers, numbers[0] + 50):  # The last has no label.
            Image.new("L", (20, 30), number).save(images / name.format(number), "PNG")
        rows = "".join(f"{number};1121-127-700-500;\\N\r\n" for number in numbers)
        labels = root / label_folder.format(part=part) / f"{folder.replace('.', '_codes.')}.csv"
        labels.write_text(f"image_id;irma_code;05_class\r\n{rows}")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_of_irma_is_found(tmp_path, layout):
    write_irma(tmp_path, layout)
    records = read_irma(tmp_path)
    assert [(r.id, r.split) for r in records] == [
        ("1", "train"),
        ("2", "train"),
        ("3", "train"),
        ("11", "test"),
    ]
    assert all(record.path.exists() and "05_class" not in record.labels for record in records)


def test_two_different_copies_of_irma_are_not_mixed(tmp_path):
    write_irma(tmp_path / "a")
    write_irma(tmp_path / "b")
    assert len(read_irma(tmp_path)) == 4
    next((tmp_path / "b").glob("*train_codes*")).write_text("image_id;irma_code\n")
    with pytest.raises(IrmanetError, match="differ"):
        read_irma(tmp_path)


@pytest.mark.parametrize("part", ["train", "test"])
def test_irma_labels_with_only_a_header_are_refused(tmp_path, part):
    write_irma(tmp_path)
    next(tmp_path.glob(f"*{part}_codes*")).write_text("image_id;irma_code\n")
    with pytest.raises(IrmanetError, match=f"{part}_codes.* has a header but no rows"):
        read_irma(tmp_path)


def test_a_training_copy_of_an_irma_test_image_is_left_out(tmp_path):
    write_irma(tmp_path)
    shutil.copy(tmp_path / TEST / TEST / "11.png", tmp_path / TRAIN / TRAIN / "2.png")
    dataset = require_sound(read_source(IrmaSource(name="irma", root=tmp_path), tmp_path / "cache"), False)
    assert [record.id for record in dataset.records] == ["1", "3", "11"]
    assert "same picture as 11" in dataset.left_out[0].reason


def test_the_real_label_files_are_read_whole(real_data):
    records = read_irma(real_data / "irma-2009", with_images=False)
    assert Counter(record.split for record in records) == {"train": 12677, "test": 1733}
    assert Counter(r.split for r in records if "05_class" not in r.labels) == {"train": 46, "test": 94}


def test_demo_data_varies_in_size_and_on_all_four_axes(tmp_path):
    records = DemoSource(name="demo", images=24, seed=0).read(tmp_path)
    assert all(len({record.code.split("-")[axis] for record in records}) >= 3 for axis in range(4))
    assert len({Image.open(record.path).size for record in records}) > 12


def record(number, code=None, patient=None, content=None, split=None):
    return Record(str(number), "", Path(), {"irma_code": code} if code else {}, split, patient, content)


def settings(**changes):
    return SplitSettings(**{"validation": 0.2, "test": 0.2, "folds": 1, "refit": False, "seed": 0, **changes})


def named(records, split):
    return [{records[at].id for at in part} for part in split.parts]


rows = st.tuples(
    st.sampled_from("aaaabbcde"), st.none() | st.sampled_from("pqrstu"), st.none() | st.sampled_from("wxyz")
)


@given(st.lists(rows, max_size=40), st.integers(1, 3), st.integers(0, 5))
def test_a_split_keeps_relatives_together_and_every_code_in_training(drawn, folds, seed):
    records = [record(at, *row) for at, row in enumerate([*drawn, *[("a", None, None)] * 15])]
    shuffled = random.Random(seed).sample(records, len(records))
    splits, again = (make_splits(order, settings(folds=folds, seed=seed)) for order in (records, shuffled))
    assume(len(splits[0].test))
    for split, other in zip(splits, again, strict=True):
        assert named(records, split) == named(shuffled, other)
        assert sorted([*split.train, *split.val, *split.test]) == list(range(len(records)))
        assert {records[at].code for at in split.train} == {r.code for r in records}
        for field in ("patient", "content"):
            values = [{getattr(records[at], field) for at in part} - {None} for part in split.parts]
            assert sum(map(len, values)) == len(set().union(*values))


def test_validation_takes_its_share_from_the_common_codes():
    codes = ["a"] * 150 + ["b"] * 47 + ["c"] * 2 + ["d"]
    records = [record(at, code, split="train") for at, code in enumerate(codes)] + [
        record(999, "e", split="test")
    ]
    (split,) = make_splits(records, settings(validation=0.1))
    assert Counter(records[at].code for at in split.val) == {"a": 15, "b": 5}
    assert not np.array_equal(split.val, make_splits(records, settings(validation=0.1, seed=1))[0].val)
    assert len(make_splits(records, settings(validation=0))[0].val) == 0


def test_folds_validate_each_image_once():
    records = [record(at, "ab"[at % 2], split="train") for at in range(23)] + [record(99, "a", split="test")]
    assert sorted(np.concatenate([split.val for split in make_splits(records, settings(folds=5))])) == list(
        range(23)
    )


def test_one_patient_cannot_be_split():
    with pytest.raises(IrmanetError, match="too few"):
        make_splits([record(at, patient="p") for at in range(20)], settings())
