"""A user's own data set: a table that names each image's file, its labels, its split and its patient."""

import json
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import TypeVar

from irmanet.core.spelling import column_name, folded
from irmanet.core.terminal import as_typed, log
from irmanet.data.patients import (
    NO_COLUMN,
    UnknownPatientColumnError,
    find_patient_column,
    names_cases,
    names_patients,
    patient_in,
)
from irmanet.data.readers.image_lookup import (
    IMAGE_SUFFIX,
    AmbiguousNameError,
    find_images,
    is_among_masks,
    loose_name,
    names_below,
)
from irmanet.data.readers.tables import NoHeaderError, Row, image_path, read_any_table, read_table
from irmanet.data.records import Record, SplitName, code_in, split_named
from irmanet.errors import IrmanetError, first_few
from irmanet.irma.schemes import CODE_COLUMN, ROW_SEPARATOR

_Value = TypeVar("_Value")

DEFAULT_COLUMN = "image"
_CODE_LENGTH = 13
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,' ]\d{3})+(\.\d+)?")
_SAMPLED_ROWS, _FEW_VALUES = 200, 10
_SOUNDS_LIKE_IMAGE = re.compile(r"image|img|file|fname|path|dicom|sop_?instance|^id$|^name$")


def read_label_table(
    file: Path,
    patient: str | None = None,
    *,
    image: str = DEFAULT_COLUMN,
    split: str | None = None,
    code_column: str | None = None,
    root: Path | None = None,
    look_up: bool = False,
    encoding: str | None = None,
    format2: bool = False,
    group: str | None = None,
) -> list[Record]:
    """Read a table of images and labels. An image's id is its cell, and it may have several rows.

    Args:
        patient: The column that names the patient, or ``"none"``. By default it is found by its name.
        image: The column that names the image.
        split: The column that says train, val or test, or ``"none"``. By default ``split``, if there is one.
        code_column: The column of IRMA codes, if it is not ``irma_code``.
        root: The images' folder, if it is not the table's.
        look_up: Whether to search for the images whose cells are not valid paths.
        encoding: The file's encoding. By default it is guessed.
        format2: Whether to read it as the releases up to format 2 did, for one of their runs. They took
            namesakes for missing images, stray quotes for a cell, and JSON for a label.
        group: The column that names each image's group, if the table has such a column.
    """
    try:
        table = read_table(file, column_name(image), encoding=encoding, check_quotes=not format2)
    except NoHeaderError as error:
        if not (likely := _likely_columns(file, root, encoding)):
            raise
        raise NoHeaderError(
            f"{file} has no column '{image}'. Name the column of image files with data.image=COLUMN. "
            f"Likely: {likely}."
        ) from error
    image = column_name(image)
    images: dict[str, list[Row]] = defaultdict(list)
    for row in table.rows:
        images[image_path(row[image])] += [row] if format2 else _one_row_for_each_choice(row)
    if not images:
        raise IrmanetError(f"{file} has a header but no rows.")
    files = _image_files(file, image, images, root, encoding, format2) if look_up else {}
    cells = {
        column: [row[column] for rows in images.values() for row in _filled(rows, column)[:1]]
        for column in table.columns
    }
    patient_column = find_patient_column(file, cells, patient)
    split_column = _split_column(file, cells, split)
    columns = {
        column: _LabelColumn(column, [row for rows in images.values() for row in _filled(rows, column)])
        for column in table.columns
        if column not in (image, split_column, patient_column) and not names_patients(column)
    }
    if code_column:
        _require_codes(file, cells, code_column)
        columns[CODE_COLUMN] = _LabelColumn(code_column, (), holds_codes=True)
    records, positions = [], {column: table.position(labels.name) for column, labels in columns.items()}
    for name, rows in images.items():
        path = Path(files[name]) if name in files else (root or file.parent) / name
        record = _record(name, path, rows, columns, split_column, patient_column)
        unlabelled = (column for column in columns if column not in record.labels)
        placeholders = {column: cell for column in unlabelled if (cell := rows[0].written[positions[column]])}
        if group and (column := column_name(group)) in table.columns and _filled(rows, column):
            record = replace(record, group=_agreed(name, rows, column, _patient))
        records.append(replace(record, placeholders=placeholders, guessed_encoding=table.guessed_encoding))
    if patient_column and names_cases(patient_column):
        return [replace(record, case=record.patient) for record in records]
    return records


