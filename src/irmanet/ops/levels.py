"""Grey levels: floats in [0, 1] to compute with, bytes to store."""

import torch
from torch import Tensor


def to_unit(images: Tensor) -> Tensor:
    """Scale bytes to [0, 1]. Floats pass unchanged."""
    if images.dtype != torch.uint8:
        return images
    # Given a plain number, a GPU multiplies by its reciprocal, which leaves many levels a last bit off.
    return images.float().div_(images.new_full((), 255))


def to_bytes(images: Tensor) -> Tensor:
    """Round floats in [0, 1] to the nearest of 256 levels."""
    return (images * 255).round().clamp(0, 255).to(torch.uint8)


def require_grey(images: Tensor) -> None:
    """Refuse anything but a float batch with one channel."""
    if images.ndim != 4 or images.shape[1] != 1 or not images.is_floating_point():
        raise ValueError(f"Expected floats of shape (B, 1, H, W), got {images.dtype} {tuple(images.shape)}.")
