"""Features that were computed elsewhere: a table of ``image_id`` and numbers."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from irmanet.core.terminal import log
from irmanet.data.readers.tables import Row, image_id, once_each, read_table
from irmanet.data.records import Record
from irmanet.errors import IrmanetError, first_few

_LARGEST = 1e18  # Its square, which distances need, still fits float32.
_ADVICE = "Write numbers as -1234.5, with a decimal point and no mark for thousands."
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")
_NUMERIC = re.compile(r"\d|^([+-]?inf(inity)?|true|false)$", re.IGNORECASE)


def read_features(file: Path, records: Sequence[Record]) -> np.ndarray:
    """One float32 row for each record, in their order. Rows of other images are ignored."""
    table = read_table(file, "image_id")
    columns = [name for name in table.columns if name != "image_id"]
    wanted: dict[str, str] = {}
    for record in records:
        if (other := wanted.setdefault(image_id(record.id), record.id)) != record.id:
            raise IrmanetError(
                f"{record.place}: {record.id} and {other} would get the same features. Rename one."
            )
    vectors: dict[str, np.ndarray] = {}
    marks = _DecimalMarks()
    first, remarks = None, []
    for name, row in once_each((image_id(row["image_id"]), row) for row in table.rows):
        if name not in wanted:
            continue
        if first is None:
            first = row
            numeric = [column for column in columns if _is_numeric(row, column)] or columns
            columns, remarks = numeric, sorted(set(columns).difference(numeric))
        for column in remarks:
            if _is_numeric(row, column):
                _number(first, column)  # Raises: the column is a feature, but the first row lacks it.
        vectors[name] = np.array([_number(row, column) for column in columns], dtype=np.float32)
        marks.note(row, columns)
    marks.require_clear()
    if remarks:
        log(f"{file}: there are no numbers in {first_few([repr(name) for name in remarks])}; left out.")
    if missing := [f"{r.id} ({r.place})" for r in records if image_id(r.id) not in vectors]:
        raise IrmanetError(f"{file} has no row for image {first_few(missing, limit=3)}.")
    return np.stack([vectors[image_id(record.id)] for record in records])


class _DecimalMarks:
    """Refuses ambiguous numbers: ``1,234`` unless the table has decimal commas, and ``1.234`` if it has."""

    def __init__(self) -> None:
        self._has_decimal_commas = False
        self._grouped: dict[str, str] = {}

    def note(self, row: Row, columns: Sequence[str]) -> None:
        for column in columns:
            if _GROUPED.fullmatch(cell := row[column]):
                self._grouped.setdefault(cell[-4], f"{row.place}: {cell!r}")
            elif "," in cell:
                self._has_decimal_commas = True

    def require_clear(self) -> None:
        if cell := self._grouped.get("." if self._has_decimal_commas else ","):
            raise IrmanetError(f"{cell} may be a fraction or thousands. {_ADVICE}")


def _is_numeric(row: Row, column: str) -> bool:
    return bool(_NUMERIC.search(row.cells.get(column, "")))


def _number(row: Row, column: str) -> float:
    try:
        number = float(row[column].replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        if abs(number) <= _LARGEST:
            return number
    except ValueError:
        pass
    raise IrmanetError(
        f"{row.place}: {row[column]!r} in the column '{column}' is not a usable number. {_ADVICE}"
    )
