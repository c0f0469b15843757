"""What all image decoders share: size limits, and the conversion of stored values to grey in [0, 1].

The conversion ignores outliers: hot or dead lines, clusters and markers, whose values would leave a picture
nearly black or white. Outliers are small, lie far from all other values, and show no structure. A small
exposed field is also small and far from the other values, so only its structure distinguishes it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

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

_GRID_SIDE = 512  # The search for outliers runs on at most this many cells a side, whatever the image's size.
_MOST_OUTLIERS = 0.05  # Of the pixels, at either end of the range.
_MOST_CONTRAST = 0.25  # A picture that takes more of the grey scale is left as it is.
_MOST_CONTRAST_BESIDE_LINES = 0.5  # Unlike a marker, a line across the image is never metal.
_GAP = 1.5  # Outliers lie at least this many of the picture's ranges from its other end.
_DISTANCES = 2 ** -np.arange(16, 0, -0.5)  # The distances to try, as shares of the grey scale.
_EDGE = 7  # The side, in cells, of the neighbourhood in which an outlier's soft edge lies.
_LINE = 0.25  # A row or column with this share of outliers is defective as a whole.
_LEAST_REST = 0.25  # The share of the cells that must be left once soft edges are taken out.


class UnsupportedImageError(Exception):
    """Raised by a decoder with a reason that is safe to show."""


class Decoded(NamedTuple):
    """``(H, W)`` pixels and, if the codec decoded them at a reduced size, the full shape."""

    pixels: np.ndarray
    full_shape: tuple[int, int] | None = None


class Resolution(NamedTuple):
    """How much of an image a working copy keeps. The default is the copy that identifies an image.

    Attributes:
        side: The most pixels along the longer side. A smaller image is not enlarged.
        bits: 8 or 16.
        reduced: Whether a JPEG or JPEG 2000 codec may leave out detail that ``side`` cannot hold.
    """

    side: int = WORKING_SIDE
    bits: int = 8
    reduced: bool = False

    @property
    def is_standard(self) -> bool:
        """Whether it has the side and the bits of the papers' images."""
        return (self.side, self.bits) == (WORKING_SIDE, 8)

    def batch_size(self, standard: int) -> int:
        """How many of its copies have as many pixels as this number of standard copies."""
        return max(1, standard * WORKING_SIDE**2 // self.side**2)


STANDARD = Resolution()


def require_readable_size(frames: int, height: int, width: int) -> None:
    """Refuse several frames or too many pixels, going by the header, before anything is decoded."""
    if frames > 1:
        raise UnsupportedImageError("the file has several frames; save each as a separate file")
    if height * width > MAX_PIXELS:
        raise UnsupportedImageError(f"more than {MAX_PIXELS:,} pixels")
    # Codecs report a failed allocation as a broken stream. This probe raises MemoryError; it touches no page.
    np.empty(height * width * BYTES_PER_PIXEL, np.uint8)


def halvings(shape: tuple[int, int], side: int) -> int:
    """How often an image can be halved and still be ``side`` pixels long."""
    return min(_MOST_HALVINGS, max(0, (max(shape) // side).bit_length() - 1))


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


def to_grey(colour: np.ndarray, alpha: np.ndarray | None = None) -> np.ndarray:
    """``(H, W)`` grey or ``(H, W, 3)`` RGB of any depth, as grey in [0, 1] over black.

    An alpha channel that is 0 everywhere is ignored, since the file's writer left it unused.
    """
    colour_range = _stored_range(colour)
    picture = None if colour_range in _NARROWEST else without_outliers(colour, np.ptp(colour_range))
    if picture is not None:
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


class _Grid(NamedTuple):
    """An image pooled into cells: each cell's first, lowest and highest value, and whether it counts."""

    first: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    counted: np.ndarray


def without_outliers(values: np.ndarray, span: float, counted: np.ndarray | None = None) -> np.ndarray | None:
    """Return the values without outliers, flattened, or None if no outliers spoil the contrast.

    Args:
        values: ``(H, W)`` or ``(H, W, 3)``.
        span: The difference between the values that would be black and white.
        counted: ``(H, W)``, false for pixels to ignore.
    """
    step = -(-max(values.shape[:2]) // _GRID_SIDE)
    first = np.atleast_3d(values)[::step, ::step, 0].astype(np.float64)
    sample = first if counted is None else first[counted[::step, ::step]]
    if not sample.size:
        return None
    low, high = np.quantile(sample, [_MOST_OUTLIERS, 1 - _MOST_OUTLIERS])
    if high - low >= _MOST_CONTRAST_BESIDE_LINES * span:
        return None
    grid = _Grid(
        first,
        _pooled(np.minimum, values, step).astype(np.float64),
        _pooled(np.maximum, values, step).astype(np.float64),
        np.ones(first.shape, bool) if counted is None else _pooled(np.logical_and, counted, step),
    )
    if not (limits := _range_without_outliers(grid, low, high, span)):
        return None
    inside = (values >= limits[0]) & (values <= limits[1])
    return values[inside if counted is None else inside & counted]


def _pooled(operation: np.ufunc, values: np.ndarray, step: int) -> np.ndarray:
    """Reduce each square of ``step`` pixels a side, and its channels, to one value."""
    rows = np.stack([operation.reduce(values[top : top + step]) for top in range(0, len(values), step)])
    cells = operation.reduceat(rows, range(0, values.shape[1], step), axis=1)
    return operation.reduce(np.atleast_3d(cells), axis=2)


def _range_without_outliers(grid: _Grid, low: float, high: float, span: float) -> tuple[float, float] | None:
    """The narrowest range around the bulk, ``low`` to ``high``, that leaves out only outliers."""
    tried = None
    for distance in span * _DISTANCES[span * _DISTANCES > _GAP * (high - low)]:
        far = grid.counted & ((grid.highest > low + distance) | (grid.lowest < high - distance))
        if not far.any():
            break
        if far.sum() != tried:
            tried, rest, is_judged = far.sum(), grid.counted & _away_from(far), False
            least = grid.lowest.min(where=rest, initial=np.inf)
            greatest = grid.highest.max(where=rest, initial=-np.inf)
        if not is_judged and 0 < greatest - least <= min(distance / _GAP, _MOST_CONTRAST_BESIDE_LINES * span):
            bulk = rest & (grid.first >= low) & (grid.first <= high)
            is_faint = max(greatest - least, high - low) <= _MOST_CONTRAST * span
            if _are_thin_lines(far) or (is_faint and _holds_no_picture(grid, far, rest, bulk)):
                return least, greatest
            is_judged = True
    return None


def _lines(far: np.ndarray) -> np.ndarray:
    return (far.mean(axis=0) > _LINE) | (far.mean(axis=1, keepdims=True) > _LINE)


def _away_from(far: np.ndarray) -> np.ndarray:
    """The cells outside the outliers' lines and soft edges, unless outliers are scattered all over."""
    from scipy import ndimage

    away = ~ndimage.maximum_filter(far | _lines(far), _EDGE)
    return away if away.mean() > _LEAST_REST else ~far


def _are_thin_lines(far: np.ndarray) -> bool:
    from scipy import ndimage

    return bool(_lines(far)[far].all() and not ndimage.minimum_filter(far, _EDGE, mode="constant").any())


def _holds_no_picture(grid: _Grid, far: np.ndarray, rest: np.ndarray, bulk: np.ndarray) -> bool:
    """Whether the ``far`` cells show less structure than the rest of the image."""
    from scipy import ndimage

    inner = ndimage.minimum_filter(far, _EDGE, mode="constant")
    if _structure(grid.first, rest) > _unevenness(grid.highest, far):
        return True
    # Soft edges and noisy specks are uneven too. So are a tiny field's bones, but then the bulk is blank.
    return _structure(grid.first, bulk) > (_unevenness(grid.first, inner) if inner.sum() > _EDGE**2 else 0)


def _structure(values: np.ndarray, area: np.ndarray) -> float:
    """The standard deviation in an area, without the part that neighbours do not share. Noise gives 0."""
    pairs = area[1:, 1:] & area[:-1, :-1]
    cells, neighbours = values[1:, 1:][pairs], values[:-1, :-1][pairs]
    return float(np.sqrt(max(0, cells.var() - np.square(cells - neighbours).mean()))) if pairs.any() else 0


def _unevenness(values: np.ndarray, area: np.ndarray) -> float:
    """The 90th percentile of the distance between an area's values and their connected region's mean."""
    from scipy import ndimage

    regions = ndimage.label(area)[0][area] - 1
    means = np.bincount(regions, values[area]) / np.bincount(regions)
    return float(np.quantile(np.abs(values[area] - means[regions]), 0.9))
