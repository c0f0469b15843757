"""The hierarchical IRMA error, by which ImageCLEF ranked annotations, and decoding for the least error."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import numpy as np

from irmanet.irma.code import AXES, CLUTTER, WILDCARD, Axis, split_code
from irmanet.irma.schemes import Scheme

Decoding = Literal["most_likely", "least_error", "wildcards"]


@lru_cache(maxsize=1 << 16)
def axis_error(axis: Axis, true: str, predicted: str) -> float:
    """The error of one axis, from 0 to 1.

    A position weighs less the deeper it lies and the more branches there were to choose from.
    The first difference decides what it and every later position cost: their whole weight
    after a wrong character, and half of it after a wildcard.
    """
    if true.startswith(CLUTTER):
        return 0.0
    true, predicted = true.lower(), predicted.lower()
    cost = total = penalty = 0.0
    for depth, (expected, given) in enumerate(zip(true, predicted, strict=True)):
        weight = 1 / ((depth + 1) * axis.branches(true[:depth]))
        if not penalty and given != expected:
            penalty = 0.5 if given == WILDCARD else 1.0
        nothing_to_know = penalty == 0.5 and given == WILDCARD and expected == "0"
        cost += 0.0 if nothing_to_know else penalty * weight
        total += weight
    return cost / total


def irma_error(true: str, predicted: str) -> float:
    """The error of one image, from 0 to 1: the mean over the four axes.

    Args:
        true: A code such as ``1121-127-700-500``. An axis that starts with ``C`` is clutter and costs 0.
        predicted: A code, in which ``*`` stands for "don't know".
    """
    return sum(map(axis_error, AXES, split_code(true), split_code(predicted))) / len(AXES)


def error_name(scheme: Scheme, wildcards: bool = False) -> str | None:
    """Return the name of the scheme's hierarchical error metric, or None if it has no hierarchy."""
    if not scheme.axes:
        return None
    if wildcards:
        return "wildcard_axis_error" if scheme.axis else "wildcard_error"
    return "axis_error" if scheme.axis else "irma_error"


def image_error(scheme: Scheme, truth: str, prediction: str) -> float:
    """One image's hierarchical error, its distance for a grade or a number, or else just 0 or 1."""
    if scheme.is_ordered:
        return float(np.ptp(scheme.places([truth, prediction])))
    if not scheme.axes:
        return float(truth != prediction)
    return axis_error(scheme.axis, truth, prediction) if scheme.axis else irma_error(truth, prediction)


class Decoder:
    """Chooses the most likely class, or the code or grade with the least expected error.

    The IRMA error is a sum over the axes, so each axis is decided alone, and the result may be a code that
    no class has. Only the classes' paths are tried, and with wildcards their prefixes: for any other
    path, some class's path agrees with every class at least as far.
    """

    def __init__(self, scheme: Scheme, classes: Sequence[str], rule: Decoding) -> None:
        self._classes = np.array(classes)
        # Without a hierarchy all mistakes cost the same, so the likeliest class has the least error.
        axes = () if rule == "most_likely" else scheme.axes
        places = scheme.places(classes) if scheme.is_ordered and rule != "most_likely" else None
        self._distances = None if places is None else abs(places[:, None] - places)
        self._axes = [
            _AxisChoices(axis, [label.split("-")[at] for label in classes], rule == "wildcards")
            for at, axis in enumerate(axes)
        ]

    def __call__(self, probabilities: np.ndarray) -> tuple[list[str], np.ndarray]:
        """For each row of ``(B, classes)``, the answer and the probability that nothing in it is wrong."""
        if not self._axes:
            costs = -probabilities if self._distances is None else probabilities @ self._distances
            best = costs.argmin(1)
            return self._classes[best].tolist(), probabilities[np.arange(len(best)), best]
        paths, agreeing = zip(*(axis.choose(probabilities) for axis in self._axes), strict=True)
        confidences = (probabilities * np.logical_and.reduce(agreeing)).sum(1).clip(max=1)
        return ["-".join(code) for code in zip(*paths, strict=True)], confidences


class _AxisChoices:
    def __init__(self, axis: Axis, paths: Sequence[str], wildcards: bool) -> None:
        depths = range(axis.length + 1) if wildcards else [axis.length]
        # Longest first, so that a tie goes to the answer that says more.
        stems = sorted({path[:depth] for path in paths for depth in depths}, key=lambda s: (-len(s), s))
        self._answers = np.array([stem.ljust(axis.length, WILDCARD) for stem in stems])
        self._errors = np.array([[axis_error(axis, path, str(a)) for a in self._answers] for path in paths])
        self._agrees = np.array([[path.startswith(stem) for path in paths] for stem in stems])

    def choose(self, probabilities: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Each row's answer with the least expected error, and a mask of the classes that agree with it."""
        best = (probabilities @ self._errors).round(12).argmin(1)
        return self._answers[best].tolist(), self._agrees[best]
