"""How unlike the training images an image is."""

import torch
from torch import Tensor, nn

_MOST_DIRECTIONS = 64
_MOST_ROWS = 4096


class Novelty(nn.Module):
    """An embedding's distance from the flat that the training embeddings' main directions span.

    Attributes:
        length: The typical length of a training embedding, which is the unit of the distance.
    """

    mean: Tensor
    basis: Tensor
    length: Tensor

    def __init__(self, width: int = 1, rank: int = 0) -> None:
        super().__init__()
        self.arguments = {"width": width, "rank": rank}
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("basis", torch.zeros(rank, width))
        self.register_buffer("length", torch.ones(()))

    @classmethod
    def of(cls, embeddings: Tensor, positions: Tensor) -> "Novelty":
        """Fitted to the rows at ``positions``, or to an even sample of very many."""
        sample = embeddings[positions[:: -(-len(positions) // _MOST_ROWS)]]
        novelty = cls(sample.shape[1], min(_MOST_DIRECTIONS, min(sample.shape) // 4))
        novelty.mean, novelty.length = sample.mean(0), sample.norm(dim=1).mean().clamp(min=1e-12)
        if rank := len(novelty.basis):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                novelty.basis = torch.svd_lowrank(sample - novelty.mean, rank)[2].T.contiguous()
        return novelty

    def forward(self, embeddings: Tensor) -> Tensor:
        centred = embeddings - self.mean
        return (centred - centred @ self.basis.T @ self.basis).norm(dim=1) / self.length
