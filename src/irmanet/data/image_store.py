"""Each image's layers on disk, keyed by its pixels and by what shaped the layer."""

import hashlib
import io
from pathlib import Path

import numpy as np

from irmanet.data.images import read_working_copy
from irmanet.files import replacing, write_text
from irmanet.fingerprints import digest

ORIGINAL = "original"
# Part of the store's path: raise it when a file would be read, or a layer computed, differently.
VERSION = 1


def pixel_digest(pixels: np.ndarray) -> str:
    """Equal for one picture saved in two lossless formats."""
    return digest(repr(pixels.shape).encode() + pixels.tobytes())


def identify(path: Path) -> str:
    """Decode a file and return the digest of its pixels, without storing anything."""
    return pixel_digest(read_working_copy(path))


class ImageStore:
    """Writers hold ``exclusive(store.root)``."""

    def __init__(self, cache_root: Path) -> None:
        self.root = cache_root / f"images-v{VERSION}"

    def admit(self, path: Path) -> str:
        """Decode a file unless its bytes were seen before, and return the digest of its pixels."""
        note = self._note(path)
        if note and note.exists() and self.has(content := note.read_text(), ORIGINAL):
            return content
        pixels = read_working_copy(path)
        content = pixel_digest(pixels)
        self.save(content, ORIGINAL, pixels)
        if note:
            write_text(note, content)
        return content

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

    def _note(self, path: Path) -> Path | None:
        """Where the pixel digest of a file with these bytes is noted; None if it cannot be opened."""
        try:
            with path.open("rb") as file:
                name = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        except OSError:
            return None
        return self.root / "files" / name[:2] / name
