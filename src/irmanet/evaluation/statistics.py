"""Confidence intervals and paired tests of a test's metrics, overall and by class, mostly by jackknife.

Patients are the units of resampling, where they are known.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf, isnan
from statistics import fmean
from typing import Self

import numpy as np
from scipy import stats
from scipy.special import expit, logit

from irmanet.evaluation.answers import Answers
from irmanet.evaluation.intervals import TAIL, Estimate, mean_interval, paired_p_value, share_interval, wilson
from irmanet.evaluation.metrics import MACRO_MEANS, OneClass
from irmanet.evaluation.ordered import Agreement

_NO_VARIANCE = 1e-20
_LEAST_DEGREES = 6  # With fewer, one mistake would give a far wider interval than none.

_ByPatient = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Jackknife:
    """A metric from 0 to 1, with its leave-one-patient-out (jackknife) values.

    Attributes:
        without: The metric without each patient in turn. NaN where it is then undefined.
        patients: How many patients the metric rests on: the sample size if the variance is zero.
        most: For a proportion, its number of images, which caps the effective sample size.
        is_area: Whether the metric is an area under a curve, which is more skewed near 1 than a proportion.
    """

    value: float
    without: np.ndarray
    patients: float
    most: float = inf
    is_area: bool = False

    @classmethod
    def of_ratio(cls, above: np.ndarray, below: np.ndarray, is_share: bool = False) -> Self:
        """Jackknife a ratio, given each patient's part of the numerator and of the denominator."""
        rest = below.sum() - below
        without = np.divide(above.sum() - above, rest, out=np.full(len(rest), np.nan), where=rest > 0)
        most = float(below.sum()) if is_share else inf
        return cls(float(above.sum() / below.sum()), without, int(np.count_nonzero(below)), most)

    def averaged_with(self, others: Sequence[Self]) -> Self:
        """Average several models' metrics on the same patients."""
        every = [self, *others]
        without = np.mean([metric.without for metric in every], axis=0)
        return replace(self, value=fmean(metric.value for metric in every), without=without)

    def interval(self) -> Estimate:
        """Return Wilson's interval at the effective sample size or, for an area, a logit interval."""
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
        """Return the difference and its t-test's p-value. For AUROC over images, this is DeLong's test."""
        change, variance = self.value - other.value, _variance(self.without - other.without)
        if isnan(variance):  # The metric depends on a single patient.
            return Estimate(change, -1.0, 1.0), 1.0
        if variance < _NO_VARIANCE:  # All patients change alike, so use the sign test.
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
        return replace(self, values=np.mean([mean.values for mean in (self, *others)], axis=0))

    def interval(self) -> Estimate:
        if self.groups is None:
            return share_interval(self.values) if self.is_share else mean_interval(self.values)
        return self._jackknife(self.groups).interval()

    def change_from(self, other: Self) -> tuple[Estimate, float]:
        """Return the difference, and the p-value of a sign-flip permutation test over patients."""
        differences = self.values - other.values
        if self.groups is None:
            return mean_interval(differences, least=-1), paired_p_value(differences)
        estimate, _ = self._jackknife(self.groups).change_from(other._jackknife(self.groups))
        return estimate, paired_p_value(np.bincount(self.groups, differences).round(9))

    def _jackknife(self, groups: np.ndarray) -> Jackknife:
        return Jackknife.of_ratio(np.bincount(groups, self.values), np.bincount(groups), self.is_share)


Statistic = Jackknife | ImageMean | Agreement


def renumbered(groups: np.ndarray | None) -> np.ndarray | None:
    """Renumber a subset's patients without gaps. Return None if no patient has two images."""
    if groups is None:
        return None
    patients, numbers = np.unique(groups, return_inverse=True)
    return numbers if len(patients) < len(groups) else None


def _variance(without: np.ndarray) -> float:
    return float((len(without) - 1) * without.var())


def _degrees_of_freedom(without: np.ndarray) -> float:
    """Use Satterthwaite's approximation: a variance that comes from a few patients is itself uncertain."""
    squares = (without - without.mean()) ** 2
    degrees = 2 * len(squares) * squares.mean() ** 2 / squares.var() if squares.var() else inf
    return min(max(float(degrees), _LEAST_DEGREES), len(squares) - 1)


def statistics_of(
    answers: Answers,
    groups: np.ndarray | None,
    for_each_class: Callable[[OneClass, dict[str, Jackknife]], None] | None = None,
    positive: str | None = None,
) -> dict[str, Statistic]:
    """Return accuracy, sample F1 and the macro means, under their names in ``metrics.json``.

    Args:
        groups: A number for each image, equal for those of one patient.
        for_each_class: Called with each class's metrics, which are not kept.
        positive: The positive class, whose metrics then replace the macro means.
    """
    labelled = np.flatnonzero([truth is not None for truth in answers.truths])
    if not len(labelled):
        return {}
    answers, groups = answers.among(labelled), renumbered(None if groups is None else groups[labelled])
    patients = np.arange(len(labelled)) if groups is None else groups
    means: dict[str, _MacroMean] = defaultdict(_MacroMean)
    for one in answers.each_class():
        metrics = class_statistics(one, patients)
        if for_each_class:
            for_each_class(one, metrics)
        if one.has_both:
            # Leaving out a class's only positive or only negative patient drops it from every mean.
            kinds = (patients[one.positions[kind]] for kind in (one.true, ~one.true))
            indispensable = [of_kind[0] for of_kind in kinds if not np.ptp(of_kind)]
            for name in filter(metrics.__contains__, MACRO_MEANS):
                means[name].add(metrics[name], indispensable)
    if positive is None:
        metrics = {name: mean.result() for name, mean in means.items()}
    else:
        metrics = class_statistics(answers.of_class(positive), patients)
    sample_f1 = answers.sample_f1()
    return {
        "accuracy": ImageMean((sample_f1 == 1).astype(float), groups, is_share=True),
        "sample_f1": ImageMean(sample_f1, groups, is_share=False),
        **metrics,
    }


