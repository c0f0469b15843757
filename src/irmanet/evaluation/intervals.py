"""Confidence intervals and paired tests, over test images and over seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import hypot, sqrt
from statistics import variance

import numpy as np
from scipy import optimize, stats

_RESAMPLES = 2000
_FLIPS = 20_000
_VALUES_AT_ONCE = 2**22
TAIL = 0.025
_Z = float(stats.norm.isf(TAIL))
_LEAST_P = 1e-12


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval."""

    mean: float
    low: float
    high: float


def share_interval(outcomes: np.ndarray) -> Estimate:
    """Return the Wilson score interval of a proportion, which stays valid where nearly all are right.

    An outcome may be a fraction, such as a mean over seeds. The interval is then a little too wide.
    """
    return wilson(float(outcomes.mean()), len(outcomes))


def wilson(share: float, count: float, z: float = _Z) -> Estimate:
    """Return the Wilson score interval. Unlike SciPy's, it accepts fractional counts."""
    share = min(max(share, 0.0), 1.0)
    centre = (count * share + z**2 / 2) / (count + z**2)
    margin = z * np.sqrt(count * share * (1 - share) + z**2 / 4) / (count + z**2)
    low, high = np.clip(centre - margin, 0, share), np.clip(centre + margin, share, 1)
    return Estimate(share, float(low), float(high))


def mean_interval(values: np.ndarray, least: float = 0.0) -> Estimate:
    """The percentile bootstrap interval of the mean of per-image values that lie from ``least`` to 1."""
    mean = float(values.mean())
    if not np.ptp(values):
        # A bootstrap of equal values has no width, yet this share of the population could differ unseen.
        unseen = 1 - TAIL ** (1 / len(values))
        return Estimate(mean, mean + unseen * (least - mean), mean + unseen * (1 - mean))
    low, high = stats.bootstrap(
        (values,), np.mean, n_resamples=_RESAMPLES, batch=_batch(values), method="percentile", rng=0
    ).confidence_interval
    return Estimate(mean, float(low), float(high))


def paired_p_value(differences: np.ndarray) -> float:
    """Return the two-sided p-value of a sign-flip permutation test of paired differences.

    On right-or-wrong outcomes this is McNemar's exact test, or for many images an estimate of it.
    """
    differing = differences[differences != 0]
    if len(differing) < 2:
        return 1.0
    return float(
        stats.permutation_test(
            (differing,),
            lambda values, axis: abs(values.sum(axis)).round(9),
            permutation_type="samples",
            alternative="greater",
            n_resamples=_FLIPS,
            batch=_batch(differing),
            rng=0,
        ).pvalue
    )


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values for multiple comparisons by the Holm-Bonferroni method."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)].tolist()


def with_seed_variation(
    change: Estimate, p: float, first: Sequence[float], second: Sequence[float], most: float = 1
) -> tuple[Estimate, float]:
    """Widen the interval of a change, and raise its p, by Welch's margin over the two settings' seeds.

    The margin over images and that over seeds are added in quadrature (the method of variance estimates
    recovery), and p is the level at which that margin reaches zero. So p is never below the p-value of
    the images alone, nor below the p-value of Welch's test of the seeds alone.

    Args:
        change: The difference of the means over seeds, with its interval over the test images or patients.
        p: The p-value of the paired test over the same images or patients.
        first: Each seed's metric under one setting; ``second`` likewise under the other setting.
        most: The largest change that the metric allows.
    """
    error, degrees = _welch(first, second)
    if not error:
        return change, p
    below, above = change.mean - change.low, change.high - change.mean

    def margin(of_images: float, tail: float) -> float:
        scale = stats.norm.isf(tail) / _Z
        return hypot(of_images * scale, error * stats.t.isf(tail, degrees))

    def beyond_zero(level: float) -> float:
        return margin(below if change.mean > 0 else above, level / 2) - abs(change.mean)

    low, high = max(change.mean - margin(below, TAIL), -most), min(change.mean + margin(above, TAIL), most)
    if beyond_zero(1) >= 0:
        level = 1.0
    elif beyond_zero(_LEAST_P) <= 0:
        level = _LEAST_P
    else:
        level = optimize.brentq(beyond_zero, _LEAST_P, 1)
    return Estimate(change.mean, low, high), max(p, float(level))


def _welch(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """The standard error of the difference of two means, and its degrees of freedom.

    A setting with one seed is taken to vary as much as the other setting.
    """
    fewer, more = sorted((first, second), key=len)
    if len(more) == 1:
        return 0.0, 0.0
    if len(fewer) == 1:
        return sqrt(variance(more) * (1 + 1 / len(more))), len(more) - 1
    parts = [(variance(seeds) / len(seeds), len(seeds) - 1) for seeds in (first, second)]
    if not (total := sum(part for part, _ in parts)):
        return 0.0, 0.0
    return sqrt(total), 1 / sum((part / total) ** 2 / degrees for part, degrees in parts)


def _batch(values: np.ndarray) -> int:
    return max(1, _VALUES_AT_ONCE // len(values))
