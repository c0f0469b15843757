"""``data.group``: the images that get one prediction together, such as a study's, and their common label."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from irmanet.core.spelling import column_name
from irmanet.data.patients import patient_in
from irmanet.data.readers.dicom.files import header_labels
from irmanet.data.records import Record, columns_in
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import LabelSet, Scheme

Grouping = Literal["folder", "study"]


def group_of(path: Path, grouping: Grouping) -> str | None:
    """Return a file's folder, or its StudyInstanceUID. A file that is not DICOM has no study."""
    if grouping == "folder":
        return str(path.parent)
    return header_labels(path, {"study": "StudyInstanceUID"}).get("study")


# What `data.group` means where no column has the name.
_BUILT_IN: dict[str, Callable[[Record], str | None]] = {
    "patient": lambda record: record.patient,
    "study": lambda record: record.study or group_of(record.path, "study"),
    "folder": lambda record: (
        Path(record.id).parent.as_posix() if "/" in record.id else group_of(record.path, "folder")
    ),
}


def with_groups(records: Sequence[Record], group: str | None) -> list[Record]:
    """Give each record its group, unless its table has done so. Every image needs one, of one patient."""
    if group is None:
        return list(records)
    if not any(record.group for record in records) and (find := _BUILT_IN.get(column_name(group))):
        records = [replace(record, group=find(record)) for record in records]
    if not (without := [record for record in records if not record.group]):
        _require_one_patient_each(records, group)
        return list(records)
    if len(without) == len(records):
        raise IrmanetError(
            f"data.group={group}: no image has such a value. Name a column of the table, such as "
            f"{first_few(columns_in(records))}; or say patient, folder or, for DICOM files, study."
        )
    raise IrmanetError(
        f"data.group={group}: {len(without)} images are in no group, such as {without[0].id} "
        f"({without[0].place}). If an image stands alone, give it a group of its own."
    )


def group_ids(record: Record, group: str) -> set[str]:
    """Return the normalised ids that a record could have under ``data.group=GROUP``, however it was read.

    Its own group is among them, since another table may call the column otherwise.
    """
    column = column_name(group)
    named = record.labels.get(column) or (column in _BUILT_IN and _BUILT_IN[column](record))
    return {patient_in(value) for value in (named, record.group) if value}


def _require_one_patient_each(records: Sequence[Record], group: str) -> None:
    """Refuse an id that patients share, as a study's number does if it starts from 1 for each patient."""
    firsts: dict[str | None, Record] = {}
    for record in (record for record in records if record.patient and not record.case):
        if (first := firsts.setdefault(record.group, record)).patient != record.patient:
            raise IrmanetError(
                f"data.group={group}: {first.id} and {record.id} are in one group, but of two patients "
                f"({record.place}). Give each group an id that no other patient has."
            )


def group_truths(
    records: Sequence[Record], truths: Sequence[LabelSet | None], scheme: Scheme, positive: str | None
) -> dict[str, LabelSet | None]:
    """Return each group's labels. It has a finding if any of its images has; other labels must agree."""
    members: dict[str, dict[LabelSet | None, Record]] = defaultdict(dict)
    for record, truth in zip(records, truths, strict=True):
        if record.group is not None:
            members[record.group].setdefault(truth, record)
    return {name: _common(images, scheme, positive) for name, images in members.items()}


def _common(images: dict[LabelSet | None, Record], scheme: Scheme, positive: str | None) -> LabelSet | None:
    if not (known := [truth for truth in images if truth]):
        return None
    found, unknown = (frozenset().union(*sets) for sets in zip(*known, strict=True))
    if scheme.is_multilabel:
        return LabelSet(found, unknown - found)
    if len(found) == 1:
        return LabelSet(found)
    if positive is not None and positive in found:
        return LabelSet(frozenset([positive]))
    first, second = (f"{images[truth].id} has {min(truth.positive)!r}" for truth in known[:2])
    hint = "" if scheme.is_ordered else " If one of two classes is a finding, name it with scheme.positive."
    raise IrmanetError(
        f"data.group: {images[known[1]].place}: {first} and {second}, but they are in one group, which has "
        f"one label.{hint}"
    )
