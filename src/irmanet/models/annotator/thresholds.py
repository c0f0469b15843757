"""The thresholds that turn probabilities into findings: of each label, or of the positive class."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from irmanet.core.settings import Settings
from irmanet.irma.schemes import LABEL_SEPARATOR
from irmanet.models.retrieval import NO_CLASS

# A prior of this many true positives for each label, which holds a rare label's threshold near 0.5.
_PRIOR_HITS = 5


def operating_point(rule: str, probabilities: np.ndarray, truth: np.ndarray) -> float | None:
    """Return the probability above which a finding is given, or None if these images cannot choose it.

    Args:
        rule: A ``scheme.threshold``.
        probabilities: The finding's, for held-out images.
        truth: Whether each of them has the finding.
    """
    name, _, number = rule.rpartition(":")
    if not name and rule != "youden":
        return float(number)
    positives, negatives = np.sort(probabilities[truth]), np.sort(probabilities[~truth])
    if not (len(positives) and len(negatives)):
        return None
    if name == "sensitivity":
        return float(np.nextafter(positives[::-1][_rank(float(number), len(positives))], -1))
    if name == "specificity":
        return float(negatives[_rank(float(number), len(negatives))])
    levels = np.unique(probabilities).astype(np.float64)
    missed, rejected = (kind.searchsorted(levels, "right") / len(kind) for kind in (positives, negatives))
    best = int((rejected - missed).argmax())
    return float(levels[best : best + 2].mean())


def _rank(share: float, count: int) -> int:
    """Return the position, among ``count`` sorted images, up to which ``share`` of new images will fall."""
    return min(math.ceil(round(share * (count + 1), 9)), count) - 1


class Thresholds(Settings):
    """The decision thresholds of a multi-label model.

    Attributes:
        values: For each label, the probability above which it is given.
        at_least_one: Whether an image that passes no threshold gets its likeliest label.
    """

    values: tuple[float, ...]
    at_least_one: bool

    @classmethod
    def even(cls, labels: int) -> Self:
        return cls(values=(0.5,) * labels, at_least_one=False)

    @classmethod
    def of(cls, probabilities: np.ndarray, targets: np.ndarray, at_least_one: bool) -> Self:
        """Set each label's threshold to half its best F1 on held-out images, or to 0.5 without any.

        For calibrated probabilities this threshold maximises F1 (Lipton et al., 2014), and it varies far
        less between samples than the threshold at which the best F1 was observed.
        """
        values = []
        for scores, truth in zip(probabilities.T, targets.T, strict=True):
            known = truth != NO_CLASS
            hits = _PRIOR_HITS + np.r_[0, truth[known][np.argsort(-scores[known], kind="stable")].cumsum()]
            given = _PRIOR_HITS + np.arange(len(hits))
            values.append(float((hits / (given + hits[-1])).max()))
        return cls(values=tuple(values), at_least_one=at_least_one)

    def at_operating_points(self, rule: str, probabilities: np.ndarray, targets: np.ndarray) -> Self:
        """Move each label's threshold to its ``operating_point``, where the held-out images have one."""
        values = []
        for usual, scores, truth in zip(self.values, probabilities.T, targets.T, strict=True):
            chosen = operating_point(rule, scores[truth != NO_CLASS], truth[truth != NO_CLASS] == 1)
            values.append(usual if chosen is None else chosen)
        return type(self)(values=tuple(values), at_least_one=False)

    def given(self, probabilities: np.ndarray) -> np.ndarray:
        """Whether each image gets each label."""
        given = probabilities > np.array(self.values)
        if self.at_least_one:
            bare = np.flatnonzero(~given.any(1))
            given[bare, probabilities[bare].argmax(1)] = True
        return given

    def confidences(self, probabilities: np.ndarray) -> np.ndarray:
        """The probability that no label of an image is wrong or missing, if they are independent."""
        probabilities = probabilities.astype(np.float64)
        right = np.where(self.given(probabilities), probabilities, 1 - probabilities).prod(1)
        if not self.at_least_one:
            return right
        return (right / (1 - (1 - probabilities).prod(1)).clip(min=1e-12)).clip(max=1)

    def decode(self, probabilities: np.ndarray, classes: Sequence[str]) -> tuple[list[str], np.ndarray]:
        """Each image's labels, joined, and the confidence in them."""
        rows = map(np.flatnonzero, self.given(probabilities))
        labels = [LABEL_SEPARATOR.join(classes[at] for at in row.tolist()) for row in rows]
        return labels, self.confidences(probabilities)
