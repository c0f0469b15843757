"""Finding the images that a table's column names, and saying what to do where it names none."""

import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from irmanet.core.terminal import as_typed, log
from irmanet.data.folders import without_masks
from irmanet.data.readers.files import files_to_read
from irmanet.data.readers.image_lookup import (
    IMAGE_SUFFIX,
    AmbiguousNameError,
    Found,
    find_images,
    is_among_masks,
    loose_name,
    names_below,
)
from irmanet.data.readers.other_formats import is_archive, other_format
from irmanet.data.readers.tables import (
    NoHeaderError,
    Row,
    image_path,
    may_lack_header,
    read_any_table,
    read_table,
)
from irmanet.errors import IrmanetError, first_few

_SAMPLED_ROWS, _FEW_VALUES = 200, 10
_SOUNDS_LIKE_IMAGE = re.compile(r"image|img|file|fname|path|dicom|sop_?instance|^id$|^name$")


@dataclass(frozen=True)
class TableImages:
    """A table's file, and where its images are.

    Attributes:
        root: The images' folder, if it is not the table's.
        header: Whether the table has a header.
    """

    file: Path
    root: Path | None
    encoding: str | None
    header: bool

    @property
    def home(self) -> Path:
        return self.root or self.file.parent

    def find(self, column: str, rows: Mapping[str, list[Row]], format2: bool, studies: bool) -> Found:
        """Find the file or study folder of each name. Missing ones are left out, unless all are missing."""
        if self.root and not self.root.is_dir():
            raise IrmanetError(f"data.root={self.root} is not a folder.")
        # `predict` writes paths as they were typed, and publishers start theirs above the table.
        starts = [] if self.root else [Path.cwd(), *self.file.absolute().parents[1:]]
        try:
            found = find_images(rows.keys(), self.home, starts, format2, studies)
        except AmbiguousNameError as error:
            raise IrmanetError(f"{rows[error.name][0].place}: {error}") from error
        count = len(found.files) + len(found.studies)
        if found.namesakes:
            reason = _why_rejected(found.namesakes, self.home, all_missing=not count)
            message = f"{self.file}: {len(rows) - count} missing: {reason}"
            if not count:
                raise IrmanetError(message)
            log(message)
        if not count:
            self.refuse_missing_header()
            others = self.likely_columns(tried=column)
            archives = [f" {p}: {other_format(p)}." for p in sorted(self.home.glob("*")) if is_archive(p)]
            raise IrmanetError(
                f"{self.file}: no cell of the column '{column}', such as {next(iter(rows))!r}, names a file "
                f"in or below {self.home}.{''.join(archives[:1])} Give data.root=DIR with the images' folder"
                + (f", or data.image=COLUMN. Likely: {others}." if others else ".")
            )
        return found

    def refuse_missing_header(self) -> None:
        """Refuse a table whose first full line names an image, or has labels that the next lines have too."""
        if not (self.header and may_lack_header(self.file) and (rows := self._rows_by_number)):
            return
        fullest = max(len(row.cells) for row in rows)
        least = min(fullest, max(2, fullest - 1))  # A title has fewer cells.
        first, *others = rows[next(at for at, row in enumerate(rows) if len(row.cells) >= least) :]
        columns = self._image_columns(others)
        if columns:
            cells = [row.cells.get(columns[0], "") for row in others]
            sign = next(sign for sign in self._signs if any(map(sign, cells)))
            is_row = sign(first.cells.get(columns[0], ""))
        else:
            is_row = not any(_SOUNDS_LIKE_IMAGE.search(c.casefold()) for c in first.cells.values()) and any(
                row.cells != first.cells and row.cells.items() & first.cells.items() for row in others
            )
        if is_row:
            image = columns[0] if columns else "1"
            labels = [column for column in first.cells if column != image]
            raise NoHeaderError(
                f"{self.file} has no header: line {first.line} is a row like the others. Add "
                f"data.header=false, and name the columns by their numbers, as in data.image={image}"
                + (f" scheme=column scheme.column={labels[0]}." if labels else ".")
            )

    def likely_columns(self, tried: str = "") -> str:
        """List the columns that may name images. Once a column was ``tried``, a name is no evidence."""
        if not self.header:
            rows = self._rows_by_number
            columns = list(dict.fromkeys(column for row in rows for column in row.cells))
        elif table := read_any_table(self.file, self.encoding):
            rows, columns = list(islice(table.rows, _SAMPLED_ROWS)), table.columns
        else:
            return ""
        sure = [column for column in self._image_columns(rows) if column != tried]
        guessed = [] if tried else [*filter(_SOUNDS_LIKE_IMAGE.search, columns)] or columns
        return first_few([f"'{column}'" for column in sure or guessed])

    @cached_property
    def _rows_by_number(self) -> list[Row]:
        """The first rows as if there were no header. Empty if the table cannot be read so."""
        try:
            return list(
                islice(read_table(self.file, encoding=self.encoding, header=False).rows, _SAMPLED_ROWS)
            )
        except IrmanetError:
            return []

    @property
    def _signs(self) -> list[Callable[[str], object]]:
        """The signs that a cell names an image or a study, the surest first."""
        return [IMAGE_SUFFIX.search, _is_a_folders_path, self._is_on_disk]

    @cached_property
    def _on_disk(self) -> set[str]:
        return names_below(self.home)

    def _is_on_disk(self, cell: str) -> bool:
        return loose_name(posixpath.basename(image_path(cell))) in self._on_disk

    def _image_columns(self, rows: Sequence[Row]) -> list[str]:
        """The columns whose cells show that they name images, the likeliest first."""
        columns = dict.fromkeys(column for row in rows for column in row.cells)
        cells = {column: {row[column] for row in rows if column in row.cells} for column in columns}
        # Labels such as 0 and 1 may match file names too, but repeat far more often than image names.
        varied = [column for column in cells if len(cells[column]) > min(len(rows) / 2, _FEW_VALUES)]
        present = [
            column
            for column in sorted(varied, key=lambda column: -len(cells[column]))
            if sum(any(sign(cell) for sign in self._signs) for cell in cells[column]) > len(cells[column]) / 2
        ]
        with_suffix = [column for column in cells if any(map(IMAGE_SUFFIX.search, cells[column]))]
        return list(dict.fromkeys([*with_suffix, *present]))


