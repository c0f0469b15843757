"""An archive's images for curation, with a cache of their hashes, thumbnails and field features."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from irmanet.archive.curation.examining import Examined, count_pixels, examine
from irmanet.core.files import state_of
from irmanet.core.fingerprints import fingerprint
from irmanet.core.terminal import progress
from irmanet.data.image_store import VERSION
from irmanet.data.readers.images import UnreadableImageError, read_working_copy
from irmanet.data.readers.parallel import read_each
from irmanet.data.records import LeftOut, Record
from irmanet.errors import IrmanetError
from irmanet.methods.network import Network
from irmanet.models.backbone import Backbone
from irmanet.models.inputs.field import ViewsAndField
from irmanet.ops import true_float32

_VERSION = 2  # Part of the file's name: raise it when anything in it would come out differently.

NETWORK = {"name": "vit_small_patch14_dinov2.lvd142m", "pretrained": True}
TAP = 7
# Input sizes for field features, as in experiment=best: LARGE to compare images, SMALL to detect rotation.
LARGE, SMALL = 168, 98
_BATCH = 16

T = TypeVar("T")
Wanted = tuple[Record, int, int]  # A request for field features: the image, input size and alteration.


class Cache:
    """A key-value store of bytes in SQLite. Entries survive a kill only after ``commit``."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._new: dict[str, bytes] = {}

    def get(self, key: str) -> bytes | None:
        row = self._connection.execute("SELECT value FROM entries WHERE key = ?", [key]).fetchone()
        return row[0] if row else self._new.get(key)

    def put(self, key: str, value: bytes) -> None:
        self._new[key] = value

    def commit(self) -> None:
        with self._connection:  # The only moment at which another command has to wait.
            self._connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", self._new.items())
        self._new.clear()


@contextmanager
def open_cache(cache_root: Path) -> Iterator[Cache]:
    path = cache_root / f"curation-v{_VERSION}.sqlite"
    cache_root.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=60)) as connection:
            connection.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB)")
            yield Cache(connection)
    except sqlite3.DatabaseError as error:
        raise IrmanetError(f"The cache {path} cannot be used: {error}. It can safely be deleted.") from error


