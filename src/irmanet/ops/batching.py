"""Splitting a batch into parts that fit a CPU's cache."""

from collections.abc import Callable

import torch
from torch import Tensor


def in_parts(op: Callable[[Tensor], Tensor], images: Tensor, pixels: int) -> Tensor:
    """Apply an op to about ``pixels`` at a time on a CPU, where more would fall out of its cache."""
    if not images.is_cpu:
        return op(images)
    return torch.cat([op(part) for part in images.split(max(1, pixels // images.shape[-2:].numel()))])
