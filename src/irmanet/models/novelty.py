"""Comparing an embedding with the training images: how novel it is, and whether its neighbours agree."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet.irma import Scheme
from irmanet.models.retrieval import NO_CLASS

_MOST_ROWS = 4096
_NOVELTY_RANK, _NEIGHBOUR_RANK = 64, 128
_ANCHORS_A_GROUP = 8  # What a group may have even if there are very many groups.
_SHARPNESS = 10.0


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

    @staticmethod
    def of(embeddings: Tensor, positions: Tensor) -> "Novelty":
        """Fit to the rows at ``positions``, or to an evenly spaced sample if there are very many."""
        sample = embeddings[_evenly(positions, _MOST_ROWS)]
        return Novelty(sample.shape[1], _rank(sample, _NOVELTY_RANK))._fit(sample)

    def forward(self, embeddings: Tensor) -> Tensor:
        return _residual(self._compared(embeddings) - self.mean, self.basis) / self.length

    def agreement(self, embeddings: Tensor, probabilities: Tensor) -> Tensor:
        """Return 1 for each image, since there are no neighbours to ask."""
        return embeddings.new_ones(len(embeddings))

    @property
    def has_neighbours(self) -> bool:
        return False

    def _compared(self, embeddings: Tensor) -> Tensor:
        return F.normalize(embeddings[:, -self.last :]) if self.last else embeddings

    def _fit(self, sample: Tensor) -> Self:
        self.mean, self.length = sample.mean(0), sample.norm(dim=1).mean().clamp(min=1e-12)
        self.basis = _principal_axes(sample - self.mean, len(self.basis))
        return self


class Neighbours(Novelty):
    """The PCA residual, and a nearest-neighbour classifier that gives a second opinion on the head's answer.

    The neighbours are anchors: midpoints between a training image and the most similar image of its group,
    in the first principal components. So the model's size is bounded, and it holds no image's embedding.

    Args:
        anchors: The number of anchors, and of their principal components.
        sharpness: A group's vote falls with this power of the squared distance to its nearest anchor.

    Attributes:
        groups: Each class's group: the body region of an IRMA code, or else the class itself.
        weights: How much each compared value counts for the neighbours.
    """

    anchors: Tensor
    anchor_groups: Tensor
    anchor_basis: Tensor
    groups: Tensor
    weights: Tensor

    def __init__(
        self,
        width: int,
        rank: int,
        last: int | None,
        headroom: float,
        anchors: list[int],
        classes: int,
        sharpness: float,
    ) -> None:
        super().__init__(width, rank, last, headroom)
        self.arguments |= {"last": last, "headroom": headroom}
        self.arguments |= {"anchors": anchors, "classes": classes, "sharpness": sharpness}
        self._sharpness = sharpness
        self.register_buffer("anchors", torch.zeros(anchors))
        self.register_buffer("anchor_groups", torch.zeros(anchors[0], dtype=torch.long))
        self.register_buffer("anchor_basis", torch.zeros(anchors[1], last or width))
        self.register_buffer("groups", torch.zeros(classes, dtype=torch.long))
        self.register_buffer("weights", torch.ones(last or width))

    @classmethod
    def fitted(
        cls,
        embeddings: Tensor,
        positions: np.ndarray,
        targets: np.ndarray,
        scheme: Scheme,
        classes: Sequence[str],
        last: int | None = None,
        headroom: float = 1.0,
        weights: Tensor | None = None,
    ) -> Self:
        """Fit to the training rows at ``positions``, or to a sample if there are very many.

        Args:
            targets: Each row's class number or ``NO_CLASS``. With several labels, there are no anchors.
        """
        rows, groups = torch.from_numpy(positions), groups_of(scheme, classes)
        members = {} if scheme.is_multilabel else _members(rows, torch.from_numpy(targets), groups)
        sample = embeddings[_evenly(rows, _MOST_ROWS)]
        ranks = [_rank(sample[:, -(last or 0) :], most) for most in (_NOVELTY_RANK, _NEIGHBOUR_RANK)]
        anchors = [sum(map(len, members.values())), ranks[1] if members else 0]
        part = cls(sample.shape[1], ranks[0], last, headroom, anchors, len(classes), _SHARPNESS)
        part._fit(part._compared(sample))
        part.groups, part.length = groups, sample.norm(dim=1).mean().clamp(min=1e-12)
        part.weights = part.weights if weights is None else weights
        if members:
            part.anchor_basis = _principal_axes(part._weighted(sample), ranks[1])
            points = (part._weighted(embeddings[chosen]) @ part.anchor_basis.T for chosen in members.values())
            part.anchors = torch.cat(list(map(_midpoints, points)))
            part.anchor_groups = torch.tensor([group for group, chosen in members.items() for _ in chosen])
        return part

    def forward(self, embeddings: Tensor) -> Tensor:
        residual = _residual(self._compared(embeddings) - self.mean, self.basis)
        return residual if self.last else residual / self.length

    def agreement(self, embeddings: Tensor, probabilities: Tensor) -> Tensor:
        """Return the chance that the neighbours and the head's ``probabilities`` name the same group."""
        if not self.has_neighbours:
            return super().agreement(embeddings, probabilities)
        points = self._weighted(embeddings)
        # Each anchor lies in the subspace, so this is the squared distance in all dimensions.
        squares = points.square().sum(1, keepdim=True) + self.anchors.square().sum(1)
        squares = (squares - 2 * points @ self.anchor_basis.T @ self.anchors.T).clamp(min=1e-12)
        nearest = torch.full_like(probabilities, torch.inf)  # There are at most as many groups as classes.
        nearest.scatter_reduce_(1, self.anchor_groups.expand_as(squares), squares, "amin")
        votes = (-self._sharpness * nearest.log()).softmax(1)
        return (probabilities * votes[:, self.groups]).sum(1).clamp(max=1)

    @property
    def has_neighbours(self) -> bool:
        return len(self.anchors) > 0

    def _weighted(self, embeddings: Tensor) -> Tensor:
        return (self._compared(embeddings) - self.mean) * self.weights


