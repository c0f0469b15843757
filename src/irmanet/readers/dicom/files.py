"""Recognising and opening DICOM files, with or without the header that the standard asks for."""

import io
import logging
import math
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydicom import Dataset, FileDataset

# pydicom logs the header values that it finds malformed.
logging.getLogger("pydicom").propagate = False

PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_PREAMBLE, _PREFIX = 128, b"DICM"
_IMAGE_GROUP = 0x0028
# Elements are sorted, so a file without a preamble starts with one of the lowest.
_BARE_STARTS = (
    rb"[\x02\x04\x08]\0.[\0\x11]([A-Z]{2}|..\0\0)",  # Little-endian, with its VR or a short length.
    rb"\0\x08\0.[A-Z]{2}",  # Big-endian.
    rb"\0\0\0\0\x04\0\0\0",  # The command that sent it over the network.
    _PREFIX + rb"\x02\0",
)
_BARE_START = re.compile(b"|".join(_BARE_STARTS), re.DOTALL)


def is_dicom(path: Path) -> bool:
    """Whether the first bytes are those of a DICOM file, or of a bare data set as old archives keep them."""
    start = _start(path)
    return start[_PREAMBLE:] == _PREFIX or bool(_BARE_START.match(start))


def open_dicom(path: Path, **options: Any) -> "FileDataset":
    """``pydicom.dcmread``, which leaves large values on disk until they are used."""
    import pydicom

    start = _start(path)
    if start.startswith(_PREFIX) and start[_PREAMBLE:] != _PREFIX:
        return pydicom.dcmread(io.BytesIO(bytes(_PREAMBLE) + path.read_bytes()), **options)
    return pydicom.dcmread(path, defer_size="1 MB", force=True, **options)


def is_dicom_without_image(path: Path) -> bool:
    """Whether a file is a report, a presentation state, a DICOMDIR or the like. A damaged image is not."""
    try:
        if not (path.is_file() and is_dicom(path)):
            return False
        with warnings.catch_warnings(action="ignore"):
            return not _announces_image(path) and is_other_object(open_dicom(path))
    except MemoryError:
        raise
    except Exception:  # The reader of the pixels reports a damaged file.
        return False


def is_other_object(dataset: "Dataset") -> bool:
    """Whether pixels are absent by design, and not because the file was cut short."""
    from pydicom.uid import UID

    if not dataset or any(keyword in dataset for keyword in ("BitsAllocated", *PIXEL_KEYWORDS)):
        return False
    kind = UID(dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID") or "")
    if "Storage" in kind.name:
        return "Image Storage" not in kind.name
    # A vendor's own class: the file goes on past the place where it would describe its pixels.
    groups = {tag.group for tag in dataset.keys()}  # noqa: SIM118 (iterating a Dataset parses its values)
    return bool(kind) and _IMAGE_GROUP not in groups and max(groups) > _IMAGE_GROUP


def numbers(dataset: "Dataset", keyword: str) -> list[float]:
    """An element's values, read with decimal commas too. Empty if it is absent, empty or malformed."""
    from pydicom.errors import BytesLengthException

    try:
        element = dataset[keyword]
        values = element.value if element.VM > 1 else [element.value]
        parsed = [float(str(value).replace(",", ".")) for value in values]
    except (KeyError, ValueError, TypeError, OverflowError, BytesLengthException):
        return []
    return parsed if all(map(math.isfinite, parsed)) else []


def number(dataset: "Dataset", keyword: str, default: float) -> float:
    """The first of ``numbers``."""
    return next(iter(numbers(dataset, keyword)), default)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_PREAMBLE + len(_PREFIX))


def _announces_image(path: Path) -> bool:
    """Settles most files by their first few hundred bytes."""
    from pydicom.filereader import read_file_meta_info

    if _start(path)[_PREAMBLE:] != _PREFIX:
        return False
    kind = read_file_meta_info(path).get("MediaStorageSOPClassUID")
    return "Image Storage" in getattr(kind, "name", "")
