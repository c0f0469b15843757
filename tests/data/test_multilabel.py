from pathlib import Path

import pytest
from pydantic import ValidationError

from irmanet.core.files import write_csv
from irmanet.data.dataset import DataSet
from irmanet.data.label_table import read_label_table
from irmanet.data.records import Record
from irmanet.errors import IrmanetError
from irmanet.irma import LabelSet, Scheme
from irmanet.launch.hydra.composing import compose_launch
from irmanet.launch.hydra.data_overrides import data_at

MULTI_HOT = Scheme(name="multilabel", columns=("Pleural Effusion", "Edema"))
COLUMN = Scheme(name="column", column="target")


def listing(separator):
    return Scheme(name="multilabel", column="target", separator=separator)


def cells(*values, column="target"):
    return DataSet([Record(str(at), f"line {at}", Path(), {column: cell}) for at, cell in enumerate(values)])


@pytest.mark.parametrize(
    ("effusion", "edema", "label", "unknown"),
    [
        ("1.0", "Yes", "Edema|Pleural Effusion", []),
        ("0", "FALSE", "", []),
        ("0,00", "1.0E+00", "Edema", []),
        ("-1.0", "1", "Edema", ["Pleural Effusion"]),
        ("0.0", None, "", ["Edema"]),
    ],
)
def test_multi_hot_cells_are_positive_negative_or_unknown(effusion, edema, label, unknown):
    row = {"pleural_effusion": effusion} | ({"edema": edema} if edema else {})
    assert MULTI_HOT.label(row) == label
    assert MULTI_HOT.label_set(row) == LabelSet(frozenset(filter(None, label.split("|"))), frozenset(unknown))


def test_a_row_of_which_nothing_is_known_is_not_labelled():
    assert MULTI_HOT.label({"edema": "-1"}) is None
    assert listing(" ").label({}) is None


@pytest.mark.parametrize(
    ("cell", "separator", "label"),
    [
        ("20  13", " ", "13|20"),
        ("Nodule|Mass", "|", "Mass|Nodule"),
        ("b c, a", ",", "a|b c"),
        ("['b, c', ' a']", "|", "a|b, c"),
        ("[2, 1]", "|", "1|2"),
        ("[]", ",", ""),
    ],
)
def test_a_cell_lists_labels(cell, separator, label):
    assert listing(separator).label({"target": cell}) == label


def test_an_image_has_the_labels_of_all_its_rows(tmp_path):
    (tmp_path / "boxes.csv").write_text("image,target\na.png,Nodule\na.png,Mass\nb.png,Mass\n")
    dataset = DataSet(read_label_table(tmp_path / "boxes.csv"))
    dataset.require_learnable_labels(listing("|"))
    assert dataset.labels(listing("|")) == ["Mass|Nodule", "Mass"]
    with pytest.raises(IrmanetError, match="or give scheme=multilabel"):
        dataset.require_learnable_labels(COLUMN)


@pytest.mark.parametrize(
    ("values", "separator"),
    [
        (["13", "20", "13 20"], " "),
        (["Mass", "Mass|Nodule"], "|"),
        (["No Finding", "Mass|Nodule", "Nodule|Mass"], "|"),
        (["a", "b", "a, b"], ","),
    ],
)
def test_lists_are_not_taken_for_classes_unasked(values, separator):
    with pytest.raises(IrmanetError, match=f"scheme.separator='[{separator}]'.*whole_cells=true"):
        cells(*values).require_learnable_labels(COLUMN)
    cells(*values).require_learnable_labels(COLUMN.model_copy(update={"whole_cells": True}))
    cells(*values).require_learnable_labels(listing(separator))


def test_classes_of_several_words_are_no_lists():
    dataset = cells("hand", "left hand", "hand, left", "1", "1,5")
    dataset.require_learnable_labels(COLUMN)
    assert len(set(dataset.labels(COLUMN))) == 5


@pytest.mark.parametrize(
    ("dataset", "scheme", "message"),
    [
        (cells("13", "20", "13 20"), listing("|"), "scheme.separator=' '"),
        (cells("Mass", "mass|Nodule"), listing("|"), "line 1: 'mass'.*Spell them alike"),
        (cells("1", "2"), Scheme(name="multilabel", columns=("target",)), "line 1: '2'.*neither"),
        (cells("1", "0", column="edema"), MULTI_HOT, "column 'pleural_effusion'"),
    ],
)
def test_unclear_labels_are_refused(dataset, scheme, message):
    with pytest.raises(IrmanetError, match=message):
        dataset.require_learnable_labels(scheme)


