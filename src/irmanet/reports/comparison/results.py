"""A run as a report sees it, and the measures that runs are compared by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from irmanet.evaluation.metrics import error_name, image_error, match_error
from irmanet.files import read_csv
from irmanet.irma import Scheme


@dataclass(frozen=True)
class RunResult:
    """One run.

    Attributes:
        factors: The choices and settings that tell it from the other runs, apart from its seed.
        test_set: Equal for runs that are scored on the same images.
        official: Whether published figures compare with its own.
        wildcards: Whether its answers may say "don't know".
        uniform: Whether its validation weighs all classes equally.
        validated_on: Equal for runs whose validation images are the same.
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


@dataclass(frozen=True)
class Measure:
    """A mean over test images."""

    title: str
    is_error: bool
    of_matches: bool
    wildcards: bool = False

    def metric(self, scheme: Scheme) -> str:
        """Its name in ``metrics.json``, after the split's."""
        if self.of_matches:
            return "retrieval_irma_error_mean" if self.is_error else "retrieval_accuracy"
        return f"{error_name(scheme, self.wildcards)}_mean" if self.is_error else "accuracy"

    def per_image(self, run: RunResult) -> np.ndarray | None:
        """The value of each scored image, in order of their names. None if the run lacks this measure."""
        if f"test/{self.metric(run.scheme)}" not in run.metrics:
            return None
        file, column = ("matches.csv", "match") if self.of_matches else ("predictions.csv", "prediction")
        rows = sorted(read_csv(run.folder / file), key=lambda row: row["image_id"])
        return np.array([self._value(run.scheme, row["truth"], row[column]) for row in rows if row["truth"]])

    def _value(self, scheme: Scheme, truth: str, given: str) -> float:
        if not self.is_error:
            return float(truth == scheme.without_wildcards(given))
        if self.of_matches:
            return match_error(truth, given)
        return image_error(scheme, truth, given)


MEASURES = {
    "accuracy": Measure("accuracy", is_error=False, of_matches=False),
    "error": Measure("error", is_error=True, of_matches=False),
    "wildcard_error": Measure("error with wildcards", is_error=True, of_matches=False, wildcards=True),
    "retrieval_accuracy": Measure("retrieval accuracy", is_error=False, of_matches=True),
    "retrieval_error": Measure("retrieval error", is_error=True, of_matches=True),
}


def usual_measure(runs: Sequence[RunResult]) -> Measure:
    """What the method's paper reports: the Radon paper is about retrieval."""
    retrieves = all(run.factors["model"] == "autoencoder" for run in runs)
    has_codes = any("test/retrieval_irma_error" in run.metrics for run in runs)
    return MEASURES["retrieval_error" if retrieves and has_codes else "accuracy"]
