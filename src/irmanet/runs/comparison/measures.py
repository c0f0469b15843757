"""The measures that runs are compared by, and the one positive class that all compared runs get."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from irmanet.core.files import read_csv
from irmanet.errors import IrmanetError, first_few
from irmanet.evaluation.answers import read_answers
from irmanet.evaluation.metrics import MACRO_MEANS, OF_A_FINDING, as_macro_means, is_of_finding, match_error
from irmanet.evaluation.ordered import GRADE_METRICS, NUMBER_METRICS, agreements
from irmanet.evaluation.statistics import ImageMean, Statistic, renumbered, statistics_of
from irmanet.irma import Scheme
from irmanet.irma.error import error_name, image_error
from irmanet.irma.schemes import class_named, positive_class
from irmanet.runs.comparison.results import RunResult
from irmanet.runs.layout import File


@dataclass(frozen=True)
class Measure:
    """A test metric that runs can be compared by.

    Attributes:
        name: The metric's name, if that is the same under every scheme.
        of_matches: Whether it scores the nearest training image, and not the prediction.
    """

    title: str
    name: str | None = None
    is_error: bool = False
    of_matches: bool = False
    wildcards: bool = False
    in_percent: bool = False

    @property
    def is_unbounded(self) -> bool:
        """Whether it can lie outside 0 to 1, as the measures of grades and numbers can."""
        return self.name in (*GRADE_METRICS, *NUMBER_METRICS)

    @property
    def heading(self) -> str:
        return f"{self.title} in %" if self.in_percent else self.title

    def metric(self, scheme: Scheme) -> str:
        """Return the metric's name in ``metrics.json``, without the split's prefix."""
        return self.name or f"{error_name(scheme, self.wildcards)}_mean"

    def is_tested_in(self, run: RunResult) -> bool:
        return f"test/{self.metric(run.scheme)}" in run.metrics

    def statistic(self, run: RunResult) -> Statistic | None:
        """Return the run's test statistic, or None if the run lacks this measure."""
        if not self.is_tested_in(run):
            return None
        if self.name in OF_A_FINDING or (run.scheme.is_multilabel and not self.of_matches):
            return run.statistics[self.metric(run.scheme)]
        file, column = (File.MATCHES, "match") if self.of_matches else (File.PREDICTIONS, "prediction")
        rows = sorted(read_csv(run.tables / file), key=lambda row: row["image_id"])
        if self.name and self.is_unbounded:
            ids, truths, said = zip(
                *((r["image_id"], r["truth"], r[column]) for r in rows if r["truth"]), strict=True
            )
            return agreements(run.scheme, truths, said, run.classes, renumbered(run.groups(ids)))[self.name]
        if run.scheme.is_multilabel and not self.is_error:
            rows = [row for row in rows if row["right"]]
            values = [float(row["right"]) for row in rows]
        else:
            rows = [row for row in rows if row["truth"]]
            values = [self._value(run.scheme, row["truth"], row[column]) for row in rows]
        groups = renumbered(run.groups([row["image_id"] for row in rows]))
        return ImageMean(np.array(values), groups, is_share=not self.is_error)

    def _value(self, scheme: Scheme, truth: str, given: str) -> float:
        if not self.is_error:
            assert self.name in ("accuracy", "retrieval_accuracy"), f"{self.name} has no value for each image"
            return float(truth == scheme.without_wildcards(given))
        if self.of_matches:
            return match_error(truth, given)
        return image_error(scheme, truth, given)


MEASURES = {
    "accuracy": Measure("accuracy", "accuracy", in_percent=True),
    "auroc": Measure("AUROC", "auroc"),
    "average_precision": Measure("average precision", "average_precision"),
    "f1": Measure("F1", "f1"),
    "sensitivity": Measure("sensitivity", "sensitivity", in_percent=True),
    "specificity": Measure("specificity", "specificity", in_percent=True),
    "ppv": Measure("PPV", "ppv", in_percent=True),
    "npv": Measure("NPV", "npv", in_percent=True),
    "kappa": Measure("quadratic kappa", "kappa"),
    "mae": Measure("MAE", "mae", is_error=True),
    "rmse": Measure("RMSE", "rmse", is_error=True),
    "r2": Measure("R²", "r2"),
    "sample_f1": Measure("sample F1", "sample_f1"),
    "error": Measure("error", is_error=True),
    "wildcard_error": Measure("error with wildcards", is_error=True, wildcards=True),
    "retrieval_accuracy": Measure(
        "retrieval accuracy", "retrieval_accuracy", of_matches=True, in_percent=True
    ),
    "retrieval_error": Measure(
        "retrieval error", "retrieval_irma_error_mean", is_error=True, of_matches=True
    ),
}


