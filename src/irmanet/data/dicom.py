"""DICOM pixels as a viewer would show them. No header value leaves this module."""

import logging
from pathlib import Path

import numpy as np
import pydicom
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi_lut

from irmanet.data.images import UnsupportedImageError, grey, require_one_frame, stretched

# pydicom logs the header values that it finds malformed.
logging.getLogger("pydicom").propagate = False


def read_dicom(path: Path) -> np.ndarray:
    """Rescale, apply the VOI LUT or the first window, and invert MONOCHROME1."""
    dataset = pydicom.dcmread(path, defer_size="1 MB")
    if "PixelData" not in dataset:
        raise UnsupportedImageError("the DICOM file holds no image, or is truncated")
    require_one_frame(int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns)
    stored = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        stored = apply_color_lut(stored, dataset)
    if stored.ndim == 3:
        return stretched(grey(stored))
    shown = _display(apply_modality_lut(stored, dataset), dataset)
    return 1 - shown if dataset.PhotometricInterpretation == "MONOCHROME1" else shown


def _display(values: np.ndarray, dataset: pydicom.Dataset) -> np.ndarray:
    if dataset.get("VOILUTSequence"):
        values = values.round().astype(np.int64)
    elif dataset.get("WindowCenter") is None or not np.all(dataset.get("WindowWidth")):
        return stretched(values)
    # pydicom's output range depends on several tags; what it makes of the extremes tells it.
    black, white = sorted(apply_voi_lut(np.array([-(2**40), 2**40]), dataset).astype(float))
    return ((apply_voi_lut(values, dataset) - black) / (white - black or 1)).clip(0, 1).astype(np.float32)
