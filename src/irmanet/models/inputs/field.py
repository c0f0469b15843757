"""Inputs that show the exposed field, and the field's augmentation for training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from irmanet import ops
from irmanet.models.inputs.prepare import InputSettings, Layer, Prepare, SquareImages, each_to_square
from irmanet.ops.constants import Constants
from irmanet.ops.field import FIELD_SEARCH, WIDE_SEARCH
from irmanet.ops.geometry import Padding, to_square, to_square_of_each
from irmanet.ops.numerics import quantise

_GAMMA_OCTAVES = 1.1
_MOST_SHARPENING = 1.5
_PAIRS, _NARROW = 0.4, 0.85  # How often a field is shown twice, if it is narrower than this.
_ZOOM_OUT = 0.75, 1.6  # Below 1, it zooms in.
_ASPECT_OCTAVES = 0.5
_ROTATION = 18  # A standard deviation, in degrees.
_MOST_FOG = 0.2


class Stretch(Constants):
    """Contrast stretching: the share ``clipped`` of the field's pixels becomes black, and as many white."""

    clipped: float


class _Field(NamedTuple):
    """Where an image's field is, and the grey levels that it spans."""

    rows: slice
    columns: slice
    black: float
    white: float

    @classmethod
    def of(cls, original: Tensor, box: Sequence[float], clipped: float) -> "_Field":
        rows, columns = map(_span, (box[:2], box[2:]), original.shape[-2:])
        top = torch.iinfo(original.dtype).max
        ranks = original[..., rows, columns].int().flatten().bincount(minlength=top + 1).cumsum(0)
        black = int((ranks <= clipped * ranks[-1]).sum())
        white = int((ranks < (1 - clipped) * ranks[-1]).sum())
        return cls(rows, columns, black / top, max(white, black + 1) / top)

    def cut_from(self, images: Tensor) -> Tensor:
        cut = ops.to_unit(images[..., self.rows, self.columns])
        return ((cut - self.black) / (self.white - self.black)).clamp(0, 1)


class _FindsFields(Prepare):
    """A ``Prepare`` that stores the constants with which it finds and stretches the exposed field."""

    field_search = FIELD_SEARCH
    stretch = Stretch(clipped=0.01)

    def _boxes(self, images: Sequence[Tensor]) -> list[list[float]]:
        search = self.field_search
        return ops.exposed_field(each_to_square(images, "squash", search.side), search).tolist()


class SquareFields(SquareImages, _FindsFields):
    """Like ``SquareImages``, but of the exposed field alone, with each layer's contrast stretched.

    The field is found in the first layer.
    """

    field_search = WIDE_SEARCH

    def assemble(self, stacks: Sequence[Tensor]) -> Tensor:
        boxes, channels = self._boxes([stack[:1] for stack in stacks]), []
        for at, padding in enumerate(self.paddings):
            pairs = zip(stacks, boxes, strict=True)
            fields = [self._cut(stack[at : at + 1], stack[at], box) for stack, box in pairs]
            channels.append(each_to_square(fields, padding, self.size))
        return quantise(torch.cat(channels, dim=1), stacks[0].dtype)

    def unrounded(self, layers: Tensor, original: Tensor) -> Tensor:
        stack = [layer.apply(original[None], self.filters)[0] for layer in self.layers]
        (box,), channels = (
            self._boxes(stack[:1]),
            zip(layers.split(1, dim=1), stack, self.paddings, strict=True),
        )
        return torch.cat(
            [to_square(self._cut(one, levels, box), padding, self.size) for one, levels, padding in channels],
            1,
        )

    def _cut(self, images: Tensor, levels: Tensor, box: Sequence[float]) -> Tensor:
        """Cut the box out of ``images``, and stretch it as the grey levels of ``levels`` need."""
        return _Field.of(levels, box, self.stretch.clipped).cut_from(images)


def square_input(settings: InputSettings, size: int) -> SquareImages:
    """Return the ``Prepare`` that makes this input, at this size."""
    return (SquareFields if settings.field else SquareImages)(
        settings.channels(size), settings.paddings, size
    )


