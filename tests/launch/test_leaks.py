"""Patients and copies stay in one split, and are never scored as unseen."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset
from pydicom.uid import ComputedRadiographyImageStorage, generate_uid

from irmanet.core.files import read_csv, write_csv
from irmanet.data.dataset import read_source
from irmanet.data.seen import SeenImages
from irmanet.data.sources import TableSource
from irmanet.data.splits import related_groups
from tests.harness import AUTOENCODER, metrics_of
from tests.launch.checking import check, composed

TABLE = ("data=table", "data.file=archive/labels.csv")
JOB = (*AUTOENCODER[1:], "model.reduction=0", "trainer.max_epochs=1", *TABLE)
TRAIN = ("train", *JOB, "hydra.run.dir=run")


def rewrite(archive, header, change):
    write_csv(archive, header, [change(at, row) for at, row in enumerate(read_csv(archive))])


def as_dicom(archive, patient_of):
    def convert(at, row):
        dataset, name = Dataset(), f"{at:02}.dcm"
        dataset.SOPClassUID, dataset.SOPInstanceUID = ComputedRadiographyImageStorage, generate_uid()
        dataset.PatientID = patient_of(at)
        dataset.set_pixel_data(np.asarray(Image.open(archive.parent / row["image"])), "MONOCHROME2", 8)
        dataset.save_as(archive.parent / name, enforce_file_format=True)
        return name, row["irma_code"][9] in "24"

    rewrite(archive, ["image", "upper"], convert)
    return "scheme=column", "scheme.column=upper"


def planned_splits(*overrides):
    """Each image's split, by its name, as ``irmanet train`` would make them."""
    data = check(composed(*JOB, *overrides))
    records, (split,) = data.dataset.records, data.splits
    return {records[at].id: name for name in ("train", "val", "test") for at in getattr(split, name)}


def assert_triples_stay_together(splits):
    ordered = [splits[image] for image in sorted(splits)]
    assert ordered[0::3] == ordered[1::3] == ordered[2::3]
    assert set(ordered) == {"train", "val", "test"}


@pytest.mark.parametrize("column", ["Patient Name", "patient_uid", "MRN", "case_id", "participant_id"])
def test_check_sees_a_patient_in_two_splits_whatever_the_column_is_called(irmanet, archive, column):
    rewrite(archive, ["image", "irma_code", "split", column], lambda at, row: [*row.values(), at % 13])
    assert "same patient as" in irmanet("check", archive, expect=1).out


def test_a_column_can_be_declared_to_name_no_patients(irmanet, archive):
    rewrite(archive, ["image", "irma_code", "split", "MRN"], lambda at, row: [*row.values(), at % 13])
    assert "0 across the split" in irmanet("check", archive, "data.patient=none").out


