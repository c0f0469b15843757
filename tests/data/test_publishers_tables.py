import shutil
from pathlib import Path

import pytest

from irmanet.core.files import read_csv, read_json
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.launch.hydra.data_overrides import data_at
from tests.harness import AUTOENCODER


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root, cells, *overrides):
    """The file of each cell, from the table's folder. None where there is none."""
    (root / "table.csv").write_text("\n".join(["File Name,y", *(f"{cell},a" for cell in cells)]))
    source, _ = data_at(root / "table.csv", ["data.image=File Name", *overrides])
    return [r.path.relative_to(root).as_posix() if r.path.is_file() else None for r in source.listed()]


@pytest.mark.parametrize(
    ("cell", "file"),
    [
        ("00000013_005.png", "images_001/images/00000013_005.png"),
        ("02aa804e-bde0afdd", "files/p10/p10000032/s50414267/02aa804e-bde0afdd.jpg"),
        ("1.2.840.10", "dicom/1.2.840.10.dcm"),
        ("1.2.840.10", "dicom/1.2.840.10"),
        ("abc", "train/abc.dicom"),
        ("42", "images/000042.png"),
        ("42.0", "images/42.PNG"),
        ("scan.dcm", "png/scan.png"),
        ("7", "pneumothorax-segmentation/png/7.png"),
        (r"D:\export\0042.dcm", "png/42.png"),
        ("scan", "png/scan.dcm.png"),
        (r"D:\Export\Hand\IM7.JPG", "hand/im7.jpg"),
        ("/kaggle/input/set/a/x.png", "a/x.png"),
        ("./images/train/1.2.826.0.1.36.8-c.png", "train-data/1.2.826.0.1.36.8-c.png"),
    ],
)
def test_a_cell_is_found_below_the_tables_folder(tmp_path, cell, file):
    touch(tmp_path, file, "dicom/1.2.840.1.dcm", "dicom/1.2.840.dcm", "notes/abc.json", "images/420.png")
    assert found(tmp_path, [cell]) == [file]


def test_files_of_one_name_are_found_by_their_folders(tmp_path):
    files = [f"{part}/patient{number}/study1/view1.jpg" for part, number in (("train", 1), ("valid", 2))]
    touch(tmp_path, *files)
    cells = [f"CheXpert/{files[0]}", "CheXpert/train/patient3/study1/view1.jpg"]
    assert found(tmp_path, cells) == [files[0], None]


def test_a_missing_image_is_not_replaced_by_its_mask_or_a_namesake(tmp_path):
    touch(tmp_path, "images/1.png", "images/03.png", "masks/1.png", "masks/2.png")
    cells = ["images/1.png", "images/2.png", "images/03.png", "images/3.png"]
    assert found(tmp_path, cells) == ["images/1.png", None, "images/03.png", None]


@pytest.mark.parametrize(
    ("cell", "namesake", "root"),
    [
        ("img/00.png", "masks/00.png", "masks"),
        ("img/00.png", "backup/00.png", "backup"),
        ("images/train/00.png", "thumbnails/train/00.png", "thumbnails"),
        ("/export/img/00.png", "lung_masks/00.png", "lung_masks"),
        ("img/1.2.826.0.1.36.8.png", "seg/1.2.826.0.1.36.8.png", "seg"),
        ("/home/me/images/00.png", "labels/00.png", "labels"),
        ("00.png", "ManualMask/00.png", "ManualMask"),
    ],
)
def test_a_missing_folder_is_not_replaced_by_another_unasked(tmp_path, monkeypatch, cell, namesake, root):
    touch(tmp_path, namesake)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(
        IrmanetError, match=f"1 missing: .*{namesake} is not {cell}.* add data.root={root}\\.$"
    ):
        found(tmp_path, [cell])
    assert found(tmp_path, [cell], f"data.root={root}") == [namesake]


@pytest.mark.parametrize("start", ["", "/export/"])
@pytest.mark.parametrize("namesake", ["P9/study2/IM2.png", "P9/IM2.png"])
def test_a_missing_patient_does_not_get_another_patients_image(tmp_path, capsys, start, namesake):
    touch(tmp_path, "P1/study1/IM1.png", namesake)
    cells = [f"{start}P1/study1/IM1.png", f"{start}P2/study2/IM2.png"]
    assert found(tmp_path, cells) == ["P1/study1/IM1.png", None]
    assert f"{namesake} is not {cells[1]}" in capsys.readouterr().err


def test_an_image_is_preferred_to_a_mask_with_a_closer_name(tmp_path):
    touch(tmp_path, "images/1.jpg", "masks/1.png")
    assert found(tmp_path, ["1.png"]) == ["images/1.jpg"]


