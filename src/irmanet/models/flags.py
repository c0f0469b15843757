"""The flags ``unsure`` and ``unfamiliar``, which ask for review, and the novelty score behind the second."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet.core.settings import Settings
from irmanet.ops.constants import Constants

_MOST_DIRECTIONS = 64
_MOST_ROWS = 4096

# The shares of the validation images that each limit flags.
_UNSURE_SHARE, _UNFAMILIAR_SHARE = 0.03, 0.01
UNCHECKED = "unchecked"
FLAG_MEANINGS = {
    "unsure": "the model doubts this label",
    "unfamiliar": "like nothing that the model was trained on",
    UNCHECKED: "this model cannot tell when it is in doubt",
}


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


class NeverUnsure(Constants):
    """The probability from which a prediction is never ``unsure``, with two classes and with more."""

    of_two: float
    of_more: float

    def among(self, classes: int) -> float:
        return self.of_two if classes == 2 else self.of_more


NEVER_UNSURE = NeverUnsure(of_two=0.75, of_more=0.5)  # Three to one against one rival, or else even odds.


class Limits(Settings):
    """The limits beyond which an image is flagged. A model without validation images has none.

    Attributes:
        least_probability: An image is ``unsure`` if its likeliest class, or its whole set of labels,
            is less probable than this.
        most_novelty: An image is ``unfamiliar`` if its novelty is above this.
    """

    least_probability: float
    most_novelty: float

    @classmethod
    def of(
        cls, top_probabilities: np.ndarray, novelties: np.ndarray, classes: int, headroom: float = 1.0
    ) -> Self:
        """Set the limits at quantiles of held-out images. ``headroom`` comes from the model's ``Novelty``."""
        least = float(np.quantile(top_probabilities, _UNSURE_SHARE))
        return cls(
            least_probability=min(NEVER_UNSURE.among(classes), least),
            most_novelty=headroom * float(np.quantile(novelties, 1 - _UNFAMILIAR_SHARE, method="higher")),
        )

    def flag(
        self, top_probability: float, novelty: float, classes: int, never_unsure: NeverUnsure = NEVER_UNSURE
    ) -> str | None:
        if novelty > self.most_novelty:
            return "unfamiliar"
        # The likeliest class is never below chance, so a limit at or below chance would flag nothing.
        least = self.least_probability
        if least <= 1 / classes:
            least = never_unsure.among(classes)
        return "unsure" if top_probability < least else None
