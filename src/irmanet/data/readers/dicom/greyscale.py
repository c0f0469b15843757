"""The DICOM greyscale pipeline: padding, modality transform, VOI transform and polarity.

Section numbers are those of part 3 of the standard. A malformed step is left out.
"""

import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import apply_windowing

from irmanet.data.readers.decoding import Transform, each_value, picture_range, stretched
from irmanet.data.readers.dicom.files import number, numbers

_WORD = 2**16
_NEAR_THE_DATA = 0.01  # A share of the data's range.
# In these classes the modality LUT leads back to X-ray intensity, and is not for display (C.8.7.1.1.2).
_STORED_FOR_DISPLAY = (uid.XRayAngiographicImageStorage, uid.XRayRadiofluoroscopicImageStorage)


def displayed(stored: np.ndarray, dataset: Dataset, visible: np.ndarray) -> np.ndarray:
    """Grey in [0, 1]. Pixels that are not ``visible`` do not count towards the range of the image."""
    padding, counted = _padding(stored, dataset, visible)
    if (shown := windowed(stored, dataset, counted)) is None:
        modality = _modality_transform(dataset, signed=stored.dtype.kind != "u")
        black, white = picture_range(each_value(stored, modality), counted)
        shown = each_value(stored, lambda values: stretched(modality(values), black, white))
    shown = with_bone_white(shown, dataset)
    shown[padding] = 0
    return shown


def windowed(stored: np.ndarray, dataset: Dataset, counted: np.ndarray) -> np.ndarray | None:
    """Apply the modality and VOI transforms. None without a VOI transform, or if the result is flat."""
    modality = _modality_transform(dataset, signed=stored.dtype.kind != "u")
    if not (voi := _voi_table(dataset, modality, stored) or _window(dataset)):
        return None
    shown = each_value(stored, lambda values: voi(modality(values)))
    return shown if np.ptp(_among(shown, counted)) > 0 else None


def has_window(dataset: Dataset) -> bool:
    """Whether the header has a usable window or VOI LUT."""
    return bool(_window(dataset) or _table(dataset, "VOILUTSequence", signed=False))


def with_bone_white(shown: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Apply the presentation LUT, or else invert ``shown`` in place if the header asks for that."""
    if table := _table(dataset, "PresentationLUTSequence", signed=False):
        return _presented(shown, table[0])
    if dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE":
        np.subtract(1, shown, out=shown)
    return shown


def _among(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    return values if counted.all() else values[counted]


def _presented(shown: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Apply a presentation LUT, which spans the whole range of grey and outputs 0 for black (C.11.6.1)."""
    lookup = _lookup(stretched(entries, entries.min(), entries.max()), 0)
    return each_value(shown, lambda values: lookup(values * (len(entries) - 1)))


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


def _modality_transform(dataset: Dataset, signed: bool) -> Transform:
    table = _table(dataset, "ModalityLUTSequence", signed)
    if table and dataset.get("SOPClassUID") not in _STORED_FOR_DISPLAY:
        return _lookup(*table)
    slope, intercept = number(dataset, "RescaleSlope", 1) or 1, number(dataset, "RescaleIntercept", 0)
    return lambda values: values.astype(np.float64) * slope + intercept


def _voi_table(dataset: Dataset, modality: Transform, stored: np.ndarray) -> Transform | None:
    # The first mapped value is signed if the modality transform can give a negative one (C.11.2.1.1).
    top = 2 ** int(number(dataset, "BitsStored", 16))
    possible = np.array([0, top - 1] if stored.dtype.kind == "u" else [-top // 2, top // 2 - 1])
    table = _table(dataset, "VOILUTSequence", signed=modality(possible).min() < 0)
    if not table:
        return None
    entries, first = table
    return _lookup(stretched(entries, entries.min(), entries.max()), first)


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
