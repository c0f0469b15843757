"""Tables as other tools export them: without a header, of studies, in JSON or Parquet, with a split apart."""

import io
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from irmanet.archive.curation.worklist import Worklist
from irmanet.core.files import read_csv
from irmanet.data.sources import TableSource
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.launch.hydra.data_overrides import data_at
from irmanet.launch.hydra.internals import parse_overrides
from irmanet.launch.hydra.overrides import with_quoted_paths
from tests.data.test_publishers_tables import touch
from tests.harness import AUTOENCODER

NUMBERED = ("data.header=false", "data.image=1")


def listed(table, text, *overrides):
    if text is not None:
        table.write_text(text, encoding="utf-8")
    return data_at(table, overrides)[0].listed()


def files(records, root):
    return [r.path.relative_to(root).as_posix() if r.path.is_file() else None for r in records]


def radiographs(root, *names):
    touch(root, *names)
    for seed, name in enumerate(names):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (20, 20), np.uint8)).save(root / name)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("a.png,1\nb.png,0\n", ["1", "0"]),
        ("a.png;1,5\nb.png;2,5\n", ["1,5", "2,5"]),
        ("a;1,5\nb;2,5\n", ["1,5", "2,5"]),
        ("a.png,x;y\nb.png,x;z\n", ["x;y", "x;z"]),
        ("a\tleft hand\n\nb\tknee\n", ["left hand", "knee"]),
        ("a.png 1\nb.png  0\n", ["1", "0"]),
        ("sep=;\na.png;x\nb.png;\n", ["x", None]),
    ],
)
def test_a_table_without_a_header_is_named_as_such_and_read_by_numbers(tmp_path, text, labels):
    touch(tmp_path, "a.png", "b.png")
    for overrides in ([], ["data.image=1"]):
        with pytest.raises(IrmanetError, match=r"has no header: .* data.header=false, .* data.image=1 "):
            listed(tmp_path / "t.csv", text, *overrides)
    records = listed(tmp_path / "t.csv", text, *NUMBERED)
    assert files(records, tmp_path) == ["a.png", "b.png"]
    assert [record.labels.get("2") for record in records] == labels


def test_no_cell_is_printed_as_a_column_even_if_the_images_are_elsewhere(tmp_path):
    with pytest.raises(IrmanetError, match="has no header") as refusal:
        listed(tmp_path / "t.csv", "17,Smith,hand\n18,Jones,knee\n19,Brown,hand\n")
    assert "smith" not in str(refusal.value).casefold()


def test_numbers_may_be_headings_and_a_row_may_look_like_them(tmp_path):
    touch(tmp_path, "0.png", "1.png", "2.png")
    assert len(listed(tmp_path / "t.csv", "0,1\n1.png,0\n2.png,1\n", "data.image=0")) == 2
    assert [r.id for r in listed(tmp_path / "t.csv", "1,2\n2,1\n", *NUMBERED)] == ["1", "2"]
    with pytest.raises(IrmanetError, match="line 3: 3 cells, but most rows have 2"):
        listed(tmp_path / "t.csv", "0,a\n1,b\n2,hand, left\n", *NUMBERED)


def test_a_workbook_may_lack_its_header(tmp_path):
    touch(tmp_path, "a.png", "b.png")
    workbook = openpyxl.Workbook()
    workbook.active.append(["a.png"])
    workbook.active.append(["b.png", 1])
    workbook.create_sheet()
    workbook.save(tmp_path / "t.xlsx")
    assert [r.labels for r in listed(tmp_path / "t.xlsx", None, *NUMBERED)] == [{}, {"2": "1"}]


