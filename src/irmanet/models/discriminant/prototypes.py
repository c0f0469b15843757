"""A whitening of a frozen backbone's features, and a prototype for each class or set of labels."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet.models.heads import Head, Standardise
from irmanet.models.inference import Traits

_MOST_SETS = 512
_DOUBT = 0.3  # The number of images at which a set's mean weighs as much as the sum of its labels' vectors.


class Whitening(nn.Module):
    """A low-rank within-class whitening, followed by scaling each embedding to length one.

    Attributes:
        basis: The main directions in which images of one class differ, as rows.
        damping: The share of each direction that is taken away.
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
    def of(cls, features: Tensor, classes: Tensor, rank: int, shrinkage: float) -> tuple["Whitening", Tensor]:
        """Return a fitted whitening of at most this rank, and the class means that ``fit`` returns."""
        metric = cls(features.shape[1], min(rank, *features.shape))
        return metric, metric.fit(features, classes, shrinkage)

    def fit(self, features: Tensor, classes: Tensor, shrinkage: float) -> Tensor:
        """Fit the whitening, and return each class's whitened mean, not scaled to length one.

        Args:
            shrinkage: The variance added in every direction, as a share of the mean variance along ``basis``.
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

    A class is modelled as a class vector plus a vector for every node above it. The mean of many images
    stays as it is, and the mean of a few moves towards what the class's relatives suggest.

    Args:
        lineages: ``(levels, classes)``, the node that each class has at each level.
        hierarchy: The variance of a node's vector. A class vector's variance is 1.
        doubt: The noise variance: that of one image around its class.
    """
    common_nodes = (lineages[:, :, None] == lineages[:, None, :]).sum(0)
    kernel = torch.eye(len(means)) + hierarchy * common_nodes
    return F.normalize(kernel @ torch.linalg.solve(kernel + torch.diag(doubt / counts), means))


class LabelSetHead(Head):
    """A softmax over label sets. A label's odds are those of the sets with it against the sets without it."""

    traits = Traits(tied_labels=True)

    def __init__(self, width: int, sets: int, classes: int) -> None:
        super().__init__(multilabel=True)
        self.arguments = {"width": width, "sets": sets, "classes": classes}
        self.layers = nn.Sequential(nn.Linear(width, sets, bias=False), _LabelLogits(sets, classes))

    @classmethod
    def of(cls, weights: Tensor, sets: Tensor) -> "LabelSetHead":
        """Build a head from a row of weights for each row of ``sets``: 1, 0, or negative if unknown."""
        head = cls(weights.shape[1], *sets.shape)
        head.load_state_dict({"layers.0.weight": weights, "layers.1.sets": sets})
        return head


class _LabelLogits(nn.Module):
    sets: Tensor

    def __init__(self, sets: int, labels: int) -> None:
        super().__init__()
        self.register_buffer("sets", torch.zeros(sets, labels))

    def forward(self, logits: Tensor) -> Tensor:
        shares = logits.softmax(-1)
        yes, no = ((shares @ (self.sets == value).float()).clamp(min=1e-30).log() for value in (1, 0))
        return yes - no


def set_prototypes(means: Tensor, counts: Tensor, sets: Tensor) -> Tensor:
    """Return each label set's prototype. A mean of few images shrinks towards a sum of per-label vectors."""
    counts = counts.float()
    known, weights = (sets >= 0).float(), counts[:, None]
    prevalence = counts @ (sets == 1).float() / (counts @ known).clamp(min=1)
    # Centred, so that an unknown label adds nothing to that label's vector.
    design, overall = known * (sets - prevalence), counts @ means / counts.sum()
    normal = design.T @ (weights * design) + torch.eye(sets.shape[1])
    sums = overall + design @ torch.linalg.solve(normal, (weights * design).T @ (means - overall))
    return F.normalize(sums.lerp(means, weights / (weights + _DOUBT)))


def commonest_sets(sets: Tensor, counts: Tensor) -> Tensor:
    """Return the positions of the commonest sets, and of the commonest set with and without each label."""
    order = counts.argsort(descending=True, stable=True)
    firsts = [(sets[order] == value).int().argmax(0) for value in (1, 0)]
    return order[torch.cat([torch.arange(min(len(sets), _MOST_SETS)), *firsts]).unique()]
