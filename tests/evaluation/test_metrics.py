from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score

from irmanet.evaluation.intervals import holm, mean_interval, paired_p_value, share_interval
from irmanet.evaluation.metrics import annotation_metrics, ranking_metrics
from irmanet.irma import Scheme


def test_balanced_accuracy_weighs_true_classes_equally():
    metrics = annotation_metrics(Scheme(name="column", column="part"), list("aaab"), list("aaac"))
    assert metrics == {"images": 4, "accuracy": 0.75, "balanced_accuracy": 0.5}


def test_an_axis_error_is_never_called_the_irma_error():
    metrics = annotation_metrics(Scheme(name="technical"), ["318a", "318a"], ["3187", "318a"])
    assert metrics["axis_error"] == pytest.approx(0.048931, abs=1e-6)
    assert metrics["axis_error_mean"] == metrics["axis_error"] / 2
    assert "irma_error" not in metrics


@given(st.lists(st.booleans(), min_size=10, max_size=30))
def test_precisions_follow_their_definitions(relevant):
    metrics = ranking_metrics(np.array([relevant]))
    assert metrics["precision_at_5"] == pytest.approx(sum(relevant[:5]) / 5)
    expected = average_precision_score(relevant, -np.arange(len(relevant))) if any(relevant) else 0
    assert metrics["map"] == pytest.approx(expected)


def test_the_interval_of_a_share_is_near_the_normal_one():
    estimate = mean_interval(np.repeat([1.0, 0.0], [160, 40]))
    margin = 1.96 * (0.8 * 0.2 / 200) ** 0.5
    assert (estimate.low, estimate.mean, estimate.high) == pytest.approx(
        (0.8 - margin, 0.8, 0.8 + margin), abs=0.01
    )


@given(st.integers(0, 50), st.integers(0, 50))
def test_the_interval_of_an_accuracy_is_wilsons(right, wrong):
    estimate = share_interval(np.repeat([1.0, 0.0], [right + 1, wrong]))
    expected = binomtest(right + 1, right + 1 + wrong).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(expected)


def test_a_perfect_score_on_twenty_images_is_no_certainty():
    assert astuple(share_interval(np.ones(20))) == pytest.approx((1, 0.839, 1), abs=1e-3)
    assert astuple(mean_interval(np.zeros(20))) == pytest.approx((0, 0, 0.168), abs=1e-3)
    assert astuple(mean_interval(np.zeros(20), least=-1)) == pytest.approx((0, -0.168, 0.168), abs=1e-3)


@pytest.mark.parametrize(("wins", "losses"), [(12, 3), (5, 5), (2, 9), (1, 0)])
def test_the_paired_test_is_mcnemars_on_right_and_wrong(wins, losses):
    differences = np.repeat([1.0, -1.0, 0.0], [wins, losses, 100])
    assert paired_p_value(differences) == pytest.approx(binomtest(wins, wins + losses).pvalue, abs=0.01)


def test_identical_models_do_not_differ():
    assert paired_p_value(np.zeros(50)) == 1


def test_holm_scales_each_p_by_the_tests_that_remain():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])
    assert holm([]) == []
