"""The nearest-prototype classifier: a whitening of features, and a prototype for each class or label set."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet.core.terminal import log
from irmanet.models.heads import Head, Standardise
from irmanet.models.inference import Traits
from irmanet.ops import true_float32

# Scales from cosines to logits, close to what calibration then fits.
COSINE_TO_LOGIT, COSINE_TO_SET_LOGIT = 40.0, 20.0
_MOST_SETS = 512
# The number of images at which a set's mean weighs as much as the sum of its labels' vectors.
_SET_NOISE_VARIANCE = 0.3
_ROWS_AT_ONCE = 2048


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
    def of(
        cls,
        features: Tensor,
        classes: Tensor,
        rank: int,
        shrinkage: float,
        device: torch.device | None = None,
        weights: Tensor | None = None,
    ) -> tuple["Whitening", Tensor]:
        """Return a fitted whitening of at most this rank, and the class means that ``fit`` returns.

        Args:
            device: A GPU to fit on, if it has the memory. The arguments and the results are on the CPU.
        """
        shape = features.shape[1], min(rank, *features.shape)
        if device and device.type != "cpu":
            try:
                whitening = cls(*shape).to(device)
                with true_float32():
                    means = whitening.fit(features.to(device), classes.to(device), shrinkage, weights)
                return whitening.cpu(), means.cpu()
            except torch.OutOfMemoryError:
                log("The features do not fit in the GPU's memory, so the CPU fits their whitening.")
        whitening = cls(*shape)
        return whitening, whitening.fit(features, classes, shrinkage, weights)

    def fit(
        self, features: Tensor, classes: Tensor, shrinkage: float, weights: Tensor | None = None
    ) -> Tensor:
        """Fit the whitening, and return each class's whitened mean, not scaled to length one.

        Args:
            shrinkage: The variance added in every direction, as a share of the mean variance along ``basis``.
            weights: How much each row counts. By default all count equally.
        """
        weights = features.new_ones(len(features)) if weights is None else weights.to(features.device)
        self.scale.fit(features)
        scaled = self.scale(features)
        means = _class_means(scaled, classes, torch.arange(len(classes), device=classes.device), weights)
        self.centre = means.mean(0)
        if rank := len(self.basis):
            deviations = scaled.sub_(means[classes]).mul_(weights.sqrt()[:, None])
            _, spreads, directions = torch.svd_lowrank(deviations, rank, niter=1)
            floor = (shrinkage * spreads.square().mean()).clamp(min=1e-12)
            self.basis, self.damping = directions.T.contiguous(), 1 - (1 + spreads.square() / floor).rsqrt()
        return self.whiten(means)

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(self.whiten(self.scale(features)))

    def whiten(self, scaled: Tensor) -> Tensor:
        centred = scaled - self.centre
        return centred - (centred @ self.basis.T * self.damping) @ self.basis


def _class_means(features: Tensor, classes: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Average these rows by class, a few at a time, in float32. A class without rows gets zeros."""
    sums = torch.zeros(int(classes.max()) + 1, features.shape[1], device=features.device)
    for batch in rows.split(_ROWS_AT_ONCE):
        sums.index_add_(0, classes[batch], features[batch].float() * weights[batch, None])
    totals = weights.new_zeros(len(sums)).index_add_(0, classes[rows], weights[rows])
    return sums / totals.where(totals > 0, 1)[:, None]


class NearestPrototype(nn.Module):
    """Classifies features by their cosine similarity, after whitening, to a prototype of each class.

    Attributes:
        metric: The whitening, under its name in saved models.
        prototypes: A row of length one for each class, or of zeros if nothing is known of the class.
    """

    prototypes: Tensor

    def __init__(self, whitening: Whitening, prototypes: Tensor) -> None:
        super().__init__()
        self.metric = whitening
        self.register_buffer("prototypes", prototypes)

    @staticmethod
    def fit(
        features: Tensor,
        classes: Tensor,
        rank: int,
        shrinkage: float,
        to_prototypes: Callable[[Tensor], Tensor] = F.normalize,
        rows: tuple[Tensor, Tensor] | None = None,
        device: torch.device | None = None,
        weights: Tensor | None = None,
    ) -> "NearestPrototype":
        """Fit the whitening and the prototypes.

        Args:
            classes: Each row's class number. Without ``rows``, every number up to the highest occurs.
            to_prototypes: Turns the whitened class means into prototypes.
            rows: The rows to fit the whitening to, and the rows to average for the class means. By default
                both are all rows. Only the first are copied, which bounds the memory for a large archive.
            device: Where the whitening is fitted. The result is on the CPU.
            weights: How much each row counts. By default all count equally.
        """
        weights = torch.ones(len(features)) if weights is None else weights
        if rows is None:
            whitening, means = Whitening.of(features, classes, rank, shrinkage, device, weights)
        else:
            few, many = rows
            _, numbers = classes[few].unique(return_inverse=True)
            whitening, _ = Whitening.of(features[few].float(), numbers, rank, shrinkage, device, weights[few])
            means = whitening.whiten(whitening.scale(_class_means(features, classes, many, weights)))
            means *= classes[many].bincount(minlength=len(means))[:, None] > 0
        return NearestPrototype(whitening, to_prototypes(means))

    def cosines(self, features: Tensor) -> Tensor:
        """From ``(B, width)`` to ``(B, classes)``."""
        return self.metric(features) @ self.prototypes.T


def prototypes(
    means: Tensor, counts: Tensor, lineages: Tensor, hierarchy: float, noise_variance: float
) -> Tensor:
    """Each class's direction, as the posterior mean of a Gaussian process over the code's trees.

    A class is modelled as a class vector plus a vector for every node above it. The mean of many images
    stays as it is, and the mean of a few moves towards what the class's relatives suggest.

    Args:
        lineages: ``(levels, classes)``, the node that each class has at each level.
        hierarchy: The variance of a node's vector. A class vector's variance is 1.
        noise_variance: The variance of one image around its class.
    """
    common_nodes = (lineages[:, :, None] == lineages[:, None, :]).sum(0)
    kernel = torch.eye(len(means)) + hierarchy * common_nodes
    return F.normalize(kernel @ torch.linalg.solve(kernel + torch.diag(noise_variance / counts), means))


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
    return F.normalize(sums.lerp(means, weights / (weights + _SET_NOISE_VARIANCE)))


def commonest_sets(sets: Tensor, counts: Tensor) -> Tensor:
    """Return the positions of the commonest sets, and of the commonest set with and without each label."""
    order = counts.argsort(descending=True, stable=True)
    firsts = [(sets[order] == value).int().argmax(0) for value in (1, 0)]
    return order[torch.cat([torch.arange(min(len(sets), _MOST_SETS)), *firsts]).unique()]
