"""A network's inputs: layers of a radiograph, padded or squashed to a square."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal, assert_never

import torch
from pydantic import Field, PositiveFloat, ValidationInfo, field_validator
from torch import Tensor, nn

from irmanet import ops
from irmanet.core.settings import Settings
from irmanet.core.terminal import log
from irmanet.data.readers.decoding import WORKING_SIDE, Resolution
from irmanet.data.readers.images import has_more_than_8_bits
from irmanet.data.records import Record, spread
from irmanet.errors import IrmanetError
from irmanet.ops.constants import Constants
from irmanet.ops.contrast import KNEE
from irmanet.ops.geometry import Padding, to_square, to_square_of_each
from irmanet.ops.numerics import quantise
from irmanet.ops.transforms import LayerName

MAX_SIZE = 4096  # About a detector's side. One such image takes a small network gigabytes to train on.
_HEADERS = 16  # How many files are asked for their depth.


class Filters(Constants):
    """The fixed parameters of the filters: CLAHE's tiles per side, and the radii of non-local means."""

    clahe_tiles: int
    patch_radius: int
    search_radius: int


_FILTERS = Filters(clahe_tiles=8, patch_radius=4, search_radius=4)


class Layer(Settings):
    """A radiograph, filtered or not, at its original aspect ratio.

    Attributes:
        strength: The filter's parameter.
        side: The longer side of the working copy that it is made from, at most.
        bits: The depth of that working copy, and of the layer.
    """

    name: LayerName
    strength: float = 0.0
    side: int = Field(default=WORKING_SIDE, ge=WORKING_SIDE, le=MAX_SIZE)
    bits: Literal[8, 16] = 8

    @property
    def resolution(self) -> Resolution:
        return Resolution(self.side, self.bits)

    @property
    def key(self) -> str:
        return self.name if self.name == "original" else f"{self.name}-{self.strength!r}"

    def apply(self, originals: Tensor, filters: Filters = _FILTERS) -> Tensor:
        """Filter ``(B, 1, H, W)`` uint8 or uint16, and keep the shape and the dtype."""
        if self.name == "original":
            return originals
        if self.name == "clahe" and originals.dtype == torch.uint16:  # kornia would round to 8 bits.
            return torch.stack(
                [ops.clahe_of_each([one], self.strength, filters.clahe_tiles)[0] for one in originals]
            )
        if self.name == "clahe":
            return ops.CLAHE(self.strength, filters.clahe_tiles)(originals)
        if self.name == "nlmeans":
            radii = filters.patch_radius, filters.search_radius
            return quantise(ops.nl_means(ops.to_unit(originals), self.strength, *radii), originals.dtype)
        if self.name == "highpass":
            # One by one, since a batch's size changes the blur's rounding, and the filter magnifies that.
            filtered = [ops.high_pass(one, self.strength) for one in ops.to_unit(originals).split(1)]
            return quantise(torch.cat(filtered), originals.dtype)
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
        return [quantise(image, originals[0].dtype) for image in denoised]


