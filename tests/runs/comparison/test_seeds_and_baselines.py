import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from irmanet.evaluation.intervals import Estimate
from irmanet.runs.comparison.layout import compare
from irmanet.runs.comparison.measures import MEASURES
from tests.runs.comparison.test_report import result, text_of  # noqa: F401

# ruff: noqa: F811


def seeds_of(result, option, *rights):
    return [result(option, right, seed=seed) for seed, right in enumerate(rights)]


def change_of(*runs):
    [comparison] = compare(runs, MEASURES["accuracy"])
    [change] = comparison.grids[0].changes.values()
    return change


def test_a_change_that_the_seeds_do_not_bear_out_is_not_called_better(result):
    runs = [*seeds_of(result, "original", 60, 61, 62), *seeds_of(result, "clahe", 60, 62, 90)]
    change = change_of(*runs)
    assert change.p >= stats.ttest_ind([60, 62, 90], [60, 61, 62], equal_var=False).pvalue > 0.3
    assert change.estimate.low < 0 < change.estimate.high
    assert "better |" not in text_of(*runs)


def test_a_change_that_all_seeds_show_is_called_better(result):
    text = text_of(*seeds_of(result, "original", 60, 61, 62), *seeds_of(result, "clahe", 80, 82, 83))
    assert "better |" in text
    assert "also count the variation between seeds" in text


def test_a_single_run_is_taken_to_vary_as_the_other_sides_seeds_do(result):
    assert change_of(*seeds_of(result, "original", 50, 60, 70), result("clahe", 75)).p > 0.3


def test_seeds_that_agree_leave_the_test_of_the_images_as_it_is(result):
    repeated = change_of(*seeds_of(result, "original", 60, 60), *seeds_of(result, "clahe", 67, 67))
    assert repeated == change_of(result("original", 60), result("clahe", 67))


def test_a_verdict_on_single_runs_says_what_it_leaves_out(result):
    assert "luck of a training run is not counted" in text_of(result("original", 60), result("clahe", 80))


_SEEDS = st.lists(st.integers(30, 70), min_size=2, max_size=5, unique=True).map(
    lambda rights: np.divide(rights, 100)
)


@given(_SEEDS, _SEEDS, st.floats(0.001, 0.2))
def test_p_is_below_neither_test_alone_and_agrees_with_its_interval(first, second, margin):
    from irmanet.evaluation.intervals import with_seed_variation

    mean = float(first.mean() - second.mean())
    of_images = 2 * stats.norm.sf(abs(mean) / margin * stats.norm.isf(0.025))
    estimate = Estimate(mean, mean - margin, mean + margin)
    change, p = with_seed_variation(estimate, of_images, first.tolist(), second.tolist())
    assert p >= max(of_images, stats.ttest_ind(first, second, equal_var=False).pvalue) - 1e-9
    assert (p < 0.05) == (not change.low <= 0 <= change.high)


@pytest.mark.parametrize("status", ["KILLED", "FAILED", "RUNNING"])
def test_an_unfinished_first_run_leaves_the_others_tested(result, status):
    text = text_of(result("original", 0, status=status), result("clahe", 60), result("padded", 80))
    assert re.search(r"Change from input=clahe.*\| padded \| \+20.0 ", text, re.DOTALL)


def test_a_column_whose_baseline_is_unfinished_is_tested_against_its_first_finished_row(result):
    rights = {"original": 50, "clahe": 60, "padded": 80}
    runs = [result(option, right, scheme="anatomical") for option, right in rights.items()]
    runs += [result("original", 0, status="KILLED"), result("clahe", 60), result("padded", 70)]
    assert re.search(r"\| padded \| \+30.0 [^|]*\| \+10.0 [^|]*\(from clahe\) \|", text_of(*runs))


def test_an_unfinished_run_does_not_part_finished_ones_into_columns_of_their_own(result):
    def run(right, lr, size, status="FINISHED"):
        return result("padded", right, status=status, **{"recipe.lr": lr, "input.size": size})

    assert "| +20.0" in text_of(run(0, "0.1", "200", "KILLED"), run(40, "0.1", "100"), run(60, "0.2", "200"))
