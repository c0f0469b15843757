"""A user's own data set: a table of image paths and labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from irmanet.data.records import Record, Side, code_in
from irmanet.data.tables import Row, folded, image_path, once_each, read_table
from irmanet.errors import IrmanetError
from irmanet.irma import CODE_COLUMN

_SIDES: dict[str, Side] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_PATIENT = re.compile(r"(patient|subject)_?(id|no\.?|nr\.?|number)?")


def read_label_table(file: Path) -> list[Record]:
    """Read a table with ``image``, label columns, and optionally ``split`` and ``patient``."""
    table = read_table(file, "image")
    rows = dict(once_each((image_path(row["image"]), row) for row in table.rows))
    if not rows:
        raise IrmanetError(f"{file} has a header but no rows.")
    filled = {column for row in rows.values() for column in row.cells}
    patients = sorted(filter(_PATIENT.fullmatch, filled))
    if len(patients) > 1:
        raise IrmanetError(
            f"{file}: both '{patients[0]}' and '{patients[1]}' could name the patient. Keep one."
        )
    label_columns = filled - {"image", "split", *patients}
    spellings = _usual_spellings(list(rows.values()), label_columns)
    return [
        Record(
            id=name,
            place=row.place,
            path=file.parent / name,
            labels={
                column: code_in(row) if column == CODE_COLUMN else spellings[column, folded(cell)]
                for column, cell in row.cells.items()
                if column in label_columns
            },
            side=_side(row) if "split" in filled else None,
            patient=_patient(row, patients[0]) if patients else None,
        )
        for name, row in rows.items()
    ]


def _side(row: Row) -> Side:
    side = _SIDES.get(row["split"].casefold())
    if side is None:
        raise IrmanetError(f"{row.place}: the split {row['split']!r} is none of train, val and test.")
    return side


def _patient(row: Row, column: str) -> str:
    if column not in row.cells:  # As below a merged cell. Guessing could put a patient on both sides.
        raise IrmanetError(
            f"{row.place}: the column '{column}' is empty. If unknown, repeat the image's name."
        )
    # Spreadsheets drop leading zeros. Joining two patients by mistake is safe; parting one is not.
    return folded(row[column]).lstrip("0") or "0"


def _usual_spellings(rows: Sequence[Row], label_columns: set[str]) -> dict[tuple[str, str], str]:
    """``Hand`` and ``hand`` are one class, named as it is most often written."""
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in rows:
        for column, cell in row.cells.items():
            if column in label_columns:
                counts[column, folded(cell)][cell] += 1
    return {key: spellings.most_common(1)[0][0] for key, spellings in counts.items()}
