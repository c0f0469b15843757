"""Adds the variation between seeds to a comparison of two settings on the same test images."""

from collections.abc import Sequence
from math import hypot, sqrt
from statistics import variance

from scipy import optimize, stats

from irmanet.evaluation.intervals import TAIL, Estimate

_LEAST_P = 1e-12


def with_seed_variation(
    change: Estimate, p: float, first: Sequence[float], second: Sequence[float]
) -> tuple[Estimate, float]:
    """Widen the interval of a change, and raise its p, by Welch's margin over the two settings' seeds.

    The margin over images and that over seeds are added in quadrature (the method of variance estimates
    recovery), and p is the level at which that margin reaches zero. So p is never below that of the
    images alone, nor below that of Welch's test of the seeds alone.

    Args:
        change: Of the means over seeds, with its interval over the test images or patients.
        p: Of the paired test over those.
        first: Each seed's figure under one setting, and ``second`` under the other.
    """
    error, degrees = _welch(first, second)
    if not error:
        return change, p
    below, above = change.mean - change.low, change.high - change.mean

    def margin(of_images: float, tail: float) -> float:
        scale = stats.norm.isf(tail) / stats.norm.isf(TAIL)
        return hypot(of_images * scale, error * stats.t.isf(tail, degrees))

    def beyond_zero(level: float) -> float:
        return margin(below if change.mean > 0 else above, level / 2) - abs(change.mean)

    low, high = max(change.mean - margin(below, TAIL), -1), min(change.mean + margin(above, TAIL), 1)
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
