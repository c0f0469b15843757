"""DICOM pixels as a viewer would show them. No header value reaches a message or a log."""

import warnings
from pathlib import Path

import numpy as np
import pydicom
from pydicom.multival import MultiValue
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_windowing

from irmanet.data.dicom_files import is_dicom, open_dicom
from irmanet.data.images import UnsupportedImageError, grey, require_one_frame, stretched


def patient_id(path: Path) -> str | None:
    """The PatientID of a DICOM file. None if it is empty, or the file is unreadable or of another kind."""
    try:
        if not (path.is_file() and is_dicom(path)):
            return None
        with warnings.catch_warnings(action="ignore"):  # They quote header values.
            value = open_dicom(path, stop_before_pixels=True, specific_tags=["PatientID"]).get("PatientID")
    except MemoryError:
        raise
    except Exception:  # The reader of the pixels reports a damaged file.
        return None
    # pydicom takes a backslash for a separator of several values.
    text = "\\".join(value) if isinstance(value, MultiValue) else str(value or "")
    return text.strip(" \0") or None


def read_dicom(path: Path) -> np.ndarray:
    """Rescale, apply the VOI LUT or the first window, and invert MONOCHROME1."""
    dataset = pydicom.dcmread(path, defer_size="1 MB")
    if "PixelData" not in dataset:
        raise UnsupportedImageError("the DICOM file holds no image, or is truncated")
    require_one_frame(int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns)
    for keyword in ("RescaleSlope", "RescaleIntercept", "WindowCenter", "WindowWidth", "VOILUTFunction"):
        if keyword in dataset and dataset[keyword].is_empty:  # Anonymisers leave tags without a value.
            del dataset[keyword]
    stored = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        stored = apply_color_lut(stored, dataset)
    if stored.ndim == 3:
        return stretched(grey(stored))
    shown = _display(apply_modality_lut(stored, dataset), dataset)
    return 1 - shown if dataset.PhotometricInterpretation == "MONOCHROME1" else shown


def _display(values: np.ndarray, dataset: pydicom.Dataset) -> np.ndarray:
    if dataset.get("VOILUTSequence"):
        shown = _looked_up(values, dataset.VOILUTSequence[0])
    elif "WindowCenter" in dataset and np.all(dataset.get("WindowWidth")):
        # pydicom's output range depends on several tags; what it makes of the extremes tells it.
        black, white = apply_windowing(np.array([-1e12, 1e12]), dataset)
        shown = ((apply_windowing(values, dataset) - black) / (white - black)).clip(0, 1).astype(np.float32)
    else:
        return stretched(values)
    # A window that misses the data would show nothing at all.
    return shown if np.ptp(shown) else stretched(values)


def _looked_up(values: np.ndarray, table: pydicom.Dataset) -> np.ndarray:
    # pydicom keeps its index in the type of the table's entries, where it wraps around.
    count, first, _ = table.LUTDescriptor
    entries = table.LUTData
    if isinstance(entries, bytes):
        entries = np.frombuffer(entries, "u1" if len(entries) == count else "<u2")
    return stretched(np.asarray(entries)).take(values.round().astype(np.int64) - first, mode="clip")
