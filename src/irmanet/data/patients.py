"""Patients from DICOM headers or folders' names, for data whose table names none."""

import re
from collections.abc import Sequence
from dataclasses import replace

from irmanet.data.patient_column import patient_in
from irmanet.data.records import Record
from irmanet.readers.dicom.pixels import patient_id

# As in CheXpert's and MURA's patient00001/study1/view1.jpg.
_PATIENT_FOLDER = re.compile(r"(?:^|/)((?:patient|subject|sub)[ _-]?\d+)/", re.IGNORECASE)


def lack_patients(records: Sequence[Record]) -> bool:
    """Whether their table names no patients, or only cases."""
    return all(record.patient == record.case for record in records)


def with_dicom_patients(records: Sequence[Record], unless_all_alike: bool = False) -> list[Record]:
    """Headers are read each time, since the cache must hold no patient's id.

    Args:
        unless_all_alike: Pass over one id for all, as anonymisers leave it.
    """
    patients = [(name := patient_id(record.path)) and patient_in(name) for record in records]
    if unless_all_alike and len(set(patients) - {None}) < 2:
        patients = [None] * len(records)
    patients = [own or r.patient or _by_folder(r) for r, own in zip(records, patients, strict=True)]
    return [replace(r, patient=patient) for r, patient in zip(records, patients, strict=True)]


def _by_folder(record: Record) -> str | None:
    folders = _PATIENT_FOLDER.findall(record.id)
    return patient_in(folders[-1]) if folders else None
