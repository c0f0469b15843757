"""An archive's images as curation sees them: hashes, thumbnails and a frozen backbone's overviews."""

import io
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from irmanet.curation.cache import Cache
from irmanet.data.copies import perceptual_hash
from irmanet.data.dataset import LeftOut
from irmanet.data.image_store import VERSION, pixel_digest
from irmanet.data.records import Record
from irmanet.fingerprints import digest, fingerprint
from irmanet.inputs.field import ViewsAndField
from irmanet.methods.network import Network
from irmanet.models.backbone import Backbone
from irmanet.ops import true_float32
from irmanet.readers.images import UnreadableImageError, read_working_copy
from irmanet.terminal import progress

NETWORK = {"name": "vit_small_patch14_dinov2.lvd142m", "pretrained": True}
TAP = 7
# The sides of the overviews, as in experiment=best: to compare images by, and to tell their turn by.
LARGE, SMALL = 168, 98
_THUMBNAIL = 192
_BATCH = 16


class Archive:
    """Reads each new or changed file, and keeps all that it computes in the cache.

    Args:
        sizes: Those of the overviews that will be asked for of every image, and so are made as it is read.

    Attributes:
        records: The readable images, with their hashes.
    """

    def __init__(self, listed: Sequence[Record], cache: Cache, sizes: Sequence[int]) -> None:
        self._cache, self._prepare = cache, ViewsAndField([], [], LARGE, negatives=True)
        self._network_key = fingerprint(NETWORK, TAP)[:8]
        self.records: list[Record] = []
        self.unreadable: list[LeftOut] = []
        with progress("reading images", len(listed)) as bar:
            for start in range(0, len(listed), _BATCH):
                self._admit(listed[start : start + _BATCH], sizes)
                bar.update(len(listed[start : start + _BATCH]))

    def overviews(self, size: int, positions: Sequence[int], alterations: Sequence[int] | int = 0) -> Tensor:
        """Of these records, each altered as in ``ALTERATIONS``. Half precision, to halve the memory."""
        numbers = np.broadcast_to(alterations, len(positions)).tolist()
        wanted = [(self.records[at], size, number) for at, number in zip(positions, numbers, strict=True)]
        self._complete(wanted)
        rows = bytearray()
        for own in wanted:
            rows += self._cache.get(self._key(*own)) or b""
        return torch.frombuffer(rows, dtype=torch.float16).view(len(wanted), -1)

    def altered(self, size: int, positions: Sequence[int], count: int) -> Tensor:
        """``(images, count, width)``: the first alterations of each, for which its file is read only once."""
        each = self.overviews(size, np.repeat(positions, count).tolist(), [*range(count)] * len(positions))
        return each.unflatten(0, (-1, count))

    def thumbnail(self, record: Record) -> bytes:
        """A JPEG."""
        return self._cache.get(f"thumbnail {record.content}") or b""

    @property
    def final_width(self) -> int:
        """Of the final embedding with which an overview ends."""
        return int(self._cache.get(f"final width {self._network_key}") or self._backbone.final_width)

    def _admit(self, batch: Sequence[Record], sizes: Sequence[int]) -> None:
        first, pixels = len(self.records), {}
        for record in batch:
            stamp = _stamp(record)
            if not (note := stamp and self._cache.get(stamp)):
                try:
                    own = read_working_copy(record.path)
                except UnreadableImageError as error:
                    self.unreadable.append(LeftOut(record, error.reason))
                    continue
                pixels[content := pixel_digest(own)] = own
                self._cache.put(f"thumbnail {content}", _jpeg(own))
                note = content.encode() + b" " + (perceptual_hash(own) or b"")
                if stamp:
                    self._cache.put(stamp, note)
            name, _, bits = note.partition(b" ")
            self.records.append(replace(record, content=name.decode(), perceptual_hash=bits or None))
        wanted = [(record, size, 0) for record in self.records[first:] for size in sizes]
        self._compute([own for own in wanted if self._cache.get(self._key(*own)) is None], pixels)

    def _complete(self, wanted: Sequence[tuple[Record, int, int]]) -> None:
        missing = [own for own in wanted if self._cache.get(self._key(*own)) is None]
        with progress("embedding altered images", len(missing)) as bar:
            for start in range(0, len(missing), _BATCH):
                self._compute(missing[start : start + _BATCH], {})
                bar.update(len(missing[start : start + _BATCH]))

    @torch.no_grad()
    @true_float32()
    def _compute(self, wanted: Sequence[tuple[Record, int, int]], read: dict[str, np.ndarray]) -> None:
        fields = {}
        for content, record in {str(record.content): record for record, _, _ in wanted}.items():
            pixels = read[content] if content in read else read_working_copy(record.path)
            fields[record.content] = self._prepare([torch.from_numpy(pixels)[None]])
        for size in {size for _, size, _ in wanted}:
            batch = [own for own in wanted if own[1] == size]
            images = [fields[r.content][:, [number // 4]].rot90(number % 4, (2, 3)) for r, _, number in batch]
            rows = self._backbone.overview(torch.cat(images).to(self._backbone.mean.device), size)
            for own, row in zip(batch, rows.half().cpu().numpy(), strict=True):
                self._cache.put(self._key(*own), row.tobytes())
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


def _stamp(record: Record) -> str | None:
    """Changes when the file does. A digest, since the cache must hold no name."""
    with suppress(OSError, ValueError):  # The reader says what is wrong.
        status = record.path.stat()
        state = f" {VERSION} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return f"file {digest(os.fsencode(record.path.absolute()) + state.encode())}"
    return None


def _jpeg(pixels: np.ndarray) -> bytes:
    picture, buffer = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    picture.save(buffer, "JPEG", quality=80)
    return buffer.getvalue()
