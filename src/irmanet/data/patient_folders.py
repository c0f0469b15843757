"""Telling an export's folders, which are named after patients or studies, from folders that are classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import median

from irmanet.data.patient_clues import DATE
from irmanet.data.readers.dicom.files import header_labels
from irmanet.data.records import Record, spread

_HEADER_IDS = {"id": "PatientID", "name": "PatientName", "study": "StudyInstanceUID"}
_PERSON_FOLDER = re.compile(r"(patient|person|subject)[ _-]?\d+|(case|pat|pt|p)[ _-]?\d{3,}", re.IGNORECASE)
_SAMPLED_FOLDERS, _SAMPLED_FILES = 20, 8
_MANY_FOLDERS, _FEW_IMAGES = 5, 8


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
    many_small = len(folders) >= _MANY_FOLDERS and median(map(len, folders.values())) <= _FEW_IMAGES
    if many_small and _are_like_names(folders):
        return True
    headers = {
        name: [header_labels(record.path, _HEADER_IDS) for record in spread(folders[name], _SAMPLED_FILES)]
        for name in spread(list(folders), _SAMPLED_FOLDERS)
    }
    if sum(_is_named_after(name, found) for name, found in headers.items()) > len(headers) / 2:
        return True
    for key in _HEADER_IDS:  # From the most reliable id to the least.
        values = [{header.get(key) for header in found} - {None} for found in headers.values()]
        if len(set().union(*values)) > 1:  # One value for all is what anonymisers leave behind.
            one_each = sum(len(found) == 1 for found in values) > len(values) / 2
            if one_each or key != "study":
                return one_each
    return many_small and any(any(found) for found in headers.values())


def _are_like_names(folders: Collection[str]) -> bool:
    """Whether folders are named like ``10023`` or ``Smith John``. Classes tend to share all their words."""
    if all(re.fullmatch(r"\d{4,}", name) for name in folders):
        return True
    words = Counter(word for name in folders for word in _words(name))
    in_two_words = all(len(_words(name)) > 1 and not any(map(str.isdigit, name)) for name in folders)
    return in_two_words and all(any(words[word] == 1 for word in _words(name)) for name in folders)


def _is_named_after(folder: str, headers: Sequence[Mapping[str, str]]) -> bool:
    """Whether a folder of DICOM files has a date, or their patient's name or id, in its name."""
    people = [_words(header.get(key, "")) for header in headers for key in ("id", "name")]
    is_personal = DATE.search(folder) or "^" in folder or any(p and p <= _words(folder) for p in people)
    return any(headers) and bool(is_personal)


def _words(text: str) -> set[str]:
    return {*re.findall(r"[^\W_]{3,}", text.casefold())}
