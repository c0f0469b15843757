"""A user's own data set: a table of image paths and labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import TypeVar

from irmanet.data.patient_column import (
    NO_COLUMN,
    UnknownPatientColumnError,
    find_patient_column,
    names_cases,
    names_patients,
    patient_in,
)
from irmanet.data.records import Record, Side, code_in
from irmanet.errors import IrmanetError
from irmanet.irma.schemes import CODE_COLUMN, ROW_SEPARATOR
from irmanet.readers.tables import Row, column_name, folded, image_path, read_table

_Value = TypeVar("_Value")

_SIDES: dict[str, Side] = {
    **dict.fromkeys(("train", "training", "trn", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "validating", "dev", "development"), "val"),
    **dict.fromkeys(("tune", "tuning"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "ts", "te"), "test"),
}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,' ]\d{3})+(\.\d+)?")


def read_label_table(file: Path, patient: str | None = None) -> list[Record]:
    """Read a table with ``image``, label columns, and optionally ``split`` and the patient.

    Args:
        file: The table. It may have several rows for an image.
        patient: The column that names the patient, or ``"none"``. By default it is found by its name.
    """
    table = read_table(file, "image")
    images: dict[str, list[Row]] = defaultdict(list)
    for row in table.rows:
        images[image_path(row["image"])].append(row)
    if not images:
        raise IrmanetError(f"{file} has a header but no rows.")
    cells = {
        column: [row[column] for rows in images.values() for row in _filled(rows, column)[:1]]
        for column in table.columns
    }
    patient_column = find_patient_column(file, cells, patient)
    columns = {
        column: _LabelColumn(column, [row for rows in images.values() for row in _filled(rows, column)])
        for column in table.columns
        if column not in ("image", "split", patient_column) and not names_patients(column)
    }
    records = [
        _record(name, rows, columns, bool(cells.get("split")), patient_column)
        for name, rows in images.items()
    ]
    if patient_column and names_cases(patient_column):
        return [replace(record, case=record.patient) for record in records]
    return records


class _LabelColumn:
    """The classes of one column. ``Hand`` and ``hand`` are one, named as it is most often written."""

    def __init__(self, name: str, rows: Sequence[Row]) -> None:
        self._name = name
        self._labels: dict[str, str] = {}
        self.doubts: dict[str, str] = {}
        if name == CODE_COLUMN:
            return
        classes: dict[str, list[Row]] = defaultdict(list)
        for row in rows:
            classes[folded(row[name])].append(row)
        numbers: dict[Decimal, Row] = {}
        for key, members in classes.items():
            spellings = Counter(row[name] for row in members)
            self._labels.update(dict.fromkeys(spellings, spellings.most_common(1)[0][0]))
            for number in _as_numbers(key):
                if (other := numbers.setdefault(number, members[0])) is not members[0]:
                    self._doubt(other, members[0])

    def label(self, row: Row) -> str:
        return code_in(row) if self._name == CODE_COLUMN else self._labels[row[self._name]]

    def _doubt(self, first: Row, second: Row) -> None:
        message = (
            f"{second.place}: {second[self._name]!r} in the column '{self._name}' is the same number as "
            f"{first[self._name]!r} in line {first.line}. Spell them alike if they are one class, "
            "and add a letter to one if they are two."
        )
        for row in (first, second):
            self.doubts.setdefault(self.label(row), message)


def _as_numbers(text: str) -> Iterator[Decimal]:
    """Each number that a label could mean: ``1,500`` has two."""
    text = text.replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(with_point := text.replace(",", ".")):
        yield Decimal(with_point)
    if _THOUSANDS.fullmatch(text):
        yield Decimal(re.sub("[,' ]", "", text))


def _record(
    name: str, rows: Sequence[Row], columns: dict[str, _LabelColumn], has_split: bool, patient: str | None
) -> Record:
    labels, doubts = {}, {}
    for column, classes in columns.items():
        if not (filled := _filled(rows, column)):
            continue
        first, label = filled[0], classes.label(filled[0])
        if others := [row for row in filled[1:] if classes.label(row) != label]:
            doubts[column] = (
                f"{others[0].place}: image {name} has {others[0][column]!r} in the column '{column}', "
                f"but {first[column]!r} in line {first.line}. An image has one label, so keep one of them, "
                "or give scheme=multilabel."
            )
            labels[column] = ROW_SEPARATOR.join(sorted({classes.label(row) for row in filled}))
        else:
            labels[column] = label
            if label in classes.doubts:
                doubts[column] = classes.doubts[label]
    return Record(
        id=name,
        place=rows[0].place,
        path=rows[0].file.parent / name,
        labels=labels,
        doubts=doubts,
        side=_agreed(name, rows, "split", _side) if has_split else None,
        patient=_agreed(name, rows, patient, partial(_patient, column=patient)) if patient else None,
    )


def _filled(rows: Sequence[Row], column: str) -> list[Row]:
    return [row for row in rows if column in row.cells]


def _agreed(name: str, rows: Sequence[Row], column: str, read: Callable[[Row], _Value]) -> _Value:
    first, *others = _filled(rows, column) or rows
    value = read(first)
    for row in others:
        if read(row) != value:
            raise IrmanetError(
                f"{row.place}: image {name} is in line {first.line} too, with another value in the column "
                f"'{column}'. Make them agree."
            )
    return value


def _side(row: Row) -> Side:
    side = _SIDES.get(re.sub(r"_?(set|data|split)$", "", column_name(row["split"])))
    if side is None:
        raise IrmanetError(f"{row.place}: the split {row['split']!r} is none of train, val and test.")
    return side


def _patient(row: Row, column: str) -> str:
    if column not in row.cells:  # As below a merged cell. Guessing could put a patient on both sides.
        raise UnknownPatientColumnError(
            f"{row.place}: the column '{column}' is empty. If the patient is unknown, repeat the image's "
            "name. If the column does not name patients, give data.patient=COLUMN or "
            f"data.patient={NO_COLUMN}."
        )
    return patient_in(row[column])
