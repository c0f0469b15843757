"""Prepared inputs on disk. A layer is computed once, whichever job or input asks for it."""

import math
import mmap
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from irmanet.core.files import exclusive, replacing
from irmanet.core.fingerprints import derive_seed, fingerprint
from irmanet.core.nodes import nodes
from irmanet.core.seeding import seed_generators
from irmanet.core.tensor_files import tensors_digest
from irmanet.core.terminal import log, progress
from irmanet.data.dataset import DataSet
from irmanet.data.image_store import ORIGINAL, ImageStore
from irmanet.data.readers.decoding import STANDARD, Resolution
from irmanet.models.inputs.prepare import Layer, Prepare
from irmanet.ops import true_float32
from irmanet.ops.constants import retuned_constants

_CHUNK = 32
# Keys seed augmentation and name stored stages, so changing this number would orphan existing runs' stages.
_KEY_VERSION = 1


def _settings(prepare: Prepare) -> list[object]:
    weights = tensors_digest(prepare.state_dict())
    return [type(prepare).__name__, prepare.arguments, weights, *retuned_constants(prepare)]


class MappedRows(np.memmap):
    """A cache file's rows. Each read unmaps the pages of the earlier reads, so memory stays level.

    The system keeps those pages in its cache for as long as it has room.

    Attributes:
        path: The file, unless these are only some of its rows.
    """

    path: Path | None = None
    _mmap: mmap.mmap | None

    @classmethod
    def open(cls, path: Path) -> "MappedRows":
        rows = np.load(path, mmap_mode="r").view(cls)
        rows.path = path
        return rows

    def __getitem__(self, index: Any) -> Any:
        if self._mmap is not None and hasattr(mmap, "MADV_DONTNEED"):  # Windows lacks it.
            self._mmap.madvise(mmap.MADV_DONTNEED)
        rows = super().__getitem__(index)
        return np.asarray(rows) if isinstance(rows, MappedRows) and rows._mmap is None else rows


class ImageInputs:
    """Inputs that are cached image by image, so that all data sets with an image share its input.

    Args:
        prepare: Makes bytes, and draws nothing at random.

    Attributes:
        key: Identifies how the inputs are made.
    """

    def __init__(self, store: ImageStore, prepare: Prepare, device: torch.device) -> None:
        self._store, self._prepare, self._device = store, prepare, device
        self.key = f"{fingerprint(*_settings(prepare))}-{device.type}"

    def of(self, contents: Sequence[str]) -> Tensor:
        """Return a flat row of bytes for each working copy. A store that keeps no pixels keeps no rows."""
        if self._store.keeps_pixels:
            rows = self._store.cached(contents, lambda content: (f"input-{self.key}", content), self._compute)
        else:
            rows = list(self._compute(contents))
        return torch.frombuffer(bytearray().join(rows), dtype=torch.uint8).view(len(contents), -1)

    def _compute(self, contents: Sequence[str]) -> Iterator[bytes]:
        copies = (
            torch.tensor(one, device=self._device)[None] for one in self._store.working_copies(contents)
        )
        while originals := list(islice(copies, _CHUNK)):
            with torch.no_grad(), true_float32():
                rows = self._prepare(originals).cpu().numpy()
            yield from (row.tobytes() for row in rows)


