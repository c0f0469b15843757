"""Reading PNG, JPEG, BMP and PGM with Pillow, and the TIFF colour spaces that only Pillow converts."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from irmanet.data.readers.decoding import (
    Decoded,
    bands,
    flattened,
    halvings,
    in_bands,
    require_readable_size,
    stretched,
    upright,
)

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "PPM")


def read_picture(path: Path, reduced: bool = False, tiff_page: int = 0) -> Decoded:
    """Read a file with Pillow as grey in [0, 1], upright."""
    # Given a path, Pillow memory-maps a plain TIFF, and scrambles it if its tags say that it is rotated.
    with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
        if tiff_page:
            image.seek(tiff_page)
        # A camera's JPEG may carry a preview as a second frame, and a TIFF's pages are counted already.
        frames = 1 if image.format in ("MPO", "TIFF") else getattr(image, "n_frames", 1)
        require_readable_size(frames, image.height, image.width)
        if _has_deep_colour(image):
            return Decoded(upright(_deep_colour(path), image.getexif().get(ExifTags.Base.Orientation, 1)))
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        full_shape = image.size if is_turned else image.size[::-1]
        is_reduced = reduced and reduce_jpeg(image)
        ImageOps.exif_transpose(image, in_place=True)
        return Decoded(picture_pixels(image), full_shape if is_reduced else None)


def reduce_jpeg(image: Image.Image) -> bool:
    """Set an unloaded JPEG to decode as small as its working copy allows. Return whether it shrinks."""
    size, factor = image.size, 2 ** halvings(image.size)
    image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
    return image.size != size


def picture_pixels(image: Image.Image) -> np.ndarray:
    """An image of any mode as ``(H, W)`` float32 in [0, 1]."""
    if image.mode == "L" or image.mode.startswith(("I", "F")):
        return flattened(np.asarray(image))
    has_alpha = image.has_transparency_data and not is_wholly_transparent(image)

    def band(rows: slice) -> np.ndarray:
        channels = np.asarray(_rgba(image, rows))
        pixels = flattened(channels[..., :3])
        return pixels * stretched(channels[..., 3], 0, 255) if has_alpha else pixels

    return in_bands((image.height, image.width), band)


def is_wholly_transparent(image: Image.Image) -> bool:
    """Whether an image's alpha channel, or its palette's, is 0 in every pixel."""
    alphas = (_rgba(image, rows).getchannel("A") for rows in bands((image.height, image.width)))
    return image.has_transparency_data and not any(alpha.getbbox() for alpha in alphas)


def _rgba(image: Image.Image, rows: slice) -> Image.Image:
    return image.crop((0, rows.start, image.width, rows.stop)).convert("RGBA")


def _has_deep_colour(image: Image.Image) -> bool:
    """Whether a PNG has 16-bit colour or alpha. Pillow keeps the high byte, so 12 bits are near black."""
    deep = any(";16" in str(tile.args) for tile in getattr(image, "tile", []))
    return image.format == "PNG" and len(image.getbands()) > 1 and deep


def _deep_colour(path: Path) -> np.ndarray:
    import imagecodecs

    channels = imagecodecs.png_decode(path.read_bytes())
    count = channels.shape[-1]
    colour = channels[..., 0] if count == 2 else channels[..., :3]
    return flattened(colour, None if count == 3 else channels[..., -1])