class InputSettings(Settings):
    """Which layers become the channels, and the padding that makes them square: one, or one per layer.

    Attributes:
        working_size: The longer side of the working copy. None is 512 pixels, or more if the input is larger.
        bits: The depth of the working copy, the layers and the input.
    """

    name: str
    layers: tuple[LayerName, ...] = Field(min_length=1, max_length=3)
    field: bool = False
    padding: Padding | tuple[Padding, ...]
    size: int | None = Field(ge=32, le=MAX_SIZE)
    clahe_limit: float = Field(gt=0, le=1)
    nlmeans_strength: PositiveFloat
    working_size: int | None = Field(default=None, ge=WORKING_SIDE, le=MAX_SIZE)
    bits: Literal[8, 16] = 8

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
        """The config keys that this input does not use."""
        keys = {"clahe": "input.clahe_limit", "nlmeans": "input.nlmeans_strength"}
        unused = [key for layer, key in keys.items() if layer not in self.layers]
        is_small = max(self.size or 0, self.working_size or 0) <= WORKING_SIDE
        return unused + ["input.working_size"] * is_small

    def log_lost_detail(self, records: Sequence[Record]) -> None:
        """Say so if these settings drop pixels that the input has room for, or bits that some files have."""
        if self.size and self.working_size and self.working_size < self.size:
            log(
                f"input.working_size={self.working_size} scales images down below input.size={self.size}. "
                "To keep their detail, add input.working_size=null."
            )
        if self.bits == 8 and any(has_more_than_8_bits(one.path) for one in spread(records, _HEADERS)):
            log("Some files have more than 8 bits, and are rounded to 8. To keep all, add input.bits=16.")

    def resolution(self, size: int = 0) -> Resolution:
        """The resolution of the working copy for squares of this size."""
        return Resolution(self.working_size or max(WORKING_SIDE, size), self.bits)

    def side_for_crops(self, size: int, share: float) -> int:
        """The side of the squares from which crops of ``share`` of it are cut, and scaled to ``size``.

        The squares are larger than ``size``, so that the crops keep their detail.
        """
        if (most := self.resolution(size).side) == WORKING_SIDE:
            return max(size, min(2 * size, WORKING_SIDE)) if share < 1 else size
        return max(size, min(round(size / share), 2 * size, most if self.working_size else MAX_SIZE))

    def channels(self, size: int = 0) -> list[dict[str, Any]]:
        """The layers with their settings, as a ``Prepare`` of squares of this size takes them."""
        side, bits, _ = resolution = self.resolution(size)
        # The standard resolution is left out, since it would change the cache's keys.
        finer = {} if resolution.is_standard else {"side": side, "bits": bits}
        strengths = {
            "original": 0.0,
            "clahe": self.clahe_limit,
            "nlmeans": self.nlmeans_strength,
            "highpass": KNEE,
        }
        return [{"name": name, "strength": strengths[name], **finer} for name in self.layers]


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
    """From ``(C, H, W)`` integers of mixed sizes to ``(B, C, size, size)`` floats."""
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

    @property
    def resolution(self) -> Resolution:
        """The resolution of the working copies that it takes."""
        return self.layers[0].resolution

    def assemble(self, stacks: Sequence[Tensor]) -> Tensor:
        """From each image's layers, ``(C, H, W)`` uint8 or uint16, to a batch of inputs."""
        raise NotImplementedError

    def unrounded(self, layers: Tensor, original: Tensor) -> Tensor:
        """Like ``assemble`` on a batch of floats, but differentiable: it does not round to integers.

        Args:
            original: The working copy of which all rows of ``layers`` are versions.
        """
        return self.assemble(list(layers))

    def forward(self, images: Sequence[Tensor | Sequence[Tensor]]) -> Tensor:
        """From working copies, each ``(1, H, W)`` or a list of one ``(H, W)``, to a batch of inputs."""
        originals = [copies[0][None] for copies in images]
        layers = [layer.apply_to_each(originals, self.filters) for layer in self.layers]
        return self.assemble([torch.cat(channels) for channels in zip(*layers, strict=True)])


class SquareImages(Prepare):
    """Layers as channels, made square and scaled: ``(B, C, size, size)`` uint8 or uint16."""

    def __init__(self, layers: list[dict[str, Any]], paddings: Sequence[Padding], size: int) -> None:
        super().__init__()
        self.arguments = {"layers": layers, "paddings": list(paddings), "size": size}
        self.layers = [Layer(**layer) for layer in layers]
        self.paddings, self.size = paddings, size

    def assemble(self, stacks: Sequence[Tensor]) -> Tensor:
        dtype = stacks[0].dtype
        if stacks[0].is_cpu:
            return torch.stack(
                by_shape(lambda batch: quantise(self._squares(ops.to_unit(batch)), dtype), stacks)
            )
        pairs = zip(zip(*(stack.split(1) for stack in stacks), strict=True), self.paddings, strict=True)
        return quantise(torch.cat([to_square_of_each(*pair, self.size) for pair in pairs], dim=1), dtype)

    def unrounded(self, layers: Tensor, original: Tensor) -> Tensor:
        return self._squares(layers)

    def _squares(self, layers: Tensor) -> Tensor:
        pairs = zip(layers.split(1, 1), self.paddings, strict=True)
        return torch.cat([to_square(layer.contiguous(), padding, self.size) for layer, padding in pairs], 1)
