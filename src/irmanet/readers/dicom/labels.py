"""Labels from DICOM headers. They become names of classes, which are printed, stored and uploaded."""

import re
import warnings
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path

from irmanet.errors import IrmanetError
from irmanet.readers.dicom.files import is_dicom, open_dicom

# Codes, short texts and numbers. That leaves out names, dates, times, UIDs, free text and sequences.
_LABEL_VRS = ("CS", "SH", "LO", "IS", "DS", "US", "AS")
_PATIENT_GROUP = 0x0010
_PATIENT_ATTRIBUTES = ("PatientSex", "PatientAge", "PatientSpeciesDescription", "SmokingStatus")
_IDENTIFYING = re.compile(
    "ID|Identifier|Accession|Address|Tele(phone|com)|Serial|Comment|Residence|Location|OrderNumber"
    "|Physician|Operator|Person|Observer|Reviewer|Author"
)


def label_keyword(column: str) -> str:
    """The keyword as DICOM spells it, unless there is none or its values could identify a person."""
    from pydicom.datadict import dictionary_VR, keyword_dict

    keywords, letters = {keyword.lower(): keyword for keyword in keyword_dict}, column.replace("_", "")
    if not (keyword := keywords.get(letters)):
        close = "".join(
            f" Is {keywords[name]} meant?" for name in get_close_matches(letters, keywords, 1, 0.8)
        )
        raise IrmanetError(
            f"'{column}' is no DICOM keyword, such as BodyPartExamined.{close} For a folder for each class, "
            "give scheme.column=label."
        )
    tag = keyword_dict[keyword]
    personal = tag >> 16 == _PATIENT_GROUP and keyword not in _PATIENT_ATTRIBUTES
    if personal or dictionary_VR(tag) not in _LABEL_VRS or _IDENTIFYING.search(keyword):
        raise IrmanetError(
            f"{keyword} cannot be a label: its values could identify a person, and classes' names are stored "
            "with the model. Take a keyword such as BodyPartExamined or ViewPosition."
        )
    return keyword


def header_labels(path: Path, keywords: Mapping[str, str]) -> dict[str, str]:
    """By column, the value of its keyword, with ``|`` between several. No other element is parsed."""
    from pydicom.multival import MultiValue

    try:
        if not (path.is_file() and is_dicom(path)):
            return {}
        with warnings.catch_warnings(action="ignore"):  # They quote header values.
            header = open_dicom(path, stop_before_pixels=True, specific_tags=list(keywords.values()))
            values = {column: header.get(keyword) for column, keyword in keywords.items()}
    except MemoryError:
        raise
    except Exception:  # The reader of the pixels reports a damaged file.
        return {}
    texts = {
        column: "|".join(map(str, value if isinstance(value, MultiValue) else [value])).strip(" \0|")
        for column, value in values.items()
        if value is not None
    }
    return {column: text for column, text in texts.items() if text}
