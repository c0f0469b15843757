"""A learned metric on a frozen backbone's features, and a prototype for each class in it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet.models.heads import Standardise


class Metric(nn.Module):
    """Shrinks the directions in which images of one class differ, and scales each embedding to length one.

    Attributes:
        basis: The main such directions, as rows.
        damping: The share of each that is taken away.
    """

    basis: Tensor
    damping: Tensor
    centre: Tensor

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.scale = Standardise(width)
        self.register_buffer("basis", torch.zeros(rank, width))
        self.register_buffer("damping", torch.zeros(rank))
        self.register_buffer("centre", torch.zeros(width))

    @classmethod
    def of(cls, features: Tensor, classes: Tensor, rank: int, shrinkage: float) -> tuple["Metric", Tensor]:
        """A fitted metric of at most this rank, and the means that ``fit`` returns."""
        metric = cls(features.shape[1], min(rank, *features.shape))
        return metric, metric.fit(features, classes, shrinkage)

    def fit(self, features: Tensor, classes: Tensor, shrinkage: float) -> Tensor:
        """Learn the metric, and return each class's mean in it, before it is scaled to length one.

        Args:
            shrinkage: The variance added in every direction, as a share of the mean one in ``basis``.
        """
        self.scale.fit(features)
        scaled = self.scale(features)
        counts = classes.bincount()
        means = (
            scaled.new_zeros(len(counts), scaled.shape[1]).index_add_(0, classes, scaled) / counts[:, None]
        )
        self.centre = means.mean(0)
        if rank := len(self.basis):
            _, spreads, directions = torch.svd_lowrank(scaled.sub_(means[classes]), rank, niter=1)
            floor = (shrinkage * spreads.square().mean()).clamp(min=1e-12)
            self.basis, self.damping = directions.T.contiguous(), 1 - (1 + spreads.square() / floor).rsqrt()
        return self.whiten(means)

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(self.whiten(self.scale(features)))

    def whiten(self, scaled: Tensor) -> Tensor:
        centred = scaled - self.centre
        return centred - (centred @ self.basis.T * self.damping) @ self.basis


def prototypes(means: Tensor, counts: Tensor, lineages: Tensor, hierarchy: float, doubt: float) -> Tensor:
    """Each class's direction, as the posterior mean of a Gaussian process over the code's trees.

    A class is taken to be a vector of its own plus one for every node above it. The mean of many images
    stays as it is, and that of a few moves towards what the class's relatives suggest.

    Args:
        lineages: ``(levels, classes)``, the node that each class has at each level.
        hierarchy: The variance of a node's vector, beside the 1 of a class's own.
        doubt: The variance of one image around its class.
    """
    common_nodes = (lineages[:, :, None] == lineages[:, None, :]).sum(0)
    kernel = torch.eye(len(means)) + hierarchy * common_nodes
    return F.normalize(kernel @ torch.linalg.solve(kernel + torch.diag(doubt / counts), means))