def test_a_column_of_any_name_can_be_declared_the_patients(irmanet, archive):
    rewrite(
        archive, ["image", "irma_code", "Who (#)"], lambda at, row: [row["image"], row["irma_code"], at // 3]
    )
    assert "16 patients" in irmanet("check", archive, "data.patient=Who (#)").out
    assert_triples_stay_together(planned_splits("data.patient=Who (#)"))


def test_check_refuses_a_mistyped_key(irmanet, archive):
    assert "no effect" in irmanet("check", archive, "data.pateint=x", expect=1).err


def test_dicom_headers_name_the_patients_and_no_id_is_stored(work, irmanet, archive):
    irmanet(*TRAIN, *as_dicom(archive, lambda at: f"Quixote{at // 3}"))
    assert_triples_stay_together({row["image_id"]: row["split"] for row in read_csv(work / "run/split.csv")})
    stored = [path for folder in ("run", "outputs") for path in (work / folder).rglob("*") if path.is_file()]
    assert not any(b"quixote" in path.read_bytes().lower() for path in stored)
    hashed = json.loads((work / "run/index/seen.json").read_text())["patients"][0].encode()
    assert [path.name for path in stored if hashed in path.read_bytes()] == ["seen.json"]


@pytest.mark.parametrize(
    ("patient_of", "case_of"),
    [
        (lambda at: f"P{at // 3}", lambda at: at),
        (lambda at: f"P{at}", lambda at: at // 3),
        (lambda at: "ANONYMOUS", lambda at: at // 3),
    ],
    ids=["a case for each image", "an id for each file", "a placeholder"],
)
def test_cases_and_dicom_patients_both_keep_images_together(archive, tmp_path, patient_of, case_of):
    as_dicom(archive, patient_of)
    rewrite(archive, ["image", "upper", "case_id"], lambda at, row: [*row.values(), case_of(at)])
    records = read_source(TableSource(name="table", file=archive), tmp_path / "cache").records
    assert sorted(related_groups(records)) == [[at, at + 1, at + 2] for at in range(0, 48, 3)]
    assert [item.record.id for item in SeenImages.of(records[:1]).among(records[1:])] == ["01.dcm", "02.dcm"]


def test_one_placeholder_for_all_names_nobody(irmanet, archive):
    as_dicom(archive, lambda at: "ANONYMOUS")
    assert "No patient is named" in irmanet("check", archive).out


@pytest.fixture
def jpeg_copies(archive):
    """Adds a JPEG copy of each of the first twelve images, which are for training, as a test image."""
    rows = [list(row.values()) for row in read_csv(archive)]
    for at, (image, code, _) in enumerate(rows[:12]):
        Image.open(archive.parent / image).save(archive.parent / f"{at}.jpg")
        rows.append([f"{at}.jpg", code, "test"])
    write_csv(archive, ["image", "irma_code", "split"], rows)


def test_a_jpeg_copy_is_a_leak_in_a_given_split(irmanet, archive, jpeg_copies):
    assert "12 across the split" in irmanet("check", archive, expect=1).out
    assert "the same picture as 0.jpg in test" in irmanet(*TRAIN, expect=1).err


def test_a_jpeg_copy_stays_with_its_original_when_irmanet_splits(archive, jpeg_copies):
    rewrite(archive, ["image", "irma_code"], lambda _, row: [row["image"], row["irma_code"]])
    splits, images = planned_splits(), [row["image"] for row in read_csv(archive)]
    assert [splits[copy] for copy in images[48:]] == [splits[original] for original in images[:12]]


def test_evaluate_leaves_out_copies_and_training_patients_even_once_their_files_are_gone(
    work, irmanet, archive
):
    rewrite(archive, ["image", "irma_code", "split", "MRN"], lambda at, row: [*row.values(), f"00{at}"])
    irmanet(*TRAIN)
    images = [archive.parent / row["image"] for row in read_csv(archive)]
    for name, at in {"copy.jpg": 0, "return.png": 12, "new.png": 13}.items():
        Image.open(images[at]).save(name)
    shutil.rmtree(archive.parent)
    rows = [
        [name, "1123-110-500-000", who]
        for name, who in [("copy.jpg", 90), ("return.png", 1), ("new.png", 91)]
    ]
    write_csv(work / "other.csv", ["image", "irma_code", "patient"], rows)
    assert "--other-site" in irmanet("evaluate", "run", "other.csv", "--out", "same").err
    assert {row["image_id"]: row["reason"] for row in read_csv(work / "same/skipped.csv")} == {
        "copy.jpg": "the model was trained on it, as images/synthetic-0000.png",
        "return.png": "the model was trained on this patient",
    }
    irmanet("evaluate", "run", "other.csv", "--other-site", "--out", "elsewhere")
    assert [metrics_of(work / name)["test/images"] for name in ("same", "elsewhere")] == [1, 2]


def test_another_image_of_a_trained_group_is_never_scored_as_unseen(work, irmanet, archive):
    rewrite(archive, ["image", "irma_code", "split", "exam"], lambda at, row: [*row.values(), f"0{at}"])
    irmanet(*TRAIN, "data.group=exam")
    rows = read_csv(archive)
    lateral, new = (f"archive/{row['image']}" for row in rows[12:14])  # Test images, so never trained on.

    def left_out(column, *arguments):
        cells = [[lateral, "1123-110-500-000", 1], [new, "1123-110-500-000", 91]]
        write_csv(work / "other.csv", ["image", "irma_code", column], cells)
        irmanet("evaluate", "run", "other.csv", *arguments, "--out", "scored", "--force")
        skipped = work / "scored/skipped.csv"
        return {row["image_id"]: row["reason"] for row in read_csv(skipped)} if skipped.exists() else {}

    known = {lateral: "the model was trained on this group"}
    assert left_out("Exam") == left_out("visit", "data.group=visit") == known
    assert left_out("exam", "--other-site") == left_out("visit") == {}


def test_labels_that_are_one_number_are_refused_only_where_they_are_learnt(irmanet, archive):
    spellings = ("01", "1", "2")
    rewrite(
        archive, ["image", "irma_code", "split", "grade"], lambda at, row: [*row.values(), spellings[at % 3]]
    )
    assert "the same number as '01'" in irmanet(*TRAIN, "scheme=column", "scheme.column=grade", expect=1).err
    assert "'grade' cannot be the label" in irmanet("check", archive).out
    assert len(planned_splits()) == 48
