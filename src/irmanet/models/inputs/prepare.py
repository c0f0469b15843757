"""The annotation paper's six inputs: layers of a radiograph, padded or squashed to a square."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, assert_never

import torch
from pydantic import Field, PositiveFloat, ValidationInfo, field_validator
from torch import Tensor, nn

from irmanet import ops
from irmanet.core.settings import Settings
from irmanet.errors import IrmanetError
from irmanet.ops.constants import Constants
from irmanet.ops.geometry import Padding, to_square, to_square_of_each
from irmanet.ops.transforms import LayerName


class Filters(Constants):
    """The fixed parameters of the filters: CLAHE's tiles per side, and the radii of non-local means."""

    clahe_tiles: int
    patch_radius: int
    search_radius: int


_FILTERS = Filters(clahe_tiles=8, patch_radius=4, search_radius=4)


class Layer(Settings):
    """A radiograph, filtered or not, at its original aspect ratio. ``strength`` is the filter's parameter."""

    name: LayerName
    strength: float = 0.0

    @property
    def key(self) -> str:
        return self.name if self.name == "original" else f"{self.name}-{self.strength!r}"

    def apply(self, originals: Tensor, filters: Filters = _FILTERS) -> Tensor:
        """Filter ``(B, 1, H, W)`` bytes, and return bytes of the same shape."""
        if self.name == "original":
            return originals
        if self.name == "clahe":
            return ops.CLAHE(self.strength, filters.clahe_tiles)(originals)
        if self.name == "nlmeans":
            return ops.NLMeans(self.strength, filters.patch_radius, filters.search_radius)(originals)
        assert_never(self.name)

    def apply_to_each(self, originals: Sequence[Tensor], filters: Filters = _FILTERS) -> list[Tensor]:
        """Like ``apply``, for ``(1, H, W)`` images of mixed sizes."""
        if self.name == "original":
            return list(originals)
        if self.name not in ("clahe", "nlmeans") or all(image.is_cpu for image in originals):
            return by_shape(lambda batch: self.apply(batch, filters), originals)
        # A GPU would spend its time on launching hundreds of small kernels for each size.
        if self.name == "clahe":
            return ops.clahe_of_each(originals, self.strength, filters.clahe_tiles)
        images = [ops.to_unit(image) for image in originals]
        denoised = ops.nl_means_of_each(images, self.strength, filters.patch_radius, filters.search_radius)
        return [ops.to_bytes(image) for image in denoised]


class InputSettings(Settings):
    """Which layers become the channels, and the padding that makes them square: one, or one per layer."""

    name: str
    layers: tuple[LayerName, ...] = Field(min_length=1, max_length=3)
    field: bool = False
    padding: Padding | tuple[Padding, ...]
    size: int | None = Field(ge=32, le=2048)
    clahe_limit: float = Field(gt=0, le=1)
    nlmeans_strength: PositiveFloat

    @field_validator("padding")
    @classmethod
    def _one_for_each_layer(cls, padding: Any, others: ValidationInfo) -> Any:
        if isinstance(padding, tuple) and len(padding) != len(others.data.get("layers", padding)):
            raise ValueError("a list needs one padding for each of input.layers")
        return padding

    @property
    def paddings(self) -> Sequence[Padding]:
        return [self.padding] * len(self.layers) if isinstance(self.padding, str) else self.padding

    def require_one_picture(self) -> None:
        """Refuse mixed paddings, for methods that take the layers as the channels of one image."""
        if len(set(self.paddings)) > 1:
            raise IrmanetError(
                "input.padding: only model=discriminant takes layers that are padded differently."
            )

    def unused_keys(self) -> list[str]:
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


def each_to_square(images: Sequence[Tensor], padding: Padding, size: int) -> Tensor:
    """From ``(C, H, W)`` bytes of mixed sizes to ``(B, C, size, size)`` floats."""
    if images[0].is_cpu:
        return torch.stack(by_shape(lambda batch: to_square(ops.to_unit(batch), padding, size), images))
    return to_square_of_each(images, padding, size)


class Prepare(nn.Module):
    """The first part of an Annotator: from radiographs to inputs of one shape.

    The cache keeps each image's ``layers`` and calls ``assemble`` on them, so it gives
    what ``forward`` would.

    Attributes:
        arguments: JSON values from which the part is built again.
    """

    arguments: dict[str, Any]
    layers: Sequence[Layer] = (Layer(name="original"),)
    filters = _FILTERS

    def assemble(self, stacks: Sequence[Tensor]) -> Tensor:
        """From each image's layers, ``(C, H, W)`` bytes, to a batch of inputs."""
        raise NotImplementedError

    def unrounded(self, layers: Tensor, original: Tensor) -> Tensor:
        """Like ``assemble`` on a batch of floats, but differentiable: it does not round to bytes.

        Args:
            original: The working copy of which all rows of ``layers`` are versions.
        """
        return self.assemble(list(layers))

    def forward(self, originals: Sequence[Tensor]) -> Tensor:
        """From working copies, ``(1, H, W)`` bytes, to a batch of inputs."""
        layers = [layer.apply_to_each(originals, self.filters) for layer in self.layers]
        return self.assemble([torch.cat(channels) for channels in zip(*layers, strict=True)])


class SquareImages(Prepare):
    """Layers as channels, made square and scaled: ``(B, C, size, size)`` bytes."""

    def __init__(self, layers: list[dict[str, Any]], paddings: Sequence[Padding], size: int) -> None:
        super().__init__()
        self.arguments = {"layers": layers, "paddings": list(paddings), "size": size}
        self.layers = [Layer(**layer) for layer in layers]
        self.paddings, self.size = paddings, size

    def assemble(self, stacks: Sequence[Tensor]) -> Tensor:
        if stacks[0].is_cpu:
            return torch.stack(
                by_shape(lambda batch: ops.to_bytes(self._squares(ops.to_unit(batch))), stacks)
            )
        pairs = zip(zip(*(stack.split(1) for stack in stacks), strict=True), self.paddings, strict=True)
        return ops.to_bytes(torch.cat([to_square_of_each(*pair, self.size) for pair in pairs], dim=1))

    def unrounded(self, layers: Tensor, original: Tensor) -> Tensor:
        return self._squares(layers)

    def _squares(self, layers: Tensor) -> Tensor:
        pairs = zip(layers.split(1, 1), self.paddings, strict=True)
        return torch.cat([to_square(layer.contiguous(), padding, self.size) for layer, padding in pairs], 1)
