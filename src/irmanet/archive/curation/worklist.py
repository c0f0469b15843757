"""The table of labels that a user fills in, round by round. ``train`` reads it unchanged."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from irmanet.core.files import write_csv
from irmanet.core.spelling import column_name
from irmanet.data.label_checks import doubts, log_how_labels_were_read
from irmanet.data.label_table import read_label_table
from irmanet.data.readers.tables import Table, image_path, read_table
from irmanet.data.records import Record
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import Scheme

_HEADINGS = ("image", "label")


@dataclass(frozen=True)
class Worklist:
    """A table with every heading and cell as it is written, and the file that each row names.

    Attributes:
        image_position: The position of the image column.
        labels: Each file's label. ``Hand`` and ``hand`` are the same label, as in training.
    """

    headings: Sequence[str] = _HEADINGS
    image_position: int = 0
    rows: Sequence[tuple[Path, Sequence[str]]] = ()
    labels: Sequence[tuple[Path, str | None]] = ()

    @classmethod
    def read(cls, table: Path, archive: Path) -> "Worklist":
        read = read_table(table, "image")
        if "label" not in read.columns:
            raise IrmanetError(f"{table} has no column 'label'. It has {first_few(read.columns)}.")
        headings = [name if (name := column_name(text)) in _HEADINGS else text for text in read.headings]
        if not (rows := list(read.rows)):
            return cls(headings, read.position("image"))
        found = [replace(r, guessed_encoding=read.guessed_encoding) for r in _found(table, archive, read)]
        log_how_labels_were_read(found, Scheme(name="column", column="label"))
        if problems := doubts(found, "label"):
            raise IrmanetError(first_few(problems, "\n", limit=5))
        if lost := [f"{record.place}: {record.id}" for record in found if not record.path.is_file()]:
            raise IrmanetError(
                "These images are not there. Mend or remove their rows:\n" + first_few(lost, "\n")
            )
        files = {record.id: record.path for record in found}
        return cls(
            headings,
            read.position("image"),
            [(files[image_path(row["image"])], row.written) for row in rows],
            [(record.path, record.labels.get("label")) for record in found],
        )

    def write(self, path: Path, home: Path, new: Iterable[Path]) -> None:
        """Write the table with empty rows for the ``new`` files. It will lie in the folder ``home``."""
        rows, at = [*self.rows, *((file, [""] * len(self.headings)) for file in new)], self.image_position
        write_csv(path, self.headings, ([*row[:at], _from(home, file), *row[at + 1 :]] for file, row in rows))


def _found(file: Path, archive: Path, table: Table) -> list[Record]:
    """Read the records, with paths relative to the table as in training, or else to the archive."""
    read = partial(read_label_table, file, "none", split="none", encoding=table.guessed_encoding)
    beside = read()
    return beside if any(record.path.is_file() for record in beside) else read(root=archive, look_up=True)


def _from(home: Path, file: Path) -> str:
    """Return a file's path, relative if it is below ``home``, so that table and images can move together."""
    file, home = file.parent.resolve() / file.name, home.resolve()
    return (file.relative_to(home) if file.is_relative_to(home) else file).as_posix()
