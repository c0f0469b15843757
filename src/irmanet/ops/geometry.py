"""Padding and resizing images of any shape to a square."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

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
        # Drawn on the CPU from a fixed seed, so an image gives the same input in training and in use.
        square += torch.rand(side, side, generator=torch.Generator().manual_seed(0)).to(square)
    square[..., top : top + height, left : left + width] = images
    return square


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
