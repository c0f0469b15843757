"""The annotation paper's six inputs: layers of a radiograph, padded or squashed to a square."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from irmanet import ops
from irmanet.data.image_store import ORIGINAL
from irmanet.ops.geometry import Padding
from irmanet.settings import Settings

LayerName = Literal["original", "nlmeans", "clahe"]


class Layer(Settings):
    """One version of a radiograph at its own aspect ratio. ``strength`` is the filter's one parameter."""

    name: LayerName
    strength: float = 0.0

    @property
    def key(self) -> str:
        return self.name if self.name == ORIGINAL else f"{self.name}-{self.strength!r}"

    def apply(self, originals: Tensor) -> Tensor:
        """From bytes to bytes, both ``(B, 1, H, W)``."""
        if self.name == ORIGINAL:
            return originals
        enhance = ops.clahe if self.name == "clahe" else ops.nl_means
        return ops.to_bytes(enhance(ops.to_unit(originals), self.strength))


class InputSettings(Settings):
    """Which layers become the channels, and how they are made square."""

    name: str
    layers: tuple[LayerName, ...] = Field(min_length=1, max_length=3)
    padding: Padding
    size: int | None = Field(ge=32, le=2048)
    clahe_limit: float = Field(gt=0, le=1)
    nlmeans_strength: PositiveFloat

    def idle_keys(self) -> list[str]:
        """The config keys of the filters that this input does not use."""
        keys = {"clahe": "input.clahe_limit", "nlmeans": "input.nlmeans_strength"}
        return [key for layer, key in keys.items() if layer not in self.layers]

    def channels(self) -> list[dict[str, Any]]:
        """The layers with their settings, as a ``Prepare`` takes them."""
        strengths = {"original": 0.0, "clahe": self.clahe_limit, "nlmeans": self.nlmeans_strength}
        return [{"name": name, "strength": strengths[name]} for name in self.layers]


def by_shape(function: Callable[[Tensor], Tensor], images: Sequence[Tensor]) -> list[Tensor]:
    """Apply a batched function to images of mixed sizes, one batch for each size."""
    groups = defaultdict(list)
    for position, image in enumerate(images):
        groups[image.shape].append(position)
    results: dict[int, Tensor] = {}
    for positions in groups.values():
        results.update(zip(positions, function(torch.stack([images[at] for at in positions])), strict=True))
    return [results[position] for position in range(len(images))]


class Prepare(nn.Module):
    """The first part of an Annotator: from radiographs to inputs of one shape.

    The cache keeps each image's ``layers`` and calls ``assemble`` on them, so it gives
    what ``forward`` would.

    Attributes:
        arguments: JSON values from which the part is built again.
    """

    arguments: dict[str, Any]
    layers: Sequence[Layer] = (Layer(name="original"),)

    def assemble(self, stacks: Sequence[Tensor]) -> Tensor:
        """From each image's layers, ``(C, H, W)`` bytes, to a batch of inputs."""
        raise NotImplementedError

    def forward(self, originals: Sequence[Tensor]) -> Tensor:
        """From working copies, ``(1, H, W)`` bytes, to a batch of inputs."""
        return self.assemble(
            by_shape(lambda batch: torch.cat([layer.apply(batch) for layer in self.layers], dim=1), originals)
        )


class SquareImages(Prepare):
    """Layers as channels, made square and scaled: ``(B, C, size, size)`` bytes."""

    def __init__(self, layers: list[dict[str, Any]], padding: Padding, size: int) -> None:
        super().__init__()
        self.arguments = {"layers": layers, "padding": padding, "size": size}
        self.layers = [Layer(**layer) for layer in layers]
        self.padding, self.size = padding, size

    def assemble(self, stacks: Sequence[Tensor]) -> Tensor:
        return torch.stack(by_shape(self._square, stacks))

    def _square(self, batch: Tensor) -> Tensor:
        images = ops.to_unit(batch)
        if self.padding != "squash":  # Squashing twice would only blur.
            images = ops.pad_to_square(images, self.padding)
        return ops.to_bytes(ops.resize(images, self.size))
