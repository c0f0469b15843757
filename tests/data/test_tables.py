from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from irmanet.data.feature_table import read_features
from irmanet.data.label_table import read_label_table
from irmanet.data.records import Record
from irmanet.errors import IrmanetError
from irmanet.files import read_csv, write_csv

CLEAN = """\
image,irma_code,part,split,patient
scans/rö 1.png,112d-121-500-000,Schädel,train,7
scans/2.png,1121-4a0-414-700,hand,test,8
scans/3.png,1121-4a0-414-700,hand,val,9
"""
FORMS = {
    "semicolons": CLEAN.replace(",", ";").encode(),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "title": f"My images, 2nd try\n\n{CLEAN}".encode(),
    "separator hint": f"sep=;\n{CLEAN.replace(',', ';')}".encode(),
    "headers": CLEAN.replace("image,irma_code,part", " Image ,IRMA Code,PART").encode(),
    "empty rows and columns": CLEAN.replace("\n", ",,\n,,,,\n\n").encode(),
    "spaces": CLEAN.replace(",", ", ").encode(),
    "Windows paths": CLEAN.replace("scans/", ".\\scans\\").encode(),
    "codes": CLEAN.replace("112d-121-500-000", "112D121500000").encode(),
    "letter case": CLEAN.replace("hand,val", "HAND,Validation").encode(),
    "pandas' row numbers": "".join(
        f"{n or 'Unnamed: 0'},{line}\n" for n, line in enumerate(CLEAN.splitlines())
    ).encode(),
    "no value": CLEAN.replace("\n", ",NA\n").replace("patient,NA", "Subject ID,view").encode(),
    "joined files": CLEAN.replace("scans/3", CLEAN.splitlines()[0] + "\nscans/3").encode(),
}


def meaning(path):
    return [(r.id, r.path, dict(r.labels), r.side, r.patient) for r in read_label_table(path)]


@pytest.fixture
def clean(tmp_path):
    (tmp_path / "clean.csv").write_text(CLEAN, encoding="utf-8")
    return meaning(tmp_path / "clean.csv")


def test_a_clean_table_says_what_it_holds(clean, tmp_path):
    labels = {"irma_code": "112d-121-500-000", "part": "Schädel"}
    assert clean[0] == ("scans/rö 1.png", tmp_path / "scans" / "rö 1.png", labels, "train", "7")


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it_means_the_same(tmp_path, clean, form):
    (tmp_path / "labels.csv").write_bytes(FORMS[form])
    assert meaning(tmp_path / "labels.csv") == clean


@pytest.mark.parametrize(
    "label", ["\N{GREATER-THAN OR EQUAL TO}2", "a\N{RIGHTWARDS ARROW}b", "\N{MINUS SIGN}3", "手"]
)
def test_utf_8_is_never_taken_for_another_encoding(tmp_path, label):
    (tmp_path / "labels.csv").write_text(f"image,grade\na.png,{label}\n", encoding="utf-8")
    assert read_label_table(tmp_path / "labels.csv")[0].labels == {"grade": label}


def test_a_workbook_means_the_same(tmp_path, clean):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    for row in [["Title"], [], *(line.split(",") for line in CLEAN.splitlines())]:
        sheet.append([int(cell) if cell.isdigit() else cell for cell in row])
    workbook.save(tmp_path / "labels.XLSX")
    assert meaning(tmp_path / "labels.XLSX") == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("112d-121-500-000", "112d-121-50-000", "line 2: '112d-121-50-000' is not an IRMA code"),
        ("hand,test", "hand,later", "line 3: the split 'later'"),
        ("hand,test", "hand,", "line 3: the column 'split' is empty"),
        ("hand,test", "hand, left,test", "line 3: 6 cells"),
        ("hand,test", '"hand,test', "line 3: .* quote"),
        ("hand", '"', "line 3: .* next rows"),
        (",8", ",", "line 3: the column 'patient' is empty"),
        ("part", "patient_id", "could name the patient"),
        ("scans/3", "scans/2", "line 4: image scans/2.png is in line 3 too, .* 'split'"),
        ("part", "Split", "line 1: 2 columns are named 'split'"),
        ("image", "file", "no header line with a column 'image'"),
        (CLEAN, "", "no header line"),
    ],
)
def test_an_ambiguous_table_is_refused_by_line(tmp_path, old, new, message):
    (tmp_path / "labels.csv").write_text(CLEAN.replace(old, new), encoding="utf-8")
    with pytest.raises(IrmanetError, match=message):
        read_label_table(tmp_path / "labels.csv")


@given(st.text("='+-@\ta,\"\n", min_size=1, max_size=6))
def test_written_text_is_no_formula_and_reads_back(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    write_csv(path, ["label", "number"], [[text, -1.5]])
    assert path.read_text().split("\n", 1)[1].removeprefix('"')[0] not in "=+-@\t"
    assert read_csv(path) == [{"label": text, "number": "-1.5"}]


def features(tmp_path, text):
    (tmp_path / "features.csv").write_text(text)
    records = [Record(name, f"labels.csv, line {name}", Path(name), {}) for name in ("2", "3")]
    return read_features(tmp_path / "features.csv", records).tolist()


@pytest.mark.parametrize(
    "text", ["image_id,a,b\n3,3,1.125\n9,x,x\n2,1.5,-2\n", "Image ID;a;b\n0002.png;1,5;-2\n3;3;1,125\n"]
)
def test_features_are_found_by_image(tmp_path, text):
    assert features(tmp_path, text) == [[1.5, -2], [3, 1.125]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("2;1;2", r"no row for image 3 \(labels.csv, line 3\)"),
        ("2;1;2\n3;1;abc", "line 3: 'abc' in the column 'b'"),
        ("2;nan;2\n3;1;2", "line 2: the column 'a' is empty"),
        ("2;1e99;2\n3;1;2", "line 2: '1e99'"),
        ("2;1\n3;1;2", "line 2: the column 'b' is empty"),
        ("2;1,234;2\n3;1;2", "line 2: '1,234' may be a fraction or thousands"),
    ],
)
def test_bad_features_are_refused_by_row(tmp_path, rows, message):
    with pytest.raises(IrmanetError, match=message):
        features(tmp_path, f"image_id;a;b\n{rows}\n")
