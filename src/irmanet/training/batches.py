"""Which rows make each batch, and how they reach the device."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from irmanet.models.inputs.cache import MappedRows
from irmanet.ops import to_unit

_RESIDENT_SHARE = 0.4  # Of a GPU's free memory; the network needs the rest.
_UPLOAD_BYTES = 2**27


@dataclass(frozen=True)
class Draw:
    """Which rows make a batch and, in training, the seed of its augmentation."""

    positions: np.ndarray
    seed: int | None = None


def count_batches(images: int, batch_size: int, limit: int | float | None = None) -> int:
    """Count an epoch's batches. They are near equal in size, so none is dropped or too small to normalise."""
    parts = max(1, min(math.ceil(images / batch_size), images // 2))
    return min(parts, (math.ceil(limit * parts) if isinstance(limit, float) else limit) or parts)


def evaluation_draws(positions: np.ndarray, batch_size: int, rank: int = 0, ranks: int = 1) -> list[Draw]:
    """Return one process's share of the batches that hold each position once, in order.

    All processes get equally many batches, or one would wait for the others for ever. So if there are fewer
    positions than processes, each process gets them all.
    """
    if len(positions) < ranks:
        rank, ranks = 0, 1
    size = max(batch_size, ranks)
    batches = np.split(positions, range(size, len(positions) - ranks + 1, size))
    return [Draw(batch[rank::ranks]) for batch in batches if len(batch)]


class Rows:
    """One input for each record, on the host and, if they fit, on a GPU too.

    Attributes:
        keep_on_gpu: Whether to copy all rows to the GPU with the first batch, instead of sending each batch.
        were_on_gpu: Whether this process has made that copy.
    """

    def __init__(self, array: np.ndarray, keep_on_gpu: bool) -> None:
        self.array, self.keep_on_gpu, self.were_on_gpu = array, keep_on_gpu, False
        self._resident: Tensor | None = None

    def take(self, positions: np.ndarray, device: torch.device) -> Tensor:
        """Return these rows on the device: as they are stored, or as floats if they have 16 bits."""
        rows = self._gather(positions, device)
        # torch can do little with uint16 but convert it.
        return to_unit(rows.view(torch.uint16)) if self.array.dtype == np.uint16 else rows

    def _gather(self, positions: np.ndarray, device: torch.device) -> Tensor:
        if self.keep_on_gpu and device.type == "cuda":
            if self._resident is None:
                self._upload(device)
            if self._resident is not None:
                return self._resident[send(positions, device)]
        return send(self.array[positions], device)

    def fit_into(self, memory: int) -> bool:
        """Whether the rows leave a network enough of this many bytes."""
        return self.array.nbytes < _RESIDENT_SHARE * memory

    def release(self) -> None:
        """Free the copy on the GPU."""
        self._resident = None

    def _upload(self, device: torch.device) -> None:
        if self.fit_into(torch.cuda.mem_get_info(device)[0]):
            with suppress(torch.OutOfMemoryError):  # Another program may have been quicker.
                self._resident = self._copy_to(device)
        self.keep_on_gpu = self.were_on_gpu = self._resident is not None

    def _copy_to(self, device: torch.device) -> Tensor:
        """Copy all rows a part at a time, so that the host holds few. A GPU cannot gather uint16."""
        rows = self.array.view(np.int16) if self.array.dtype == np.uint16 else self.array
        resident = torch.empty(rows.shape, dtype=torch.tensor(rows[:0]).dtype, device=device)
        step = max(1, _UPLOAD_BYTES * len(rows) // rows.nbytes)
        for start in range(0, len(rows), step):
            resident[start : start + step] = torch.tensor(rows[start : start + step], device=device)
        return resident

    def __getstate__(self) -> dict[str, Any]:
        # Other processes map the cache file themselves instead of receiving a copy of it.
        file = self.array.path if isinstance(self.array, MappedRows) else None
        return {**self.__dict__, "array": file or self.array, "_resident": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if not isinstance(self.array, np.ndarray):
            self.array = MappedRows.open(self.array)


def send(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device. Only a copy from pinned memory is sure not to wait for the GPU."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@contextmanager
def restoring_generators() -> Iterator[None]:
    """Undo ``seed_generators`` and every draw afterwards, so that the caller's random numbers go on."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if gpus is not None:
            torch.cuda.set_rng_state_all(gpus)
        elif torch.cuda.is_available():
            # Reading the state would have started CUDA, which forbids forking. No GPU had drawn yet.
            torch.cuda.manual_seed_all(torch.initial_seed())