def groups_of(scheme: Scheme, classes: Sequence[str]) -> Tensor:
    """Number each class's group. Neighbours tell body regions apart, but seldom a left from a right hand."""
    axes = [axis.name for axis in scheme.axes]
    if "anatomy" in axes:
        classes = [label.split("-")[axes.index("anatomy")][0] for label in classes]
    return torch.from_numpy(np.unique(classes, return_inverse=True)[1])


def _members(rows: Tensor, targets: Tensor, groups: Tensor) -> dict[int, Tensor]:
    """Sample the labelled rows of each group, so that a rare group keeps all of its rows."""
    rows = rows[targets[rows] != NO_CLASS]
    of_rows = groups[targets[rows]]
    present = of_rows.unique().tolist()
    most = max(_ANCHORS_A_GROUP, _MOST_ROWS // max(1, len(present)))
    return {group: _evenly(rows[of_rows == group], most) for group in present}


def _midpoints(points: Tensor) -> Tensor:
    """Average each point with the nearest other point."""
    distances = torch.cdist(points, points).fill_diagonal_(torch.inf)
    return (points + points[distances.argmin(1)]) / 2


def _principal_axes(centred: Tensor, rank: int) -> Tensor:
    if not rank:
        return centred.new_zeros(0, centred.shape[1])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return torch.svd_lowrank(centred, rank)[2].T.contiguous()


def _residual(centred: Tensor, basis: Tensor) -> Tensor:
    return (centred - centred @ basis.T @ basis).norm(dim=1)


def _evenly(positions: Tensor, most: int) -> Tensor:
    return positions[:: -(-len(positions) // most)]


def _rank(sample: Tensor, most: int) -> int:
    return min(most, min(sample.shape) // 4)
