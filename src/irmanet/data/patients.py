"""Patients from DICOM headers, for data whose table names none."""

from collections.abc import Sequence
from dataclasses import replace

from irmanet.data.patient_column import patient_in
from irmanet.data.records import Record
from irmanet.readers.dicom import patient_id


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
        return list(records)
    return [replace(r, patient=patient or r.patient) for r, patient in zip(records, patients, strict=True)]