def _image_files(
    file: Path,
    column: str,
    rows: Mapping[str, list[Row]],
    root: Path | None,
    encoding: str | None,
    format2: bool,
) -> dict[str, str]:
    """Find the file of each image in ``rows``. Missing images are left out, unless all are missing."""
    if root and not root.is_dir():
        raise IrmanetError(f"data.root={root} is not a folder.")
    # `predict` writes paths as they were typed, and publishers start theirs above the table.
    starts = [] if root else [Path.cwd(), *file.absolute().parents[1:]]
    try:
        found, namesakes = find_images(rows.keys(), root or file.parent, starts, format2)
    except AmbiguousNameError as error:
        raise IrmanetError(f"{rows[error.name][0].place}: {error}") from error
    if namesakes:
        reason = _why_rejected(namesakes, root or file.parent, all_missing=not found)
        message = f"{file}: {len(rows) - len(found)} missing: {reason}"
        if not found:
            raise IrmanetError(message)
        log(message)
    if not found:
        others = _likely_columns(file, root, encoding, tried=column)
        raise IrmanetError(
            f"{file}: no cell of the column '{column}', such as {next(iter(rows))!r}, names a file in or "
            f"below {root or file.parent}. Give data.root=DIR with the images' folder"
            + (f", or data.image=COLUMN. Likely: {others}." if others else ".")
        )
    return found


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


def _likely_columns(file: Path, root: Path | None, encoding: str | None, tried: str = "") -> str:
    """List the columns that may name images. Once a column was ``tried``, a column's name is no evidence."""
    if (table := read_any_table(file, encoding)) is None:
        return ""
    rows = list(islice(table.rows, _SAMPLED_ROWS))
    names = {
        column: {posixpath.basename(image_path(row[column])) for row in rows if column in row.cells}
        for column in table.columns
        if column != tried
    }
    on_disk = names_below(root or file.parent)
    # Labels such as 0 and 1 may match file names too, but repeat far more often than image names.
    least = min(len(rows) / 2, _FEW_VALUES)
    varied = [column for column in names if len({row.cells.get(column) for row in rows}) > least]
    present = [c for c in varied if sum(loose_name(name) in on_disk for name in names[c]) > len(names[c]) / 2]
    with_suffix = [column for column in names if any(map(IMAGE_SUFFIX.search, names[column]))]
    sure = [*with_suffix, *sorted(present, key=lambda column: -len(names[column]))]
    guessed = [] if tried else [*filter(_SOUNDS_LIKE_IMAGE.search, names)] or list(names)
    return first_few([f"'{column}'" for column in dict.fromkeys(sure or guessed)])


def _one_row_for_each_choice(row: Row) -> list[Row]:
    """Label Studio's ``{"choices": ["a", "b"]}`` means the same as a row with ``a`` and a row with ``b``."""
    choices = {
        column: listed
        for column, cell in row.cells.items()
        if cell[0] in "{[" and (listed := _choices_in(cell)) is not None
    }
    count = max(map(len, choices.values()), default=0)
    chosen = ({column: listed[at % len(listed)] for column, listed in choices.items()} for at in range(count))
    return [replace(row, cells=row.cells | cells) for cells in chosen] or [row]


def _choices_in(cell: str) -> list[str] | None:
    """The texts of a JSON list, which may be an object's only value. None for any other cell."""
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        return None
    if isinstance(value, dict) and len(value) == 1:
        (value,) = value.values()
    elif "\\" not in cell:  # The scheme reads a plain list itself, and may take it for one class.
        return None
    if not (isinstance(value, list) and all(isinstance(item, str) and item.strip() for item in value)):
        return None
    return [item.strip() for item in value] or ["[]"]


def _split_column(file: Path, cells: Mapping[str, Sequence[str]], choice: str | None) -> str | None:
    column = column_name(choice or "split")
    if choice and column != NO_COLUMN and not cells.get(column):
        likely = [name for name, values in cells.items() if values and all(map(split_named, set(values)))]
        raise IrmanetError(
            f"{file} has no column '{choice}' that says train, val or test. Give data.split=COLUMN with one "
            f"of {first_few(likely or list(cells))}."
        )
    return column if cells.get(column) else None


def _require_codes(file: Path, cells: Mapping[str, Sequence[str]], column: str) -> None:
    if not cells.get(column):
        raise IrmanetError(f"{file} has no labels in a column '{column}'. It has {first_few(list(cells))}.")
    if not any(len(cell) >= _CODE_LENGTH and cell[0].isdigit() for cell in cells[column]):
        raise IrmanetError(f"{file}: the column '{column}' holds no IRMA codes. Add scheme=column.")


