import shutil

import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset
from pydicom.uid import ComputedRadiographyImageStorage, generate_uid

from irmanet.data.folders import read_folder
from irmanet.errors import IrmanetError
from irmanet.files import read_csv
from tests.harness import METHODS

METHOD = [override for override in METHODS["network"] if not override.startswith(("data", "scheme"))]


def listed(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return [(record.labels.get("label"), record.side) for record in read_folder(root)]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["hand/1.png", "knee/left/2.png", "knee/notes.txt"], [("hand", None), ("knee", None)]),
        (["set/hand/1.png", "set/knee/2.png"], [("hand", None), ("knee", None)]),
        (["hand/1.png", "test/2.png"], [("hand", None), ("test", None)]),
        (["x/Train/A/1.png", "x/valid/a/2.png"], [("A", "train"), ("A", "val")]),
        (["test/1.png", "train/a/2.png"], [(None, "test"), ("a", "train")]),
        (["a/1.png", "b/2.png", "outputs/mlflow.db"], [("a", None), ("b", None)]),
    ],
)
def test_folders_name_the_class_and_the_side(tmp_path, names, expected):
    assert listed(tmp_path, *names) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [(["1.png", "2.png"], "BodyPartExamined"), (["train/a/1.png", "extra/a/2.png"], "but also extra")],
)
def test_an_unclear_layout_is_refused(tmp_path, names, message):
    with pytest.raises(IrmanetError, match=message):
        listed(tmp_path, *names)


@pytest.mark.parametrize(
    "keyword",
    ["patientname", "patient_id", "patientbirthdate", "accessionnumber", "studydate", "sopinstanceuid"],
)
def test_a_keyword_that_identifies_a_person_is_no_label(tmp_path, keyword):
    with pytest.raises(IrmanetError, match="could identify a person"):
        read_folder(tmp_path, [keyword])


def test_a_mistyped_keyword_is_not_taken_for_the_folders(tmp_path):
    with pytest.raises(IrmanetError, match="Is BodyPartExamined meant"):
        read_folder(tmp_path, ["bodypartexamind"])


def test_class_folders_train_with_no_other_override(irmanet, archive, work):
    for row in read_csv(archive):
        (folder := work / "classes" / f"region {row['irma_code'][9]}").mkdir(parents=True, exist_ok=True)
        shutil.copy(archive.parent / row["image"], folder)
    irmanet("train", *METHOD, "data=folder", "data.root=classes", "hydra.run.dir=run")
    rows = read_csv(work / "run/predictions.csv")
    assert rows
    assert all(row["image_id"].startswith(row["truth"]) for row in rows)
    assert "0 missing" in irmanet("check", "classes").out


def test_a_dicom_export_is_labelled_by_one_keyword_and_split_by_patient(irmanet, archive, work):
    for at, row in enumerate(read_csv(archive)):
        header = Dataset()
        header.SOPClassUID, header.SOPInstanceUID = ComputedRadiographyImageStorage, generate_uid()
        pixels = np.asarray(Image.open(archive.parent / row["image"]).convert("L"))
        header.set_pixel_data(pixels, "MONOCHROME2", 8)
        header.PatientID, header.PatientName, header.ViewPosition = (
            f"HIDDENX{at // 3}",
            "HIDDENX^A",
            "HIDDENX",
        )
        header.BodyPartExamined = ("HAND", "CHEST")[at % 2]
        (folder := work / "export" / f"{at // 3}").mkdir(parents=True, exist_ok=True)
        header.save_as(folder / f"IM{at}", enforce_file_format=True)
    data = ["data=folder", "data.root=export", "scheme.column=BodyPartExamined"]
    ended = irmanet("train", *METHOD, *data, "hydra.run.dir=run")
    sides = {(row["image_id"].split("/")[0], row["split"]) for row in read_csv(work / "run/split.csv")}
    assert len(sides) == len(dict(sides))
    assert {row["truth"] for row in read_csv(work / "run/predictions.csv")} == {"HAND", "CHEST"}
    written = [file for folder in ("run", "outputs") for file in (work / folder).rglob("*") if file.is_file()]
    assert "hiddenx" not in (ended.out + ended.err).lower()
    assert not [file for file in written if b"hiddenx" in file.read_bytes().lower()]
    assert "HAND" in irmanet("check", "export", "scheme.column=BodyPartExamined").out