def class_statistics(one: OneClass, patients: np.ndarray) -> dict[str, Jackknife]:
    """Return the metrics that are defined for a class. ``patients`` covers all images, known or not."""
    known_patients, count = patients[one.positions], patients.max() + 1

    def by_patient(values: np.ndarray) -> np.ndarray:
        return np.bincount(known_patients, values, count)

    positives, negatives, found = map(by_patient, (one.true, ~one.true, one.true & one.predicted))
    rejected, metrics = by_patient(~one.true & ~one.predicted), {}
    if one.has_both and one.probabilities is not None:
        metrics["auroc"] = _auroc(one.true, one.probabilities, by_patient)
        metrics["average_precision"] = _average_precision(one.true, one.probabilities, by_patient)
    if one.true.any():
        metrics["f1"] = Jackknife.of_ratio(2 * found, positives + by_patient(one.predicted))
        metrics["sensitivity"] = Jackknife.of_ratio(found, positives, is_share=True)
    if not one.true.all():
        metrics["specificity"] = Jackknife.of_ratio(rejected, negatives, is_share=True)
    for name, said, right in (("ppv", one.predicted, found), ("npv", ~one.predicted, rejected)):
        if said.any():
            metrics[name] = Jackknife.of_ratio(right, by_patient(said), is_share=True)
    return metrics


def _auroc(true: np.ndarray, probabilities: np.ndarray, by_patient: _ByPatient) -> Jackknife:
    """AUROC is the mean share of negatives below a positive, and also of positives above a negative."""
    # An image's rank, minus its rank within its kind, counts the images of the other kind below it.
    below = stats.rankdata(probabilities).astype(float)
    for kind in (true, ~true):
        below[kind] -= stats.rankdata(probabilities[kind])
    first = Jackknife.of_ratio(by_patient(true * below / (~true).sum()), by_patient(true))
    second = Jackknife.of_ratio(by_patient(~true * (1 - below / true.sum())), by_patient(~true))
    without = first.without + second.without - first.value
    return Jackknife(first.value, without, min(first.patients, second.patients), is_area=True)


def _average_precision(true: np.ndarray, probabilities: np.ndarray, by_patient: _ByPatient) -> Jackknife:
    """Jackknife average precision.

    Leaving out an image removes its precision if it is a positive, and changes the precision of the positives
    ranked at or below it.
    """
    _, level = np.unique(-probabilities, return_inverse=True)
    hits, ranked = np.bincount(level, true), np.bincount(level).cumsum()
    precision = hits.cumsum() / ranked
    # A left-out positive's effect on its precision does not count, since that term is removed too.
    others = np.maximum(ranked - 1, 1)
    gains, losses = ((hits * step / others)[::-1].cumsum()[::-1] for step in (1 - precision, precision))
    moves = np.where(true, (gains - (1 - precision) / others)[level], -losses[level])
    sums, positives = by_patient(true * precision[level]), by_patient(true)
    ratio = Jackknife.of_ratio(sums, positives)
    without = ratio.without - by_patient(moves) / (true.sum() - positives).clip(min=1)
    return replace(ratio, without=without, is_area=True)


@dataclass
class _MacroMean:
    """A running mean of the classes' jackknives, which would be too large to keep."""

    classes: int = 0
    total: float = 0.0
    totals_without: np.ndarray | float = 0.0
    classes_without: np.ndarray | int = 0
    inverse_patients: float = 0.0
    inverse_most: float = 0.0
    is_area: bool = False

    def add(self, metric: Jackknife, indispensable: list[int]) -> None:
        counts = np.isfinite(metric.without)
        counts[indispensable] = False
        self.is_area = metric.is_area
        self.classes += 1
        self.total += metric.value
        self.totals_without += np.where(counts, metric.without, 0)
        self.classes_without += counts.astype(int)
        self.inverse_patients += 1 / metric.patients
        self.inverse_most += 1 / metric.most

    def result(self) -> Jackknife:
        """Return the mean with Kish's effective sample sizes, which the smallest classes dominate."""
        with np.errstate(divide="ignore", invalid="ignore"):
            without = np.divide(self.totals_without, self.classes_without)
            patients, most = np.divide(self.classes**2, [self.inverse_patients, self.inverse_most])
        return Jackknife(self.total / self.classes, without, min(patients, len(without)), most, self.is_area)
