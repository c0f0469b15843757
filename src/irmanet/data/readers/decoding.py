"""What all image decoders share: size limits, and the conversion of stored values to grey in [0, 1]."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from irmanet.data.readers.outliers import without_outliers

Transform = Callable[[np.ndarray], np.ndarray]

MAX_PIXELS = 80_000_000  # The largest mammograms have about 30 million.
WORKING_SIDE = 512  # IRMA's images are at most this long, and the papers' filters are tuned to that.
BYTES_PER_PIXEL = 12  # What a progressive JPEG in colour or a JPEG 2000 needs while it is decoded.
_BAND_PIXELS = 250_000
_MOST_HALVINGS = 3  # JPEG offers no more.
_DEPTHS = (8, 10, 12, 14, 16)
_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)
_NARROWEST = ((0, 1), (0, 255))  # Ranges that leaving out outliers would not narrow.
_OUTLIER_GAP = 0.25  # Of the range of the other pixels.


class UnsupportedImageError(Exception):
    """Raised by a decoder with a reason that is safe to show."""


class Decoded(NamedTuple):
    """``(H, W)`` pixels and, if the codec decoded them at a reduced size, the full shape."""

    pixels: np.ndarray
    full_shape: tuple[int, int] | None = None


def require_readable_size(frames: int, height: int, width: int) -> None:
    """Refuse several frames or too many pixels, going by the header, before anything is decoded."""
    if frames > 1:
        raise UnsupportedImageError("the file has several frames; save each as a file of its own")
    if height * width > MAX_PIXELS:
        raise UnsupportedImageError(f"more than {MAX_PIXELS:,} pixels")
    # Codecs report a failed allocation as a broken stream. This probe raises MemoryError; it touches no page.
    np.empty(height * width * BYTES_PER_PIXEL, np.uint8)


def halvings(shape: tuple[int, int]) -> int:
    """How often an image can be halved and still be as long as its working copy."""
    return min(_MOST_HALVINGS, max(0, (max(shape) // WORKING_SIDE).bit_length() - 1))


def bands(shape: tuple[int, ...]) -> list[slice]:
    """Slices that cover an image's rows, a few rows at a time."""
    height, step = shape[0], max(1, _BAND_PIXELS // shape[1])
    return [slice(top, min(top + step, height)) for top in range(0, height, step)]


def in_bands(shape: tuple[int, ...], compute: Callable[[slice], np.ndarray]) -> np.ndarray:
    """Fill ``(H, W)`` float32 a few rows at a time, so that no intermediate has the size of the image."""
    pixels = np.empty(shape[:2], np.float32)
    for rows in bands(shape):
        pixels[rows] = compute(rows)
    return pixels


def each_value(values: np.ndarray, transform: Transform) -> np.ndarray:
    """Apply an elementwise transform to ``(H, W)`` values, through a lookup table if that is less work."""
    levels = 2 ** (8 * values.itemsize)
    if values.dtype.kind not in "iu" or values.size < levels:
        return in_bands(values.shape, lambda rows: transform(values[rows]))
    # Negative values wrap around to the table's end, which is also where negative indices point.
    table = transform(np.arange(levels).astype(values.dtype)).astype(np.float32)
    return in_bands(values.shape, lambda rows: table.take(values[rows]))


def grey(channels: np.ndarray) -> np.ndarray:
    """The luminance of ``(H, W, 3)``; exact where the channels agree, as in grey images saved as RGB."""
    green = channels[..., 1].astype(np.float32)
    return green + (channels - green[..., None]) @ _LUMA


def flattened(colour: np.ndarray, alpha: np.ndarray | None = None) -> np.ndarray:
    """``(H, W)`` grey or ``(H, W, 3)`` RGB of any depth, as grey in [0, 1] over black.

    An alpha channel that is 0 everywhere is ignored, since the file's writer left it unused.
    """
    colour_range = _stored_range(colour)
    if (
        colour_range not in _NARROWEST
        and (picture := without_outliers(colour, np.ptp(colour_range))) is not None
    ):
        colour_range = _stored_range(picture)
    if alpha is not None and not alpha.any():
        alpha = None
    if colour.ndim == 2 and alpha is None:
        return each_value(colour, lambda values: stretched(values, *colour_range))
    alpha_range = (0, 1) if alpha is None else _stored_range(alpha)

    def band(rows: slice) -> np.ndarray:
        pixels = stretched(colour[rows], *colour_range)
        if pixels.ndim == 3:
            pixels = grey(pixels)
        return (pixels if alpha is None else pixels * stretched(alpha[rows], *alpha_range)).clip(0, 1)

    return in_bands(colour.shape, band)


def stretched(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Map ``black`` to 0 and ``white`` to 1, and clip what lies beyond."""
    span = np.float32(white) - np.float32(black)
    return ((values.astype(np.float32) - np.float32(black)) / (span or 1)).clip(0, 1)


def picture_range(values: np.ndarray, counted: np.ndarray) -> tuple[float, float]:
    """The ``data_range`` of the ``counted`` pixels of ``(H, W)``, without hot or dead lines and markers."""
    low, high = data_range(values if counted.all() else values[counted])
    picture = without_outliers(values, high - low, counted)
    return (low, high) if picture is None else data_range(picture)


def data_range(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value, apart from a few hot or dead pixels far from all others."""
    lowest, highest = _extremes(values)
    gap = _OUTLIER_GAP * (highest[0] - lowest[0]) or np.inf

    def last_before_gap(outwards: np.ndarray) -> float:
        jumps = np.flatnonzero(np.abs(np.diff(outwards)) > gap)
        return float(outwards[jumps[0] if jumps.size else -1])

    return last_before_gap(lowest), last_before_gap(highest)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate or mirror pixels as their EXIF or TIFF orientation says."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.T
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def _stored_range(values: np.ndarray) -> tuple[float, float]:
    """Black and white values. A 16-bit file names no depth, so take the least that holds nearly all."""
    if values.dtype == np.uint8:
        return 0, 255
    lowest, highest = _extremes(values)
    whites = [1] if values.dtype.kind == "f" else [2**depth - 1 for depth in _DEPTHS]
    if lowest[0] < 0 or highest[0] > whites[-1]:
        return data_range(values)
    return 0, min(white for white in whites if white >= highest[0])


def _extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest values, ordered outwards. All but the first of each may be defects."""
    channels = values.shape[2] if values.ndim == 3 else 1
    pixels = values.size // channels
    few = channels * min(pixels // 200, 20 + pixels // 10_000)
    ordered = values.flatten()
    ordered.partition(few)  # One index per call, for which numpy has vector instructions.
    lowest = np.sort(ordered[: few + 1]).astype(np.float64)
    ordered.partition(values.size - 1 - few)
    highest = np.sort(ordered[-few - 1 :]).astype(np.float64)
    if not np.isfinite([lowest, highest]).all():
        raise UnsupportedImageError("some pixels are not numbers")
    return lowest[::-1], highest
