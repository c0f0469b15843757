"""Detecting and correcting alterations: rotations by multiples of 90°, and inversion. Never mirroring."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet.models.discriminant.prototypes import NearestPrototype, Whitening
from irmanet.ops.constants import Floor

_ROTATIONS = (None, "turned left", "upside down", "turned right")
# An alteration's number is its count of 90° rotations to the left, plus 4 if the image is inverted.
ALTERATIONS = (*_ROTATIONS, *(", ".join(filter(None, ["negative", rotation])) for rotation in _ROTATIONS))
COSINE_FLOOR = Floor(value=0.02)  # Ratios of smaller cosines would be noise.
_RANK, _SHRINKAGE = 512, 0.3
_LEAST_IMAGES = 16
# The share that seems altered is under a tenth in upright IRMA images, and 3/4 in randomly rotated images.
_MOST_MISTAKEN = 1 / 3


class CorrectingEmbedder(nn.Module):
    """An ``embed`` that first corrects rotated or inverted images, and reports the corrections."""

    def embed_and_correct(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings, and the number of each image's alteration."""
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        return self.embed_and_correct(inputs)[0]


def embed_upright(embed: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return embeddings and alterations from any ``embed``. Alterations are 0 if it corrects none."""
    if isinstance(embed, CorrectingEmbedder):
        return embed.embed_and_correct(inputs)
    return embed(inputs), inputs.new_zeros(inputs.shape[0], dtype=torch.long)


def corrected(views: Tensor, alterations: Tensor) -> Tensor:
    """Correct the alterations: from ``(B, 2V, S, S)``, views and then inverted views, to ``(B, V, S, S)``."""
    numbers, (as_given, inverted) = alterations[:, None, None, None], views.chunk(2, dim=1)
    views = torch.where(numbers >= 4, inverted, as_given)
    views = torch.where(numbers % 2 == 1, views.mT.flip(-1), views)
    return torch.where(numbers % 4 >= 2, views.flip(-2, -1), views)


def corrections_of(alterations: Tensor) -> Tensor:
    """Return the number of the alteration that corrects each of these."""
    return alterations // 4 * 4 + -alterations % 4


def inverted(views: Tensor, padded: bool) -> Tensor:
    """Swap black and white in ``(B, V, S, S)`` floats. If they are ``padded``, the black borders stay."""
    if not padded:
        return 1 - views
    rows, columns = (_inside(views.amax(dim) > 0) for dim in (-1, -2))
    return (1 - views) * rows[..., :, None] * columns[..., None, :]


def _inside(used: Tensor) -> Tensor:
    """Mask the lines between two black borders, without those that scaling has blended with a border."""
    inside = (used.cumsum(-1) > 0) & (used.flip(-1).cumsum(-1).flip(-1) > 0)
    return 1 - F.max_pool1d((~inside).float(), 3, stride=1, padding=1)


class Upright(NearestPrototype):
    """Detects alterations by a prototype per class and alteration, as what is up depends on the body part.

    Attributes:
        allowed: A mask of the alterations that may be corrected.
    """

    allowed: Tensor
    cosine_floor = COSINE_FLOOR

    def __init__(self, width: int, rank: int, classes: int) -> None:
        super().__init__(Whitening(width, rank), torch.zeros(classes * len(ALTERATIONS), width))
        self.arguments = {"width": width, "rank": rank, "classes": classes}
        self.register_buffer("allowed", torch.ones(len(ALTERATIONS), dtype=torch.bool))

    @classmethod
    def of(
        cls,
        features: Tensor,
        classes: Tensor,
        patients: Tensor,
        others: Tensor,
        device: torch.device | None = None,
    ) -> "Upright | None":
        """Fit to ``(images, alterations, width)``, or return None if nothing could be corrected.

        If the training images are themselves often rotated or inverted, other patients' images seem
        altered as they are. That kind of alteration is then never corrected.

        Args:
            others: The features of further patients' images as they are. If they are few, a third of
                ``patients`` are held out in their place.
        """
        distinct, numbers = patients.unique(return_inverse=True)
        if len(features) < _LEAST_IMAGES or len(distinct) < 3:
            return None
        upright = judge = cls.fitted(features, classes, device)
        if len(others) < _LEAST_IMAGES:
            held_out = torch.randperm(len(distinct))[numbers] < len(distinct) // 3
            # An image whose class is unknown often seems altered, however it lies.
            known = torch.isin(classes, classes[~held_out])
            others = features[held_out & known if (held_out & known).any() else held_out, 0]
            judge = cls.fitted(features[~held_out], classes[~held_out], device)
        guesses, numbers = judge(others)[0], torch.arange(len(ALTERATIONS))
        for is_of_kind in (numbers % 4 > 0, numbers >= 4):
            if is_of_kind[guesses].float().mean() > _MOST_MISTAKEN:
                upright.allowed &= ~is_of_kind
        return upright if upright.allowed[1:].any() else None

    @classmethod
    def fitted(cls, features: Tensor, classes: Tensor, device: torch.device | None = None) -> "Upright":
        """Like ``of``, with every alteration allowed."""
        present, numbers = classes.unique(return_inverse=True)
        pairs = numbers[:, None] * len(ALTERATIONS) + torch.arange(len(ALTERATIONS))
        fitted = cls.fit(features.flatten(0, 1), pairs.flatten(), _RANK, _SHRINKAGE, device=device)
        upright = cls(features.shape[2], len(fitted.metric.basis), len(present))
        upright.metric, upright.prototypes = fitted.metric, fitted.prototypes
        return upright

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return each image's likeliest alteration and its margin: its cosine over the upright cosine."""
        cosines = self.best_cosines(features) * self.allowed
        best, alterations = cosines.max(1)
        return alterations, best / cosines[:, 0]

    def best_cosines(self, features: Tensor) -> Tensor:
        """Return ``(B, alterations)``: the cosine similarity to each alteration's nearest prototype."""
        cosines = self.cosines(features).unflatten(1, (-1, len(ALTERATIONS)))
        return cosines.amax(1).clamp(min=self.cosine_floor.value)