class InputCache:
    """The inputs of one data set, computed on ``device`` when they are missing.

    A CPU and a GPU round differently, so each device type has separate folders.
    """

    def __init__(self, root: Path, dataset: DataSet, device: torch.device) -> None:
        self._root, self._dataset, self._device = root, dataset, device
        self.store = ImageStore(root)
        self._contents: dict[Resolution, list[str]] = {}

    def key(self, prepare: Prepare) -> str:
        """Identifies the rows that ``prepare`` makes of this data set."""
        dataset, resolution = self._dataset, prepare.resolution
        read = (
            dataset.as_read
            if resolution.is_standard
            else self.contents(range(len(dataset.records)), resolution)
        )
        return fingerprint(_KEY_VERSION, read, *_settings(prepare))

    def contents(self, positions: Iterable[int], resolution: Resolution = STANDARD) -> list[str]:
        """The digests under which the store has these records' working copies."""
        if resolution not in self._contents:
            self._contents[resolution] = self.store.contents_at(self._dataset.records, resolution)
        return [self._contents[resolution][at] for at in positions]

    def rows(self, prepare: Prepare) -> np.ndarray:
        """Return one input for each record, memory-mapped so that the process holds no copy."""
        if self._dataset.features is not None:
            return self._dataset.features
        key = self.key(prepare)
        path = self._root / f"inputs-{self._device.type}" / f"{key}.npy"
        with exclusive(path):
            if not path.exists():
                with replacing(path) as unfinished:
                    self._write(unfinished, prepare, key)
        return MappedRows.open(path)

    def stacks(self, layers: Sequence[Layer], positions: Sequence[int], task: str) -> Iterator[list[Tensor]]:
        """The layers of these records as ``(C, H, W)`` integers on the device, a few records at a time."""
        resolution = layers[0].resolution
        chunk = resolution.batch_size(_CHUNK)
        with progress(task, len(positions)) as bar:
            for start in range(0, len(positions), chunk):
                contents = self.contents(positions[start : start + chunk], resolution)
                for layer in layers:
                    self._complete(contents, layer)
                yield [
                    torch.cat([self._load(content, self._folder(layer)) for layer in layers])
                    for content in contents
                ]
                bar.update(len(contents))

    def _write(self, path: Path, prepare: Prepare, key: str) -> None:
        """Have each node write a consecutive part of the file, and append the others' parts to node 0's."""
        parts = [path, *(path.with_name(f"{path.name}.{node}") for node in range(1, nodes.count))]
        try:
            nodes.share(partial(self._write_part, parts, prepare, key), path.parent)
            for part in parts[1:]:
                with part.open("rb") as source, path.open("ab") as file:
                    shutil.copyfileobj(source, file)
        finally:
            for part in parts[1:]:
                part.unlink(missing_ok=True)

    def _write_part(self, parts: Sequence[Path], prepare: Prepare, key: str) -> None:
        """Write this node's chunks. A chunk's number seeds it, so any number of nodes writes the same."""
        count, path = len(self._dataset.records), parts[nodes.rank]
        chunk = prepare.resolution.batch_size(_CHUNK)
        chunks = math.ceil(count / chunk)
        first, end = (math.ceil(chunks * node / len(parts)) for node in (nodes.rank, nodes.rank + 1))
        positions = range(count)[first * chunk : end * chunk]
        if len(parts) > 1:
            log(f"Node {nodes.rank} prepares {len(positions)} of {count} inputs.")
        prepare.to(self._device)
        # Written in sequence, not through a memory map, where a full disk would be a bus error.
        with path.open("wb") as file, torch.no_grad(), true_float32():
            for number, stacks in enumerate(
                self.stacks(prepare.layers, positions, "preparing inputs"), first
            ):
                if len(parts) > 1:
                    nodes.raise_if_failed()
                with torch.random.fork_rng(devices=[]):
                    seed_generators(derive_seed(key, number))
                    rows = prepare.assemble(stacks).cpu().numpy()
                if number == 0:
                    shape = (count, *rows.shape[1:])
                    header = {"descr": rows.dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(rows.tobytes())

    def _complete(self, contents: Sequence[str], layer: Layer) -> None:
        folder = self._folder(layer)
        if all(self.store.has(content, folder) for content in contents):
            return
        lock = exclusive(self.store.root / folder)
        # A sweep's jobs wait for each other, since they need the same images. Nodes have different images.
        with lock if nodes.count == 1 else nullcontext(), true_float32():
            missing = [content for content in set(contents) if not self.store.has(content, folder)]
            results = layer.apply_to_each([self._load(content, ORIGINAL) for content in missing])
            for content, result in zip(missing, results, strict=True):
                with lock:
                    self.store.save(content, folder, result[0].cpu().numpy())

    def _folder(self, layer: Layer) -> str:
        return ORIGINAL if layer.name == ORIGINAL else f"{layer.key}-{self._device.type}"

    def _load(self, content: str, layer: str) -> Tensor:
        return torch.from_numpy(self.store.load(content, layer))[None].to(self._device)
