"""Recognising quarter turns and negatives, and undoing them. Nothing is ever mirrored."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet.models.discriminant.prototypes import Metric
from irmanet.ops.constants import Floor

_TURNS = (None, "turned left", "upside down", "turned right")
# An alteration's number is its quarter turns to the left, plus 4 for a negative.
ALTERATIONS = (*_TURNS, *(", ".join(filter(None, ["negative", turn])) for turn in _TURNS))
COSINE_FLOOR = Floor(value=0.02)  # Ratios of smaller ones would be noise.
_RANK, _SHRINKAGE = 512, 0.3
_MOST_CLASSES = 256
_LEAST_IMAGES = 16
_MOST_MISTAKEN = 1 / 3  # Of upright IRMA images it is under a tenth, and of those in any turn three quarters.


class Undoing(nn.Module):
    """An ``embed`` that sets images right first, and can tell what it undid."""

    def undoing(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings, and the number of each image's alteration."""
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        return self.undoing(inputs)[0]


def embed_upright(embed: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """``Undoing.undoing`` for any ``embed``."""
    if isinstance(embed, Undoing):
        return embed.undoing(inputs)
    return embed(inputs), inputs.new_zeros(inputs.shape[0], dtype=torch.long)


def undone(views: Tensor, alterations: Tensor) -> Tensor:
    """From ``(B, 2V, S, S)``, views and then their negatives, to upright positives: ``(B, V, S, S)``."""
    numbers, (as_given, inverted) = alterations[:, None, None, None], views.chunk(2, dim=1)
    views = torch.where(numbers >= 4, inverted, as_given)
    views = torch.where(numbers % 2 == 1, views.mT.flip(-1), views)
    return torch.where(numbers % 4 >= 2, views.flip(-2, -1), views)


class Upright(nn.Module):
    """A prototype for each class in each alteration, since what is up depends on the body part.

    Attributes:
        allowed: The alterations that may be undone.
    """

    prototypes: Tensor
    allowed: Tensor
    cosine_floor = COSINE_FLOOR

    def __init__(self, width: int, rank: int, classes: int) -> None:
        super().__init__()
        self.arguments = {"width": width, "rank": rank, "classes": classes}
        self.metric = Metric(width, rank)
        self.register_buffer("prototypes", torch.zeros(classes * len(ALTERATIONS), width))
        self.register_buffer("allowed", torch.ones(len(ALTERATIONS), dtype=torch.bool))

    @classmethod
    def of(cls, features: Tensor, classes: Tensor) -> "Upright | None":
        """From ``(images, alterations, width)``; or None, if there is nothing that could be undone.

        Where they lie in mixed turns, or are negatives as often as not, held-out ones seem altered as they
        are. That kind of alteration is then left alone.
        """
        commonest = classes.bincount().argsort(descending=True, stable=True)[:_MOST_CLASSES]
        kept = torch.isin(classes, commonest)
        features, classes = features[kept], classes[kept]
        if len(features) < _LEAST_IMAGES:
            return None
        held_out = torch.randperm(len(features)) < len(features) // 3
        guesses, _ = cls.fitted(features[~held_out], classes[~held_out])(features[held_out, 0])
        upright, numbers = cls.fitted(features, classes), torch.arange(len(ALTERATIONS))
        for is_of_kind in (numbers % 4 > 0, numbers >= 4):
            if is_of_kind[guesses].float().mean() > _MOST_MISTAKEN:
                upright.allowed &= ~is_of_kind
        return upright if upright.allowed[1:].any() else None

    @classmethod
    def fitted(cls, features: Tensor, classes: Tensor) -> "Upright":
        """Like ``of``, with every alteration allowed."""
        present, numbers = classes.unique(return_inverse=True)
        pairs = numbers[:, None] * len(ALTERATIONS) + torch.arange(len(ALTERATIONS))
        metric, means = Metric.of(features.flatten(0, 1), pairs.flatten(), _RANK, _SHRINKAGE)
        upright = cls(features.shape[2], len(metric.basis), len(present))
        upright.metric, upright.prototypes = metric, F.normalize(means)
        return upright

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's likeliest alteration, and how many times better that fits than none."""
        cosines = self.cosines(features) * self.allowed
        best, alterations = cosines.max(1)
        return alterations, best / cosines[:, 0]

    def cosines(self, features: Tensor) -> Tensor:
        """``(B, alterations)``, each with the nearest class."""
        cosines = (self.metric(features) @ self.prototypes.T).unflatten(1, (-1, len(ALTERATIONS)))
        return cosines.amax(1).clamp(min=self.cosine_floor.value)