class ViewsAndField(_FindsFields):
    """``(B, C, size, size)`` bytes: each layer made square, and then the exposed field, padded with black.

    Args:
        negatives: Whether the same views of the inverted radiograph follow. Their padding stays black,
            so they cannot be made by inverting the padded views.
    """

    def __init__(
        self, layers: list[dict[str, Any]], paddings: Sequence[Padding], size: int, negatives: bool
    ) -> None:
        super().__init__()
        self.arguments = {"layers": layers, "paddings": list(paddings), "size": size, "negatives": negatives}
        self.layers = [*(Layer(**layer) for layer in layers), Layer(name="original")]
        self.paddings: list[Padding] = [*paddings, "constant"]
        self.size, self.negatives = size, negatives

    def assemble(self, stacks: Sequence[Tensor]) -> Tensor:
        fields = self._fields([stack[-1:] for stack in stacks])
        if not stacks[0].is_cpu:
            return ops.to_bytes(self._views_of_each(stacks, fields))
        pairs = zip(stacks, fields, strict=True)
        return torch.cat(
            [ops.to_bytes(self._views(ops.to_unit(stack)[None], field)) for stack, field in pairs]
        )

    def unrounded(self, layers: Tensor, original: Tensor) -> Tensor:
        return self._views(layers, *self._fields([original]))

    def _views(self, layers: Tensor, field: _Field) -> Tensor:
        *whole, original = layers.split(1, dim=1)
        views = list(zip([*whole, field.cut_from(original)], self.paddings, strict=True))
        views += [(1 - view, padding) for view, padding in views] if self.negatives else []
        return torch.cat([to_square(view, padding, self.size) for view, padding in views], dim=1)

    def _views_of_each(self, stacks: Sequence[Tensor], fields: Sequence[_Field]) -> Tensor:
        """``_views`` of images of mixed sizes as one batch, which saves a GPU many small kernels."""
        *whole, originals = zip(*(stack.split(1) for stack in stacks), strict=True)
        cut = [image[:, field.rows, field.columns] for image, field in zip(originals, fields, strict=True)]
        ranges = torch.tensor([(field.black, field.white - field.black) for field in fields])
        black, span = ranges.to(stacks[0].device).T[..., None, None, None]

        def view(at: int, negative: bool) -> Tensor:
            def levels(pixels: Tensor) -> Tensor:
                values = ops.to_unit(pixels)
                values = ((values - black) / span).clamp(0, 1) if at == len(whole) else values
                return 1 - values if negative else values

            return to_square_of_each([*whole, cut][at], self.paddings[at], self.size, levels)

        signs = (False, True) if self.negatives else (False,)
        return torch.cat([view(at, negative) for negative in signs for at in range(len(whole) + 1)], dim=1)

    def _fields(self, originals: Sequence[Tensor]) -> list[_Field]:
        pairs = zip(originals, self._boxes(originals), strict=True)
        return [_Field.of(original, box, self.stretch.clipped) for original, box in pairs]


def _span(ends: Sequence[float], length: int) -> slice:
    start = min(round(ends[0] * length), length - 1)
    return slice(start, max(round(ends[1] * length), start + 1))


def variants(fields: Tensor, random: torch.Generator) -> Tensor:
    """Augment fields, given as ``(B, 1, S, S)`` floats that are padded with black.

    The random changes imitate another contrast curve, a detector's local contrast, both sides on one plate,
    a wider or tighter border, a squashed image, a slanted limb and a grey background.
    """
    from kornia.geometry import get_rotation_matrix2d, warp_affine  # Slow to load.

    def between(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(len(fields), 1, 1, 1, generator=random)

    images, side = fields**2 ** between(-_GAMMA_OCTAVES, _GAMMA_OCTAVES), fields.shape[-1]
    blurred = F.interpolate(F.adaptive_avg_pool2d(images, max(2, side // 12)), side, mode="bicubic")
    images = (images + between(-_MOST_SHARPENING / 2, _MOST_SHARPENING).relu() * (images - blurred)).clamp(
        0, 1
    )
    paired = (between(0, 1) < _PAIRS).flatten().tolist()
    images = torch.stack([_pair(one) if both else one for one, both in zip(images, paired, strict=True)])
    angles = _ROTATION * torch.randn(len(fields), generator=random)
    zooms, aspects = between(*_ZOOM_OUT), 2 ** between(-_ASPECT_OCTAVES, _ASPECT_OCTAVES)
    scales = (torch.cat([aspects, 1 / aspects], dim=1).sqrt() / zooms).flatten(1)
    moves = get_rotation_matrix2d(torch.full((len(fields), 2), (side - 1) / 2), angles, scales)
    moves[..., 2] += side * (1 - scales) * (torch.rand(len(fields), 2, generator=random) - 0.5) / 2
    fog = between(0, _MOST_FOG)
    return fog + (1 - fog) * warp_affine(images, moves, (side, side))


def _pair(image: Tensor) -> Tensor:
    """Put a narrow field beside its mirror image. A wide field stays as it is."""
    side, used = image.shape[-1], image[0].amax(0).nonzero()[:, 0]
    if not len(used) or used[-1] - used[0] > _NARROW * side:
        return image
    field = image[None, ..., used[0] : used[-1] + 1]
    return ops.resize(ops.pad_to_square(torch.cat([field, field.flip(-1)], dim=-1), "constant"), side)[0]
