from pathlib import Path

import pytest
from pydantic import ValidationError

from irmanet.config.composing import compose_launch
from irmanet.data.dataset import DataSet
from irmanet.data.records import Record
from irmanet.data.tables.label_table import read_label_table
from irmanet.errors import IrmanetError
from irmanet.irma import LabelSet, Scheme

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
