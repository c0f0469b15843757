"""Running a model on images as they are read, so that decoding and the network overlap."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from irmanet.annotator.predictions import Outputs
from irmanet.machine import in_order
from irmanet.readers.images import UnreadableImageError

Read = np.ndarray | UnreadableImageError
_GPU_BATCH = 32


class Model(Protocol):
    """What is needed here of an Annotator."""

    @property
    def device(self) -> torch.device: ...

    @property
    def has_own_code(self) -> bool: ...

    def outputs(self, images: Sequence[Tensor]) -> Outputs: ...


def side_by_side(model: Model, images: Iterable[Read]) -> Iterator[Outputs | UnreadableImageError]:
    """Each working copy's outputs, in order.

    On a CPU each image gets a thread to itself. No core then waits for another that is decoding, and an
    image's outputs are the same to the bit with any neighbours and on any number of cores.
    """
    threads = torch.get_num_threads()
    # A user's network may keep what it computes in attributes, as hooks do.
    if model.device.type != "cpu" or model.has_own_code or threads == 1:
        yield from in_turn(model, images)
        return
    _keep_freed_memory()
    pool = ThreadPoolExecutor(threads, initializer=_use_one_core)
    try:
        started = (pool.submit(partial(_outputs, model), [image]) for image in images)
        yield from (alone for (alone,) in in_order(started, ahead=4 * threads))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # Threads that start later would take the pool's number.


def in_turn(model: Model, images: Iterable[Read]) -> Iterator[Outputs | UnreadableImageError]:
    """The same with the whole device at work on one image or, if it is a GPU, on one batch."""
    _keep_freed_memory()
    remaining, size = iter(images), 1 if model.device.type == "cpu" else _GPU_BATCH
    while batch := list(islice(remaining, size)):
        yield from _outputs(model, batch)


def _keep_freed_memory() -> None:
    """glibc hands back what exceeds twice the largest block that was freed, and each layer faults it in anew.

    That takes a tenth of a transformer's time. This block is just under the most that glibc counts.
    """
    np.empty(31 * 2**20, np.uint8)


def _use_one_core() -> None:
    torch.get_num_threads()  # A thread takes the process's number at its first call, so that comes first.
    torch.set_num_threads(1)


def _outputs(model: Model, batch: Sequence[Read]) -> list[Outputs | UnreadableImageError]:
    images = [torch.from_numpy(image) for image in batch if isinstance(image, np.ndarray)]
    rows = iter(model.outputs(images).rows() if images else ())
    return [next(rows) if isinstance(image, np.ndarray) else image for image in batch]