class Archive:
    """Reads each new or changed file, and keeps all that it computes in the cache.

    Args:
        sizes: The input sizes at which every image's field features are needed, and so computed on reading.

    Attributes:
        records: The readable images, with their hashes.
    """

    def __init__(self, listed: Sequence[Record], cache: Cache, sizes: Sequence[int]) -> None:
        self._cache, self._prepare = cache, ViewsAndField([], [], LARGE, negatives=True)
        self._network_key = fingerprint(NETWORK, TAP)[:8]
        self.records: list[Record] = []
        self.unreadable: list[LeftOut] = []
        stamps = list(map(_stamp, listed))
        new = [cache.get(stamp) is None for stamp in stamps]
        paths = (record.path for record in compress(listed, new))
        with progress("reading images", len(listed)) as bar, closing(read_each(examine, paths)) as read:
            for start in range(0, len(listed), _BATCH):
                batch = range(start, min(start + _BATCH, len(listed)))
                self._admit(
                    [(listed[at], stamps[at], next(read) if new[at] else None) for at in batch], sizes
                )
                bar.update(len(batch))
        # Files cached by another command may lack features at a size that it did not need.
        self._complete([(record, size, 0) for record in self.records for size in sizes])

    def overviews(self, size: int, positions: Sequence[int], alterations: Sequence[int] | int = 0) -> Tensor:
        """Return records' field features, each altered as in ``ALTERATIONS``, in float16 to save memory."""
        numbers = np.broadcast_to(alterations, len(positions)).tolist()
        wanted = [(self.records[at], size, number) for at, number in zip(positions, numbers, strict=True)]
        self._complete(wanted)
        rows = bytearray()
        for request in wanted:
            rows += self._cache.get(self._key(*request)) or b""
        return torch.frombuffer(rows, dtype=torch.float16).view(len(wanted), -1)

    def altered(self, size: int, positions: Sequence[int], count: int) -> Tensor:
        """Return the first ``count`` alterations' features, ``(images, count, width)``. Reads files once."""
        each = self.overviews(size, np.repeat(positions, count).tolist(), [*range(count)] * len(positions))
        return each.unflatten(0, (-1, count))

    def thumbnail(self, record: Record) -> bytes:
        """A JPEG."""
        return self._cache.get(f"thumbnail {record.content}") or b""

    def sizes(self, positions: Sequence[int]) -> dict[int, tuple[int, int]]:
        """The number of pixels and of bytes in each of these records' files."""
        keys = {at: f"pixels {_stamp(self.records[at])}" for at in positions}
        missing = [at for at, key in keys.items() if self._cache.get(key) is None]
        paths = (self.records[at].path for at in missing)
        with (
            progress("measuring copies", len(missing)) as bar,
            closing(read_each(count_pixels, paths)) as read,
        ):
            for at, count in zip(missing, read, strict=True):
                self._cache.put(keys[at], str(_readable(count)).encode())
                bar.update()
        self._cache.commit()
        return {
            at: (int(self._cache.get(key) or 1), state_of(self.records[at].path).size or 0)
            for at, key in keys.items()
        }

    @property
    def final_width(self) -> int:
        """The width of the backbone's final embedding, which is the last part of the field features."""
        return int(self._cache.get(f"final width {self._network_key}") or self._backbone.final_width)

    def _admit(
        self,
        batch: Sequence[tuple[Record, str, Examined | UnreadableImageError | None]],
        sizes: Sequence[int],
    ) -> None:
        """Add a batch of records, each with its file's stamp and, if the file was new, its read result."""
        first, pixels = len(self.records), {}
        for record, stamp, read in batch:
            if isinstance(read, UnreadableImageError):
                self.unreadable.append(LeftOut(record, read.reason))
                continue
            if read:
                pixels[read.content] = read.pixels
                self._cache.put(f"thumbnail {read.content}", read.thumbnail)
                self._cache.put(f"detail {read.content}", read.detail or b"")
                self._cache.put(stamp, read.content.encode() + b" " + (read.perceptual_hash or b""))
            name, _, bits = (self._cache.get(stamp) or b"").partition(b" ")
            detail = self._cache.get(f"detail {name.decode()}") or None
            self.records.append(
                replace(record, content=name.decode(), perceptual_hash=bits or None, detail=detail)
            )
        wanted = [(record, size, 0) for record in self.records[first:] for size in sizes]
        missing = [request for request in wanted if self._cache.get(self._key(*request)) is None]
        self._compute([request for request in missing if request[0].content in pixels], pixels)

    def _complete(self, wanted: Sequence[Wanted]) -> None:
        missing = [request for request in wanted if self._cache.get(self._key(*request)) is None]
        batches = [missing[start : start + _BATCH] for start in range(0, len(missing), _BATCH)]
        paths = (path for batch in batches for path in _paths(batch).values())
        with (
            progress("embedding images", len(missing)) as bar,
            closing(read_each(read_working_copy, paths)) as read,
        ):
            for batch in batches:
                self._compute(batch, {content: _readable(next(read)) for content in _paths(batch)})
                bar.update(len(batch))

    @torch.no_grad()
    @true_float32()
    def _compute(self, wanted: Sequence[Wanted], pixels: Mapping[str, np.ndarray]) -> None:
        fields = {
            content: self._prepare([torch.from_numpy(pixels[content])[None]]) for content in _paths(wanted)
        }
        for size in {size for _, size, _ in wanted}:
            batch = [request for request in wanted if request[1] == size]
            images = [
                fields[str(r.content)][:, [number // 4]].rot90(number % 4, (2, 3)) for r, _, number in batch
            ]
            rows = self._backbone.overview(torch.cat(images).to(self._backbone.mean.device), size)
            for request, row in zip(batch, rows.half().cpu().numpy(), strict=True):
                self._cache.put(self._key(*request), row.tobytes())
        self._cache.commit()

    def _key(self, record: Record, size: int, alteration: int) -> str:
        return f"overview {record.content} {self._network_key} {size} {alteration}"

    @cached_property
    def _backbone(self) -> Backbone:
        network = Network.model_validate({**NETWORK, "backbone": None, "init": None, "allow_overlap": False})
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            backbone = network.build(LARGE, grid=2, taps=[TAP], overviews=True)
        self._cache.put(f"final width {self._network_key}", str(backbone.final_width).encode())
        return backbone.eval().to("cuda" if torch.cuda.is_available() else "cpu")


def _stamp(record: Record) -> str:
    return f"file {VERSION} {state_of(record.path).key.hex()}"


def _paths(wanted: Sequence[Wanted]) -> dict[str, Path]:
    return {str(record.content): record.path for record, _, _ in wanted}


def _readable(result: T | UnreadableImageError) -> T:
    if isinstance(result, UnreadableImageError):  # It was readable a moment ago.
        raise result
    return result
