"""The disk cache of each image's layers, keyed by the image's pixels and by the layer's settings."""

import io
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from irmanet.core.files import file_digest, replacing, write_text
from irmanet.core.fingerprints import digest
from irmanet.data.copies import perceptual_hash
from irmanet.data.detail import detail_map
from irmanet.data.readers.images import UnreadableImageError, read_working_copy, working_copy
from irmanet.data.readers.parallel import read_each

ORIGINAL = "original"
# Part of the store's path: raise it when a file would be read or hashed, or a layer computed, differently.
VERSION = 4


class Hashes(NamedTuple):
    """What identifies an image. ``Record`` has the same fields, and explains them."""

    file: str
    content: str
    perceptual_hash: bytes | None
    detail: bytes | None
    reduced: str | None = None


def pixel_digest(pixels: np.ndarray) -> str:
    """A digest of the pixels, which is equal for one picture saved in two lossless formats."""
    return digest(repr(pixels.shape).encode() + pixels.tobytes())


def identify(paths: Iterable[Path]) -> Iterator[Hashes | UnreadableImageError]:
    """Decode files and hash them, without storing anything."""
    return read_each(_identify, paths)


def _identify(path: Path) -> Hashes:
    return _hashes(path, read_working_copy(path))


def _hashes(path: Path, whole: np.ndarray) -> Hashes:
    return Hashes(file_digest(path), pixel_digest(whole), perceptual_hash(whole), detail_map(whole))


class ImageStore:
    """A content-addressed cache of working copies and layers. Writers hold ``exclusive(store.root)``."""

    def __init__(self, cache_root: Path) -> None:
        self.root = cache_root.absolute() / f"images-v{VERSION}"

    def admit(self, paths: Iterable[Path], reduced: bool) -> Iterator[Hashes | UnreadableImageError]:
        """Decode and store each file unless its bytes were seen before."""
        for result in read_each(partial(self._read, reduced=reduced), paths):
            if isinstance(result, UnreadableImageError):
                yield result
                continue
            hashes, pixels = result
            if pixels is not None:
                self.save(hashes.reduced or hashes.content, ORIGINAL, pixels)
                bits, detail = (
                    b64encode(part or b"").decode() for part in (hashes.perceptual_hash, hashes.detail)
                )
                note = f"{hashes.content} {bits} {detail} {hashes.reduced or ''}"
                write_text(self._note(hashes.file, reduced), note)
            yield hashes

    def _read(self, path: Path, reduced: bool) -> tuple[Hashes, np.ndarray | None]:
        """Hash a file in a worker, which writes nothing. The working copy is None if it is already stored."""
        with suppress(OSError):  # The file is new, or cannot be opened, in which case the reader says why.
            note = self._note(file := file_digest(path), reduced).read_text()
            content, bits, detail, smaller = note.split(" ")
            hashes = Hashes(
                file, content, b64decode(bits) or None, b64decode(detail) or None, smaller or None
            )
            if self.has(hashes.reduced or content, ORIGINAL):
                return hashes, None
        pixels, full_shape = working_copy(path, reduced)
        if full_shape:
            return _identify(path)._replace(reduced=pixel_digest(pixels)), pixels
        return _hashes(path, pixels), pixels

    def has(self, content: str, layer: str) -> bool:
        return self._entry(content, layer).exists()

    def load(self, content: str, layer: str) -> np.ndarray:
        return np.load(self._entry(content, layer))

    def save(self, content: str, layer: str, pixels: np.ndarray) -> None:
        buffer = io.BytesIO()
        np.save(buffer, pixels)
        with replacing(self._entry(content, layer)) as partial:
            partial.write_bytes(buffer.getbuffer())

    def _entry(self, content: str, layer: str) -> Path:
        return self.root / layer / content[:2] / f"{content}.npy"

    def _note(self, file: str, reduced: bool) -> Path:
        """The path of the note that holds the image hashes for a file's digest."""
        return self.root / ("files-reduced" if reduced else "files") / file[:2] / file
