"""The logic of grades, numbers, operating points and groups, on synthetic values."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn import metrics as sk

from irmanet.core.files import read_csv, write_csv
from irmanet.data.dataset import DataSet
from irmanet.data.groups import group_truths, with_groups
from irmanet.data.records import Record
from irmanet.data.sources import TableSource
from irmanet.data.splits import SplitSettings, make_splits
from irmanet.errors import IrmanetError
from irmanet.evaluation.intervals import share_interval
from irmanet.evaluation.ordered import agreements
from irmanet.irma import LabelSet, Scheme
from irmanet.irma.error import Decoder
from irmanet.irma.numbers import bin_centres, nearest, number_in
from irmanet.models.annotator.pooling import Pool
from irmanet.models.annotator.prediction_interval import PredictionInterval
from irmanet.models.annotator.thresholds import Thresholds, operating_point
from irmanet.models.inference import Outputs

GRADES, NUMBERS, CLASSES = (Scheme(name=name, column="x") for name in ("ordinal", "regression", "column"))
NAMED = Scheme(name="ordinal", column="x", order=("none", "mild", "severe"))


def records(cells, column="x", groups=None):
    return [
        Record(f"i{at}", f"line {at}", Path(f"{at}.png"), {column: str(cell)}, content=str(at), group=group)
        for at, (cell, group) in enumerate(zip(cells, groups or [None] * len(cells), strict=True))
    ]


@pytest.mark.parametrize("seed", range(5))
def test_each_metric_and_each_of_its_jackknife_values_is_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    patients, scale = rng.permutation(np.arange(40) % 8), [0, 0.5, 1, 2, 10]
    true, said = rng.integers(4, size=40), rng.choice([0, 1, 3, 4], 40)
    numbers = 1e6 + rng.normal(size=(2, 40))
    grades = np.take(scale, [true, said])
    expected = {
        (GRADES, "kappa"): lambda at: sk.cohen_kappa_score(
            true[at], said[at], labels=range(5), weights="quadratic"
        ),
        (GRADES, "mae"): lambda at: sk.mean_absolute_error(*grades[:, at]),
        (NUMBERS, "mae"): lambda at: sk.mean_absolute_error(*numbers[:, at]),
        (NUMBERS, "rmse"): lambda at: sk.root_mean_squared_error(*numbers[:, at]),
        (NUMBERS, "r2"): lambda at: sk.r2_score(*numbers[:, at]),
    }
    for (scheme, name), metric in expected.items():
        labels = (numbers if scheme.is_regression else grades).astype(str)
        found = agreements(scheme, *labels, map(str, scale), patients)[name]
        assert found.value == pytest.approx(metric(patients >= 0))
        assert found.without == pytest.approx([metric(patients != patient) for patient in range(8)])


def test_kappa_and_r2_are_left_out_where_all_labels_are_equal():
    assert [*agreements(GRADES, ["2", "2"], ["2", "2"])] == ["mae"]
    assert "r2" not in agreements(NUMBERS, ["2", "2"], ["1", "3"])


def test_the_intervals_of_kappa_and_mae_hold_the_true_value_95_times_in_100():
    rng = np.random.default_rng(0)

    def drawn(count):
        true = rng.integers(5, size=count)
        return agreements(
            GRADES, true.astype(str), (true + rng.integers(-1, 2, count)).clip(0, 4).astype(str)
        )

    truth, samples = drawn(50_000), [drawn(60) for _ in range(1000)]
    for name in ("kappa", "mae"):
        held = [(one := sample[name].interval()).low <= truth[name].value <= one.high for sample in samples]
        assert 0.92 <= np.mean(held) <= 0.98


@pytest.mark.parametrize("sureness", [0.3, 1, 4])
@pytest.mark.parametrize(("held_out", "repeats"), [(20, 300), (1000, 1)])
def test_prediction_intervals_hold_90_in_100_however_sure_the_model_is(sureness, held_out, repeats):
    rng, centres = np.random.default_rng(0), np.linspace(0, 100, 32)

    def images(count):
        means, noises = rng.uniform(10, 90, count), rng.uniform(2, 12, count)
        logits = -0.5 * (sureness * (centres - means[:, None]) / noises[:, None]) ** 2
        return softmax(logits, axis=1), means + noises * rng.standard_t(4, count)

    held = []
    for _ in range(repeats):
        probabilities, truths = images(held_out)
        interval = PredictionInterval.uncalibrated(centres).calibrated(probabilities, centres, truths)
        probabilities, truths = images(6000 // repeats)
        _, lows, highs = interval.numbers(probabilities, centres)
        held += [*((lows <= truths) & (truths <= highs))]
    assert 0.87 <= np.mean(held) <= 0.93


@pytest.mark.parametrize("kind", ["sensitivity", "specificity"])
def test_a_threshold_for_90_percent_gives_that_on_new_images(kind):
    rng, shares, inside = np.random.default_rng(0), [], []
    for _ in range(200):
        truth = rng.random(1200) < 0.4
        probabilities = expit(2 * truth + rng.normal(size=1200)).astype(np.float32)
        threshold = operating_point(f"{kind}:0.9", probabilities[:1000], truth[:1000])
        right = ((probabilities.astype(float) > threshold) == truth)[1000:][
            truth[1000:] == (kind == "sensitivity")
        ]
        shares.append(right.mean())
        inside.append((one := share_interval(right)).low <= 0.9 <= one.high)
    assert np.mean(shares) == pytest.approx(0.9, abs=0.01)
    assert np.mean(inside) > 0.88


@pytest.mark.parametrize("seed", range(5))
def test_youdens_threshold_is_the_best_point_of_the_roc_curve(seed):
    rng = np.random.default_rng(seed)
    truth = rng.random(60) < 0.3
    probabilities = expit(truth + rng.normal(size=60)).round(1)
    false_rate, sensitivity, _ = sk.roc_curve(truth, probabilities)
    given = probabilities > operating_point("youden", probabilities, truth)
    assert given[truth].mean() - given[~truth].mean() == pytest.approx((sensitivity - false_rate).max())


def test_each_label_gets_its_own_point_and_one_without_positives_keeps_its_threshold():
    probabilities = np.array([[0.1, 0.1, 0.1], [0.2, 0.7, 0.2], [0.4, 0.9, 0.3], [0.0, 0.8, 0.9]])
    targets = np.array([[0, 0, 0], [0, 0, 0], [1, 1, 0], [-1, -1, -1]])
    moved = Thresholds(values=(0.5,) * 3, at_least_one=True).at_operating_points(
        "youden", probabilities, targets
    )
    assert (moved.values, moved.at_least_one) == (pytest.approx((0.3, 0.8, 0.5)), False)


@pytest.mark.parametrize("rule", ["0", "1", "90", "sensitivity", "sensitivity:90", "recall:0.9", "0.0"])
def test_a_threshold_that_is_no_rule_is_refused(rule):
    with pytest.raises(ValueError, match="say youden"):
        Scheme(name="column", threshold=rule)


def test_the_least_error_grade_is_the_median_in_the_schemes_order():
    probabilities = np.array([[0.2, 0.45, 0.35]])
    classes = ["mild", "none", "severe"]
    assert Decoder(NAMED, classes, "most_likely")(probabilities)[0] == ["none"]
    assert Decoder(NAMED, classes, "least_error")(probabilities)[0] == ["mild"]
    assert GRADES.in_order(["10", "-1", "2"]) == ["-1", "2", "10"]


@pytest.mark.parametrize(
    ("cell", "label"),
    [
        ("34,5", "34.5"),
        ("34.50", "34.5"),
        ("\N{MINUS SIGN}2", "-2"),
        ("1E+02", "100"),
        ("018M", "1.5"),
        ("-0", "0"),
    ],
)
def test_a_number_is_the_same_however_it_is_written(cell, label):
    assert NUMBERS.label({"x": cell}) == label
    assert [number_in(text) for text in ("nan", "inf", "1_0", "3 cm", "")] == [None] * 5


def test_a_negative_number_is_written_as_a_number_and_a_formula_as_text(tmp_path):
    cells = ["-1.5", "-2", "-1+1", "-007", "=1"]
    write_csv(tmp_path / "a.csv", ["x"], zip(cells))
    assert (tmp_path / "a.csv").read_text().split()[1:] == ["-1.5", "-2", "'-1+1", "'-007", "'=1"]
    assert [row["x"] for row in read_csv(tmp_path / "a.csv")] == cells


@pytest.mark.parametrize("seed", range(5))
def test_bins_are_few_and_each_number_goes_to_the_nearest(seed):
    rng = np.random.default_rng(seed)
    numbers = np.r_[rng.lognormal(size=400) * (rng.random(400) < 0.2 * seed), 1e9]
    centres = rng.permutation(bin_centres(numbers, 16))
    assert 2 <= len(centres) <= 16
    assert (nearest(centres, numbers) == abs(numbers[:, None] - centres).argmin(1)).all()


@pytest.mark.parametrize(
    ("scheme", "cells", "message"),
    [
        (GRADES, ["none", "mild"], "scheme.order="),
        (NAMED, ["None", "moderate"], "'moderate' in the column 'x' is not in scheme.order"),
        (NUMBERS, ["3", ">89"], "line 1: '>89'"),
        (NUMBERS, ["950", "1,200"], "thousands or decimals"),
        (GRADES, range(200), "Give scheme=regression"),
        (CLASSES, [*range(20, 46)] * 5, "looks like a measurement"),
        (CLASSES, [*np.arange(0, 6, 0.5)] * 100, "scheme.whole_cells=true"),
        (Scheme(name="column", column="patient_age"), [*range(18)] * 100, "looks like a measurement"),
    ],
)
def test_labels_that_do_not_fit_the_scheme_are_refused(scheme, cells, message):
    with pytest.raises(IrmanetError, match=message):
        DataSet(records(cells, scheme.column)).require_learnable_labels(scheme)


def test_numbered_classes_and_respelt_grades_are_accepted():
    whole = CLASSES.model_copy(update={"whole_cells": True})
    for scheme, cells, count in (
        (CLASSES, range(22), 22),
        (whole, range(20, 46), 26),
        (NAMED, ["MILD", "mild"], 1),
    ):
        (dataset := DataSet(records(cells))).require_learnable_labels(scheme)
        assert len(set(dataset.labels(scheme))) == count


def test_a_split_of_different_numbers_is_balanced_and_keeps_groups_whole():
    numbers = np.random.default_rng(0).lognormal(size=200).repeat(2)
    settings = SplitSettings(validation=0.1, test=0.25, folds=1, refit=False, seed=0)
    (split,) = make_splits(records(numbers, groups=[f"s{at // 2}" for at in range(400)]), settings, NUMBERS)
    assert 90 <= len(split.test) <= 110
    assert np.mean(numbers[split.test] > np.median(numbers)) == pytest.approx(0.5, abs=0.05)
    assert not {*split.test // 2} & {*split.train // 2}


def test_a_group_has_a_finding_if_any_image_has_and_other_labels_must_agree():
    images = records(["0", "1", "0", ""], groups=["a", "a", "b", "b"])
    truths = [CLASSES.label_set(image.labels) for image in images]
    assert {name: truth.joined for name, truth in group_truths(images, truths, CLASSES, "1").items()} == {
        "a": "1",
        "b": "0",
    }
    with pytest.raises(IrmanetError, match="i0 has '0' and i1 has '1'"):
        group_truths(images, truths, GRADES, None)
    sets = [LabelSet(frozenset("x"), frozenset("y")), LabelSet(frozenset(), frozenset("x"))]
    assert group_truths(images[:2], sets, Scheme(name="multilabel"), None) == {"a": sets[0]}


@pytest.mark.parametrize(
    ("scheme", "positive", "expected"),
    [(CLASSES, "b", [0.3, 0.7]), (CLASSES, None, [0.6, 0.4]), (Scheme(name="multilabel"), None, [0.9, 0.7])],
)
def test_a_groups_finding_has_its_highest_probability_and_other_classes_their_mean(
    scheme, positive, expected
):
    pool, outputs = (
        Pool.empty(2),
        Outputs(torch.empty(2, 0), torch.tensor([[0.9, 0.1], [0.3, 0.7]]), torch.arange(2.0)),
    )
    pool.add(outputs, 1)
    pool.add(outputs, 0)
    pooled = pool.outputs(scheme, ["a", "b"], positive)
    assert (pooled.probabilities[0].tolist(), pooled.novelties.item()) == (pytest.approx(expected), 1)


def test_an_image_without_a_group_is_refused():
    with pytest.raises(IrmanetError, match="1 images are in no group, such as i1"):
        with_groups(records("ab", groups=["s", None]), "study")
    with pytest.raises(IrmanetError, match="no image has such a value"):
        with_groups(records("ab"), "stuyd")


def test_a_group_of_two_patients_is_refused():
    first_visits = records("ab", groups=["1", "1"])
    images = [replace(image, patient=f"p{at}") for at, image in enumerate(first_visits)]
    with pytest.raises(IrmanetError, match="i0 and i1 are in one group, but of two patients"):
        with_groups(images, "visit")
    cases = [replace(image, case=image.patient) for image in images]  # A patient may have several cases.
    assert with_groups(cases, "subject") == cases


def test_a_group_keeps_the_name_that_its_table_gives_it(tmp_path):
    rows = [("a.png", "00AB1"), ("b.png", "ab1"), ("c.png", "007")]
    write_csv(tmp_path / "labels.csv", ("image", "exam"), rows)
    source = TableSource(name="table", file=tmp_path / "labels.csv", patient="none", group="exam")
    assert [image.group for image in source.listed(with_images=False)] == ["00AB1", "00AB1", "007"]
