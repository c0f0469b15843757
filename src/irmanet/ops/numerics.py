"""How ops compute: on floats in [0, 1], in full float32 precision, and in parts that fit a CPU's cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

import torch
from torch import Tensor

_BACKENDS: Any = torch.backends
_OPERATIONS = (_BACKENDS.cudnn.conv, _BACKENDS.cuda.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.matmul)

# The settings belong to the process, so only the last thread to leave may put them back.
_lock = Lock()
_found: list[list[str]] = []


def to_unit(images: Tensor) -> Tensor:
    """Scale uint8 or uint16 to [0, 1]. Floats pass unchanged."""
    if images.dtype not in (torch.uint8, torch.uint16):
        return images
    # Given a plain number, a GPU multiplies by its reciprocal, which leaves many levels a last bit off.
    return (floats := images.float()).div_(floats.new_full((), torch.iinfo(images.dtype).max))


def to_bytes(images: Tensor) -> Tensor:
    """Round floats in [0, 1] to the nearest of 256 levels."""
    return quantise(images, torch.uint8)


def quantise(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Round floats in [0, 1] to the nearest level of uint8 or uint16."""
    white = torch.iinfo(dtype).max
    return (images * white).round().clamp(0, white).to(dtype)


def require_grey(images: Tensor) -> None:
    """Refuse anything but a float batch with one channel."""
    if images.ndim != 4 or images.shape[1] != 1 or not images.is_floating_point():
        raise ValueError(f"Expected floats of shape (B, 1, H, W), got {images.dtype} {tuple(images.shape)}.")


@contextmanager
def true_float32() -> Iterator[None]:
    """Turn off autocast and TF32. TF32 keeps three digits, and is the default of a GPU's convolutions."""
    with _lock:
        _found.append([operation.fp32_precision for operation in _OPERATIONS])
        for operation in _OPERATIONS:
            operation.fp32_precision = "ieee"
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        with _lock:
            for operation, precision in zip(_OPERATIONS, _found.pop(), strict=True):
                operation.fp32_precision = precision


def in_parts(op: Callable[[Tensor], Tensor], images: Tensor, pixels: int) -> Tensor:
    """Apply an op to about ``pixels`` at a time on a CPU, where more would fall out of its cache."""
    if not images.is_cpu:
        return op(images)
    return torch.cat([op(part) for part in images.split(max(1, pixels // images.shape[-2:].numel()))])
