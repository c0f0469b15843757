"""Which column of a table names the image, and which files its cells mean."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

from irmanet.core.spelling import column_name
from irmanet.core.terminal import as_typed, log
from irmanet.data.readers.image_lookup import (
    IMAGE_SUFFIX,
    AmbiguousNameError,
    find_images,
    is_among_masks,
    loose_name,
    names_below,
)
from irmanet.data.readers.tables import NoHeaderError, Row, Table, image_path, read_any_table, read_table
from irmanet.errors import IrmanetError, first_few

DEFAULT_COLUMN = "image"
_SAMPLED_ROWS, _FEW_VALUES = 200, 10
_SOUNDS_LIKE_IMAGE = re.compile(r"image|img|file|fname|path|dicom|sop_?instance|^id$|^name$")


def read_with_images(
    file: Path, column: str, root: Path | None, encoding: str | None, format2: bool
) -> Table:
    """The table, or an error that lists the columns that could name its images."""
    try:
        return read_table(file, column_name(column), encoding=encoding, check_quotes=not format2)
    except NoHeaderError as error:
        if not (likely := _likely_columns(file, root, encoding)):
            raise
        raise NoHeaderError(
            f"{file} has no column '{column}'. Name the one that gives each image's file with "
            f"data.image=COLUMN. Likely: {likely}."
        ) from error


def image_files(
    file: Path,
    column: str,
    rows: Mapping[str, Sequence[Row]],
    root: Path | None,
    encoding: str | None,
    format2: bool,
) -> dict[str, str]:
    """The file of each image that has one, given the rows of each image."""
    if root and not root.is_dir():
        raise IrmanetError(f"data.root={root} is not a folder.")
    # `predict` writes paths as they were typed, and publishers start theirs above the table.
    starts = [] if root else [Path.cwd(), *file.absolute().parents[1:]]
    try:
        found, namesakes = find_images(rows.keys(), root or file.parent, starts, format2)
    except AmbiguousNameError as error:
        raise IrmanetError(f"{rows[error.name][0].place}: {error}") from error
    if namesakes:
        reason = _not_taken(namesakes, root or file.parent, all_missing=not found)
        message = f"{file}: {len(rows) - len(found)} missing: {reason}"
        if not found:
            raise IrmanetError(message)
        log(message)
    if not found:
        others = _likely_columns(file, root, encoding, passed_over=column, only_sure=True)
        raise IrmanetError(
            f"{file}: no cell of the column '{column}', such as {next(iter(rows))!r}, names a file in or "
            f"below {root or file.parent}. Give data.root=DIR with the images' folder"
            + (f", or data.image=COLUMN. Likely: {others}." if others else ".")
        )
    return found


def _not_taken(namesakes: Mapping[str, str], root: Path, all_missing: bool) -> str:
    """Say why a file of the same name was not taken, and which ``data.root`` would take all of them."""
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
    kind = "radiographs and no masks" if is_among_masks(file, name, root) else "the right ones"
    advice = f" If the files in {as_typed(home)} are {kind}, add data.root={as_typed(home)}."
    return cause + advice if all_missing else cause


def _likely_columns(
    file: Path, root: Path | None, encoding: str | None, passed_over: str = "", only_sure: bool = False
) -> str:
    if (table := read_any_table(file, encoding)) is None:
        return ""
    rows = list(islice(table.rows, _SAMPLED_ROWS))
    names = {
        column: {posixpath.basename(image_path(row[column])) for row in rows if column in row.cells}
        for column in table.columns
        if column != passed_over
    }
    on_disk = names_below(root or file.parent)
    # Labels such as 0 and 1 may match file names too, but repeat far more often than image names.
    least = min(len(rows) / 2, _FEW_VALUES)
    varied = [column for column in names if len({row.cells.get(column) for row in rows}) > least]
    present = [c for c in varied if sum(loose_name(name) in on_disk for name in names[c]) > len(names[c]) / 2]
    with_suffix = [column for column in names if any(map(IMAGE_SUFFIX.search, names[column]))]
    sure = [*with_suffix, *sorted(present, key=lambda column: -len(names[column]))]
    guessed = [] if only_sure else [*filter(_SOUNDS_LIKE_IMAGE.search, names)] or list(names)
    return first_few([f"'{column}'" for column in dict.fromkeys(sure or guessed)])
