"""Which images to label next: those that stand for many which the model is unsure of.

This is uncertainty herding (Bae, Oliveira and Sutherland, 2025). Without labels, every doubt is equal.
"""

import numpy as np
import torch
from torch import Tensor

from irmanet.curation.embeddings import in_batches, reduced, sample

_MOST_COMPARED = 4096  # Only so many images are compared with each other, or four for each one wanted.
_CANDIDATES = 0.7  # The share of those from which a seed lets the choice be made.
_SHARPNESS = 2.0
_COSINE_TO_LOGIT = 20.0
_LEAST_DOUBT = 0.05


def doubts(cosines: Tensor) -> Tensor:
    """From the cosines with the known classes to how little the nearest stands out, from 0 to 1."""
    first, second = (_COSINE_TO_LOGIT * cosines).softmax(1).topk(2).values.unbind(1)
    return (1 - (first - second)).clamp(min=_LEAST_DOUBT)


def choose(overviews: Tensor, listed: np.ndarray, doubt: Tensor, count: int, seed: int) -> list[int]:
    """Positions of up to ``count`` images that are not ``listed``, the most useful first."""
    free = np.setdiff1d(np.arange(len(overviews)), listed)
    if len(free) <= count:
        return free.tolist()
    embeddings = reduced(overviews)
    others = _unsure_sample(free, doubt, max(_MOST_COMPARED, 4 * count), seed)
    candidates = sample(others, max(count, round(_CANDIDATES * len(others))), seed)
    others = sample(others, _MOST_COMPARED, seed)

    def likeness(rows: Tensor) -> Tensor:
        return (_SHARPNESS * (rows @ embeddings[others].T - 1)).exp()

    covered = torch.zeros(len(others))
    if len(listed):
        covered = in_batches(lambda rows: likeness(rows).amax(0, keepdim=True), embeddings[listed]).amax(0)
    likenesses, weights = likeness(embeddings[candidates]), doubt[others]
    gains = (likenesses - covered).clamp(min=0) @ weights
    chosen: list[int] = []
    while len(chosen) < count:
        # Gains only fall, so one that is still the highest when it is brought up to date is the best.
        best = int(gains.argmax())
        gains[best] = (likenesses[best] - covered).clamp(min=0) @ weights
        if gains[best] >= gains.max():
            chosen.append(int(candidates[best]))
            covered, gains[best] = covered.maximum(likenesses[best]), -1
    return chosen


def _unsure_sample(free: np.ndarray, doubt: Tensor, most: int, seed: int) -> np.ndarray:
    """In a large archive, a plain sample would hold little but the commonest classes."""
    draws = np.random.default_rng(seed).exponential(size=len(free)) / doubt[free].numpy()
    return np.sort(free[draws.argsort()[:most]])
