"""How a DICOM header says to show its pixels: the greyscale pipeline, shutters and oblong pixels.

Section numbers are those of part 3 of the standard. A malformed step is left out.
"""

from itertools import product

import numpy as np
from PIL import Image, ImageDraw
from pydicom import Dataset, uid
from pydicom.pixels import apply_windowing

from irmanet.data.readers.decoding import MAX_PIXELS, Transform, each_value, picture_range, stretched
from irmanet.data.readers.dicom.files import number, numbers

_WORD = 2**16
_NEAR_THE_DATA = 0.01  # A share of the data's range.
# In these classes the modality LUT leads back to X-ray intensity, and is not for display (C.8.7.1.1.2).
_STORED_FOR_DISPLAY = (uid.XRayAngiographicImageStorage, uid.XRayRadiofluoroscopicImageStorage)

# Each element gives the height of a pixel, then its width.
_PIXEL_SIZES = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio")
_FUNCTIONAL_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_PIXEL_GROUPS = ("PixelMeasuresSequence", "FramePixelDataPropertiesSequence")
_MOST_OBLONG = 10  # No detector's pixels come near this, so beyond it the header is wrong.
_NEARLY_SQUARE = 0.01


def displayed(stored: np.ndarray, dataset: Dataset, visible: np.ndarray) -> np.ndarray:
    """Map stored values to grey in [0, 1]. Only ``visible`` pixels count towards the image's range."""
    padding, counted = _padding(stored, dataset, visible)
    if (shown := windowed(stored, dataset, counted)) is None:
        modality = _modality_transform(dataset, stored)
        black, white = picture_range(each_value(stored, modality), counted)
        shown = each_value(stored, lambda values: stretched(modality(values), black, white))
    shown = with_bone_white(shown, dataset)
    shown[padding] = 0
    return shown


def windowed(stored: np.ndarray, dataset: Dataset, counted: np.ndarray) -> np.ndarray | None:
    """Apply the modality and VOI transforms. None without a VOI transform, or if the result is flat."""
    modality = _modality_transform(dataset, stored)
    if not (voi := _voi_table(dataset, modality, stored) or _window(dataset)):
        return None
    shown = each_value(stored, lambda values: voi(modality(values)))
    return shown if np.ptp(shown if counted.all() else shown[counted]) > 0 else None


def has_window(dataset: Dataset) -> bool:
    """Whether the header has a usable window or VOI LUT."""
    return bool(_window(dataset) or _table(dataset, "VOILUTSequence", signed=False))


def with_bone_white(shown: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Apply the presentation LUT, or else invert ``shown`` in place if the header asks for that."""
    if table := _table(dataset, "PresentationLUTSequence", signed=False):
        # It spans the whole range of grey, and outputs 0 for black (C.11.6.1).
        lookup, last = _grey_lookup(table[0], 0), len(table[0]) - 1
        return each_value(shown, lambda values: lookup(values * last))
    if dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE":
        np.subtract(1, shown, out=shown)
    return shown


def _padding(stored: np.ndarray, dataset: Dataset, visible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the padding (C.7.5.1.1.2), and of the pixels that count towards the image's range."""
    limits = numbers(dataset, "PixelPaddingValue")
    if not limits:
        return np.zeros(stored.shape, bool), visible
    # Writers mix up US and SS; the sixteen bits are right either way.
    least = -_WORD // 2 if stored.dtype.kind == "i" else 0
    limits += numbers(dataset, "PixelPaddingRangeLimit")
    limits = [(limit - least) % _WORD + least for limit in limits]
    padding = (stored >= min(limits)) & (stored <= max(limits))
    counted = visible & ~padding
    if not (padding.any() and counted.any()):
        return padding, visible
    low, high = picture_range(stored, counted)
    margin = max(1, _NEAR_THE_DATA * (high - low))
    if low - margin <= min(limits) and max(limits) <= high + margin:
        # The image has this value too, as air or metal, which must not turn into holes.
        return _reaching_the_edge(padding), visible
    return padding, counted


def _reaching_the_edge(mask: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    regions, _ = ndimage.label(np.pad(mask, 1, constant_values=True))
    return regions[1:-1, 1:-1] == regions[0, 0]


def _modality_transform(dataset: Dataset, stored: np.ndarray) -> Transform:
    table = _table(dataset, "ModalityLUTSequence", signed=stored.dtype.kind != "u")
    if table and dataset.get("SOPClassUID") not in _STORED_FOR_DISPLAY:
        return _lookup(*table)
    slope, intercept = number(dataset, "RescaleSlope", 1) or 1, number(dataset, "RescaleIntercept", 0)
    return lambda values: values.astype(np.float64) * slope + intercept


def _voi_table(dataset: Dataset, modality: Transform, stored: np.ndarray) -> Transform | None:
    # The first mapped value is signed if the modality transform can give a negative one (C.11.2.1.1).
    top = 2 ** int(number(dataset, "BitsStored", 16))
    possible = np.array([0, top - 1] if stored.dtype.kind == "u" else [-top // 2, top // 2 - 1])
    table = _table(dataset, "VOILUTSequence", signed=modality(possible).min() < 0)
    return _grey_lookup(*table) if table else None


def _table(dataset: Dataset, keyword: str, signed: bool) -> tuple[np.ndarray, int] | None:
    """The entries of the first whole LUT in a sequence, and the value that its first entry stands for.

    pydicom's lookup overflows in narrow types, and takes neither 12-bit nor packed 8-bit entries.
    """
    for item in dataset.get(keyword) or ():
        descriptor = numbers(item, "LUTDescriptor")
        if len(descriptor) != 3 or not item.get("LUTData"):
            continue
        count, first, bits = int(descriptor[0]) % _WORD or _WORD, int(descriptor[1]), descriptor[2]
        if isinstance(data := item.LUTData, bytes):
            order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
            entries = np.frombuffer(data, f"{order}u2", len(data) // 2)
        else:
            entries = np.atleast_1d(data)
        if len(entries) == (count + 1) // 2 and (bits <= 8 or isinstance(data, bytes)):
            entries = entries.astype("<u2").view("u1")[:count]
        if signed and first >= _WORD // 2:
            first -= _WORD
        elif not signed and first + count <= 0:
            first += _WORD
        return entries, first
    return None


def _lookup(entries: np.ndarray, first: int) -> Transform:
    return lambda values: entries.take(values.round().astype(np.int64) - first, mode="clip")


def _grey_lookup(entries: np.ndarray, first: int) -> Transform:
    return _lookup(stretched(entries, entries.min(), entries.max()), first)


def _window(dataset: Dataset) -> Transform | None:
    """The first window that has a width."""
    pairs = zip(numbers(dataset, "WindowCenter"), numbers(dataset, "WindowWidth"), strict=False)
    centre, width = next((pair for pair in pairs if pair[1] > 0), (0, 0))
    if not width:
        return None
    function = str(dataset.get("VOILUTFunction")).upper()
    if function not in ("SIGMOID", "LINEAR_EXACT"):
        # LINEAR subtracts 1 from the width, which leaves nothing of a window over fractional values.
        function = "LINEAR" if width > 1 else "LINEAR_EXACT"
    window = Dataset()
    window.WindowCenter, window.WindowWidth, window.VOILUTFunction = centre, width, function
    # pydicom's output has the range of the stored values, so one unsigned bit gives 0 to 1.
    window.PhotometricInterpretation, window.BitsStored, window.PixelRepresentation = "MONOCHROME2", 1, 0
    return lambda values: apply_windowing(values, window).clip(0, 1)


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
