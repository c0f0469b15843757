"""Reading a file's pixels, hashes and thumbnail, in worker processes that must not load torch."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from irmanet.data.copies import perceptual_hash
from irmanet.data.detail import detail_map
from irmanet.data.image_store import pixel_digest
from irmanet.data.readers.images import read_radiograph, read_working_copy

_THUMBNAIL = 192


class Examined(NamedTuple):
    """A working copy with its hashes and JPEG thumbnail. It is decoded in full, to detect duplicates."""

    pixels: np.ndarray
    content: str
    perceptual_hash: bytes | None
    detail: bytes | None
    thumbnail: bytes


def examine(path: Path) -> Examined:
    pixels = read_working_copy(path)
    picture, buffer = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    picture.save(buffer, "JPEG", quality=80)
    return Examined(
        pixels, pixel_digest(pixels), perceptual_hash(pixels), detail_map(pixels), buffer.getvalue()
    )


def count_pixels(path: Path) -> int:
    """Count a file's pixels at its full size, which a working copy does not show."""
    return read_radiograph(path).size
