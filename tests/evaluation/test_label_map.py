from pathlib import Path

import pytest

from irmanet.data.records import Record
from irmanet.errors import IrmanetError
from irmanet.evaluation.estimates import require_subgroups
from irmanet.evaluation.label_map import LabelMap, read_rules
from irmanet.irma import LabelSet, Scheme

LISTS = Scheme(name="multilabel", column="findings")
CLASSES = ["Effusion", "Lung Opacity", "Support Devices"]


def records(*rows, **fields):
    return [Record(str(at), "", Path(), row, **fields) for at, row in enumerate(rows)]


def labels(positive, unknown=()):
    return LabelSet(frozenset(positive), frozenset(unknown))


def test_columns_are_joined_and_a_label_that_the_data_lacks_is_unknown():
    data = Scheme(name="multilabel", columns=["mass", "nodule", "effusion"])
    rules = read_rules(["mass=lung_opacity", "nodule=Lung Opacity"], None)
    cells = (("1", "-1", "0"), ("0", "-1", "1"), ("0", "0", "0"), ("0", "-1", "-1"))
    rows = records(*(dict(zip(data.columns, row, strict=True)) for row in cells))
    assert LabelMap(data, LISTS, CLASSES, rules).truths(rows) == [
        labels(["Lung Opacity"], ["Support Devices"]),
        labels(["Effusion"], ["Lung Opacity", "Support Devices"]),
        labels([], ["Support Devices"]),
        None,
    ]


def test_a_list_denies_the_labels_that_it_does_not_name_unless_they_are_left_out():
    rules = read_rules(["No Finding=", "Support Devices="], None)
    rows = records({"findings": "effusion|Hernia"}, {"findings": "No Finding"}, {})
    assert LabelMap(LISTS, LISTS, CLASSES, rules).truths(rows) == [
        labels(["Effusion", "Hernia"], ["Support Devices"]),
        labels([], ["Support Devices"]),
        None,
    ]


def test_a_model_of_one_class_skips_the_images_with_several():
    rows = records({"findings": "1"}, {"findings": "1|2"}, {"findings": "1|3"})
    label_map = LabelMap(LISTS, Scheme(name="column", column="part"), ["01", "02"], read_rules(["3=1"], None))
    assert label_map.truths(rows) == [
        labels(["01"]),
        "it has 2 labels, and the model gives one",
        labels(["01"]),
    ]


def test_a_model_of_codes_needs_every_word_mapped():
    words, model = Scheme(name="column", column="part"), Scheme(name="anatomical")
    rows, rules = records({"part": "hand"}, {"part": "knee"}), read_rules(["hand=411"], None)
    with pytest.raises(IrmanetError, match="does not know knee"):
        LabelMap(words, model, ["411", "500"], rules).truths(rows)


def test_a_column_that_identifies_patients_is_refused_whatever_its_name():
    rows = [row for at in range(8) for row in records({"bed": str(at), "site": "A"}, patient=str(at)) * 2]
    require_subgroups(rows, "site")
    with pytest.raises(IrmanetError, match="identifies patients"):
        require_subgroups(rows, "bed")
