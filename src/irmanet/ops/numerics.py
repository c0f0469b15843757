"""How ops compute: in full float32 precision, and in parts that fit the cache of a CPU."""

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
