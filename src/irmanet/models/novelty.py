"""Novelty: an out-of-distribution score of how unlike the training images an image is."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MOST_DIRECTIONS = 64
_MOST_ROWS = 4096


class Novelty(nn.Module):
    """The PCA residual: an embedding's distance from the principal subspace of the training embeddings.

    Args:
        last: If set, only this many of an embedding's last values count, scaled to length one.
        headroom: The factor from the most novel validation images' novelty to the ``unfamiliar`` limit.

    Attributes:
        length: The typical length of a training embedding, which is the unit of the distance.
    """

    mean: Tensor
    basis: Tensor
    length: Tensor

    def __init__(self, width: int = 1, rank: int = 0, last: int | None = None, headroom: float = 1.0) -> None:
        super().__init__()
        self.arguments: dict[str, Any] = {"width": width, "rank": rank}
        self.arguments |= {"last": last, "headroom": headroom} if last else {}
        self.last, self.headroom = last, headroom
        self.register_buffer("mean", torch.zeros(last or width))
        self.register_buffer("basis", torch.zeros(rank, last or width))
        self.register_buffer("length", torch.ones(()))

    @classmethod
    def of(cls, embeddings: Tensor, positions: Tensor) -> "Novelty":
        """Fit to the rows at ``positions``, or to an evenly spaced sample if there are very many."""
        sample = embeddings[positions[:: -(-len(positions) // _MOST_ROWS)]]
        return cls(sample.shape[1], _rank(sample))._fit(sample)

    @classmethod
    def of_endings(cls, endings: Tensor, width: int, headroom: float) -> "Novelty":
        """Fit to ``endings``, the last values of embeddings that have ``width`` values and length one."""
        sample = F.normalize(endings[:: -(-len(endings) // _MOST_ROWS)])
        return cls(width, _rank(sample), sample.shape[1], headroom)._fit(sample)

    def forward(self, embeddings: Tensor) -> Tensor:
        centred = (F.normalize(embeddings[:, -self.last :]) if self.last else embeddings) - self.mean
        return (centred - centred @ self.basis.T @ self.basis).norm(dim=1) / self.length

    def _fit(self, sample: Tensor) -> Self:
        self.mean, self.length = sample.mean(0), sample.norm(dim=1).mean().clamp(min=1e-12)
        if rank := len(self.basis):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                self.basis = torch.svd_lowrank(sample - self.mean, rank)[2].T.contiguous()
        return self


def _rank(sample: Tensor) -> int:
    return min(_MOST_DIRECTIONS, min(sample.shape) // 4)
