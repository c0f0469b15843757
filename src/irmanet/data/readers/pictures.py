"""Reading PNG, JPEG and the like with Pillow, and TIFF in any byte order, sample type and layout."""

import logging
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile, TiffPage

from irmanet.data.readers.decoding import (
    MAX_PIXELS,
    Decoded,
    UnsupportedImageError,
    bands,
    halvings,
    in_bands,
    require_readable_size,
    stretched,
    to_grey,
)

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "PPM", "WEBP", "JPEG2000", "GIF", "AVIF")
_MAX_PAGES = 64  # More than any pyramid of smaller copies has.
_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)

# tifffile logs the tags that it finds malformed.
logging.getLogger("tifffile").addHandler(logging.NullHandler())
logging.getLogger("tifffile").propagate = False


def read_picture(path: Path, side: int | None = None, tiff_page: int = 0) -> Decoded:
    """Read a file with Pillow as grey in [0, 1], upright. A JPEG may be reduced down to ``side`` pixels."""
    # Given a path, Pillow memory-maps a plain TIFF, and scrambles it if its tags say that it is rotated.
    with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
        if tiff_page:
            image.seek(tiff_page)
        # A camera's JPEG may carry a preview as a second frame, and a TIFF's pages are counted already.
        frames = 1 if image.format in ("MPO", "TIFF") else getattr(image, "n_frames", 1)
        require_readable_size(frames, image.height, image.width)
        if image.format == "JPEG2000":
            return Decoded(_with_all_bits(path, image.format))
        if _has_deep_colour(image):
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            return Decoded(_upright(_with_all_bits(path, "PNG"), orientation))
        is_rotated = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        full_shape = image.size if is_rotated else image.size[::-1]
        is_reduced = side and reduce_jpeg(image, side)
        ImageOps.exif_transpose(image, in_place=True)
        return Decoded(picture_pixels(image), full_shape if is_reduced else None)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate or mirror pixels as their EXIF or TIFF orientation says."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.T
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def reduce_jpeg(image: Image.Image, side: int) -> bool:
    """Set an unloaded JPEG to decode as small as ``side`` pixels allow. Return whether it shrinks."""
    size, factor = image.size, 2 ** halvings(image.size, side)
    image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
    return image.size != size


def picture_pixels(image: Image.Image) -> np.ndarray:
    """Convert an image of any mode to ``(H, W)`` float32 in [0, 1]."""
    if image.mode == "L" or image.mode.startswith(("I", "F")):
        return to_grey(np.asarray(image))
    has_alpha = image.has_transparency_data and not is_wholly_transparent(image)

    def band(rows: slice) -> np.ndarray:
        channels = np.asarray(_rgba(image, rows))
        pixels = to_grey(channels[..., :3])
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


def is_deep_picture(path: Path) -> bool:
    """Whether a picture's header announces more than 8 bits for each sample."""
    with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
        return image.mode.startswith(("I", "F")) or _has_deep_colour(image)


def is_deep_tiff(path: Path) -> bool:
    """Like ``is_deep_picture``, for all kinds of TIFF file."""
    with path.open("rb") as file, TiffFile(file) as tiff:
        return bool(np.max(_main_page(tiff).bitspersample) > 8)


def _with_all_bits(path: Path, kind: str) -> np.ndarray:
    """Decode a PNG or JPEG 2000 to its stored values, which Pillow would cut to 8 bits or shift."""
    import imagecodecs

    decode = imagecodecs.png_decode if kind == "PNG" else imagecodecs.jpeg2k_decode
    channels = np.atleast_3d(decode(path.read_bytes()))
    count = channels.shape[-1]
    colour = channels[..., 0] if count <= 2 else channels[..., :3]
    return to_grey(colour, None if count % 2 else channels[..., -1])


def read_tiff(path: Path) -> Decoded:
    """Read a TIFF file's only full-size page as grey in [0, 1], upright."""
    with path.open("rb") as file, TiffFile(file) as tiff:
        page = _main_page(tiff)
        if _needs_pillow(page):
            return read_picture(path, tiff_page=page.index)
        samples = _samples(page, tiff.filehandle.size)
        # Without the tag, tifffile says that zero is white.
        photometric = page.tags.valueof("PhotometricInterpretation", PHOTOMETRIC.MINISBLACK)
        return Decoded(_upright(_as_grey(samples, page, photometric), page.tags.valueof("Orientation", 1)))


def _main_page(tiff: TiffFile) -> TiffPage:
    pages = [page.aspage() for page in islice(tiff.pages, _MAX_PAGES)]
    # Some scanners put the thumbnail first, and the image below it.
    pages += [page.aspage() for page in islice(pages[0].pages or (), _MAX_PAGES)]
    full = [page for page in pages if not (page.is_reduced or page.is_mask)]
    main = max(full or pages, key=lambda page: page.imagelength * page.imagewidth)
    frames = sum(not _is_thumbnail(page, main) for page in full)
    require_readable_size(max(frames, main.imagedepth), main.imagelength, main.imagewidth)
    return main


def _is_thumbnail(page: TiffPage, main: TiffPage) -> bool:
    """Whether a page has the main page's proportions at half its size or less. Not all are marked."""
    scale = page.imagewidth / main.imagewidth
    return 2 * page.imagewidth <= main.imagewidth + 1 and abs(page.imagelength - scale * main.imagelength) < 2


def _needs_pillow(page: TiffPage) -> bool:
    """Whether Pillow must convert a page: tifffile leaves CMYK, YCbCr, Lab and sub-byte samples as stored."""
    if isinstance(page.bitspersample, tuple) or page.bitspersample < 8:
        return True
    plain = page.photometric in (*_GREY, PHOTOMETRIC.RGB) and "PhotometricInterpretation" in page.tags
    return page.bitspersample == 8 and (not plain or page.compression == COMPRESSION.OJPEG)


def _samples(page: TiffPage, file_size: int) -> np.ndarray:
    """``(H, W, samples)``, whether the file keeps them pixel by pixel or in planes."""
    if max(page.size, np.prod(page.chunks, dtype=float)) > 4 * MAX_PIXELS:
        raise UnsupportedImageError(f"more than {MAX_PIXELS:,} pixels")
    if page.compression not in TIFF.DECOMPRESSORS:
        raise UnsupportedImageError("its TIFF compression is unknown; save it with another")
    # Some codecs silently fill in a truncated file.
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    if page.compression != COMPRESSION.NONE and max(ends) > file_size:
        raise EOFError
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)


def _as_grey(samples: np.ndarray, page: TiffPage, photometric: int) -> np.ndarray:
    if photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        return to_grey(page.colormap.T[samples[..., 0]])
    if photometric == PHOTOMETRIC.RGB:
        colour, extra = samples[..., :3], samples[..., 3:]
    elif photometric in _GREY:
        colour, extra = samples[..., 0], samples[..., 1:]
    else:
        raise UnsupportedImageError("its TIFF colour space is unknown; save it as grey or RGB")
    # Associated alpha is in the colours already, and an unspecified sample is no opacity.
    kinds = list(page.extrasamples)[: extra.shape[-1]]
    alpha = extra[..., kinds.index(EXTRASAMPLE.UNASSALPHA)] if EXTRASAMPLE.UNASSALPHA in kinds else None
    if photometric != PHOTOMETRIC.MINISWHITE:
        return to_grey(colour, alpha)
    if colour.dtype == np.uint8:
        return to_grey(~colour, alpha)
    return to_grey(1 - to_grey(colour), alpha)
