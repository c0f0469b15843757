"""A user's own data set: a table of image paths and labels."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from irmanet.data.records import Record, Side, code_in
from irmanet.data.tables import Row, once_each, read_table
from irmanet.errors import IrmanetError
from irmanet.irma import CODE_COLUMN

_SIDES: dict[str, Side] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_PATIENT_COLUMNS = ("patient", "patient_id", "patientid")
_NOT_LABELS = ("image", "split", *_PATIENT_COLUMNS)


def read_label_table(file: Path) -> list[Record]:
    """Read a table with ``image``, label columns, and optionally ``split`` and ``patient``."""
    table = read_table(file, "image")
    rows = dict(once_each((posixpath.normpath(row["image"].replace("\\", "/")), row) for row in table.rows))
    if not rows:
        raise IrmanetError(f"{file} has a header but no rows.")
    has_split = any("split" in row.cells for row in rows.values())
    patient_column = next((name for name in _PATIENT_COLUMNS if name in table.columns), "patient")
    spellings = _usual_spellings(list(rows.values()))
    return [
        Record(
            id=name,
            place=row.place,
            path=file.parent / name,
            labels={
                column: code_in(row) if column == CODE_COLUMN else spellings[column, _folded(cell)]
                for column, cell in row.cells.items()
                if column not in _NOT_LABELS
            },
            side=_side(row) if has_split else None,
            patient=_patient(row.cells[patient_column]) if patient_column in row.cells else None,
        )
        for name, row in rows.items()
    ]


def _side(row: Row) -> Side:
    side = _SIDES.get(row["split"].casefold())
    if side is None:
        raise IrmanetError(f"{row.place}: the split {row['split']!r} is none of train, val and test.")
    return side


def _patient(cell: str) -> str:
    # Spreadsheets drop leading zeros. Joining two patients by mistake is safe; parting one is not.
    return _folded(cell).removesuffix(".0").lstrip("0") or "0"


def _folded(cell: str) -> str:
    return " ".join(cell.casefold().split())


def _usual_spellings(rows: Sequence[Row]) -> dict[tuple[str, str], str]:
    """``Hand`` and ``hand`` are one class, named as it is most often written."""
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in rows:
        for column, cell in row.cells.items():
            if column not in _NOT_LABELS:
                counts[column, _folded(cell)][cell] += 1
    return {key: spellings.most_common(1)[0][0] for key, spellings in counts.items()}
