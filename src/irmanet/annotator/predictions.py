"""What a model makes of images: tensors first, and from those a prediction for each."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_RUNNERS_UP = 4


@dataclass(frozen=True)
class Outputs:
    """A model's tensors, with one row for each image.

    Attributes:
        probabilities: Calibrated, in the order of the model's classes.
        novelties: How unlike the training images each image is.
        alterations: The numbers of those that were undone, if the model has told them.
    """

    embeddings: Tensor
    probabilities: Tensor
    novelties: Tensor
    alterations: Tensor | None = None

    @classmethod
    def cat(cls, batches: Iterable["Outputs"]) -> "Outputs":
        return cls(*map(torch.cat, zip(*(batch._tensors for batch in batches), strict=True)))

    def rows(self) -> list["Outputs"]:
        """A batch of one for each image."""
        return list(map(Outputs, *(tensor.split(1) for tensor in self._tensors)))

    @property
    def _tensors(self) -> list[Tensor]:
        return [tensor for tensor in vars(self).values() if tensor is not None]


@dataclass(frozen=True)
class Prediction:
    """What a model says of an image.

    Attributes:
        image: Its file or, for an image in memory, its type, such as ``<ndarray>``.
        label: Several labels are sorted and joined by ``|``, which gives ``""`` for none.
        confidence: The probability that nothing in ``label`` is wrong or missing.
        runners_up: The most probable other classes, with their probabilities.
        flag: ``unsure``, ``unfamiliar`` (like nothing in training) or None. A model that had no
            validation images cannot tell, and says ``unchecked``.
        undone: How the image lay before the model set it right, such as ``negative, upside down``; or None.
        embedding: The float32 vector that a search compares.
    """

    image: Path
    label: str
    confidence: float
    runners_up: Sequence[tuple[str, float]]
    flag: str | None
    undone: str | None = None
    embedding: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False, compare=False)
    _probabilities: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False, compare=False)
    _classes: Sequence[str] = field(default=(), repr=False, compare=False)

    @property
    def probabilities(self) -> dict[str, float]:
        """Each class's calibrated probability. Made on request, since a dictionary outweighs its values."""
        return dict(zip(self._classes, self._probabilities.tolist(), strict=True))


def runners_up(
    probabilities: Tensor, classes: Sequence[str], given: Collection[str]
) -> list[tuple[str, float]]:
    """One image's most probable classes other than those that it was given."""
    values, order = (
        part[: len(given) + _RUNNERS_UP].tolist() for part in probabilities.sort(descending=True, stable=True)
    )
    leaders = zip((classes[at] for at in order), values, strict=True)
    return [leader for leader in leaders if leader[0] not in given][:_RUNNERS_UP]
