"""What a DICOM header says about the picture's shape: display shutters and oblong pixels."""

from itertools import product

import numpy as np
from PIL import Image, ImageDraw
from pydicom import Dataset

from irmanet.data.readers.decoding import MAX_PIXELS
from irmanet.data.readers.dicom.files import number, numbers

# Each element gives the height of a pixel, then its width.
_PIXEL_SIZES = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio")
_FUNCTIONAL_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_PIXEL_GROUPS = ("PixelMeasuresSequence", "FramePixelDataPropertiesSequence")
_MOST_OBLONG = 10  # No detector's pixels come near this, so beyond it the header is wrong.
_NEARLY_SQUARE = 0.01


def behind_shutters(dataset: Dataset) -> np.ndarray:
    """``(H, W)``, true where a display shutter hides. Malformed or all-hiding shutters are ignored."""
    visible = np.ones((dataset.Rows, dataset.Columns), bool)
    shapes = str(dataset.get("ShutterShape")).upper()
    openings = {"RECTANGULAR": _rectangle, "CIRCULAR": _circle, "POLYGONAL": _polygon, "BITMAP": _bitmap}
    for shape, opening in openings.items():
        if shape in shapes and (inside := opening(dataset)) is not None:
            remaining = visible & inside
            if remaining.any(axis=0).sum() > 1 and remaining.any(axis=1).sum() > 1:
                visible = remaining
    return ~visible


def with_square_pixels(pixels: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Resample to square pixels by upsampling, or by downsampling if that would exceed ``MAX_PIXELS``."""
    aspect = pixel_aspect(dataset)
    if aspect == 1:
        return pixels
    size = np.array([pixels.shape[1], pixels.shape[0] * aspect]) / min(aspect, 1)
    if size.prod() > MAX_PIXELS:
        size /= max(aspect, 1 / aspect)
    width, height = (max(1, round(side)) for side in size)
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)).clip(0, 1)


def pixel_aspect(dataset: Dataset) -> float:
    """A pixel's height over its width, by the first element that is plausible."""
    # Enhanced objects keep their spacing in a functional group.
    groups = (item for keyword in _FUNCTIONAL_GROUPS for item in dataset.get(keyword) or ())
    nested = [item for group in groups for keyword in _PIXEL_GROUPS for item in group.get(keyword) or ()]
    for holder, keyword in product([dataset, *nested], _PIXEL_SIZES):
        sides = numbers(holder, keyword)
        if len(sides) == 2 and min(sides) > 0 and max(sides) <= _MOST_OBLONG * min(sides):
            aspect = sides[0] / sides[1]
            return 1 if abs(aspect - 1) < _NEARLY_SQUARE else aspect
    return 1


def _positions(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Rows as ``(H, 1)`` and columns as ``(W,)``, counted from 1 as shutters count them."""
    return np.arange(1, dataset.Rows + 1)[:, None], np.arange(1, dataset.Columns + 1)


def _rectangle(dataset: Dataset) -> np.ndarray:
    rows, columns = _positions(dataset)
    left = number(dataset, "ShutterLeftVerticalEdge", np.nan)
    right = number(dataset, "ShutterRightVerticalEdge", np.nan)
    upper = number(dataset, "ShutterUpperHorizontalEdge", np.nan)
    lower = number(dataset, "ShutterLowerHorizontalEdge", np.nan)
    return ((upper <= rows) & (rows <= lower)) & ((left <= columns) & (columns <= right))


def _circle(dataset: Dataset) -> np.ndarray | None:
    centre = numbers(dataset, "CenterOfCircularShutter")
    radius = number(dataset, "RadiusOfCircularShutter", 0)
    if len(centre) != 2 or radius <= 0:
        return None
    rows, columns = _positions(dataset)
    # The radius counts pixels along a row, and the shutter is round on the patient, not on the grid.
    return (columns - centre[1]) ** 2 <= radius**2 - ((rows - centre[0]) * pixel_aspect(dataset)) ** 2


def _polygon(dataset: Dataset) -> np.ndarray | None:
    vertices = numbers(dataset, "VerticesOfThePolygonalShutter")
    if len(vertices) < 6 or len(vertices) % 2:
        return None
    opening = Image.new("1", (dataset.Columns, dataset.Rows))
    corners = [(column - 1, row - 1) for row, column in zip(vertices[::2], vertices[1::2], strict=True)]
    ImageDraw.Draw(opening).polygon(corners, fill=1)
    return np.asarray(opening)


def _bitmap(dataset: Dataset) -> np.ndarray | None:
    """The opening of a bitmap shutter: an overlay of the image's size, whose set bits hide pixels."""
    group = int(number(dataset, "ShutterOverlayGroup", 0))
    try:
        hidden = dataset.overlay_array(group)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return hidden == 0 if hidden.shape == (dataset.Rows, dataset.Columns) else None
