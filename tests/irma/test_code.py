import csv
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from irmanet.errors import IrmanetError
from irmanet.irma import AXES, InvalidCodeError, Scheme, Terms, irma_error, parse_code, parse_truth
from irmanet.irma.code import read_code_table

DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"


@st.composite
def codes(draw):
    paths = []
    for axis in AXES:
        path = ""
        for _ in range(axis.length):
            path += draw(st.sampled_from(DIGITS[: axis.branches(path)]))
        paths.append(path)
    return "-".join(paths)


@given(codes())
def test_a_code_reads_the_same_in_capitals_and_without_dashes(code):
    forms = (code, code.upper(), code.replace("-", ""), f" {code} ", code.replace("-", "\N{EN DASH}"))
    assert {parse_code(form) for form in forms} == {code}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1121-127-70-500", "the anatomy axis has 3 characters"),
        ("1121-127-700", "TTTT-DDD-AAA-BBB"),
        ("1121-127-7z0-500", "the anatomy axis has no '7z0'"),
        ("1121-1?7-700-500", "digits and letters"),
        ("1121-12*-700-500", "the direction axis has no"),
        ("CCCC-CCC-CCC-CCC", "the technique axis has no"),
    ],
)
def test_a_malformed_code_is_refused_with_its_cause(text, cause):
    with pytest.raises(InvalidCodeError, match=cause):
        parse_code(text)


def test_clutter_is_told_from_a_code_in_capitals():
    assert parse_truth("1121-CCC-ccc-C00") == "1121-CCC-CCC-c00"


@pytest.mark.parametrize(
    ("predicted", "error"),
    [("318*", 0.024465), ("3187", 0.048931), ("31**", 0.082457), ("3177", 0.164915), ("32**", 0.686843)],
)
def test_the_error_has_its_published_values(predicted, error):
    assert 4 * irma_error("318a-000-000-000", f"{predicted}-000-000-000") == pytest.approx(error, abs=1e-6)


@given(codes(), codes())
def test_the_error_is_zero_only_for_the_true_code_and_at_most_one(true, predicted):
    assert 0 <= irma_error(true, predicted) <= 1
    assert (irma_error(true, predicted) == 0) == (true == predicted)


@given(codes(), st.integers(0, 3))
def test_not_knowing_costs_at_most_half_of_being_wrong(code, depth):
    def ending_in(character):
        return code[:depth] + character * (4 - depth) + code[4:]

    assert irma_error(code, ending_in("*")) <= irma_error(code, ending_in("z")) / 2 + 1e-12


def test_the_error_equals_the_official_scorers(real_data):
    with (real_data / "irma-error-reference.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 1485
    for row in rows:
        assert irma_error(row["true"], row["pred"]) == pytest.approx(float(row["total"]), abs=1e-9), row


def test_the_packaged_hierarchy_agrees_with_the_official_table(real_data):
    file = real_data / "irma-2009" / "code-2008-04-14.txt"
    table, official = read_code_table(file), Terms(file)
    for axis in AXES:
        nodes = table[axis.name]
        assert axis.terms == {node: official.along(axis, node)[-1] for node in axis.terms}
        for node in ("", *nodes):
            assert axis.branches(node) == max(1, sum(node + digit in nodes for digit in DIGITS))


def test_each_scheme_takes_its_part_of_a_row():
    row = {"irma_code": "1121-127-700-500", "05_class": "51"}
    names = ("technical", "directional", "anatomical", "biological", "irma")
    assert [Scheme(name=name).label(row) for name in names] == ["1121", "127", "700", "500", row["irma_code"]]
    assert Scheme(name="irma2005", column="05_class").label(row) == "51"
    assert Scheme(name="irma2006", column="06_class").label(row) is None


def test_terms_spell_a_code_out():
    assert Terms().describe("1123-110-500-000").endswith("(PA); chest; unspecified")
    assert Terms().brief("1123-127-500-000") == "chest; anteroposterior, supine"
    assert Terms().brief("any label", axes=()) == ""


def test_the_official_tables_misspellings_are_corrected(tmp_path):
    code, table = "1121-120-922-700", tmp_path / "code.txt"
    table.write_text("".join(f"*** {axis.name} ***\n[922] right unkle joint\n" for axis in AXES))
    assert Terms().describe(code).endswith("right ankle joint; musculoskeletal system")
    assert Terms().brief("810", AXES[2:3]) == "sacral bone"
    assert Terms(table).along(AXES[2], "922")[-1] == "right ankle joint"


@pytest.mark.parametrize(
    ("text", "positions"),
    [
        ("chest", [0, 1, 2]),
        (" Chest ;PA", [2]),
        ("chest; anteroposterior", [0]),
        ("chest; anteroposterior, supine", [1]),
        ("right ankle joint", [3]),
        ("RIGHT UNKLE JOINT", [3]),
        ("leg", [3]),
        ("right", []),
        (" ; ", []),
    ],
)
def test_terms_find_the_labels_that_have_them(text, positions):
    labels = ["1123-120-500-000", "1123-127-500-000", "1123-110-500-000", "1121-210-922-700"]
    assert Terms().matching(text, labels) == [labels[at] for at in positions]


def test_a_code_table_gives_the_terms_that_the_package_lacks(tmp_path):
    table = tmp_path / "code.txt"
    table.write_text("".join(f"***** {axis.name} *****\r\n[3] third\r\n" for axis in AXES))
    assert Terms().along(AXES[0], "3000") == ["[3]"]
    assert Terms(table).along(AXES[0], "3000") == ["third"]
    table.write_text("image;code\n")
    with pytest.raises(IrmanetError, match="not the IRMA code table"):
        Terms(table)


def test_the_code_and_the_help_load_no_torch():
    program = (
        "import sys, irmanet.irma, irmanet.cli.train, irmanet.cli.score; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
