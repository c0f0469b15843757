"""Features that were computed elsewhere: a table of ``image_id`` and numbers."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from irmanet.data.records import Record
from irmanet.data.tables import Row, image_id, once_each, read_table
from irmanet.errors import IrmanetError, first_few

_LARGEST = 1e18  # Its square, which distances need, still fits float32.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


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
    ambiguous, has_decimal_commas = None, False
    for name, row in once_each((image_id(row["image_id"]), row) for row in table.rows):
        if name in wanted:
            vectors[name] = np.array([_number(row, column) for column in columns], dtype=np.float32)
            for cell in (row[column] for column in columns if "," in row[column]):
                if _GROUPED.fullmatch(cell):
                    ambiguous = ambiguous or f"{row.place}: {cell!r}"
                else:
                    has_decimal_commas = True
    if ambiguous and not has_decimal_commas:
        raise IrmanetError(f"{ambiguous} may be a fraction or thousands. Write numbers with a decimal point.")
    if missing := [f"{r.id} ({r.place})" for r in records if image_id(r.id) not in vectors]:
        raise IrmanetError(f"{file} has no row for image {first_few(missing, limit=3)}.")
    return np.stack([vectors[image_id(record.id)] for record in records])


def _number(row: Row, column: str) -> float:
    try:
        number = float(row[column].replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        if abs(number) <= _LARGEST:
            return number
    except ValueError:
        pass
    raise IrmanetError(f"{row.place}: {row[column]!r} in the column '{column}' is not a usable number.")