@pytest.mark.parametrize("start", ["", "set/", "/kaggle/input/set/"])
def test_a_study_gives_its_label_to_its_images_and_its_patient_keeps_them_together(irmanet, tmp_path, start):
    studies = [f"train/patient{n // 2}/study{n % 2}" for n in range(12)]
    radiographs(tmp_path / "set", *(f"{study}/image{n}.png" for study in studies for n in (1, 2)))
    text = "".join(f"{start}{study}/,{at // 2 % 2}\n" for at, study in enumerate(studies))
    records = listed(table := tmp_path / "set/t.csv", text, *NUMBERED)
    assert [(r.id, r.labels["2"]) for r in records[3:5]] == [
        (f"{start}train/patient0/study1/image2.png", "0"),
        (f"{start}train/patient1/study0/image1.png", "1"),
    ]
    printed = irmanet("check", table, *NUMBERED, "scheme.column=2").out
    assert printed.startswith("6 patients")
    assert "24 images: 0 missing" in printed


@pytest.mark.parametrize(
    ("on_disk", "expected"),
    [
        (["s/1/1.png", "s/1/2.png", "s/2/1.png"], ["s/1/1.png", "s/1/2.png", "s/2/1.png", None]),
        (["s/1/2.png", "s/2/3.png", "s/3/1.png"], ["s/1/2.png", "s/2/3.png", "s/3/1.png"]),
        (["1/a/x.png", "2/x.png", "3/notes.txt"], ["1/a/x.png", "2/x.png", None]),
        # Here the cells are ids of images.
        (["0/3.png", "1/1.png", "1/2.png"], ["1/1.png", "1/2.png", "0/3.png"]),
        (["1/1.png", "1/old.png", "2/2.png", "3/3.png"], ["1/1.png", "2/2.png", "3/3.png"]),
        (["1.png", "1.webp", "2.gif", "3.jp2"], ["1.png", "2.gif", "3.jp2"]),
    ],
)
def test_a_number_is_taken_for_a_study_or_an_image_as_the_folders_show(tmp_path, on_disk, expected):
    radiographs(tmp_path, *(name for name in on_disk if not name.endswith("txt")))
    touch(tmp_path, *on_disk)
    assert files(listed(tmp_path / "t.csv", "image,y\n1,a\n2,b\n3,c\n"), tmp_path) == expected


def test_a_study_is_one_case_without_its_masks_and_lies_in_no_other(tmp_path):
    radiographs(tmp_path, *(f"{study}/{name}.png" for study in "abc" for name in ("ap1", "ap1_mask")))
    records = listed(tmp_path / "t.csv", "image,y\na,1\nb,0\nc,0\n")
    assert [(r.id, r.case) for r in records] == [(f"{study}/ap1.png", study) for study in "abc"]
    touch(tmp_path, "a/later/x.png")
    with pytest.raises(IrmanetError, match="a and a/later hold the same images"):
        listed(tmp_path / "t.csv", "image,y\na,1\na/later,0\n")


FRAME = pd.DataFrame(
    {
        "image": ["rö.png", "b.png"],
        "grade": [1, None],
        "cast": [True, False],
        "findings": [["Ödem", "it's"], []],
        "note": ["one\u2028two", None],
    },
    index=[7, 3],
)
SAVE = {
    "t.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True, force_ascii=False),
    "lines.json": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "t.json": lambda path: FRAME.to_json(path, orient="records", indent=2),
    "t.parquet": FRAME.to_parquet,
}


@pytest.mark.parametrize("name", SAVE)
def test_json_and_parquet_are_tables(tmp_path, name):
    touch(tmp_path, *FRAME["image"])
    SAVE[name](tmp_path / name)
    first, second = listed(tmp_path / name, None)
    findings = Scheme(name="multilabel", column="findings")
    assert [set(findings.label_set(r.labels).positive) for r in (first, second)] == [{"Ödem", "it's"}, set()]
    assert (first.id, first.labels["grade"], first.labels["note"]) == ("rö.png", "1.0", "one\u2028two")
    assert second.labels == {"cast": "False", "findings": "[]"}
    with pytest.raises(IrmanetError, match=r"no column 'file'.* Likely: 'image'"):
        listed(tmp_path / name, None, "data.image=file")