def usual_measure(runs: Sequence[RunResult]) -> Measure:
    """Choose the default measure: what the method's paper reports. The Radon paper is about retrieval."""
    if all(run.scheme.is_multilabel for run in runs):
        return MEASURES["sample_f1"]
    if all(run.scheme.is_ordered for run in runs):
        return MEASURES["mae" if any(run.scheme.is_regression for run in runs) else "kappa"]
    retrieves = all(run.factors["model"] == "autoencoder" for run in runs)
    has_codes = any("test/retrieval_irma_error" in run.metrics for run in runs)
    return MEASURES["retrieval_error" if retrieves and has_codes else "accuracy"]


def further_measures(runs: Sequence[RunResult]) -> list[str]:
    """Name the measures that a report gives for these runs, whichever it compares them by."""
    names: list[str] = []
    for run in runs:
        if run.scheme.is_ordered:
            names += NUMBER_METRICS if run.scheme.is_regression else GRADE_METRICS
        else:
            names += [
                *(OF_A_FINDING if run.positive else MACRO_MEANS),
                *["sample_f1"] * run.scheme.is_multilabel,
            ]
    return [name for name in MEASURES if name in names]


def with_one_finding(runs: Sequence[RunResult], measure: Measure, named: str | None) -> list[RunResult]:
    """Give all runs of one scheme and test set the metrics of one positive class, or else macro means.

    A table thus never mixes the two kinds.

    Args:
        named: The user's positive class. It overrides that of the runs, if it is one of their classes.
    """
    positive = _shared_finding([run for run in runs if run.metrics], measure, named)
    if positive is None:
        return [replace(run, metrics=as_macro_means(run.metrics)) for run in runs]
    return [replace(run, metrics=_metrics_of(run, positive), positive=positive) for run in runs]


def require_finding(runs: Sequence[RunResult], named: str) -> None:
    """Refuse a positive class that the user named, if ``with_one_finding`` could give it to no run."""
    if any(run.positive and class_named(named, [run.positive]) for run in runs):
        return
    pairs = sorted({" and ".join(map(repr, run.classes)) for run in runs if run.has_two_classes})
    found = f"The runs with two classes have {first_few(pairs, '; ')}" if pairs else "No finished run has two"
    raise IrmanetError(f"--positive {named} must name one of two classes that the runs share. {found}.")


def finding_or_mean(runs: Sequence[RunResult]) -> str:
    """For a title: ``finding: fracture`` or ``macro mean``, with each scheme's name if they differ."""
    by_scheme = {
        run.factors["scheme"]: "macro mean" if run.positive is None else f"finding: {run.positive}"
        for run in [run for run in runs if run.metrics] or runs
    }
    if len(texts := set(by_scheme.values())) == 1:
        return texts.pop()
    return "; ".join(f"{scheme}, {text}" for scheme, text in sorted(by_scheme.items()))


def _shared_finding(runs: Sequence[RunResult], measure: Measure, named: str | None) -> str | None:
    if not runs or not all(run.has_two_classes and run.classes == runs[0].classes for run in runs):
        return None
    if named is not None and (positive := class_named(named, runs[0].classes)):
        return positive
    findings = sorted({label for run in runs if (label := positive_class(run.scheme, run.classes))})
    if len(findings) > 1 and measure.name in OF_A_FINDING:
        raise IrmanetError(
            f"The finding of {runs[0].factors['scheme']} is {findings[0]!r} in some runs and "
            f"{findings[1]!r} in others, so their {measure.title} cannot be compared. "
            "Choose one with --positive LABEL."
        )
    return findings[0] if len(findings) == 1 else None


def _metrics_of(run: RunResult, positive: str) -> dict[str, float]:
    """Return a run's metrics for this positive class. Other stored metrics are recomputed or dropped."""
    is_runs_finding = positive == positive_class(run.scheme, run.classes)
    metrics = {
        name: value
        for name, value in run.metrics.items()
        if name.rpartition("/")[2] not in OF_A_FINDING
        or (name.endswith("/auroc") and name != "test/auroc")  # Two classes have the same AUROC.
        or (is_runs_finding and is_of_finding(run.metrics, name))
    }
    # The best fold's validation alone would be optimistic beside other runs' means over folds.
    tables = {"test": File.PREDICTIONS} | ({} if "cv/chosen_fold" in metrics else {"val": File.VALIDATION})
    for split, table in tables.items():
        is_stored = is_runs_finding and is_of_finding(run.metrics, f"{split}/f1")
        if run.metrics and not is_stored and (run.tables / table).is_file():
            values = statistics_of(read_answers(run.tables, run.scheme, table)[1], None, positive=positive)
            metrics |= {f"{split}/{name}": values[name].value for name in OF_A_FINDING if name in values}
    return metrics