def test_a_name_that_fits_two_files_is_refused_with_both(tmp_path):
    touch(tmp_path, "images/1.png", "old/1.png")
    with pytest.raises(IrmanetError, match=r"line 2: '1' could be .*images/1.png or .*old/1.png.*data.root"):
        found(tmp_path, ["1"])
    assert found(tmp_path, ["1"], f"data.root={tmp_path / 'images'}") == ["images/1.png"]


def test_the_likely_columns_are_listed(tmp_path):
    touch(tmp_path, "scans/a1.dcm", "scans/b2.dcm")
    (tmp_path / "t.csv").write_text("Export of May\n;Key;Rows;Image Type\n0;a1;5;x\n1;b2;5;x\n")
    for overrides in ([], ["data.image=rows"], ["data.image=typo"]):
        with pytest.raises(IrmanetError, match=r"data.image=COLUMN. Likely: 'key'\.$"):
            data_at(tmp_path / "t.csv", overrides)[0].listed()


def test_any_column_may_hold_the_split(tmp_path):
    touch(tmp_path, "a.png", "b.png")
    (table := tmp_path / "t.csv").write_text("image,Fold,split\na.png,Train,1\nb.png,validate,2\n")
    assert [r.split for r in data_at(table, ["data.split=Fold"])[0].listed()] == ["train", "val"]
    assert [r.split for r in data_at(table, ["data.split=none"])[0].listed()] == [None, None]
    with pytest.raises(IrmanetError, match=r"one of fold\.$"):
        data_at(table, ["data.split=set"])[0].listed()


def test_patients_folders_name_the_patients(irmanet, archive):
    rows = read_csv(archive)[:12]
    for at, row in enumerate(rows):
        touch(archive.parent, name := f"train/patient{at // 2:05}/study{at}/view1.png")
        shutil.copy(archive.parent / row["image"], archive.parent / name)
        row["image"] = f"archive/{name}"
    archive.write_text("Path,y\n" + "".join(f"{row['image']},{at % 2}\n" for at, row in enumerate(rows)))
    assert "6 patients" in irmanet("check", archive, "data.image=Path").out


@pytest.mark.parametrize(
    ("overrides", "trained", "expected"),
    [
        ([], None, None),
        (["scheme=column", "scheme.column=Body Part"], None, Scheme(name="column", column="body_part")),
        (["scheme.columns=[A,B]"], None, Scheme(name="multilabel", columns=("A", "B"))),
        (["scheme.column=b"], Scheme(name="column", column="a"), Scheme(name="column", column="b")),
        (["scheme.column=b"], Scheme(name="anatomical"), Scheme(name="anatomical")),
    ],
)
def test_overrides_after_a_data_set_name_a_scheme(overrides, trained, expected):
    assert data_at(Path("t.csv"), overrides, trained)[1] == expected


@pytest.mark.parametrize("override", ["seed=1", "data.imag=x", "data.file=b.csv", "scheme.column=a,b"])
def test_an_override_without_effect_is_refused(override):
    with pytest.raises(IrmanetError, match="has no effect"):
        data_at(Path("t.csv"), [override])


def test_predictions_are_trained_on_wherever_they_were_saved(irmanet, trained, archive, work):
    (work / "review").mkdir()
    irmanet("predict", trained("autoencoder"), "archive", "--out", "review/p.csv")
    truth = {f"archive/{row['image']}": row["irma_code"] for row in read_csv(archive)}
    corrected = [f"{row['image']},{truth[row['image']]}\n" for row in read_csv(work / "review/p.csv")]
    (work / "review/p.csv").write_text("image,prediction\n" + "".join(corrected))
    data = ["data=table", "data.file=review/p.csv", "scheme=irma", "scheme.column=prediction"]
    irmanet("train", *AUTOENCODER[1:], "trainer.max_epochs=1", *data, "hydra.run.dir=again")
    assert "test/irma_error" in read_json(work / "again/metrics.json")


@pytest.mark.parametrize(
    ("table", "overrides", "images"),
    [
        ("unifesp/train_df.csv", ["data.image=image_path"], 885),
        ("unifesp/train_df.csv", ["data.image=fname"], 885),
        ("fracatlas/dataset.csv", ["data.image=image_id"], 653),
        ("table-forms/chexpert_path.csv", ["data.image=Path"], 24),
        ("table-forms/nih_image_index.csv", ["data.image=Image Index"], 24),
        ("table-forms/names_without_suffix.csv", [], 24),
        ("table-forms/one_row_per_box.csv", [], 24),
        ("table-forms/split_validate.csv", [], 24),
    ],
)
def test_real_tables_are_read_as_they_are_shipped(real_data, table, overrides, images):
    records = data_at(real_data / table, overrides)[0].listed()
    assert len({record.path for record in records if record.path.is_file()}) == len(records) == images
