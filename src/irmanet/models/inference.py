"""Running a model."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from irmanet.core.environment import in_order
from irmanet.core.terminal import progress
from irmanet.data.readers.images import UnreadableImageError
from irmanet.ops import true_float32

# On a CPU, small batches of images are faster, since their feature maps stay in its cache.
_CPU_PIXELS, _GPU_PIXELS = 2**18, 2**22

_RUNNERS_UP = 4

Read = np.ndarray | UnreadableImageError
_GPU_BATCH = 32


@torch.no_grad()
@true_float32()
def infer(module: nn.Module, rows: np.ndarray, device: torch.device, task: str) -> Tensor:
    """The module's output for every row, on the CPU.

    Always in float32, so that a saved model repeats a run's predictions on other hardware.
    """
    module.to(device).eval()
    batch_size = 256
    if rows.ndim == 4:
        pixels = _CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS
        batch_size = min(256, max(1, pixels // math.prod(rows.shape[2:])))
    outputs = torch.empty(0)
    with progress(task, len(rows)) as bar:
        for start in range(0, len(rows), batch_size):
            batch = module(torch.tensor(rows[start : start + batch_size], device=device))
            if start == 0:
                outputs = torch.empty(len(rows), *batch.shape[1:])
            outputs[start : start + batch_size] = batch
            bar.update(len(batch))
    return outputs


@dataclass(frozen=True)
class Outputs:
    """A model's tensors, with one row for each image.

    Attributes:
        probabilities: Calibrated, in the order of the model's classes.
        novelties: How unlike the training images each image is.
        alterations: The index in ``ALTERATIONS`` of what was corrected in each image, if known.
    """

    embeddings: Tensor
    probabilities: Tensor
    novelties: Tensor
    alterations: Tensor | None = None

    @classmethod
    def cat(cls, batches: Iterable["Outputs"]) -> "Outputs":
        return cls(*map(torch.cat, zip(*(batch._tensors for batch in batches), strict=True)))

    def rows(self) -> list["Outputs"]:
        """Split into one batch of size one per image."""
        return list(map(Outputs, *(tensor.split(1) for tensor in self._tensors)))

    @property
    def _tensors(self) -> list[Tensor]:
        return [tensor for tensor in vars(self).values() if tensor is not None]


@dataclass(frozen=True)
class Prediction:
    """A model's prediction for one image.

    Attributes:
        image: Its file or, for an image in memory, its type, such as ``<ndarray>``.
        label: Several labels are sorted and joined by ``|``, which gives ``""`` for none.
        confidence: The probability that nothing in ``label`` is wrong or missing.
        runners_up: The most probable other classes, with their probabilities.
        flag: ``unsure``, ``unfamiliar`` (like nothing in training) or None. A model that had no
            validation images cannot tell, and says ``unchecked``.
        undone: The inversion or rotation that was corrected, such as ``negative, upside down``; or None.
        embedding: The float32 vector that a search compares.
    """

    image: Path
    label: str
    confidence: float
    runners_up: Sequence[tuple[str, float]]
    flag: str | None
    undone: str | None = None
    embedding: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False, compare=False)
    _probabilities: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False, compare=False)
    _classes: Sequence[str] = field(default=(), repr=False, compare=False)

    @property
    def probabilities(self) -> dict[str, float]:
        """Each class's calibrated probability. Built on request, since a dictionary takes more memory."""
        return dict(zip(self._classes, self._probabilities.tolist(), strict=True))


def runners_up(
    probabilities: Tensor, classes: Sequence[str], given: Collection[str]
) -> list[tuple[str, float]]:
    """Return one image's most probable classes, apart from the ``given`` classes."""
    values, order = (
        part[: len(given) + _RUNNERS_UP].tolist() for part in probabilities.sort(descending=True, stable=True)
    )
    leaders = zip((classes[at] for at in order), values, strict=True)
    return [leader for leader in leaders if leader[0] not in given][:_RUNNERS_UP]


class Model(Protocol):
    """The attributes of an Annotator that this module uses."""

    @property
    def device(self) -> torch.device: ...

    @property
    def has_own_code(self) -> bool: ...

    def outputs(self, images: Sequence[Tensor]) -> Outputs: ...


def side_by_side(model: Model, images: Iterable[Read]) -> Iterator[Outputs | UnreadableImageError]:
    """Yield each working copy's outputs in order, with one thread per image on a CPU.

    No core then waits for another that is decoding, and an image's outputs are bit-identical whatever
    the other images and the number of cores.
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
        torch.set_num_threads(threads)  # Or threads that start later would also use only one core.


def in_turn(model: Model, images: Iterable[Read]) -> Iterator[Outputs | UnreadableImageError]:
    """Like ``side_by_side``, but the whole device works on one image or, on a GPU, on one batch."""
    _keep_freed_memory()
    remaining, size = iter(images), 1 if model.device.type == "cpu" else _GPU_BATCH
    while batch := list(islice(remaining, size)):
        yield from _outputs(model, batch)


def _keep_freed_memory() -> None:
    """Raise glibc's trim threshold by freeing a block just under the largest size that it adapts to.

    glibc returns free memory beyond twice the largest freed block, and each layer then faults it in again.
    That takes a tenth of a transformer's time.
    """
    np.empty(31 * 2**20, np.uint8)


def _use_one_core() -> None:
    torch.get_num_threads()  # A thread's first call copies the process's setting, so it must come first.
    torch.set_num_threads(1)


def _outputs(model: Model, batch: Sequence[Read]) -> list[Outputs | UnreadableImageError]:
    images = [torch.from_numpy(image) for image in batch if isinstance(image, np.ndarray)]
    rows = iter(model.outputs(images).rows() if images else ())
    return [next(rows) if isinstance(image, np.ndarray) else image for image in batch]
