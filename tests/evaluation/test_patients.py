"""Intervals and tests on synthetic patients, whose images are alike in their labels and in their errors."""

from collections import Counter

import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics as sk

from irmanet.evaluation.answers import Answers, Probabilities
from irmanet.evaluation.intervals import share_interval
from irmanet.evaluation.statistics import statistics_of
from irmanet.irma import LabelSet

SETS = [frozenset([name]) for name in "abc"]


def draw(chance, patients, classes=2, models=1):
    """Each image's class and patient, and the probabilities of equally good models."""
    groups = np.repeat(np.arange(patients), chance.integers(1, 8, patients))
    true = chance.choice(classes, patients, p=[[0.7, 0.3], [0.5, 0.3, 0.2]][classes - 2])[groups]
    noise = 0.85 * chance.normal(size=(models, patients, classes))[:, groups]
    logits = 1.4 * np.eye(classes)[true] + noise + 0.5 * chance.normal(size=noise.shape)
    return true, groups, *expit(logits - logits.mean(2, keepdims=True))


def statistics(true, values, groups):
    probabilities = Probabilities("abc"[: values.shape[1]])
    probabilities.append(values)
    answers = Answers(
        [LabelSet(SETS[at]) for at in true], [SETS[at] for at in values.argmax(1)], probabilities
    )
    return statistics_of(answers, groups)


def by_scikit_learn(true, values):
    said, hot = values.argmax(1), np.eye(values.shape[1])[true]
    return {
        "accuracy": sk.accuracy_score(true, said),
        "auroc": sk.roc_auc_score(hot, values),
        "average_precision": sk.average_precision_score(hot, values),
        "f1": sk.f1_score(true, said, average="macro"),
        "sensitivity": sk.recall_score(true, said, average="macro"),
    }


def coverages(patients, classes, trials, by_patient=True):
    chance, covered = np.random.default_rng(0), Counter()
    true, _, values = draw(chance, 40_000, classes)
    truths = by_scikit_learn(true, values)
    for _ in range(trials):
        true, groups, values = draw(chance, patients, classes)
        found = statistics(true, values, groups if by_patient else None)
        intervals = {name: found[name].interval() for name in truths}
        covered.update({name: int(i.low <= truths[name] <= i.high) for name, i in intervals.items()})
    return {name: count / trials for name, count in covered.items()}


def test_intervals_over_patients_cover_the_truth_95_times_in_100():
    covered = coverages(patients=60, classes=2, trials=500)
    assert covered == pytest.approx(dict.fromkeys(covered, 0.95), abs=0.03)
    assert max(coverages(patients=60, classes=2, trials=60, by_patient=False).values()) < 0.9


def test_equally_good_models_seldom_differ_by_patient_and_often_by_image():
    chance, alarms = np.random.default_rng(0), Counter()
    for _ in range(100):
        true, groups, *models = draw(chance, 50, models=2)
        for units, patients in (("patients", groups), ("images", None)):
            first, second = (statistics(true, values, patients)["auroc"] for values in models)
            alarms[units] += first.change_from(second)[1] < 0.05
    assert alarms["patients"] <= 9 < 20 <= alarms["images"]


def test_a_patients_images_are_flipped_together():
    true, groups = np.arange(40) // 20, np.arange(40) // 4
    right = np.eye(2)[true]
    wrong_for_two = np.where((groups < 2)[:, None], 1 - right, right)
    for patients, p in ((groups, 0.5), (None, 2 / 2**8)):
        better, worse = (statistics(true, values, patients)["accuracy"] for values in (right, wrong_for_two))
        assert better.change_from(worse)[1] == pytest.approx(p)


def test_leaving_a_patient_out_gives_what_scikit_learn_gives_without_them():
    true, groups, values = draw(np.random.default_rng(1), 25, classes=3)
    values = values.round(2)  # With ties.
    found, whole = statistics(true, values, groups), by_scikit_learn(true, values)
    without = [by_scikit_learn(true[groups != g], values[groups != g]) for g in range(25)]
    assert {name: found[name].value for name in whole} == pytest.approx(whole)
    for name, tolerance in (("f1", 1e-9), ("sensitivity", 1e-9), ("auroc", 0.15), ("average_precision", 0.3)):
        expected = np.array([metrics[name] for metrics in without])
        assert np.std(found[name].without - expected) <= tolerance * expected.std()


def test_a_perfect_score_is_as_uncertain_as_its_patients_are_few():
    true, groups = np.arange(200) // 100, np.arange(200) // 10
    found = statistics(true, np.eye(2)[true], groups)
    for name in ("accuracy", "auroc", "f1"):
        assert found[name].interval().low == pytest.approx(share_interval(np.ones(20)).low)
    estimate, p = found["auroc"].change_from(found["auroc"])
    assert (estimate.low < 0 < estimate.high, p) == (True, 1)
