"""How far a mean over test images can be trusted, and whether two models really differ."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

_RESAMPLES = 2000
_FLIPS = 20_000
_VALUES_AT_ONCE = 2**22
TAIL = 0.025
_Z = float(stats.norm.isf(TAIL))


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval."""

    mean: float
    low: float
    high: float


def share_interval(outcomes: np.ndarray) -> Estimate:
    """Wilson's interval of a share of right answers, which stays honest where nearly all are right.

    An outcome may be a fraction, such as a mean over seeds. The interval is then a little too wide.
    """
    return wilson(float(outcomes.mean()), len(outcomes))


def wilson(share: float, count: float, z: float = _Z) -> Estimate:
    """SciPy's takes only whole counts."""
    share = min(max(share, 0.0), 1.0)
    centre = (count * share + z**2 / 2) / (count + z**2)
    margin = z * np.sqrt(count * share * (1 - share) + z**2 / 4) / (count + z**2)
    return Estimate(
        share, float(np.clip(centre - margin, 0, share)), float(np.clip(centre + margin, share, 1))
    )


def mean_interval(values: np.ndarray, least: float = 0.0) -> Estimate:
    """The percentile bootstrap interval of the mean of per-image values that lie from ``least`` to 1."""
    mean = float(values.mean())
    if not np.ptp(values):
        # Resampling would claim certainty, but this share of all images could differ and not have been drawn.
        unseen = 1 - TAIL ** (1 / len(values))
        return Estimate(mean, mean + unseen * (least - mean), mean + unseen * (1 - mean))
    low, high = stats.bootstrap(
        (values,), np.mean, n_resamples=_RESAMPLES, batch=_batch(values), method="percentile", rng=0
    ).confidence_interval
    return Estimate(mean, float(low), float(high))


def paired_p_value(differences: np.ndarray) -> float:
    """The two-sided chance of a mean this far from zero, if each image's difference could have either sign.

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
    """Adjust p-values for being several: among twenty tests, one is below 0.05 by chance alone."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)].tolist()


def _batch(values: np.ndarray) -> int:
    return max(1, _VALUES_AT_ONCE // len(values))
