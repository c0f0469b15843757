"""Running a model, on stored rows or on images as they are read, and what it gives for each image."""

import math
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from irmanet.core.environment import in_order
from irmanet.core.terminal import progress
from irmanet.data.readers.decoding import Resolution
from irmanet.data.readers.images import UnreadableImageError, read_copies, with_file_digest
from irmanet.data.readers.parallel import read_each
from irmanet.ops import true_float32

T = TypeVar("T")
R = TypeVar("R")

# On a CPU, small batches of images are faster, since their feature maps stay in its cache.
_CPU_PIXELS, _GPU_PIXELS = 2**18, 2**22
_GPU_BATCH = 32
_RUNNERS_UP = 4


@dataclass(frozen=True)
class Traits:
    """What a model's part declares in its attribute ``traits``, so that no caller asks for the part's class.

    Attributes:
        reads_images: False if another program must compute the inputs.
        no_export: What keeps the part from being exported, as in "this model has a forest".
        no_gradients: What has no gradients, as in "this model's forest has none".
        tied_labels: A head's labels come from one softmax, so they are calibrated together.
        calibrated: A head's probabilities need no correction for the class prior.
        sets_thresholds: A head's thresholds are part of its rule, so calibration must not move them.
    """

    reads_images: bool = True
    no_export: str | None = None
    no_gradients: str | None = None
    tied_labels: bool = False
    calibrated: bool = False
    sets_thresholds: bool = False

    @classmethod
    def of(cls, part: nn.Module) -> "Traits":
        declared = getattr(part, "traits", None)
        return declared if isinstance(declared, cls) else cls()


@dataclass(frozen=True)
class Outputs:
    """A model's tensors, with one row for each image.

    Attributes:
        probabilities: Calibrated, in the order of the model's classes.
        novelties: How unlike the training images each image is.
        alterations: The index in ``ALTERATIONS`` of what was corrected in each image, if known.
        agreements: How far each image's nearest training images agree with the head, from 0 to 1, if known.
    """

    embeddings: Tensor
    probabilities: Tensor
    novelties: Tensor
    alterations: Tensor | None = None
    agreements: Tensor | None = None

    @classmethod
    def cat(cls, batches: Iterable["Outputs"]) -> "Outputs":
        tensors = [batch._tensors for batch in batches]
        return cls(**{name: torch.cat([batch[name] for batch in tensors]) for name in tensors[0]})

    def rows(self) -> list["Outputs"]:
        """Split into one batch of size one per image."""
        tensors, count = self._tensors.items(), len(self.probabilities)
        return [Outputs(**{name: tensor[at : at + 1] for name, tensor in tensors}) for at in range(count)]

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}


@dataclass(frozen=True)
class Prediction:
    """A model's prediction for one image.

    Attributes:
        image: Its file or, for an image in memory, its type, such as ``<ndarray>``.
        label: Several labels are sorted and joined by ``|``, which gives ``""`` for none.
        confidence: The probability that nothing in ``label`` is wrong or missing. It is lowered for an
            image that is unlike the training images.
        runners_up: The most probable other classes, with their probabilities, lowered likewise.
        flag: ``unsure``, ``unfamiliar`` (like nothing in training) or None. A model that had no
            validation images cannot tell, and says ``unchecked``.
        undone: The inversion or rotation that was corrected, such as ``negative, upside down``; or None.
        embedding: The float32 vector that a search compares.
        low: For a regression, the lower end of the 90% interval around the number in ``label``.
        high: Its upper end. ``confidence`` is then that 90%, lowered likewise.
        images: For a group, the number of its images. ``image`` is then the group's name.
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
    low: float | None = None
    high: float | None = None
    images: int = field(default=1, repr=False)

    @property
    def probabilities(self) -> dict[str, float]:
        """Each class's calibrated probability, which unlike ``confidence`` is never lowered for novelty."""
        return dict(zip(self._classes, self._probabilities.tolist(), strict=True))


def runners_up(
    probabilities: Tensor, classes: Sequence[str], given: Collection[str], discount: float = 1.0
) -> list[tuple[str, float]]:
    """Return one image's most probable classes, apart from the ``given``, with discounted probabilities."""
    values, order = (
        part[: len(given) + _RUNNERS_UP].tolist() for part in probabilities.sort(descending=True, stable=True)
    )
    ranked = zip((classes[at] for at in order), values, strict=True)
    return [(name, value * discount) for name, value in ranked if name not in given][:_RUNNERS_UP]


