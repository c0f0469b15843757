"""The figures of a run. One name has one meaning, whatever the method or scheme."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from irmanet.irma import Scheme, axis_error, irma_error
from irmanet.irma.schemes import AXIS_SCHEMES

PRECISION_RANKS = (1, 5, 10)


@dataclass(frozen=True)
class ClassFigures:
    """How one class fared. A ratio with nothing to divide by is None."""

    label: str
    images: int
    predicted: int
    correct: int

    @property
    def recall(self) -> float | None:
        return self.correct / self.images if self.images else None

    @property
    def precision(self) -> float | None:
        return self.correct / self.predicted if self.predicted else None


def per_class(truths: Sequence[str], predictions: Sequence[str]) -> list[ClassFigures]:
    """The figures of every class that is true or predicted somewhere, in order."""
    images, predicted = Counter(truths), Counter(predictions)
    correct = Counter(true for true, given in zip(truths, predictions, strict=True) if true == given)
    return [
        ClassFigures(name, images[name], predicted[name], correct[name])
        for name in sorted(images | predicted)
    ]


def error_name(scheme: Scheme, wildcards: bool = False) -> str | None:
    """What the hierarchical error is called under a scheme, if it has one."""
    if not scheme.axes:
        return None
    if wildcards:
        return "wildcard_axis_error" if scheme.axis else "wildcard_error"
    return "axis_error" if scheme.axis else "irma_error"


def image_error(scheme: Scheme, truth: str, prediction: str) -> float:
    """The hierarchical error of one image, or just 0 or 1 where the classes have no hierarchy."""
    if not scheme.axes:
        return float(truth != prediction)
    return axis_error(scheme.axis, truth, prediction) if scheme.axis else irma_error(truth, prediction)


def match_error(code: str, match: str | None) -> float:
    """The IRMA error of answering a query with an image of this code, or of none."""
    return irma_error(code, match) if match else 1.0


def annotation_metrics(
    scheme: Scheme, truths: Sequence[str], predictions: Sequence[str], wildcards: bool = False
) -> dict[str, float]:
    """Accuracies and errors. An image whose class was never trained counts, as wrong."""
    if not truths:
        return {"images": 0}
    named = list(map(scheme.without_wildcards, predictions))
    classes = per_class(truths, named)
    metrics = {
        "images": len(truths),
        "accuracy": sum(figures.correct for figures in classes) / len(truths),
        "balanced_accuracy": fmean(figures.recall for figures in classes if figures.recall is not None),
    }
    if name := error_name(scheme, wildcards):
        errors = [image_error(scheme, *pair) for pair in zip(truths, predictions, strict=True)]
        images = Counter(truths)
        balanced = fmean(errors, [1 / images[truth] for truth in truths])
        metrics |= {name: sum(errors), f"{name}_mean": fmean(errors), f"balanced_{name}_mean": balanced}
    if scheme.name == "irma":
        for at, axis in enumerate(AXIS_SCHEMES):
            pairs = zip(truths, named, strict=True)
            metrics[f"{axis}_accuracy"] = fmean(a.split("-")[at] == b.split("-")[at] for a, b in pairs)
    return metrics


def ranking_figures(relevant: np.ndarray) -> dict[str, np.ndarray]:
    """Each query's precisions, from ``(queries, archive)`` booleans in the order of its ranking.

    A query with nothing relevant in the archive has an average precision of 0.
    """
    precisions = relevant.cumsum(1) / np.arange(1, relevant.shape[1] + 1)
    figures = {f"precision_at_{k}": precisions[:, min(k, relevant.shape[1]) - 1] for k in PRECISION_RANKS}
    return {**figures, "map": (precisions * relevant).sum(1) / np.maximum(relevant.sum(1), 1)}
