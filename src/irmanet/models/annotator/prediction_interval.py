"""From the probabilities of a regression's bins to a number and its 90% prediction interval."""

import math
from typing import NamedTuple, Self

import numpy as np

from irmanet.core.settings import Settings

COVERAGE = 0.9
_NORMAL_QUANTILE = 1.645


class Numbers(NamedTuple):
    """Each image's predicted number, and the ends of its interval."""

    means: np.ndarray
    lows: np.ndarray
    highs: np.ndarray


class PredictionInterval(Settings):
    """A split-conformal interval around the mean of the bins. It is wider where the model is less sure.

    Attributes:
        scale: The interval's half width, as a multiple of the spread: the bins' standard deviation plus
            ``least_spread``.
        least_spread: Half the usual distance between two bins, within which the bins say nothing.
    """

    scale: float
    least_spread: float

    @classmethod
    def uncalibrated(cls, centres: np.ndarray) -> Self:
        return cls(scale=_NORMAL_QUANTILE, least_spread=float(np.median(np.diff(np.sort(centres)))) / 2)

    def calibrated(self, probabilities: np.ndarray, centres: np.ndarray, truths: np.ndarray) -> Self:
        """Scale the interval so that it holds 90% of new images that are like these held-out ones."""
        means, spreads = self._means_and_spreads(probabilities, centres)
        scores = np.sort(abs(truths - means) / spreads)
        if not len(scores):
            return self
        rank = math.ceil(round(COVERAGE * (len(scores) + 1), 9))
        # Under nine images cannot show 90%, so their largest score may only widen the interval.
        scale = scores[rank - 1] if rank <= len(scores) else max(scores[-1], self.scale)
        return self.model_copy(update={"scale": float(scale)})

    def numbers(self, probabilities: np.ndarray, centres: np.ndarray) -> Numbers:
        """Return the predictions, rounded to about a thousandth of the bins' range."""
        means, spreads = self._means_and_spreads(probabilities, centres)
        decimals, margins = 3 - math.floor(math.log10(np.ptp(centres))), self.scale * spreads
        return Numbers(*(one.round(decimals) for one in (means, means - margins, means + margins)))

    def _means_and_spreads(self, probabilities: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, ...]:
        # Float32 probabilities do not add up to exactly 1, which would move a large number visibly.
        weights = probabilities / probabilities.sum(1, keepdims=True, dtype=np.float64)
        means = weights @ centres
        return means, np.sqrt((weights * (centres - means[:, None]) ** 2).sum(1)) + self.least_spread
