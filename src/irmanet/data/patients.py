"""Patients from DICOM headers, for data whose table names none."""

from collections.abc import Sequence
from dataclasses import replace

from irmanet.data.patient_column import patient_in
from irmanet.data.records import Record
from irmanet.readers.dicom import patient_id


def with_dicom_patients(records: Sequence[Record]) -> list[Record]:
    """Headers are read each time, since the cache must hold no patient's id."""
    return [
        replace(record, patient=patient_in(name)) if (name := patient_id(record.path)) else record
        for record in records
    ]


def without_placeholder(records: Sequence[Record]) -> list[Record]:
    """Anonymisers give all files one id, which names nobody."""
    if len({record.patient for record in records} - {None}) > 1:
        return list(records)
    return [replace(record, patient=None) for record in records]
