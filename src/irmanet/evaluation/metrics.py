"""A run's accuracies, errors, precisions and calibration error. Each name means the same in every method."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from irmanet.irma import Scheme, axis_error, irma_error
from irmanet.irma.code import WILDCARD
from irmanet.irma.schemes import AXIS_SCHEMES

PRECISION_RANKS = (1, 5, 10)
BANDS = 10


def error_name(scheme: Scheme, wildcards: bool = False) -> str | None:
    """Return the name of the scheme's hierarchical error metric, or None if it has no hierarchy."""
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
