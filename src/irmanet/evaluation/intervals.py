"""How far a mean over test images can be trusted, and whether two models really differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_RESAMPLES = 2000
_FLIPS = 20_000
_VALUES_AT_ONCE = 2**22


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval."""

    mean: float
    low: float
    high: float


def bootstrap(values: np.ndarray) -> Estimate:
    """The percentile interval of the mean of per-image values, from seeded resamples of the images."""
    rng = np.random.default_rng(0)
    sizes = _blocks(_RESAMPLES, len(values))
    means = np.concatenate([rng.choice(values, (size, len(values))).mean(1) for size in sizes])
    low, high = np.quantile(means, [0.025, 0.975])
    return Estimate(float(values.mean()), float(low), float(high))


def paired_p_value(differences: np.ndarray) -> float:
    """The two-sided chance of a mean this far from zero, if each image's difference could have either sign.

    On right-or-wrong outcomes this estimates McNemar's exact test.
    """
    differing = differences[differences != 0]
    rng = np.random.default_rng(0)
    observed = abs(differing.sum()) * (1 - 1e-9)
    sums = (
        rng.choice([-1.0, 1.0], (size, len(differing))) @ differing
        for size in _blocks(_FLIPS, len(differing))
    )
    return (1 + sum(int((abs(block) >= observed).sum()) for block in sums)) / (1 + _FLIPS)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values for being several: among twenty tests, one is below 0.05 by chance alone."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)].tolist()


def _blocks(total: int, width: int) -> Iterator[int]:
    size = max(1, _VALUES_AT_ONCE // max(1, width))
    return (min(size, total - start) for start in range(0, total, size))