class _LabelColumn:
    """The classes of one column. ``Hand`` and ``hand`` are one class, named as it is most often written."""

    def __init__(self, name: str, rows: Sequence[Row], holds_codes: bool = False) -> None:
        self.name, self._holds_codes = name, holds_codes or name == CODE_COLUMN
        self._labels: dict[str, str] = {}
        self.ambiguities: dict[str, str] = {}
        if self._holds_codes:
            return
        keys = {cell: folded(cell) for cell in {row[name] for row in rows}}
        classes: dict[str, list[Row]] = defaultdict(list)
        for row in rows:
            classes[keys[row[name]]].append(row)
        numbers: dict[Decimal, Row] = {}
        for key, members in classes.items():
            spellings = Counter(row[name] for row in members)
            self._labels.update(dict.fromkeys(spellings, spellings.most_common(1)[0][0]))
            for number in _as_numbers(key):
                if (other := numbers.setdefault(number, members[0])) is not members[0]:
                    self._note_same_number(other, members[0])

    def label(self, row: Row) -> str:
        return code_in(row, self.name) if self._holds_codes else self._labels[row[self.name]]

    def _note_same_number(self, first: Row, second: Row) -> None:
        message = (
            f"{second.place}: {second[self.name]!r} in the column '{self.name}' is the same number as "
            f"{first[self.name]!r} in line {first.line}. Spell them alike if they are one class, "
            "and add a letter to one if they are two."
        )
        for row in (first, second):
            self.ambiguities.setdefault(self.label(row), message)


def _as_numbers(text: str) -> Iterator[Decimal]:
    """Each number that a label could mean: ``1,500`` has two."""
    text = text.replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(with_point := text.replace(",", ".")):
        yield Decimal(with_point)
    if _THOUSANDS.fullmatch(text):
        yield Decimal(re.sub("[,' ]", "", text))


def _record(
    name: str,
    path: Path,
    rows: Sequence[Row],
    columns: dict[str, _LabelColumn],
    split: str | None,
    patient: str | None,
) -> Record:
    labels, ambiguities = {}, {}
    for column, classes in columns.items():
        if not (filled := _filled(rows, source := classes.name)):
            continue
        first, label = filled[0], classes.label(filled[0])
        if others := [row for row in filled[1:] if classes.label(row) != label]:
            ambiguities[column] = (
                f"{others[0].place}: image {name} has {others[0][source]!r} in the column '{source}', "
                f"but {first[source]!r} in line {first.line}. An image has one label, so keep one of them, "
                "or give scheme=multilabel."
            )
            labels[column] = ROW_SEPARATOR.join(sorted({classes.label(row) for row in filled}))
        else:
            labels[column] = label
            if label in classes.ambiguities:
                ambiguities[column] = classes.ambiguities[label]
    return Record(
        id=name,
        place=rows[0].place,
        path=path,
        labels=labels,
        ambiguities=ambiguities,
        split=_agreed(name, rows, split, _split) if split else None,
        patient=_agreed(name, rows, patient, _patient) if patient else None,
    )


def _filled(rows: Sequence[Row], column: str) -> list[Row]:
    return [row for row in rows if column in row.cells]


def _agreed(name: str, rows: Sequence[Row], column: str, read: Callable[[Row, str], _Value]) -> _Value:
    """Read a column in each of an image's rows, and refuse rows that differ."""
    first, *others = _filled(rows, column) or rows
    value = read(first, column)
    for row in others:
        if read(row, column) != value:
            raise IrmanetError(
                f"{row.place}: image {name} is in line {first.line} too, with another value in the column "
                f"'{column}'. Make them agree."
            )
    return value


def _split(row: Row, column: str) -> SplitName:
    if (split := split_named(row[column])) is None:
        raise IrmanetError(f"{row.place}: the split {row[column]!r} is none of train, val and test.")
    return split


def _patient(row: Row, column: str) -> str:
    if column not in row.cells:  # As below a merged cell. A guess could put a patient in two splits.
        raise UnknownPatientColumnError(
            f"{row.place}: the column '{column}' is empty. If the patient is unknown, repeat the image's "
            "name. If the column does not name patients, give data.patient=COLUMN or "
            f"data.patient={NO_COLUMN}."
        )
    return patient_in(row[column])
