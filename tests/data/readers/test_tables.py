import csv
import io
import sys
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from irmanet.archive.curation.worklist import Worklist
from irmanet.cli import main
from irmanet.core.files import read_csv, write_csv
from irmanet.data.dataset import DataSet
from irmanet.data.feature_table import read_features
from irmanet.data.label_table import read_label_table
from irmanet.data.records import Record
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.launch.hydra.data_overrides import data_at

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
    "invisible padding": CLEAN.replace("hand,val,9", "hand\u200b,val,9\0\0").encode(),
    "other names of splits": CLEAN.replace("train", "Training set").replace(",val", ",validate").encode(),
    "a row twice": (
        CLEAN + CLEAN.splitlines()[1].upper().replace("SCANS/RÖ 1.PNG", "scans/rö 1.png")
    ).encode(),
    "joined files": CLEAN.replace("scans/3", CLEAN.splitlines()[0] + "\nscans/3").encode(),
}


def meaning(path):
    return [(r.id, r.path, dict(r.labels), r.split, r.patient) for r in read_label_table(path)]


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


@pytest.mark.parametrize("label", ["ÄÖÜ", "êèñòü"])
def test_utf_8_is_read_however_many_accents_it_has(tmp_path, label):
    records = records_of(tmp_path, "image,grade\n" + "".join(f"{n}.png,{label}\n" for n in range(20)))
    assert records[0].labels == {"grade": label}


def in_code_page(tmp_path, encoding, labels):
    rows = "".join(f"img/{number}.png,{label}\r\n" for number, label in enumerate(labels))
    (tmp_path / "labels.csv").write_bytes(f"image,part\r\n{rows}".encode(encoding))
    return tmp_path / "labels.csv"


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1251", "hand таз"),
        ("cp1251", "кисть череп таз"),
        ("cp1251", "кість стегно щелепа"),
        ("cp1250", "ręka łokieć"),
        ("cp1250", "páteř hrudník"),
        ("cp1253", "χέρι γόνατο"),
        ("cp1254", "göğüs diz"),
        ("cp1252", "Schädel"),
        ("cp1252", "Fuß Hüfte Ösophagus"),
        ("cp1252", "épaule crâne côté"),
        ("cp1252", "muñeca tórax"),
        ("cp1252", "mão pé coração"),
        ("cp1252", "hånd bækken høft"),
        ("cp1252", "pää käsi"),
        ("cp1252", "45° 5µm"),
    ],
)
def test_labels_in_a_windows_code_page_are_read(tmp_path, encoding, labels):
    records = read_label_table(in_code_page(tmp_path, encoding, labels.split() * 8))
    assert [record.labels["part"] for record in records] == labels.split() * 8


def test_a_guessed_encoding_is_named_with_the_labels_that_depend_on_it(tmp_path, capsys):
    records = read_label_table(in_code_page(tmp_path, "cp1250", ["hand", "ręka", "łokieć"] * 8))
    DataSet(records).require_clear_labels(Scheme(name="column", column="part"))
    logged = capsys.readouterr().err
    assert "labels.csv is not Unicode, and is read as Windows-1250." in logged
    assert "'part' has ręka, łokieć." in logged
    assert "data.encoding=NAME" in logged


def test_a_given_encoding_replaces_the_guess(tmp_path, capsys):
    table = in_code_page(tmp_path, "shift_jis", ["hand"] * 50 + ["手"])
    source, _ = data_at(table, ["data.encoding=shift_jis"])
    assert source.listed(with_images=False)[-1].labels == {"part": "手"}
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("encoding", "message"), [("utf-8", "not text in utf-8"), ("rot13", "no encoding")])
def test_a_wrong_encoding_is_refused(tmp_path, encoding, message):
    with pytest.raises(IrmanetError, match=message):
        data_at(in_code_page(tmp_path, "cp1250", ["ręka"]), [f"data.encoding={encoding}"])[0].listed()


def test_unicode_after_much_ascii_is_read_without_a_word(tmp_path, capsys):
    table = in_code_page(tmp_path, "utf-8", ["hand" * 100] * 1000 + ["таз"])
    assert read_label_table(table)[-1].labels == {"part": "таз"}
    assert not capsys.readouterr().err


SENTENCES = [
    "No cast, no screw, no plate.",
    "Intact.",
    "T12, L1, L2 intact",
    "",
    "1. fracture, radius, distal",
    'A 5" ruler',
    "a;b;c",
]


@given(
    st.lists(st.lists(st.sampled_from(SENTENCES), max_size=4).map("\n".join), min_size=1, max_size=5),
    st.permutations(["image", "part", "report"]),
    st.sampled_from(["img/{}.png", "{}", "my scan {}.dcm"]),
    st.sampled_from(",;\t"),
)
def test_free_text_in_valid_quotes_is_read(tmp_path_factory, reports, columns, name, separator):
    table = tmp_path_factory.getbasetemp() / "reports.csv"
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, delimiter=separator)
        writer.writeheader()
        writer.writerows(
            {"image": name.format(n), "part": "hand", "report": r} for n, r in enumerate(reports)
        )
    assert [record.id for record in read_label_table(table)] == list(map(name.format, range(len(reports))))


@given(
    st.lists(st.integers(0, 7), min_size=2, max_size=2, unique=True).map(sorted),
    st.permutations(["image", "part", "note"]),
    st.sampled_from(["img/{}.png", "{}", "my scan {}.dcm"]),
    st.sampled_from(['5"', 'ruler, 5"', '5" ruler', '"']),
)
def test_two_stray_quotes_never_swallow_rows(tmp_path_factory, strays, columns, name, closing):
    notes = dict(zip(strays, ['"old film', closing], strict=True))
    rows = [{"image": name.format(n), "part": "hand", "note": notes.get(n, "x")} for n in range(8)]
    text = "\n".join(map(",".join, [columns, *(map(row.get, columns) for row in rows)]))
    with pytest.raises(IrmanetError, match=f"line {strays[0] + 2}: .* stray quotes"):
        records_of(tmp_path_factory.getbasetemp(), text)