def images_of_studies(folders: Mapping[str, str]) -> dict[str, dict[str, Path]]:
    """For each study that has images, their files by their ids: the study's name and the path within it."""
    studies = {name: Path(folder).absolute() for name, folder in folders.items()}
    names = {folder: name for name, folder in studies.items()}
    for name, folder in studies.items():
        if other := next((names[f] for f in (folder, *folder.parents) if names.get(f, name) != name), None):
            raise IrmanetError(
                f"The folders {other} and {name} hold the same images. Keep one of their rows."
            )
    images: dict[str, dict[str, Path]] = {}
    top = Path(os.path.commonpath(list(names) or [Path()]))
    for file in without_masks(top, list(files_to_read(list(names)))):
        folder = next(parent for parent in file.parents if parent in names)
        images.setdefault(names[folder], {})[f"{names[folder]}/{file.relative_to(folder).as_posix()}"] = file
    return images


def _is_a_folders_path(cell: str) -> bool:
    is_deep = image_path(cell).count("/") > 1 and " " not in cell and any(map(str.isalpha, cell))
    return is_deep or cell.endswith(("/", "\\"))


def _why_rejected(namesakes: Mapping[str, str], root: Path, all_missing: bool) -> str:
    """Say why a file of the same name was rejected, and which ``data.root`` would accept all such files."""
    name, file = next(iter(namesakes.items()))
    folder, home = posixpath.dirname(name), Path(file).parent
    for shared in reversed(folder.split("/")):
        if shared.casefold() != home.name.casefold():
            break
        home = home.parent
    cause = f"{folder}/ does not exist, and " if folder else ""
    cause += (
        f"{Path(os.path.relpath(file, root)).as_posix()} is not {name}. Put the images where the table says."
    )
    kind = "radiographs and no masks" if is_among_masks(file, name, root) else "the right images"
    advice = f" If the files in {as_typed(home)} are {kind}, add data.root={as_typed(home)}."
    return cause + advice if all_missing else cause
