"""A run as a report sees it, and the measures that runs are compared by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from irmanet.core.files import read_csv
from irmanet.evaluation.metrics import error_name, image_error, match_error
from irmanet.evaluation.one_vs_rest import MACRO_MEANS
from irmanet.evaluation.statistics import ImageMean, Statistic, renumbered, statistics_of
from irmanet.evaluation.stored_answers import read_answers, read_classes, read_patient_groups
from irmanet.irma import Scheme


@dataclass(frozen=True)
class RunResult:
    """One run.

    Attributes:
        factors: The choices and settings that distinguish it from the other runs, apart from its seed.
        test_set: Equal for runs that are scored on the same images.
        official: Whether its metrics are comparable with published results.
        wildcards: Whether its answers may say "don't know".
        uniform: Whether its validation weighs all classes equally.
        validated_on: Equal for runs whose validation images are the same.
        patients_in: The folder that says which test images share a patient, if any does.
        positive: The positive class that the report gives metrics for. If None, it gives macro means.
    """

    folder: Path
    name: str
    status: str
    factors: Mapping[str, str]
    seed: int
    scheme: Scheme
    metrics: Mapping[str, float]
    data: str
    test_set: str
    official: bool
    wildcards: bool = False
    uniform: bool = False
    validated_on: str = ""
    is_ensemble: bool = False
    patients_in: Path | None = None
    positive: str | None = None

    @cached_property
    def classes(self) -> list[str]:
        return read_classes(self.folder)

    @property
    def has_two_classes(self) -> bool:
        return not self.scheme.is_multilabel and len(self.classes) == 2

    @cached_property
    def statistics(self) -> dict[str, Statistic]:
        """The metrics that come from per-class predictions, all computed at once."""
        ids, answers = read_answers(self.folder, self.scheme)
        order = np.argsort(ids)
        groups = self.groups([ids[at] for at in order])
        return statistics_of(answers.among(order), groups, positive=self.positive)

    def groups(self, ids: Sequence[str]) -> np.ndarray | None:
        numbers = self.patients_in and read_patient_groups(self.patients_in)
        return np.array([numbers[name] for name in ids]) if numbers else None


@dataclass(frozen=True)
class Measure:
    """A test metric that runs can be compared by.

    Attributes:
        name: The metric's name, if that is the same under every scheme.
    """

    title: str
    name: str | None = None
    is_error: bool = False
    of_matches: bool = False
    wildcards: bool = False
    in_percent: bool = False

    def metric(self, scheme: Scheme) -> str:
        """Return the metric's name in ``metrics.json``, without the split's prefix."""
        return self.name or f"{error_name(scheme, self.wildcards)}_mean"

    def is_tested_in(self, run: RunResult) -> bool:
        return f"test/{self.metric(run.scheme)}" in run.metrics

    def statistic(self, run: RunResult) -> Statistic | None:
        """Return the run's test statistic, or None if the run lacks this measure."""
        if not self.is_tested_in(run):
            return None
        if self.name in MACRO_MEANS or (run.scheme.is_multilabel and not self.of_matches):
            return run.statistics[self.metric(run.scheme)]
        file, column = ("matches.csv", "match") if self.of_matches else ("predictions.csv", "prediction")
        rows = sorted(read_csv(run.folder / file), key=lambda row: row["image_id"])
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
    retrieves = all(run.factors["model"] == "autoencoder" for run in runs)
    has_codes = any("test/retrieval_irma_error" in run.metrics for run in runs)
    return MEASURES["retrieval_error" if retrieves and has_codes else "accuracy"]
