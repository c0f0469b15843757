"""Full float32 precision, for results that are stored or must agree between devices."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

import torch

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
