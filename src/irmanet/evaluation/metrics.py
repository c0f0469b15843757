"""The metrics of a run: accuracies, errors, retrieval precisions, calibration, and each class's metrics.

Each name means the same in every method. A class is scored one-vs-rest, and a run reports the classes' macro
means or, in a task of two classes, the metrics of the positive class.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np

from irmanet.errors import IrmanetError, first_few
from irmanet.irma import Scheme, irma_error
from irmanet.irma.code import WILDCARD
from irmanet.irma.error import error_name, image_error
from irmanet.irma.schemes import AXIS_SCHEMES, positive_class

PRECISION_RANKS = (1, 5, 10)
BANDS = 10
MACRO_MEANS = ("auroc", "average_precision", "f1", "sensitivity", "specificity")
# The predictive values have no macro mean, since they depend on how common a class is.
OF_A_FINDING = (*MACRO_MEANS, "ppv", "npv")
_CURVE_POINTS = 300

# Only a split scored for a positive class has this metric. Earlier releases stored only macro means.
PREVALENCE = "prevalence"
_MACRO = "macro_"


def match_error(code: str, match: str | None) -> float:
    """Return the IRMA error between a query's code and its match's code; 1 if the match has no code."""
    return irma_error(code, match) if match else 1.0


def annotation_metrics(
    scheme: Scheme, truths: Sequence[str], predictions: Sequence[str], wildcards: bool = False
) -> dict[str, float]:
    """Compute accuracies and errors. An image of a class that was not trained on counts as wrong."""
    if not truths:
        return {"images": 0}
    named = list(map(scheme.without_wildcards, predictions))
    images = Counter(truths)
    correct = Counter(true for true, given in zip(truths, named, strict=True) if true == given)
    metrics = {
        "images": len(truths),
        "accuracy": correct.total() / len(truths),
        "balanced_accuracy": fmean(correct[label] / count for label, count in images.items()),
    }
    if name := error_name(scheme, wildcards):
        errors = [image_error(scheme, *pair) for pair in zip(truths, predictions, strict=True)]
        balanced = fmean(errors, [1 / images[truth] for truth in truths])
        metrics |= {name: sum(errors), f"{name}_mean": fmean(errors), f"balanced_{name}_mean": balanced}
    if scheme.name == "irma":
        for at, axis in enumerate(AXIS_SCHEMES):
            pairs = zip(truths, named, strict=True)
            metrics[f"{axis}_accuracy"] = fmean(a.split("-")[at] == b.split("-")[at] for a, b in pairs)
    return metrics


def ranking_metrics(relevant: np.ndarray) -> dict[str, np.ndarray]:
    """Each query's precisions, from ``(queries, archive)`` booleans in the order of its ranking.

    A query with nothing relevant in the archive has an average precision of 0.
    """
    precisions = relevant.cumsum(1) / np.arange(1, relevant.shape[1] + 1)
    metrics = {f"precision_at_{k}": precisions[:, min(k, relevant.shape[1]) - 1] for k in PRECISION_RANKS}
    return {**metrics, "map": (precisions * relevant).sum(1) / np.maximum(relevant.sum(1), 1)}


@dataclass(frozen=True)
class Band:
    """A bin of a reliability diagram: the predictions whose confidence lies in one tenth of the range."""

    images: int
    confidence: float
    accuracy: float


def agrees(truth: str, answer: str) -> bool:
    """Whether an answer equals the truth at every position that is not a wildcard."""
    return len(truth) == len(answer) and all(b in (a, WILDCARD) for a, b in zip(truth, answer, strict=True))


def reliability(outcomes: Iterable[tuple[float, bool]]) -> list[Band]:
    """Bin ``(confidence, is right)`` pairs by confidence, and return the bins that are not empty."""
    bands = defaultdict(list)
    for confidence, right in outcomes:
        bands[min(int(confidence * BANDS), BANDS - 1)].append((confidence, right))
    return [Band(len(band), *map(fmean, zip(*band, strict=True))) for _, band in sorted(bands.items())]


def calibration_error(bands: Sequence[Band]) -> float:
    """The expected calibration error: each bin's gap between confidence and accuracy, weighted by size."""
    return fmean([abs(band.confidence - band.accuracy) for band in bands], [band.images for band in bands])


class Curves(NamedTuple):
    """A class's ROC and precision-recall curves, thinned for drawing."""

    false_positive_rate: np.ndarray
    sensitivity: np.ndarray
    precision: np.ndarray


@dataclass(frozen=True)
class ClassMetrics:
    """One class's metrics, over the images where it is known. A ratio with a zero denominator is None.

    Attributes:
        images: How many images have the class.
        negatives: How many images are known not to have it.
        auroc: Also None for a class that the model does not know, as is ``average_precision``.
    """

    label: str
    images: int
    negatives: int
    predicted: int
    correct: int
    auroc: float | None = None
    average_precision: float | None = None
    curves: Curves | None = field(default=None, compare=False, repr=False)

    @property
    def sensitivity(self) -> float | None:
        return self.correct / self.images if self.images else None

    @property
    def specificity(self) -> float | None:
        return 1 - (self.predicted - self.correct) / self.negatives if self.negatives else None

    @property
    def precision(self) -> float | None:
        return self.correct / self.predicted if self.predicted else None

    ppv = precision

    @property
    def npv(self) -> float | None:
        rejected = self.images + self.negatives - self.predicted
        return 1 - (self.images - self.correct) / rejected if rejected else None

    @property
    def f1(self) -> float | None:
        return 2 * self.correct / (self.images + self.predicted) if self.images or self.predicted else None