@pytest.mark.parametrize("orient", ["columns", "index"])
def test_json_that_pandas_saved_by_column_or_by_index_is_refused_with_the_way_out(tmp_path, orient):
    touch(tmp_path, *FRAME["image"])
    FRAME.to_json(tmp_path / "t.json", orient=orient)
    with pytest.raises(IrmanetError, match='orient="records"'):
        listed(tmp_path / "t.json", None)


def test_hugging_faces_classes_get_their_names_and_its_embedded_images_are_named(tmp_path):
    def save(content):
        label = {"_type": "ClassLabel", "names": ["hand", "knee"]}
        images = [{"bytes": content, "path": name} for name in ("a.png", "b.png")]
        features = {"label": label, "all": {"_type": "List", "feature": label}}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        table = pyarrow.table({"image": images, "label": [1, -1], "all": [[0, 1], []]}, metadata=metadata)
        parquet.write_table(table, tmp_path / "t.parquet")
        return tmp_path / "t.parquet"

    touch(tmp_path, "a.png", "b.png")
    labels = [record.labels for record in listed(save(None), None)]
    assert labels == [{"label": "knee", "all": '["hand", "knee"]'}, {"all": "[]"}]
    with pytest.raises(IrmanetError, match="holds the images themselves in the column 'image'"):
        listed(save(b"\x89PNG"), None)


