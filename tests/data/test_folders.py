import shutil

import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset
from pydicom.uid import ComputedRadiographyImageStorage, generate_uid

from irmanet.core.files import read_csv
from irmanet.data.folders import read_folder
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.data_overrides import data_at
from tests.harness import AUTOENCODER

METHOD = (*AUTOENCODER[1:], "trainer.max_epochs=1")


def listed(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return [(record.labels.get("label"), record.split) for record in read_folder(root)]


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
def test_folders_name_the_class_and_the_split(tmp_path, names, expected):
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


@pytest.mark.parametrize("name", ["metrics.json", "run.json", "sweep.json"])
def test_a_class_is_kept_whatever_other_files_its_folder_holds(tmp_path, name):
    listed(tmp_path, "hand/1.png", "knee/2.png")
    (tmp_path / "hand" / name).write_text('{"format": "png", "accuracy": 1}')
    assert listed(tmp_path) == [("hand", None), ("knee", None)]


def test_a_run_among_the_classes_is_passed_over(tmp_path, trained):
    shutil.copytree(trained("network"), tmp_path / "run")
    assert listed(tmp_path, "hand/1.png", "knee/2.png") == [("hand", None), ("knee", None)]


def with_masks(root, image, mask):
    """Writes six synthetic images in two classes with a mask each, and returns the images' names."""
    random, names = np.random.default_rng(0), []
    for number in range(6):
        pixels, part = random.integers(0, 256, (24, 24), np.uint8), ("hand", "knee")[number % 2]
        names.append(image.format(part=part, n=number))
        for name, content in ((names[-1], pixels), (mask.format(part=part, n=number), pixels // 128 * 255)):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(content).save(root / name)
    return sorted(names)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{part}/images/{n}.png", "{part}/masks/{n}.png"),
        ("{part}/scan{n}.png", "{part}/scan{n}_mask.png"),
        ("{part}/scan ({n}).png", "{part}/scan ({n})_Mask_1.png"),
        ("{part}/{n}.png", "{part}/seg-{n}.png"),
        ("{part}/{n}.png", "lung masks/{part}/m{n}.png"),
        ("{part}/images/{n}.png", "{part}/outlines/{n}.png"),
        ("{part}/{n}.png", "{part}/{n}_left_lung.png"),
        ("{part}/{n}.bmp", "{part}/{n}.png"),
        ("{part}/images/img_{n}.png", "{part}/labels/label_{n}.png"),
        ("{part}/imagesTr/x_{n}_0000.png", "{part}/labelsTr/x_{n}.png"),
        ("{part}/P{n}/a.png", "{part}/P{n}_seg/a.png"),
    ],
)
def test_masks_beside_the_images_are_left_out_and_named(tmp_path, capsys, image, mask):
    images = with_masks(tmp_path, image, mask)
    assert sorted(record.id for record in read_folder(tmp_path)) == images
    assert "Leaving out 6 masks: " in capsys.readouterr().err
    assert len(read_folder(tmp_path, exclude=[])) == 12


def test_two_kinds_of_masks_are_both_left_out(tmp_path):
    with_masks(tmp_path, "{part}/cxr/{n}.png", "{part}/heart/{n}.png")
    images = with_masks(tmp_path, "{part}/cxr/{n}.png", "{part}/lung/{n}.png")
    assert sorted(record.id for record in read_folder(tmp_path)) == images


@pytest.mark.parametrize("name", ["cobb_gt25", "seg_fracture", "mask", "no_mask"])
def test_a_class_whose_name_sounds_like_masks_is_kept(tmp_path, name):
    with_masks(tmp_path, "other/{n}.png", ".unused/{n}.png")
    with_masks(tmp_path, name + "/{n}.png", ".unused/{n}.png")
    assert len(read_folder(tmp_path)) == 12


@pytest.mark.parametrize(
    "names", ["10023 10024 10031 10040 10077", "Ann_Doe Bob_Doe Eve_Doe Ian_Doe Joy_Fox"]
)
def test_small_folders_named_like_people_are_classes_only_on_request(tmp_path, names):
    with pytest.raises(IrmanetError, match=r"data\.class_folders=true"):
        listed(tmp_path, *(f"{name}/{view}.png" for name in names.split() for view in ("ap", "lat")))
    assert len(data_at(tmp_path, ["data.class_folders=true"])[0].listed()) == 10


def test_radiographs_of_one_name_in_two_classes_are_no_masks(tmp_path):
    with_masks(tmp_path, "segmentation set/{part}/{n}.png", "segmentation set/masks/{n}.png")
    shutil.copytree(tmp_path / "segmentation set/hand", tmp_path / "other set/foot")
    assert len(read_folder(tmp_path)) == 9


@pytest.mark.parametrize("globs", ["[*_old.png,drafts]", "['knee/*OLD*','*/drafts/*']"])
def test_files_are_excluded_by_globs(tmp_path, globs):
    listed(tmp_path, "hand/1.png", "hand/drafts/2.png", "knee/3.png", "knee/3_old.png")
    source, _ = data_at(tmp_path, [f"data.exclude={globs}"])
    assert [record.id for record in source.listed()] == ["hand/1.png", "knee/3.png"]


def write_dicom(file, pixels, **keywords):
    header = Dataset()
    header.SOPClassUID, header.SOPInstanceUID = ComputedRadiographyImageStorage, generate_uid()
    header.set_pixel_data(pixels, "MONOCHROME2", 8)
    header.update(keywords)
    file.parent.mkdir(parents=True, exist_ok=True)
    header.save_as(file, enforce_file_format=True)


def write_export(root, folder, keywords):
    """Write three patients' folders, with two DICOM files each."""
    for at in range(6):
        values = {keyword: value.format(at // 2 + 1) for keyword, value in keywords.items()}
        write_dicom(root / folder.format(at // 2 + 1) / f"IM{at}", np.eye(9, dtype="u1"), **values)


@pytest.mark.parametrize(
    ("folder", "keywords"),
    [
        ("HIDDEN{}", {"PatientID": "{}"}),
        ("HIDDEN{}", {"PatientID": "0", "PatientName": "Name^{}"}),
        ("HIDDEN{}", {"PatientID": "0", "StudyInstanceUID": "1.2.{}"}),
        ("HIDDEN_1950010{}", {"PatientID": "0"}),
    ],
)
def test_patients_folders_never_become_classes(tmp_path, folder, keywords):
    write_export(tmp_path, folder, keywords)
    with pytest.raises(IrmanetError, match=r"scheme\.column=BodyPartExamined") as refusal:
        read_folder(tmp_path)
    assert "HIDDEN" not in str(refusal.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    "command", [("train", *METHOD, "data=folder", "data.root=export"), ("check", "export")]
)
@pytest.mark.parametrize("overrides", [[], ["data.patient=none"]])
def test_no_command_names_the_patients_whose_folders_it_refuses(irmanet, work, command, overrides):
    write_export(work / "export", "HIDDEN{}", {"PatientID": "{}"})
    ended = irmanet(*command, *overrides, expect=1)
    assert "scheme.column=BodyPartExamined" in ended.err
    assert "hidden" not in (ended.out + ended.err).lower().replace(str(work).lower(), "")
    assert not (work / "outputs/runs").exists()


def test_dicom_files_in_class_folders_keep_their_classes(tmp_path):
    for at in range(6):
        file = tmp_path / ("hand", "knee")[at % 2] / f"IM{at}"
        write_dicom(file, np.eye(9, dtype="u1"), PatientID=str(at), StudyInstanceUID=f"1.2.{at % 2}")
    assert {record.labels["label"] for record in read_folder(tmp_path)} == {"hand", "knee"}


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
    for at, row in enumerate(read_csv(archive)[:24]):
        write_dicom(
            work / "export" / f"{at // 3}" / f"IM{at}",
            np.asarray(Image.open(archive.parent / row["image"]).convert("L")),
            PatientID=f"HIDDENX{at // 3}",
            PatientName="HIDDENX^A",
            ViewPosition="HIDDENX",
            BodyPartExamined=("HAND", "CHEST")[at % 2],
        )
    data = ["data=folder", "data.root=export", "scheme.column=BodyPartExamined"]
    ended = irmanet("train", *METHOD, *data, "hydra.run.dir=run")
    splits = {(row["image_id"].split("/")[0], row["split"]) for row in read_csv(work / "run/split.csv")}
    assert len(splits) == len(dict(splits))
    assert {row["truth"] for row in read_csv(work / "run/predictions.csv")} == {"HAND", "CHEST"}
    written = [file for folder in ("run", "outputs") for file in (work / folder).rglob("*") if file.is_file()]
    assert "hiddenx" not in (ended.out + ended.err).lower()
    assert not [file for file in written if b"hiddenx" in file.read_bytes().lower()]
    assert "HAND" in irmanet("check", "export", "scheme.column=BodyPartExamined").out
