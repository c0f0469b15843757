"""Telling an export's folders, which are named after patients or studies, from folders that are classes."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from irmanet.data.patient_clues import DATE
from irmanet.data.records import Record, spread
from irmanet.readers.dicom.labels import header_labels

_HEADER_IDS = {"id": "PatientID", "name": "PatientName", "study": "StudyInstanceUID"}
_PERSON_FOLDER = re.compile(r"(patient|person|subject)[ _-]?\d+|(case|pat|pt|p)[ _-]?\d{3,}", re.IGNORECASE)
_SAMPLED_FOLDERS, _SAMPLED_FILES = 20, 8


def are_patients_folders(records: Sequence[Record], column: str) -> bool:
    """Whether the folders that ``column`` takes for classes each hold one patient or one study."""
    folders = defaultdict(list)
    for record in records:
        if column in record.labels:
            folders[record.labels[column]].append(record)
    if not folders:
        return False
    if sum(bool(_PERSON_FOLDER.fullmatch(name)) for name in folders) > len(folders) / 2:
        return True
    headers = {
        name: [header_labels(record.path, _HEADER_IDS) for record in spread(folders[name], _SAMPLED_FILES)]
        for name in spread(list(folders), _SAMPLED_FOLDERS)
    }
    if sum(_is_named_after(name, found) for name, found in headers.items()) > len(headers) / 2:
        return True
    for key in _HEADER_IDS:
        values = [{header.get(key) for header in found} - {None} for found in headers.values()]
        # One value for all folders is what anonymisers leave behind.
        alone = {value for found in values if len(found) == 1 for value in found}
        if len(alone) > max(1, len(headers) / 2):
            return True
    return False


def _is_named_after(folder: str, headers: Sequence[Mapping[str, str]]) -> bool:
    """Whether a folder of DICOM files has a date, or their patient's name or id, in its name."""
    people = [_words(header.get(key, "")) for header in headers for key in ("id", "name")]
    is_personal = DATE.search(folder) or "^" in folder or any(p and p <= _words(folder) for p in people)
    return any(headers) and bool(is_personal)


def _words(text: str) -> set[str]:
    return {*re.findall(r"[^\W_]{3,}", text.casefold())}