@torch.no_grad()
@true_float32()
def infer(
    module: nn.Module, rows: np.ndarray, device: torch.device, task: str, positions: np.ndarray | None = None
) -> Tensor:
    """Return the module's output for every row, on the CPU. Rows that are not at ``positions`` get zeros.

    Always in float32, so that what is fitted to the outputs does not depend on the hardware.
    """
    positions = np.arange(len(rows)) if positions is None else positions
    module.to(device).eval()
    batch_size = 256
    if rows.ndim == 4:
        pixels = _CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS
        batch_size = min(256, max(1, pixels // math.prod(rows.shape[2:])))
    outputs = torch.empty(0)
    with progress(task, len(positions)) as bar:
        for start in range(0, len(positions), batch_size):
            part = positions[start : start + batch_size]
            batch = module(torch.tensor(rows[part], device=device))
            if start == 0:
                outputs = torch.zeros(len(rows), *batch.shape[1:])
            outputs[part] = batch.to(outputs)
            bar.update(len(batch))
    return outputs


class Model(Protocol):
    """The attributes of an Annotator that ``annotate_each`` uses."""

    @property
    def resolutions(self) -> tuple[Resolution, ...]: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def has_custom_code(self) -> bool: ...

    def outputs(self, images: Sequence[Tensor | Sequence[Tensor]]) -> Outputs: ...


def annotate_each(
    model: Model, images: Iterable[Any], digests: bool = False, reproducible: bool = False
) -> Generator[tuple[Outputs, str] | UnreadableImageError, None, None]:
    """Read images in parallel, and yield in order each one's outputs, with its file's digest if asked.

    Args:
        reproducible: Whether a CPU's outputs must be bit-identical whatever the other images and the number
            of cores. Otherwise, fewer images than cores each get all cores in turn, which is faster.
    """
    threads = torch.get_num_threads()
    read = partial(with_file_digest, partial(read_copies, resolutions=model.resolutions), digests)
    with closing(read_each(read, images)) as reader:
        first = list(islice(reader, 0 if reproducible else threads))
        copies, few = chain(first, reader), not reproducible and len(first) < threads
        yield from in_batches(model, partial(_annotate, model), copies, few)


def in_batches(
    model: Model, work: Callable[[list[T]], Iterable[R]], items: Iterator[T], few: bool = False
) -> Generator[R, None, None]:
    """Yield the result of ``work`` for each item, which runs the model on the batches that predicting uses.

    On a CPU, each image is a batch with one thread, so that no core waits for another that is decoding, and
    no answer depends on another image.

    Args:
        few: Whether each image gets all cores in turn.
    """
    _keep_freed_memory()
    threads, on_cpu = torch.get_num_threads(), model.device.type == "cpu"
    # A user's network may keep what it computes in attributes, as hooks do, so threads cannot share it.
    if few or threads == 1 or not on_cpu or model.has_custom_code:
        while batch := list(islice(items, 1 if on_cpu else max(model.resolutions).batch_size(_GPU_BATCH))):
            yield from work(batch)
        return
    pool = ThreadPoolExecutor(threads, initializer=_use_one_core)
    try:
        started = (pool.submit(work, [item]) for item in items)
        yield from chain.from_iterable(in_order(started, ahead=4 * threads))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # Or threads that start later would also use only one core.


def _annotate(
    model: Model, batch: Sequence[tuple[list[np.ndarray], str] | UnreadableImageError]
) -> list[tuple[Outputs, str] | UnreadableImageError]:
    images = [list(map(torch.from_numpy, read[0])) for read in batch if isinstance(read, tuple)]
    rows = iter(model.outputs(images).rows() if images else ())
    return [(next(rows), read[1]) if isinstance(read, tuple) else read for read in batch]


def _keep_freed_memory() -> None:
    """Raise glibc's trim threshold by freeing a block just under the largest size that it adapts to.

    glibc returns free memory beyond twice the largest freed block, and each layer then faults it in again.
    That takes a tenth of a transformer's time.
    """
    np.empty(31 * 2**20, np.uint8)


def _use_one_core() -> None:
    torch.get_num_threads()  # A thread's first call copies the process's setting, so it must come first.
    torch.set_num_threads(1)
