"""A test figure with what its interval and a paired test need. Patients are the units, where known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, isnan
from statistics import fmean
from typing import Self

import numpy as np
from scipy import stats
from scipy.special import expit, logit

from irmanet.evaluation.intervals import TAIL, Estimate, mean_interval, paired_p_value, share_interval, wilson

_NO_VARIANCE = 1e-20
_LEAST_DEGREES = 6  # Or one mistake would give a far wider interval than none.


@dataclass(frozen=True)
class Jackknife:
    """A figure from 0 to 1, and what it becomes when one patient after another is left out.

    Attributes:
        without: For each patient. NaN where there is then no such figure.
        patients: How many it rests on, which bounds its interval where none of them changes it.
        most: For a share, how many images it rests on. Its interval is never narrower than theirs.
        is_area: Whether it is the area under a curve, which is more skewed near 1 than a share is.
    """

    value: float
    without: np.ndarray
    patients: float
    most: float = inf
    is_area: bool = False

    @classmethod
    def of_ratio(cls, above: np.ndarray, below: np.ndarray, is_share: bool = False) -> Self:
        """From each patient's part of the numerator and of the denominator."""
        rest = below.sum() - below
        without = np.divide(above.sum() - above, rest, out=np.full(len(rest), np.nan), where=rest > 0)
        most = float(below.sum()) if is_share else inf
        return cls(float(above.sum() / below.sum()), without, int(np.count_nonzero(below)), most)

    def averaged_with(self, others: Sequence[Self]) -> Self:
        """The mean of several models' figures on the same patients."""
        every = [self, *others]
        without = np.mean([own.without for own in every], axis=0)
        return replace(self, value=fmean(own.value for own in every), without=without)

    def interval(self) -> Estimate:
        """Wilson's for as many independent images as would vary this much. An area's is of its logit."""
        variance, spread = _variance(self.without), self.value * (1 - self.value)
        if not (variance > _NO_VARIANCE and spread > _NO_VARIANCE):
            return wilson(self.value, self.patients)
        is_binomial = self.patients >= self.most
        quantile = float(stats.t.isf(TAIL, inf if is_binomial else _degrees_of_freedom(self.without)))
        if not self.is_area:
            return wilson(self.value, min(spread / variance, self.most), quantile)
        centre, margin = logit(self.value), quantile * variance**0.5 / spread
        return Estimate(self.value, float(expit(centre - margin)), float(expit(centre + margin)))

    def change_from(self, other: Self) -> tuple[Estimate, float]:
        """The difference, and the p of Student's test of it. For AUROC over images that is DeLong's."""
        change, variance = self.value - other.value, _variance(self.without - other.without)
        if isnan(variance):  # It hangs on a single patient.
            return Estimate(change, -1.0, 1.0), 1.0
        if variance < _NO_VARIANCE:  # All patients change alike, as they would once in this many.
            unseen = 1 - TAIL ** (1 / self.patients)
            estimate = Estimate(change, change - unseen * (1 + change), change + unseen * (1 - change))
            return estimate, min(1.0, 2 * 0.5**self.patients) if round(change, 9) else 1.0
        margin = float(stats.t.isf(TAIL, len(self.without) - 1)) * variance**0.5
        p = 2 * stats.t.sf(abs(change) / variance**0.5, len(self.without) - 1)
        return Estimate(change, max(change - margin, -1), min(change + margin, 1)), float(p)


@dataclass(frozen=True)
class ImageMean:
    """A mean of values from 0 to 1, one for each image.

    Attributes:
        groups: Each image's patient, numbered from 0 without gaps. None takes the images as independent.
        is_share: Whether the values say right or wrong.
    """

    values: np.ndarray
    groups: np.ndarray | None
    is_share: bool

    @property
    def value(self) -> float:
        return float(self.values.mean())

    def averaged_with(self, others: Sequence[Self]) -> Self:
        return replace(self, values=np.mean([own.values for own in (self, *others)], axis=0))

    def interval(self) -> Estimate:
        if self.groups is None:
            return share_interval(self.values) if self.is_share else mean_interval(self.values)
        return self._jackknife(self.groups).interval()

    def change_from(self, other: Self) -> tuple[Estimate, float]:
        """The difference, and its p if each patient's difference could have either sign."""
        differences = self.values - other.values
        if self.groups is None:
            return mean_interval(differences, least=-1), paired_p_value(differences)
        estimate, _ = self._jackknife(self.groups).change_from(other._jackknife(self.groups))
        return estimate, paired_p_value(np.bincount(self.groups, differences).round(9))

    def _jackknife(self, groups: np.ndarray) -> Jackknife:
        return Jackknife.of_ratio(np.bincount(groups, self.values), np.bincount(groups), self.is_share)


Statistic = Jackknife | ImageMean


def renumbered(groups: np.ndarray | None) -> np.ndarray | None:
    """Some images' patients, numbered without gaps. None if no patient has two of them."""
    if groups is None:
        return None
    patients, numbers = np.unique(groups, return_inverse=True)
    return numbers if len(patients) < len(groups) else None


def _variance(without: np.ndarray) -> float:
    return float((len(without) - 1) * without.var())


def _degrees_of_freedom(without: np.ndarray) -> float:
    """Satterthwaite's: a variance that a few patients make up is itself uncertain."""
    squares = (without - without.mean()) ** 2
    degrees = 2 * len(squares) * squares.mean() ** 2 / squares.var() if squares.var() else inf
    return min(max(float(degrees), _LEAST_DEGREES), len(squares) - 1)
