"""Finding hot or dead lines, clusters and markers whose values would leave a picture nearly black or white.

Such outliers are small, lie far from all other values, and show no structure. A small exposed field is also
small and far from the other values, so only the lack of structure tells the two apart.
"""

from typing import NamedTuple

import numpy as np

_GRID_SIDE = 512  # The search runs on at most this many cells a side, whatever the image's size.
_MOST_OUTLIERS = 0.05  # Of the pixels, at either end of the range.
_MOST_CONTRAST = 0.25  # A picture that takes more of the grey scale is left as it is.
_MOST_CONTRAST_BESIDE_LINES = 0.5  # Unlike a marker, a line across the image is never metal.
_GAP = 1.5  # Outliers lie at least this many of the picture's ranges from its other end.
_DISTANCES = 2 ** -np.arange(16, 0, -0.5)  # The distances to try, as shares of the grey scale.
_EDGE = 7  # The side, in cells, of the neighbourhood in which an outlier's soft edge lies.
_LINE = 0.25  # A row or column with this share of outliers is defective as a whole.
_LEAST_REST = 0.25  # The share of the cells that must be left once soft edges are taken out.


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
    if not (limits := _picture_range(grid, low, high, span)):
        return None
    inside = (values >= limits[0]) & (values <= limits[1])
    return values[inside if counted is None else inside & counted]


def _pooled(operation: np.ufunc, values: np.ndarray, step: int) -> np.ndarray:
    """Reduce each square of ``step`` pixels a side, and its channels, to one value."""
    rows = np.stack([operation.reduce(values[top : top + step]) for top in range(0, len(values), step)])
    cells = operation.reduceat(rows, range(0, values.shape[1], step), axis=1)
    return operation.reduce(np.atleast_3d(cells), axis=2)


def _picture_range(grid: _Grid, low: float, high: float, span: float) -> tuple[float, float] | None:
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
