"""Recognising and opening DICOM files, with or without the header that the standard asks for."""

import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydicom import Dataset

# pydicom logs the header values that it finds malformed.
logging.getLogger("pydicom").propagate = False

# Elements are sorted, so a bare data set starts with a low one of group 2, 4 or 8: little-endian with
# its VR or a short length, or big-endian with its VR.
_BARE_START = re.compile(rb"[\x02\x04\x08]\0.[\0\x11]([A-Z]{2}|..\0\0)|\0\x08\0.[A-Z]{2}", re.DOTALL)


def is_dicom(path: Path) -> bool:
    """Whether the first bytes are those of a DICOM file, or of a bare data set as old archives keep them."""
    with path.open("rb") as file:
        start = file.read(132)
    return start[128:] == b"DICM" or bool(_BARE_START.match(start))


def open_dicom(path: Path, **options: Any) -> "Dataset":
    """``pydicom.dcmread``, which leaves large values on disk until they are used."""
    import pydicom

    return pydicom.dcmread(path, defer_size="1 MB", force=True, **options)