def test_words_for_no_value_are_counted_where_they_are_the_label(tmp_path, capsys):
    records = records_of(tmp_path, "image,part,view\na.png,NA,null\nb.png,hand,AP\nc.png,NA,AP\nd.png,,AP\n")
    DataSet(records).require_clear_labels(Scheme(name="column", column="part"))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("2 images with 'NA' in the column 'part' count as unlabelled")


def test_a_worklist_keeps_every_heading_and_cell(tmp_path):
    for name in ("a.png", "b.png", "c.png"):
        (tmp_path / name).touch()
    (tmp_path / "old.csv").write_text("Note,,image,label\nN/A,first,a.png,hand\nnull,second,b.png,N/A\n")
    Worklist.read(tmp_path / "old.csv", tmp_path).write(tmp_path / "new.csv", tmp_path, [tmp_path / "c.png"])
    assert (tmp_path / "new.csv").read_text() == (tmp_path / "old.csv").read_text() + ",,c.png,\n"


def records_of(tmp_path, text):
    (tmp_path / "labels.csv").write_text(text, encoding="utf-8")
    return read_label_table(tmp_path / "labels.csv")


def test_rows_of_one_image_merge_where_they_agree(tmp_path):
    first, second = records_of(
        tmp_path, "image,x,finding,mrn\na.png,2,Mass,07\nb.png,3,Mass,8\n./a.png,20,mass,7\na.png,2,,\n"
    )
    assert (first.labels["finding"], first.patient, list(first.ambiguities)) == ("Mass", "7", ["x"])
    assert "line 4: image a.png has '20' in the column 'x', but '2' in line 2" in first.ambiguities["x"]
    assert (second.labels, second.ambiguities) == ({"x": "3", "finding": "Mass"}, {})


def test_rows_of_one_image_with_two_patients_are_refused_without_naming_them(tmp_path):
    with pytest.raises(IrmanetError, match=r"line 3: image a\.png is in line 2 too.*'patient'") as refusal:
        records_of(tmp_path, "image,patient\na.png,Doe\na.png,Roe\n")
    assert "Roe" not in str(refusal.value)


def test_real_forms_of_tables_are_read(real_data):
    boxes = read_label_table(real_data / "table-forms" / "one_row_per_box.csv")
    assert all("target" in record.labels and "target" not in record.ambiguities for record in boxes)
    assert len({record.id for record in boxes}) == len(boxes)
    splits = {record.split for record in read_label_table(real_data / "table-forms" / "split_validate.csv")}
    assert splits == {"train", "val", "test"}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("01", "1"),
        ("1.50", "1.5"),
        ("+1", "1"),
        ("1,0", "1"),
        (".5", "0,5"),
        ("1e3", "1000"),
        ("1,000", "1000"),
    ],
)
def test_two_spellings_of_a_number_are_kept_and_flagged(tmp_path, one, other):
    records = records_of(tmp_path, f"image;grade;view\na.png;{one};AP\nb.png;7;AP\nc.png;{other};PA\n")
    assert [record.labels["grade"] for record in records] == [one, "7", other]
    assert [list(record.ambiguities) for record in records] == [["grade"], [], ["grade"]]
    message = f"line 4: '{other}' in the column 'grade' is the same number as '{one}' in line 2"
    assert message in records[0].ambiguities["grade"]


def test_numbers_that_differ_or_are_spelt_alike_are_not_flagged(tmp_path):
    grades = ["01", "01", "10", "2", "2.0", "-2", "1a", "01a", "9" * 40, "9" * 39 + "8"]
    text = "image,grade\n" + "".join(f"{number}.png,{grade}\n" for number, grade in enumerate(grades))
    assert not any(record.ambiguities for record in records_of(tmp_path, text))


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
        ("image", "file", "no column 'image'.*Likely: 'file'"),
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
    "text",
    [
        "image_id,a,b\n3,3,1.125\n9,x,x\n2,1.5,-2\n",
        "Image ID;a;b\n0002.png;1,5;-2\n3;3;1,125\n",
        "image_id,a,remarks,b,empty\n2,1.5,,-2,\n3,3,checked,1.125,\n",
    ],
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
        ("2;1.200;0,5\n3;1;2", "line 2: '1.200' may be a fraction or thousands"),
        ("2;abc;2\n3;1;2", "line 2: 'abc' in the column 'a'"),
        ("2;True;2\n3;False;2", "line 2: 'True' in the column 'a'"),
        ("2;a;b\n3;c;d", "line 2: 'a' in the column 'a'"),
        ("2;1,234;2\n3;1;2", "line 2: '1,234' may be a fraction or thousands"),
    ],
)
def test_bad_features_are_refused_by_row(tmp_path, rows, message):
    with pytest.raises(IrmanetError, match=message):
        features(tmp_path, f"image_id;a;b\n{rows}\n")


def test_labels_are_shown_on_a_terminal_that_lacks_their_letters(tmp_path, monkeypatch):
    (tmp_path / "t.csv").write_text("image,łokieć\na.png,1\na.png,2\n", encoding="utf-8")
    (tmp_path / "a.png").touch()
    monkeypatch.setattr(
        sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    )
    assert main(["check", str(tmp_path / "t.csv")]) == 1
    assert rb"\u0142okie\u0107" in terminal.buffer.getvalue()
