"""Patients from DICOM headers or from paths, for data whose table names none."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace

from irmanet.core.terminal import tell
from irmanet.data.patient_column import patient_in
from irmanet.data.readers.dicom.pixels import patient_id
from irmanet.data.records import Record
from irmanet.errors import IrmanetError

# As in CheXpert's and MURA's patient00001/study1/view1.jpg.
_PATIENT_FOLDER = re.compile(r"(?:^|/)((?:patient|subject|sub)[ _-]?\d+)/", re.IGNORECASE)


def lack_patients(records: Sequence[Record]) -> bool:
    """Whether their table names no patients, or only cases."""
    return all(record.patient == record.case for record in records)


def with_dicom_patients(records: Sequence[Record], unless_all_alike: bool = False) -> list[Record]:
    """Add patients from DICOM headers. They are read each time, since the cache must hold no patient id.

    Args:
        unless_all_alike: Ignore the headers if all have the same id, as anonymisers leave it.
    """
    patients = [(name := patient_id(record.path)) and patient_in(name) for record in records]
    if unless_all_alike and len(set(patients) - {None}) < 2:
        patients = [None] * len(records)
    patients = [header or r.patient or _by_folder(r) for r, header in zip(records, patients, strict=True)]
    return [replace(r, patient=patient) for r, patient in zip(records, patients, strict=True)]


def with_patients_from_paths(records: Sequence[Record], pattern: str) -> list[Record]:
    """The records with the patients that ``data.patient_pattern`` finds."""
    patients = found_in_paths(pattern, paths_of(records))
    if unmatched := [r.id for r, patient in zip(records, patients, strict=True) if patient is None]:
        if len(unmatched) == len(records):
            raise IrmanetError(f"data.patient_pattern={pattern} matches no path, such as {unmatched[0]}.")
        tell(
            f"data.patient_pattern finds no patient in {len(unmatched)} paths, such as {unmatched[0]}. "
            "Each of these images counts as a patient of its own."
        )
    return [replace(record, patient=patient) for record, patient in zip(records, patients, strict=True)]


def found_in_paths(pattern: str, paths: Sequence[tuple[str, str]]) -> list[str | None]:
    """Each image's patient: the pattern's first group in the image's id, or else in its path."""
    search = re.compile(pattern).search
    matches = (search(name) or search(path) for name, path in paths)
    return [patient_in(match[1]) if match and match[1] else None for match in matches]


def paths_of(records: Sequence[Record]) -> list[tuple[str, str]]:
    """Each record's id, and its file's path from the innermost folder that holds all files."""
    files = [record.path.absolute().as_posix() for record in records]
    top = posixpath.commonpath([file.rpartition("/")[0] + "/" for file in files]).rstrip("/")
    return [(record.id, file.removeprefix(f"{top}/")) for record, file in zip(records, files, strict=True)]


def _by_folder(record: Record) -> str | None:
    folders = _PATIENT_FOLDER.findall(record.id)
    return patient_in(folders[-1]) if folders else None
