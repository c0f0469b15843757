"""A user's own data set: a table that names each image's file, its labels, its split and its patient."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import TypeVar

from irmanet.core.spelling import column_name, folded
from irmanet.data.patients import (
    NO_COLUMN,
    UnknownPatientColumnError,
    find_patient_column,
    names_cases,
    names_patients,
    patient_in,
)
from irmanet.data.readers.image_lookup import Found
from irmanet.data.readers.label_studio import one_row_for_each_choice, uploaded_name
from irmanet.data.readers.tables import NoHeaderError, Row, Table, image_path, read_table
from irmanet.data.records import Record, code_in
from irmanet.data.table_images import TableImages, images_of_studies
from irmanet.data.table_splits import find_split, split_in, with_listed_test_images
from irmanet.errors import IrmanetError, first_few
from irmanet.irma.schemes import CODE_COLUMN, ROW_SEPARATOR

_Value = TypeVar("_Value")

DEFAULT_COLUMN = "image"
_CODE_LENGTH = 13
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,' ]\d{3})+(\.\d+)?")


def read_label_table(
    file: Path,
    patient: str | None = None,
    *,
    image: str = DEFAULT_COLUMN,
    split: str | None = None,
    code_column: str | None = None,
    root: Path | None = None,
    look_up: bool = False,
    studies: bool = False,
    encoding: str | None = None,
    header: bool = True,
    format2: bool = False,
    group: str | None = None,
) -> list[Record]:
    """Read a table of images and labels. An image's id is its cell, and it may have several rows.

    Args:
        patient: The column that names the patient, or ``"none"``. By default it is found by its name.
        image: The column that names the image.
        split: The column that says train, val or test, a file that lists the test images, or ``"none"``.
            By default the column ``split``, if there is one.
        code_column: The column of IRMA codes, if it is not ``irma_code``.
        root: The images' folder, if it is not the table's.
        look_up: Whether to search for the images whose cells are not valid paths.
        studies: Whether that search may find a study's folder, whose images then all get its row's labels.
        encoding: The file's encoding. By default it is guessed.
        header: Whether the table has a header. Without one, its columns are ``1``, ``2`` and so on.
        format2: Whether to read it as the releases up to format 2 did, for one of their runs. They took
            namesakes for missing images, stray quotes for a cell, and JSON for a label.
        group: The column that names each image's group, if the table has such a column.
    """
    source = TableImages(file, root, encoding, header)
    table = _read(source, image, check_quotes=not format2)
    image = column_name(image)
    images: dict[str, list[Row]] = defaultdict(list)
    for row in table.rows:
        images[image_path(row[image])] += [row] if format2 else one_row_for_each_choice(row)
    if not images:
        raise IrmanetError(f"{file} has a header but no rows.")
    found = source.find(image, images, format2, studies) if look_up else Found({}, {}, {})
    images, files = _uploads_merged(images, found.files), found.files | found.studies
    cells = {
        column: [row[column] for rows in images.values() for row in _filled(rows, column)[:1]]
        for column in table.columns
    }
    patient_column = find_patient_column(file, cells, patient)
    given_split = find_split(file, table, cells, split)
    split_column = given_split if isinstance(given_split, str) else None
    columns = {
        column: _LabelColumn(column, [row for rows in images.values() for row in _filled(rows, column)])
        for column in table.columns
        if column not in (image, split_column, patient_column) and not names_patients(column)
    }
    if code_column:
        _require_codes(file, cells, code_column)
        columns[CODE_COLUMN] = _LabelColumn(code_column, (), holds_codes=True)
    records, positions = [], {column: table.position(labels.name) for column, labels in columns.items()}
    groups: dict[str, str] = {}  # Each group's first spelling, so that results can be joined to the table.
    for name, rows in images.items():
        path = Path(files[name]) if name in files else (root or file.parent) / name
        record = _record(name, path, rows, columns, split_column, patient_column)
        unlabelled = (column for column in columns if column not in record.labels)
        placeholders = {column: cell for column in unlabelled if (cell := rows[0].written[positions[column]])}
        if group and (column := column_name(group)) in table.columns and _filled(rows, column):
            spelling = _filled(rows, column)[0][column]
            record = replace(record, group=groups.setdefault(_agreed(name, rows, column, _patient), spelling))
        records.append(replace(record, placeholders=placeholders, guessed_encoding=table.guessed_encoding))
    if patient_column and names_cases(patient_column):
        records = [replace(record, case=record.patient) for record in records]
    records = list(_each_image(records, found.studies))
    return with_listed_test_images(records, given_split) if isinstance(given_split, Path) else records


def _read(images: TableImages, column: str, check_quotes: bool) -> Table:
    file, key = images.file, column_name(column)
    if key.isdigit():  # A label such as 1 would pass for that column's heading.
        images.refuse_missing_header()
    try:
        return read_table(
            file, key, encoding=images.encoding, check_quotes=check_quotes, header=images.header
        )
    except NoHeaderError as error:
        images.refuse_missing_header()
        if not (likely := images.likely_columns()):
            raise
        raise NoHeaderError(
            f"{file} has no column '{column}'. Name the column of image files with data.image=COLUMN. "
            f"Likely: {likely}."
        ) from error


def _uploads_merged(images: Mapping[str, list[Row]], files: Mapping[str, str]) -> dict[str, list[Row]]:
    """Join the rows of a file that was uploaded twice, so that their labels must agree."""
    merged: dict[str, list[Row]] = defaultdict(list)
    first: dict[str, str] = {}
    for name, rows in images.items():
        merged[first.setdefault(files[name], name) if name in files and uploaded_name(name) else name] += rows
    return merged


def _each_image(records: Sequence[Record], folders: Mapping[str, str]) -> Iterator[Record]:
    """Replace each study by its images. Without a patient, the study keeps them in the same split."""
    studies = images_of_studies(folders)
    for record in records:
        if record.id not in studies:
            yield record
            continue
        study = replace(record, study=record.id)
        study = study if study.patient else replace(study, patient=study.id, case=study.id)
        yield from (replace(study, id=name, path=path) for name, path in studies[study.id].items())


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
        split=_agreed(name, rows, split, split_in) if split else None,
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


def _patient(row: Row, column: str) -> str:
    if column not in row.cells:  # As below a merged cell. A guess could put a patient in two splits.
        raise UnknownPatientColumnError(
            f"{row.place}: the column '{column}' is empty. If the patient is unknown, repeat the image's "
            "name. If the column does not name patients, give data.patient=COLUMN or "
            f"data.patient={NO_COLUMN}."
        )
    return patient_in(row[column])