def table_of(tmp_path, values):
    write_csv(
        tmp_path / "t.csv", ("image", "target"), ((f"{at}.png", cell) for at, cell in enumerate(values))
    )
    return DataSet(read_label_table(tmp_path / "t.csv"))


TICKS = Scheme(name="multilabel", columns=("target",))


@pytest.mark.parametrize(
    ("values", "scheme"),
    [
        (["1", "", "x", ""], TICKS),
        (["1", "NA", "?"], TICKS),
        (["✓"] * 5 + ["0"] + [""] * 50, TICKS),
        (["1"] * 20 + ["0", ""], TICKS),
        (["cast", "", "cast|screw"], listing("|")),
    ],
)
def test_empty_cells_are_asked_about_where_the_table_never_says_no(tmp_path, values, scheme):
    with pytest.raises(IrmanetError, match=r"'target' \(\d+\).*scheme.empty=negative.*scheme.empty=unknown"):
        table_of(tmp_path, values).require_learnable_labels(scheme)


@pytest.mark.parametrize(("scheme", "label"), [(TICKS, "x"), (listing("|"), "target")])
@pytest.mark.parametrize(("empty", "meaning"), [("negative", ""), ("unknown", None)])
def test_empty_cells_mean_what_the_user_says(tmp_path, scheme, label, empty, meaning):
    dataset, scheme = table_of(tmp_path, [label, ""]), scheme.model_copy(update={"empty": empty})
    dataset.require_learnable_labels(scheme)
    assert dataset.labels(scheme) == ["target", meaning]
    assert Scheme(**scheme.model_dump()) == scheme


@pytest.mark.parametrize(
    ("values", "scheme"),
    [(["1", "0", ""], TICKS), (["a", "[]", ""], listing("|")), (["a", "No Finding", ""], listing("|"))],
)
def test_empty_cells_are_unknown_beside_another_way_to_say_no(tmp_path, values, scheme):
    dataset = table_of(tmp_path, values)
    dataset.require_learnable_labels(scheme)
    assert dataset.labels(scheme)[-1] is None


def test_a_models_columns_stay_when_only_empty_is_given():
    scheme = data_at(Path("t.csv"), ["scheme.empty=negative"], MULTI_HOT)[1]
    assert scheme == MULTI_HOT.model_copy(update={"empty": "negative"})


def test_choices_in_json_are_the_labels(tmp_path):
    values = ["Fuß", '{"choices": ["Fu\\u00df", "Cast, old"]}', '{"choices": []}', '["Fu\\u00df"]']
    dataset = table_of(tmp_path, values)
    dataset.require_learnable_labels(listing("|"))
    assert dataset.labels(listing("|")) == ["Fuß", "Cast, old|Fuß", "", "Fuß"]
    with pytest.raises(IrmanetError, match="or give scheme=multilabel"):
        dataset.require_learnable_labels(COLUMN)


@pytest.mark.parametrize(
    "cell",
    ['[{"x": 3, "labels": ["a"]}]', "{'a': 1}", "{a,b}", "[0, 1, 0]", 'c("a", "b")', "('a', 'b')", '[["a"]]'],
)
@pytest.mark.parametrize("scheme", [COLUMN, listing("|")])
def test_other_json_never_becomes_a_label(tmp_path, cell, scheme):
    with pytest.raises(IrmanetError, match=r"line 3: .* holds JSON"):
        table_of(tmp_path, ["a", cell]).require_learnable_labels(scheme)


def test_a_scheme_is_stored_with_only_the_keys_that_it_reads():
    assert COLUMN.model_dump_json() == '{"name":"column","column":"target"}'
    assert all(Scheme(**scheme.model_dump()) == scheme for scheme in (MULTI_HOT, listing(" ")))
    with pytest.raises(ValidationError, match="either"):
        Scheme(name="multilabel", column="a", columns=("b",))


@pytest.mark.parametrize(
    ("overrides", "scheme"),
    [
        (["scheme.columns=[Pleural Effusion,Edema]"], MULTI_HOT),
        *((["scheme.column=Target", f"scheme.separator={mark}"], listing(mark)) for mark in " |,"),
    ],
)
def test_a_separator_needs_no_quotes_beyond_the_shells(overrides, scheme):
    (job,) = compose_launch(["scheme=multilabel", *overrides], multirun=False).jobs
    assert job.config.scheme == scheme
