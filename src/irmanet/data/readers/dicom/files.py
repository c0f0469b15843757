"""Recognising and opening DICOM files, and reading labels and patients from their headers.

Labels become names of classes, which are printed, stored and uploaded, so none may identify a person.
"""

import io
import logging
import math
import re
import warnings
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from irmanet.errors import IrmanetError

if TYPE_CHECKING:
    from pydicom import Dataset, FileDataset

T = TypeVar("T")

# pydicom logs the header values that it finds malformed.
logging.getLogger("pydicom").propagate = False

PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_PREAMBLE, _PREFIX = 128, b"DICM"
_IMAGE_GROUP = 0x0028
# Elements are sorted by tag, so a file without a preamble starts with a low tag.
_BARE_STARTS = (
    rb"[\x02\x04\x08]\0.[\0\x11]([A-Z]{2}|..\0\0)",  # Little-endian, with its VR or a short length.
    rb"\0\x08\0.[A-Z]{2}",  # Big-endian.
    rb"\0\0\0\0\x04\0\0\0",  # The command that sent it over the network.
    _PREFIX + rb"\x02\0",
)
_BARE_START = re.compile(b"|".join(_BARE_STARTS), re.DOTALL)

# Codes, short texts and numbers. That leaves out names, dates, times, UIDs, free text and sequences.
_LABEL_VRS = ("CS", "SH", "LO", "IS", "DS", "US", "AS")
_PATIENT_GROUP = 0x0010
_PATIENT_ATTRIBUTES = ("PatientSex", "PatientAge", "PatientSpeciesDescription", "SmokingStatus")
_IDENTIFYING = re.compile(
    "ID|Identifier|Accession|Address|Tele(phone|com)|Serial|Comment|Residence|Location|OrderNumber"
    "|Physician|Operator|Person|Observer|Reviewer|Author"
)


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


def if_dicom(path: Path, read: Callable[[], T]) -> T | None:
    """Call ``read`` if a file is DICOM. Return None for any other file, and if reading fails."""
    try:
        if path.is_file() and is_dicom(path):
            with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote header values.
                return read()
    except MemoryError:
        raise
    except Exception:
        pass  # The pixel reader reports a damaged file.
    return None


def is_dicom_without_image(path: Path) -> bool:
    """Whether a file is a report, a presentation state, a DICOMDIR or the like. A damaged image is not."""
    return bool(if_dicom(path, lambda: not _announces_image(path) and is_other_object(open_dicom(path))))


def is_other_object(dataset: "Dataset") -> bool:
    """Whether pixels are absent by design, and not because the file was cut short."""
    from pydicom.uid import UID

    if not dataset or any(keyword in dataset for keyword in ("BitsAllocated", *PIXEL_KEYWORDS)):
        return False
    kind = UID(dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID") or "")
    if "Storage" in kind.name:
        return "Image Storage" not in kind.name
    # A vendor's private class has no image if the file goes on past the group that would describe pixels.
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
    """An element's first value, or ``default`` where ``numbers`` finds none."""
    return next(iter(numbers(dataset, keyword)), default)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_PREAMBLE + len(_PREFIX))


def _announces_image(path: Path) -> bool:
    """Whether the file meta header names an image class. This settles most files in a few hundred bytes."""
    from pydicom.filereader import read_file_meta_info

    if _start(path)[_PREAMBLE:] != _PREFIX:
        return False
    kind = read_file_meta_info(path).get("MediaStorageSOPClassUID")
    return "Image Storage" in getattr(kind, "name", "")


def label_keyword(column: str) -> str:
    """The DICOM keyword for a column. Raise if there is none, or if its values could identify a person."""
    from pydicom.datadict import dictionary_VR, keyword_dict

    keywords, letters = {keyword.lower(): keyword for keyword in keyword_dict}, column.replace("_", "")
    if not (keyword := keywords.get(letters)):
        close = get_close_matches(letters, keywords, 1, 0.8)
        hint = f" Is {keywords[close[0]]} meant?" if close else ""
        raise IrmanetError(
            f"'{column}' is no DICOM keyword, such as BodyPartExamined.{hint} If each class has a "
            "folder, give scheme.column=label."
        )
    tag = keyword_dict[keyword]
    personal = tag >> 16 == _PATIENT_GROUP and keyword not in _PATIENT_ATTRIBUTES
    if personal or dictionary_VR(tag) not in _LABEL_VRS or _IDENTIFYING.search(keyword):
        raise IrmanetError(
            f"{keyword} cannot be a label: its values could identify a person, and classes' names are stored "
            "with the model. Take a keyword such as BodyPartExamined or ViewPosition."
        )
    return keyword


def header_labels(path: Path, keywords: Mapping[str, str], separator: str = "|") -> dict[str, str]:
    """Read each column's keyword from the header, joining several values. No other element is parsed."""

    def read() -> dict[str, str]:
        from pydicom.multival import MultiValue

        header = open_dicom(path, stop_before_pixels=True, specific_tags=list(keywords.values()))
        return {
            column: separator.join(map(str, value)) if isinstance(value, MultiValue) else str(value)
            for column, keyword in keywords.items()
            if (value := header.get(keyword)) is not None
        }

    padding = " \0|" if separator == "|" else " \0"
    texts = {column: text.strip(padding) for column, text in (if_dicom(path, read) or {}).items()}
    return {column: text for column, text in texts.items() if text}


def patient_id(path: Path) -> str | None:
    """The PatientID of a DICOM file. None if it is empty, or the file is unreadable or of another kind."""
    # pydicom takes a backslash for a separator of several values.
    return header_labels(path, {"id": "PatientID"}, separator="\\").get("id")
