"""The table that a user fills in, round by round, and that ``train`` takes as it is."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from irmanet.data.records import Record
from irmanet.data.tables.label_table import read_label_table
from irmanet.errors import IrmanetError, first_few
from irmanet.files import write_csv
from irmanet.readers.tables import image_path, read_table

_COLUMNS = ("image", "label")


@dataclass(frozen=True)
class Worklist:
    """A table's rows with all their cells, each after the file that it names.

    Attributes:
        labels: By file. ``Hand`` and ``hand`` are one, as in training.
    """

    columns: Sequence[str] = _COLUMNS
    rows: Sequence[tuple[Path, dict[str, str]]] = ()
    labels: Sequence[tuple[Path, str | None]] = ()

    @classmethod
    def read(cls, table: Path, archive: Path) -> "Worklist":
        read = read_table(table, "image")
        if "label" not in read.columns:
            raise IrmanetError(f"{table} has no column 'label'. It has {first_few(read.columns)}.")
        if not (rows := list(read.rows)):
            return cls()
        records = {record.id: record for record in _found(table, archive)}
        if doubts := [record.doubts["label"] for record in records.values() if "label" in record.doubts]:
            raise IrmanetError(first_few(list(dict.fromkeys(doubts)), "\n", limit=5))
        if lost := [
            f"{record.place}: {record.id}" for record in records.values() if not record.path.is_file()
        ]:
            raise IrmanetError(
                "These images are not there. Mend or remove their rows:\n" + first_few(lost, "\n")
            )
        return cls(
            list(dict.fromkeys([*_COLUMNS, *read.columns])),
            [(records[image_path(row["image"])].path, row.cells) for row in rows],
            [(record.path, record.labels.get("label")) for record in records.values()],
        )

    def write(self, path: Path, home: Path, new: Iterable[Path]) -> None:
        """With empty rows for the ``new`` files. ``home`` is the folder in which the table will lie."""
        rows = [*self.rows, *((file, {}) for file in new)]
        cells = ([_from(home, file), *(own.get(name, "") for name in self.columns[1:])] for file, own in rows)
        write_csv(path, self.columns, cells)


def _found(table: Path, archive: Path) -> list[Record]:
    """Paths start at the table, as in training, or else at the archive."""
    beside = read_label_table(table, "none", split="none")
    if any(record.path.is_file() for record in beside):
        return beside
    return read_label_table(table, "none", split="none", root=archive, look_up=True)


def _from(home: Path, file: Path) -> str:
    """Relative where the file lies below the table, so that both can move together."""
    file, home = file.parent.resolve() / file.name, home.resolve()
    return (file.relative_to(home) if file.is_relative_to(home) else file).as_posix()
