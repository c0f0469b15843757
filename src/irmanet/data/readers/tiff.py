"""Reading TIFF in any byte order, sample type and layout."""

import logging
from itertools import islice
from pathlib import Path

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile, TiffPage

from irmanet.data.readers.decoding import (
    MAX_PIXELS,
    Decoded,
    UnsupportedImageError,
    flattened,
    require_readable_size,
    upright,
)
from irmanet.data.readers.pictures import read_picture

# tifffile logs the tags that it finds malformed.
logging.getLogger("tifffile").addHandler(logging.NullHandler())
logging.getLogger("tifffile").propagate = False

_MAX_PAGES = 64  # More than any pyramid of smaller copies has.
_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)


def read_tiff(path: Path) -> Decoded:
    """The one full-size page as grey in [0, 1], upright."""
    with path.open("rb") as file, TiffFile(file) as tiff:
        page = _main_page(tiff)
        if _needs_pillow(page):
            return read_picture(path, tiff_page=page.index)
        samples = _samples(page, tiff.filehandle.size)
        # Without the tag, tifffile says that zero is white.
        photometric = page.tags.valueof("PhotometricInterpretation", PHOTOMETRIC.MINISBLACK)
        return Decoded(upright(_as_grey(samples, page, photometric), page.tags.valueof("Orientation", 1)))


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
        return flattened(page.colormap.T[samples[..., 0]])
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
        return flattened(colour, alpha)
    if colour.dtype == np.uint8:
        return flattened(~colour, alpha)
    return flattened(1 - flattened(colour), alpha)
