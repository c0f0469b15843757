"""The images that ``suggest`` chooses from, and the table that a user fills in and ``train`` then reads."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from irmanet.core.files import write_csv
from irmanet.core.spelling import column_name
from irmanet.core.terminal import log
from irmanet.data.folders import users_files, without_masks
from irmanet.data.label_checks import ambiguities, log_how_labels_were_read
from irmanet.data.label_table import read_label_table
from irmanet.data.patients import names_patients
from irmanet.data.readers.image_lookup import find_images
from irmanet.data.readers.tables import Table, image_path, read_table
from irmanet.data.records import Record
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import Scheme

_HEADINGS = ("image", "label")
_UNDECODED = re.compile("[\ud800-\udfff]")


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
        if problems := ambiguities(found, "label"):
            raise IrmanetError(first_few(problems, "\n", limit=5))
        if lost := [f"{record.place}: {record.id}" for record in found if not record.path.is_file()]:
            raise IrmanetError(
                "These images do not exist. Correct or remove their rows:\n" + first_few(lost, "\n")
            )
        files = {record.id: record.path for record in found}
        # Two uploads of one image share a record, but each keeps its row.
        if merged := {image_path(row["image"]) for row in rows} - files.keys():
            files |= {name: Path(file) for name, file in find_images(merged, archive).files.items()}
        return cls(
            headings,
            read.position("image"),
            [(files[image_path(row["image"])], row.written) for row in rows],
            [(record.path, record.labels.get("label")) for record in found],
        )

    @property
    def patient_heading(self) -> str | None:
        """The column that names patients, which training needs filled in too."""
        return next((name for name in self.headings if names_patients(column_name(name))), None)

    def write(self, path: Path, home: Path, new: Iterable[Path]) -> None:
        """Write the table with empty rows for the ``new`` files. It will lie in the folder ``home``."""
        write_csv(path, self.headings, self.cells(new, home))

    def cells(self, new: Iterable[Path], home: Path | None = None) -> list[list[str]]:
        """Return the rows, and an empty row for each ``new`` file. Without a ``home``, paths are absolute."""
        rows, at = [*self.rows, *((file, [""] * len(self.headings)) for file in new)], self.image_position
        return [[*row[:at], _from(home, file), *row[at + 1 :]] for file, row in rows]


def _found(file: Path, archive: Path, table: Table) -> list[Record]:
    """Read the records, with paths relative to the table as in training, or else to the archive."""
    read = partial(read_label_table, file, "none", split="none", encoding=table.guessed_encoding)
    beside = read()
    return beside if any(record.path.is_file() for record in beside) else read(root=archive, look_up=True)


def _from(home: Path | None, file: Path) -> str:
    """Return a file's path, relative if it is below ``home``, so that table and images can move together."""
    file, home = file.parent.resolve() / file.name, home and home.resolve()
    return (file.relative_to(home) if home and file.is_relative_to(home) else file).as_posix()


def images_below(path: Path, also: Sequence[Path]) -> list[Record]:
    """List the images below ``path`` and in ``also``, each file once, named by ``real_name``."""
    if not path.exists():
        raise IrmanetError(f"There is no {path}.")
    below = without_masks(path, users_files(path)) if path.is_dir() else [path]
    files = {real_name(file): file for file in (*also, *below)}
    for name in [name for name, file in files.items() if _UNDECODED.search(str(file.absolute()))]:
        log(f"{files.pop(name)}: its name is not UTF-8, so no table can name it. Rename it.")
    if not files:
        raise IrmanetError(f"There are no image files in {path}.")
    return [Record(name, str(path), files[name], {}) for name in sorted(files)]


def real_name(file: Path) -> str:
    """Return the same name for all paths to one file. ``Path.resolve`` would raise on a symlink loop."""
    return os.path.realpath(file)
