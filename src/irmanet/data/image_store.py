"""Each image's layers on disk, keyed by its pixels and by what shaped the layer."""

import io
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from irmanet.data.copies import perceptual_hash
from irmanet.files import file_digest, replacing, write_text
from irmanet.fingerprints import digest
from irmanet.readers.images import read_working_copy

ORIGINAL = "original"
# Part of the store's path: raise it when a file would be read or hashed, or a layer computed, differently.
VERSION = 2


class Hashes(NamedTuple):
    """What identifies an image. ``Record`` has the same fields, and explains them."""

    file: str
    content: str
    perceptual_hash: bytes | None


def pixel_digest(pixels: np.ndarray) -> str:
    """Equal for one picture saved in two lossless formats."""
    return digest(repr(pixels.shape).encode() + pixels.tobytes())


def identify(path: Path) -> Hashes:
    """Decode a file and hash it, without storing anything."""
    return _hashes(path, read_working_copy(path))


def _hashes(path: Path, pixels: np.ndarray) -> Hashes:
    return Hashes(file_digest(path), pixel_digest(pixels), perceptual_hash(pixels))


class ImageStore:
    """Writers hold ``exclusive(store.root)``."""

    def __init__(self, cache_root: Path) -> None:
        self.root = cache_root / f"images-v{VERSION}"

    def admit(self, path: Path) -> Hashes:
        """Decode and store a file unless its bytes were seen before."""
        with suppress(OSError):  # It is new, or cannot be opened, in which case the reader says why.
            content, _, bits = self._note(file := file_digest(path)).read_text().partition(" ")
            if self.has(content, ORIGINAL):
                return Hashes(file, content, bytes.fromhex(bits) or None)
        pixels = read_working_copy(path)
        hashes = _hashes(path, pixels)
        self.save(hashes.content, ORIGINAL, pixels)
        write_text(self._note(hashes.file), f"{hashes.content} {(hashes.perceptual_hash or b'').hex()}")
        return hashes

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

    def _note(self, file: str) -> Path:
        """Where the other hashes of a file with these bytes are noted."""
        return self.root / "files" / file[:2] / file