class OneClass(NamedTuple):
    """One class's truths, predictions and probabilities, for the images where the class is known."""

    label: str
    positions: np.ndarray
    true: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray | None

    @property
    def has_both(self) -> bool:
        """Whether the class has positives and negatives, and so counts in a macro mean."""
        return bool(self.true.any() and not self.true.all())

    def metrics(self) -> ClassMetrics:
        images, predicted = int(self.true.sum()), int(self.predicted.sum())
        counts = images, len(self.true) - images, predicted, int((self.true & self.predicted).sum())
        if self.probabilities is None or not self.has_both:
            return ClassMetrics(self.label, *counts)
        from sklearn.metrics import roc_curve  # Takes a second to load, which a report need not wait for.

        # One curve gives both areas, in a fifth of the time of a call for each.
        false_rate, recall, _ = roc_curve(self.true, self.probabilities, drop_intermediate=False)
        found, false_alarms = recall[1:] * counts[0], false_rate[1:] * counts[1]
        precision = found / (found + false_alarms)
        areas = float(np.trapezoid(recall, false_rate)), float(np.diff(recall) @ precision)
        curves = _thinned(Curves(false_rate, recall, np.r_[precision[0], precision]))
        return ClassMetrics(self.label, *counts, *areas, curves)


def _thinned(curves: Curves) -> Curves:
    """Keep the points at even steps of sensitivity, each with the corner before it."""
    steps = np.searchsorted(curves.sensitivity, np.linspace(0, 1, _CURVE_POINTS))
    kept = np.unique(np.r_[steps, (steps - 1).clip(min=0), len(curves.sensitivity) - 1])
    return Curves(*(values[kept].astype(np.float32) for values in curves))


def macro_means(classes: Sequence[ClassMetrics]) -> dict[str, float]:
    """Average each metric over the classes with both positives and negatives. Omit it if no class has it."""
    counted = [c for c in classes if c.images and c.negatives]
    values = {name: [v for c in counted if (v := getattr(c, name)) is not None] for name in MACRO_MEANS}
    return {name: fmean(by_class) for name, by_class in values.items() if by_class}


def require_positive_class(scheme: Scheme, classes: Sequence[str]) -> None:
    """Refuse a ``scheme.positive`` that is not one of exactly two classes, and a threshold without one."""
    if scheme.threshold and not (scheme.is_multilabel or scheme.positive or positive_class(scheme, classes)):
        advice = "Name it with scheme.positive" if len(classes) == 2 else "Leave it out"
        raise IrmanetError(
            f"scheme.threshold needs a finding, which is one of two classes. The classes are "
            f"{first_few(classes)}. {advice}."
        )
    if scheme.positive is None or positive_class(scheme, classes):
        return
    if scheme.is_multilabel:
        problem = "with scheme=multilabel, every label is a finding. Leave it out."
    elif len(classes) == 2:
        problem = f"the model's classes are {classes[0]!r} and {classes[1]!r}. Name one of them."
    else:
        problem = (
            f"a finding is one of two classes, and the model has {len(classes)} ({first_few(classes)}). "
            "Leave it out; classes.csv has the metrics of each class."
        )
    raise IrmanetError(f"scheme.positive={scheme.positive}: {problem}")


def finding_metrics(finding: ClassMetrics, classes: Sequence[ClassMetrics]) -> dict[str, float]:
    """Return the positive class's metrics under the plain names, and the macro means as ``macro_*``."""
    values = {name: getattr(finding, name) for name in OF_A_FINDING if finding.images or name != "f1"}
    return {
        **{name: value for name, value in values.items() if value is not None},
        PREVALENCE: finding.images / (finding.images + finding.negatives),
        **{f"{_MACRO}{name}": value for name, value in macro_means(classes).items()},
    }


def is_of_finding(metrics: Mapping[str, float], name: str) -> bool:
    """Whether the split of the metric ``name``, such as ``test/f1``, was scored for a positive class."""
    return f"{name.rpartition('/')[0]}/{PREVALENCE}" in metrics


def as_macro_means(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return a run's metrics as they would be without a positive class."""
    return {
        name.replace(f"/{_MACRO}", "/"): value
        for name, value in metrics.items()
        if not (is_of_finding(metrics, name) and name.rpartition("/")[2] in (*OF_A_FINDING, PREVALENCE))
    }


def describe_metrics(positive: str | None) -> str:
    """Return a sentence that says whether the metrics are macro means or the positive class's."""
    whose = "macro means over the classes" if positive is None else f"those of the finding {positive!r}"
    return f"AUROC, average precision, F1, sensitivity and specificity are {whose}."
