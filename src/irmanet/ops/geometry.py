"""Padding and resizing images of any shape to a square."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from irmanet.ops.numerics import to_unit, true_float32

Padding = Literal["repeat", "constant", "noise", "squash"]


def pad_to_square(images: Tensor, padding: Padding = "repeat") -> Tensor:
    """Centre images in a square as wide as their longer side.

    Args:
        images: ``(B, C, H, W)`` in [0, 1].
        padding: What fills the gaps. ``repeat`` puts the image's first rows or columns before it and
            its last ones after it, unmirrored and as often as needed. ``constant`` is black. ``noise``
            is one fixed pattern of uniform noise. ``squash`` stretches the image instead.

    Returns:
        ``(B, C, S, S)`` with ``S = max(H, W)``.
    """
    height, width = images.shape[-2:]
    side = max(height, width)
    top, left = (side - height) // 2, (side - width) // 2
    if padding == "squash":
        return resize(images, side)
    if padding == "repeat":
        return _repeat(_repeat(images, -2, top, side), -1, left, side)
    square = images.new_zeros(*images.shape[:2], side, side)
    if padding == "noise":
        square += _noise(side).to(square)
    square[..., top : top + height, left : left + width] = images
    return square


def _noise(side: int) -> Tensor:
    # Drawn on the CPU from a fixed seed, so an image gives the same input in training and in use.
    return torch.rand(side, side, generator=torch.Generator().manual_seed(0))


def _repeat(images: Tensor, dim: int, before: int, side: int) -> Tensor:
    length = images.shape[dim]
    after = side - length - before
    spans = [torch.arange(*span, device=images.device) for span in ((0, before), (0, length), (-after, 0))]
    return images.index_select(dim, torch.cat(spans) % length)


def resize(images: Tensor, size: int | tuple[int, int]) -> Tensor:
    """Scale ``(B, C, H, W)`` to ``size``, bilinearly and without aliasing."""
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def to_square(images: Tensor, padding: Padding, size: int) -> Tensor:
    """Pad or squash ``(B, C, H, W)``, and scale it to ``(B, C, size, size)``. Differentiable."""
    # Squashing twice would only blur.
    return resize(images if padding == "squash" else pad_to_square(images, padding), size)


@true_float32()
def to_square_of_each(
    images: Sequence[Tensor], padding: Padding, size: int, levels: Callable[[Tensor], Tensor] = to_unit
) -> Tensor:
    """``to_square`` of images of mixed sizes, within rounding, in kernels that each serve the whole batch.

    One gather lays every padded square in the corner of a canvas, and two matrix products scale it.

    Args:
        images: ``(C, H, W)`` each.
        levels: Turns a batch of the images' values into floats, pixel by pixel. Padding is not affected.

    Returns:
        ``(B, C, size, size)``.
    """
    pixels = torch.cat([image.flatten(1) for image in images], dim=1)
    if pixels.dtype == torch.uint16:  # Which a GPU cannot gather.
        pixels = to_unit(pixels)
    shapes = [image.shape[-2:] for image in images]
    starts = accumulate((shape.numel() for shape in shapes[:-1]), initial=0)
    table = torch.tensor([(start, *shape) for start, shape in zip(starts, shapes, strict=True)])
    table, most = table.to(pixels.device, non_blocking=True), max(map(max, shapes))
    lengths, at = table[:, 1:, None], torch.arange(most, device=pixels.device)  # Rows, and then columns.
    sides = lengths if padding == "squash" else lengths.amax(1, keepdim=True).expand_as(lengths)
    inner = at - (sides - lengths) // 2
    sources = torch.where(inner < 0, at, torch.where(inner < lengths, inner, at - sides)) % lengths
    row_starts = table[:, :1] + sources[:, 0] * lengths[:, 1]
    canvas = levels(pixels[:, row_starts[:, :, None] + sources[:, 1, None]].movedim(1, 0))
    if padding in ("constant", "noise"):
        inside, fill = (inner >= 0) & (inner < lengths), canvas.new_zeros(())
        if padding == "noise":  # A smaller square's noise is the start of the same sequence.
            noise = _noise(most).flatten().to(canvas, non_blocking=True)
            fill = noise[at[:, None] * sides[:, :1] + at][:, None]
        canvas = canvas.where((inside[:, 0, :, None] & inside[:, 1, None])[:, None], fill)
    down, across = _bilinear_weights(sides, most, size).to(canvas.dtype).split(1, dim=1)
    return down @ canvas @ across.mT


def _bilinear_weights(sides: Tensor, most: int, size: int) -> Tensor:
    """From ``(..., 1)`` lengths to ``(..., size, most)`` matrices that scale as ``resize`` does."""
    sides = sides[..., None]
    sources, targets = (torch.arange(count, device=sides.device) + 0.5 for count in (most, size))
    scales = sides / size
    distances = (sources - targets[:, None] * scales).abs() / scales.clamp(min=1)
    weights = (1 - distances).relu() * (sources < sides)
    return weights / weights.sum(-1, keepdim=True)
