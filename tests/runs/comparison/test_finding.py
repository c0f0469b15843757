"""With two classes, the figures are the finding's wherever they are shown."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score, recall_score, roc_auc_score

from irmanet.core.files import read_csv
from irmanet.data.records import Record
from irmanet.errors import IrmanetError
from irmanet.evaluation.answers import Probabilities
from irmanet.evaluation.estimates import estimates
from irmanet.evaluation.metrics import as_macro_means, require_positive_class
from irmanet.evaluation.reporting import write_predictions, write_tables
from irmanet.evaluation.scores import ScoredImage, Scores
from irmanet.irma import Scheme, Terms
from irmanet.irma.schemes import positive_class
from irmanet.runs.comparison import report
from irmanet.runs.comparison.layout import compare
from irmanet.runs.comparison.measures import MEASURES
from irmanet.runs.comparison.results import RunResult
from irmanet.runs.comparison.tables import Section

WORDS = ("fracture", "normal")


def scheme_of(positive=None):
    return Scheme(name="column", column="state", positive=positive)


def scores_of(classes, positive, seed=0, images=90, prevalence=0.25):
    """The first class is the rarer one, and is often missed."""
    chance = np.random.default_rng(seed)
    true = np.random.default_rng(0).random(images) < prevalence
    first = 1 / (1 + np.exp(1.5 - true - chance.normal(size=images)))
    probabilities = Probabilities(sorted(classes))
    probabilities.append(np.c_[first, 1 - first][:, np.argsort(classes)])
    rows = [
        ScoredImage(
            Record(f"{at:03}", "", None, {}), classes[not is_first], classes[int(p <= 0.5)], 0.7, None
        )
        for at, (is_first, p) in enumerate(zip(true, first, strict=True))
    ]
    return Scores.of(scheme_of(), rows, probabilities, positive=positive)


def expected(scores, label):
    true, said = ([getattr(i, side) == label for i in scores.images] for side in ("truth", "prediction"))
    probabilities = scores.probabilities.column(scores.probabilities.classes.index(label))
    return {
        "sensitivity": recall_score(true, said),
        "specificity": recall_score(true, said, pos_label=False),
        "f1": f1_score(true, said),
        "auroc": roc_auc_score(true, probabilities),
        "average_precision": average_precision_score(true, probabilities),
    }


@pytest.fixture
def result(tmp_path):
    """A run whose stored metrics are those of the finding ``stored``, or else macro means."""

    def make(model, classes=WORDS, stored=None, seed=0, **more):
        folder, scheme = tmp_path / f"{model}-{seed}", scheme_of(stored)
        test, val = scores_of(classes, stored, seed), scores_of(classes, stored, seed + 10)
        write_tables(folder, test, scheme, Terms())
        write_predictions(folder / "validation.csv", val, scheme)
        metrics = {f"test/{n}": v for n, v in test.metrics.items()} | {
            f"val/{n}": v for n, v in val.metrics.items()
        }
        factors = {"model": model, "scheme": "state"}
        return RunResult(
            folder, model, "FINISHED", factors, seed, scheme, metrics | more, "data", "aaaaaa", False
        )

    return make


def sections_of(*runs, measure="sensitivity", positive=None):
    return [Section(part) for part in compare(runs, MEASURES[measure], positive=positive)]


def cells_of(*runs, **options):
    [section] = sections_of(*runs, **options)
    return list(section.comparison.grids[0].cells.values())


@pytest.mark.parametrize(
    ("classes", "named", "finding"),
    [
        (["0", "1"], None, "1"),
        (["0.0", "1.0"], None, "1.0"),
        (["-1", "1"], None, "1"),
        (["No", "YES"], None, "YES"),
        (["False", "True"], None, "True"),
        (["hand", "leg"], None, None),
        (["1", "2"], None, None),
        (["1", "yes"], None, None),
        (["0", "1", "2"], None, None),
        (["0", "1"], 0, "0"),
        (["0.0", "1.0"], 0, "0.0"),
        (["false", "true"], False, "false"),
        (["Fracture", "normal"], "fracture", "Fracture"),
    ],
)
def test_the_finding_is_the_named_class_or_a_self_evident_one(classes, named, finding):
    assert positive_class(scheme_of(named), classes) == finding


@pytest.mark.parametrize(
    ("scheme", "classes", "reason"),
    [
        (scheme_of("broken"), WORDS, "'fracture' and 'normal'. Name one"),
        (scheme_of("a"), "abc", r"has 3 \(a, b, c\). Leave it out"),
        (Scheme(name="multilabel", columns=["a", "b"], positive="a"), "ab", "every label is a finding"),
    ],
)
def test_a_finding_that_is_not_one_of_two_classes_is_refused(scheme, classes, reason):
    with pytest.raises(IrmanetError, match=reason):
        require_positive_class(scheme, list(classes))


@given(st.integers(0, 1000), st.sampled_from(WORDS))
def test_the_metrics_are_scikit_learns_for_the_finding_and_keep_the_macro_means(seed, finding):
    scores, plain = scores_of(WORDS, finding, seed), scores_of(WORDS, None, seed)
    right = expected(scores, finding)
    assert {name: scores.metrics[name] for name in right} == pytest.approx(right)
    with_intervals = estimates(scores, scheme_of(finding))[0].metrics
    assert {name: with_intervals[name].mean for name in right} == pytest.approx(right)
    stored, macro = (
        {f"test/{name}": value for name, value in one.metrics.items()} for one in (scores, plain)
    )
    assert as_macro_means(stored) == macro


def test_a_test_without_the_finding_has_a_specificity_and_no_sensitivity():
    healthy = scores_of(WORDS, None, prevalence=0)
    images = [replace(image, prediction="normal") for image in healthy.images]
    metrics = Scores.of(scheme_of(), images, healthy.probabilities, positive="fracture").metrics
    assert (metrics["specificity"], "sensitivity" in metrics) == (1, False)


@pytest.mark.parametrize("measure", ["sensitivity", "specificity", "f1", "auroc", "average_precision"])
def test_a_run_that_stored_macro_means_is_reported_by_its_finding(result, measure):
    [cell] = cells_of(result("old", ("1", "0")), measure=measure)
    assert cell.estimate.mean == pytest.approx(expected(scores_of(("1", "0"), None), "1")[measure])
    on_validation = expected(scores_of(("1", "0"), None, 10), "1")[measure]
    assert cell.validation == (None if measure == "average_precision" else pytest.approx(on_validation))


def test_a_run_without_a_finding_takes_that_of_the_run_beside_it(result):
    old, new = cells_of(result("old"), result("new", stored="fracture"))
    assert (old.estimate, old.validation) == (new.estimate, pytest.approx(new.validation))
    assert new.estimate.mean == expected(scores_of(WORDS, None), "fracture")["sensitivity"]


@pytest.mark.parametrize("stored", [None, "normal"])
def test_the_reports_finding_overrides_the_runs(result, stored):
    [cell] = cells_of(result("a", stored=stored), positive="Fracture")
    right = [expected(scores_of(WORDS, None, seed), "fracture")["sensitivity"] for seed in (0, 10)]
    assert [cell.estimate.mean, cell.validation] == pytest.approx(right)


def test_macro_means_over_folds_are_never_shown_beside_a_findings_figure(result):
    folds = {f"cv_{of}/{side}/sensitivity": 0.5 for of in ("mean", "std") for side in ("val", "test")}
    run = result("old", **folds, **{"cv/chosen_fold": 1})
    assert "folds 50.0" in report.markdown(sections_of(run))
    [cell] = cells_of(run, positive="fracture")
    assert (cell.mean_of("cv_mean/test"), cell.validation) == (None, None)


def test_runs_with_opposite_findings_are_compared_only_once_one_is_chosen(result):
    runs = result("a", stored="fracture"), result("b", stored="normal")
    with pytest.raises(IrmanetError, match="Choose one with --positive"):
        sections_of(*runs)
    assert "Test macro means over classes" in report.markdown(sections_of(*runs, measure="accuracy"))


def test_a_reports_finding_that_is_no_class_is_refused(result):
    with pytest.raises(IrmanetError, match="'fracture' and 'normal'"):
        sections_of(result("a"), positive="broken")


@pytest.mark.parametrize(("positive", "whose"), [(None, "macro mean"), ("fracture", "finding: fracture")])
def test_a_report_says_whose_its_figures_are(result, tmp_path, positive, whose):
    sections = sections_of(result("a"), result("b", seed=1), positive=positive)
    text = report.markdown(sections)
    assert f"Test sensitivity in % ({whose})" in text
    assert re.search(rf"Change from model=a \({whose}\)", text)
    assert ("--positive LABEL" in text) == (positive is None)
    report.write_cells(tmp_path / "cells.csv", sections)
    assert {row["positive"] for row in read_csv(tmp_path / "cells.csv")} == {positive or ""}
