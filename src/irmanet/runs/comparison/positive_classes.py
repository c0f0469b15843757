"""Gives compared runs one positive class, so that no table mixes that class's metrics with macro means."""

from collections.abc import Sequence
from dataclasses import replace

from irmanet.errors import IrmanetError, first_few
from irmanet.evaluation.one_vs_rest import MACRO_MEANS, as_macro_means, is_of_finding
from irmanet.evaluation.statistics import statistics_of
from irmanet.evaluation.stored_answers import PREDICTIONS, VALIDATION, read_answers
from irmanet.irma.schemes import class_named, positive_class
from irmanet.runs.comparison.results import Measure, RunResult


def with_one_finding(runs: Sequence[RunResult], measure: Measure, named: str | None) -> list[RunResult]:
    """Give all runs of one scheme and test set the metrics of one positive class, or else macro means.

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
    found = f"Those of two classes have {first_few(pairs, '; ')}" if pairs else "No finished run has two"
    raise IrmanetError(f"--positive {named} must name one of two classes that the runs share. {found}.")


def whose_figures(runs: Sequence[RunResult]) -> str:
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
    if len(findings) > 1 and measure.name in MACRO_MEANS:
        raise IrmanetError(
            f"Some runs of {runs[0].factors['scheme']} take {findings[0]!r} for the finding and others "
            f"{findings[1]!r}, so their {measure.title} would not compare. Choose one with --positive LABEL."
        )
    return findings[0] if len(findings) == 1 else None


def _metrics_of(run: RunResult, positive: str) -> dict[str, float]:
    """Return a run's metrics for this positive class. Other stored metrics are recomputed or dropped."""
    is_runs_finding = positive == positive_class(run.scheme, run.classes)
    metrics = {
        name: value
        for name, value in run.metrics.items()
        if name.rpartition("/")[2] not in MACRO_MEANS
        or (name.endswith("/auroc") and name != "test/auroc")  # Two classes have the same AUROC.
        or (is_runs_finding and is_of_finding(run.metrics, name))
    }
    # The best fold's validation alone would be optimistic beside other runs' means over folds.
    tables = {"test": PREDICTIONS} | ({} if "cv/chosen_fold" in metrics else {"val": VALIDATION})
    for side, table in tables.items():
        is_stored = is_runs_finding and is_of_finding(run.metrics, f"{side}/f1")
        if run.metrics and not is_stored and (run.folder / table).is_file():
            figures = statistics_of(read_answers(run.folder, run.scheme, table)[1], None, positive=positive)
            metrics |= {f"{side}/{name}": figures[name].value for name in MACRO_MEANS if name in figures}
    return metrics
