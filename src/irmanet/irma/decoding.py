"""Decoding class probabilities into a predicted class or code."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from irmanet.irma.code import WILDCARD, Axis
from irmanet.irma.error import axis_error
from irmanet.irma.schemes import Scheme

Decoding = Literal["most_likely", "least_error", "wildcards"]


class Decoder:
    """Chooses the most likely class, or the code with the least expected IRMA error.

    The error is a sum over the axes, so each axis is decided alone, and the result may be a code that
    no class has. Only the classes' paths are tried, and with wildcards their prefixes: for any other
    path, some class's path agrees with every class at least as far.
    """

    def __init__(self, scheme: Scheme, classes: Sequence[str], rule: Decoding) -> None:
        self._classes = np.array(classes)
        # Without a hierarchy all mistakes cost the same, so the likeliest class has the least error.
        axes = () if rule == "most_likely" else scheme.axes
        self._axes = [
            _AxisChoices(axis, [label.split("-")[at] for label in classes], rule == "wildcards")
            for at, axis in enumerate(axes)
        ]

    def __call__(self, probabilities: np.ndarray) -> tuple[list[str], np.ndarray]:
        """For each row of ``(B, classes)``, the answer and the probability that nothing in it is wrong."""
        if not self._axes:
            return self._classes[probabilities.argmax(1)].tolist(), probabilities.max(1)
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