def zipped():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("labels.csv", "image,y\na.png,1\n")
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "t.jsonl",
            b'{"image": "a.png", "y": 1}\n\n{"image": "b.png", "y"',
            "line 3: .* not a table in JSON",
        ),
        ("t.jsonl", b'{"image": "a.png", "y": 1}\n"b.png"', "line 2: a row is an object"),
        ("t.parquet", b"PAR1 cut short", "not a Parquet file, or is damaged"),
        ("data.zip", zipped(), "a ZIP archive; unpack it first"),
        ("t.ods", zipped(), "another kind of workbook; save it as xlsx"),
        ("t.csv", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("t.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(7),
)
def test_what_is_no_table_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(IrmanetError, match=message):
        listed(tmp_path / name, None)


def test_text_named_xls_is_a_table(tmp_path):
    touch(tmp_path, "a.png")
    assert listed(tmp_path / "t.xls", "image\ty\na.png\t1\n")[0].labels == {"y": "1"}


def test_images_that_are_still_packed_are_named(tmp_path):
    (tmp_path / "images.zip").write_bytes(zipped())
    for path, text in ((tmp_path, None), (tmp_path / "t.csv", "image,y\na.png,1\n")):
        with pytest.raises(IrmanetError, match=r"images.zip: it is a ZIP archive; unpack it first"):
            listed(path, text)


def test_a_folder_without_classes_points_to_its_table(tmp_path):
    touch(tmp_path, "train/a.png", "train/metadata.jsonl")
    with pytest.raises(IrmanetError, match=r"in place of the folder: .*train/metadata.jsonl"):
        listed(tmp_path, None)


@pytest.mark.parametrize(
    ("cell", "file"),
    [
        ("/data/upload/3/cfcd2084-scan.png", "scans/scan.png"),
        ("/data/upload/3/cfcd2084-scan.png", "media/upload/3/cfcd2084-scan.png"),
        ("http://localhost:8080/data/upload/3/12345678-R%C3%B6_1.png", "scans/Rö (1).png"),
        ("/data/local-files/?d=set/left%20hand/1.png", "left hand/1.png"),
        ("s3://bucket/set/a%20b.png?versionId=1", "set/a b.png"),
    ],
)
def test_label_studios_addresses_find_their_files(tmp_path, cell, file):
    touch(tmp_path, file, "masks/scan.png", "knee/1.png")
    assert files(listed(tmp_path / "t.csv", f"image,y\n{cell},a\n"), tmp_path) == [file]


def test_two_uploads_of_one_name_are_one_image_or_refused(tmp_path):
    touch(tmp_path, "a/1.png")
    text = "image,y\n/data/upload/3/00000000-1.png,hand\n/data/upload/3/ffffffff-1.png,knee\n"
    (record,) = listed(tmp_path / "t.csv", text)
    assert "but 'hand' in line 2" in record.ambiguities["y"]
    touch(tmp_path, "b/1.png")
    with pytest.raises(IrmanetError, match=r"line 2: .* could be .*a/1.png or .*b/1.png"):
        listed(tmp_path / "t.csv", text)


def test_suggest_keeps_both_uploads_of_one_image(tmp_path):
    touch(tmp_path, "a/1.png")
    (tmp_path / "t.csv").write_text("image,label\nupload/00000000-1.png,hand\nupload/ffffffff-1.png,hand\n")
    assert Worklist.read(tmp_path / "t.csv", tmp_path).cells([], tmp_path) == [["a/1.png", "hand"]] * 2


SPLIT = "image,y,Set Id\nimg/01.png,0,train\nimg/my 2.png,1,Test\nimg/3.png,1,test\n"


@pytest.fixture
def table(tmp_path):
    touch(tmp_path / "set", "img/01.png", "img/my 2.png", "img/3.png")
    (tmp_path / "set/t.csv").write_text(SPLIT)
    return tmp_path / "set/t.csv"


@pytest.mark.parametrize(
    "text",
    [
        "img/my 2.png\nimg/3.png",
        "my 2.png\r\n003.PNG\r\n\r\n",
        "image_id\nmy 2\n3\n",
        "my 2.png\t1\n3.png\t1\n",
        "D:\\set\\img\\my 2.png\nD:\\set\\img\\3.png\n",
        "label,file\n1,my 2.png\n1,3.png\n",
    ],
)
def test_a_file_may_list_the_test_images(table, text):
    (table.parent / "test.txt").write_text(text)
    assert [r.split for r in listed(table, None, "data.split=test.txt")] == ["train", "test", "test"]


def test_a_list_is_found_again_from_another_folder_and_a_column_wins(table, tmp_path, monkeypatch):
    (tmp_path / "test.txt").write_text("01.png\n")
    (table.parent / "Set Id").write_text("01.png\n")
    monkeypatch.chdir(tmp_path)
    stored = data_at(table, ["data.split=test.txt"])[0].model_dump()
    monkeypatch.chdir(table.parent / "img")
    assert [r.split for r in TableSource(**stored).listed()] == ["test", "train", "train"]
    assert [r.split for r in listed(table, None, "data.split=Set Id")] == ["train", "test", "test"]


def test_a_list_that_does_not_fit_is_refused_or_counted(table, capsys):
    def splits(text):
        (table.parent / "test.txt").write_text(text)
        return [record.split for record in listed(table, None, "data.split=test.txt")]

    assert splits("4.png\n3.png\n") == ["train", "train", "test"]
    assert "1 of its lines, such as line 1, name no image" in capsys.readouterr().err
    with pytest.raises(IrmanetError, match="names none of the table's images"):
        splits("4.png\n")
    touch(table.parent, "old/3.png")
    table.write_text(SPLIT + "old/3.png,0,train\n")
    with pytest.raises(IrmanetError, match=r"line 1 could be img/3.png or old/3.png"):
        splits("3.png\n")


def test_a_file_that_says_each_images_split_is_followed(table):
    def splits(text):
        (table.parent / "split.csv").write_text(text)
        return [record.split for record in listed(table, None, "data.split=split.csv")]

    assert splits("file,set\n01.png,Training\n3.png,test\n") == ["train", "train", "test"]
    assert splits("val,01.png\ntest,my 2.png\ntrain,3.png\n") == ["val", "test", "train"]
    with pytest.raises(IrmanetError, match=r"line 2: .*3.png is in train in line 1 too"):
        splits("3.png,train\n3.png,test\n")
    with pytest.raises(IrmanetError, match="line 2: the split 'excluded' is none of"):
        splits("01.png,train\nmy 2.png,excluded\n3.png,test\n")


def test_the_list_of_training_images_is_not_taken_for_the_test_images(table):
    (table.parent / "train_val_list.txt").write_text("01.png\n")
    with pytest.raises(IrmanetError, match="named like a list of training images"):
        listed(table, None, "data.split=train_val_list.txt")


def test_a_list_may_name_studies(tmp_path):
    radiographs(tmp_path, "s/a/1.png", "s/a/2.png", "s/b/1.png")
    (tmp_path / "test.txt").write_text("a/\n")
    records = listed(tmp_path / "t.csv", "image,y\ns/a,0\ns/b,1\n", "data.split=test.txt")
    assert [record.split for record in records] == ["test", "test", "train"]


def test_a_split_that_is_not_used_is_named(table, capsys):
    listed(table, None, "data.split=none")
    assert not capsys.readouterr().err
    assert {record.split for record in listed(table, None)} == {None}
    assert "'Set Id' holds a split (1 train, 2 test), which is not used. Add 'data.split=Set Id'" in (
        capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("override", "value"),
    [
        *(
            (f"scheme.column={name}", name)
            for name in ("Körperteil", "Grade #", "Age [y]", "Mass, >3 cm", "Crohn's (a,b)", "1.10", "a=b")
        ),
        ("scheme.column='a,b'", "a,b"),
        ("scheme.column=null", None),
        ("scheme.positive=Ödem", "Ödem"),
        ("scheme.columns=[Effusion (left), Ödem,Age [y]]", ["Effusion (left)", "Ödem", "Age [y]"]),
        ("scheme.columns=['Mass, >3 cm',Crohn's,a\\(b\\)]", ["Mass, >3 cm", "Crohn's", "a(b)"]),
        ("scheme.columns=[]", []),
    ],
)
def test_a_columns_name_needs_no_inner_quotes(override, value):
    assert parse_overrides(with_quoted_paths([override], multirun=False))[0].value() == value


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("scheme.column=Körperteil, Grade (a,b)", ["Körperteil", "Grade (a,b)"]),
        ("scheme.column=choice(a,b)", ["a", "b"]),
        ("scheme.columns=[Ö,b],[c #]", [["Ö", "b"], ["c #"]]),
    ],
)
def test_commas_still_sweep_over_columns(override, values):
    (parsed,) = parse_overrides(with_quoted_paths([override], multirun=True))
    assert json.loads(json.dumps(list(parsed.value().list), default=lambda quoted: quoted.text)) == values


def test_an_accent_may_be_stored_apart_from_its_letter(tmp_path):
    touch(tmp_path, "a.png")
    assert listed(tmp_path / "t.csv", "image,Ko\u0308rper\na.png,x\n")[0].labels == {"körper": "x"}


def test_a_parquet_table_trains_with_its_list_of_test_images(irmanet, archive, work):
    frame = pd.read_csv(archive)
    pd.DataFrame({"image": frame["image"], "Größe (cm)": frame.index % 2}).to_parquet("archive/t.parquet")
    (work / "test.txt").write_text("\n".join(test := sorted(frame["image"][:6])))
    data = ["data=table", "data.file=archive/t.parquet", "data.split=test.txt", "data.patient=none"]
    scheme = ["scheme=column", "scheme.column=Größe (cm)"]
    irmanet("train", *AUTOENCODER[1:], "trainer.max_epochs=1", *data, *scheme, "hydra.run.dir=run")
    assert [row["image_id"] for row in read_csv(work / "run/split.csv") if row["split"] == "test"] == test
    irmanet("resume", "run", "trainer.max_epochs=2")
