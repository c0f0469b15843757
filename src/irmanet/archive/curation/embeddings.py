"""Helpers for curation's embeddings: batching, sampling, PCA and folds, all in linear time and memory."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from irmanet.models.heads import Standardise

_ROWS_AT_ONCE = 2048
_MOST_TO_FIT, _COMPONENTS = 4096, 128


def in_batches(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    return torch.cat([function(batch.float()) for batch in rows.split(_ROWS_AT_ONCE)])


def sample(positions: np.ndarray, most: int, seed: int = 0) -> np.ndarray:
    """Return a seeded random sample of at most ``most`` positions, sorted."""
    return np.sort(np.random.default_rng(seed).permutation(positions)[:most])


def reduced(overviews: Tensor) -> Tensor:
    """Project standardised features onto their principal components, and scale them to unit length."""
    fitted, scale = overviews[sample(np.arange(len(overviews)), _MOST_TO_FIT)].float(), Standardise(1)
    scale.fit(fitted)
    basis = torch.svd_lowrank(scale(fitted), min(_COMPONENTS, *fitted.shape))[2]
    return in_batches(lambda rows: F.normalize(scale(rows) @ basis), overviews)


def folds_of(groups: Iterable[Sequence[int]], labels: Sequence[str | None], count: int) -> np.ndarray:
    """Assign each image a fold, stratified by label. A group of images is never split."""
    folds = np.zeros(len(labels), dtype=np.int64)
    for number, group in enumerate(sorted(groups, key=lambda group: (labels[group[0]] or "", group[0]))):
        folds[list(group)] = number % count
    return folds
