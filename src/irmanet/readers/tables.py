"""Tables as people save them: any usual separator or xlsx, a title above the header, empty rows."""

import csv
import io
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from irmanet.errors import IrmanetError
from irmanet.files import unguarded
from irmanet.spelling import column_name as column_name
from irmanet.spelling import folded as folded

MAX_BYTES = 2**30
# Bytes are hardly ever valid Unicode by chance, however unusual their characters look. Words with many
# accents, such as "pää", look up to three times as messy to charset_normalizer as their Cyrillic reading.
_MESS_WEIGHTS = {"utf_8": 0, "utf_16": 0, "cp1252": 1, "cp1251": 3}
_CHUNK_BYTES = 512
_MAX_CHUNKS = 2048
_SEPARATORS = ",;\t|"
# Fixed-width exports pad with NUL, and joined files and text pasted from the web bring the others.
_INVISIBLE = "\0\ufeff\u200b\u200e\u200f"
_HEADER_WITHIN = 50
_END = "\uffff"
# How databases, R, pandas and spreadsheets write that there is no value.
_NO_VALUE = re.compile(r"|\\N|n/?a|nan|null|<na>|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)

Lines = Iterable[tuple[int, Sequence[str]]]


class NoHeaderError(IrmanetError):
    """No line names the columns that were asked for."""


@dataclass(frozen=True)
class Row:
    """A row's cells by column, without the empty ones."""

    file: Path
    line: int
    cells: dict[str, str]

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"

    def __getitem__(self, column: str) -> str:
        if column not in self.cells:
            raise IrmanetError(f"{self.place}: the column '{column}' is empty.")
        return self.cells[column]


@dataclass(frozen=True)
class Table:
    """Column names, and rows that are read as they are asked for."""

    columns: list[str]
    rows: Iterator[Row]


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16, Windows-1252 or Windows-1251."""
    _require_file(path)
    content = path.read_bytes()
    # Tables are mostly ASCII, so that the default sample of five chunks can miss every letter that tells.
    chunks = min(len(content) // _CHUNK_BYTES + 1, _MAX_CHUNKS)
    readings = from_bytes(
        content.replace(b"\n", b" "),  # It would join a row's last word and the next row's first.
        steps=chunks,
        chunk_size=min((len(content) - 1) // chunks, _CHUNK_BYTES),
        threshold=math.inf,  # Otherwise it drops even valid UTF-8 that has many symbols or accents.
        cp_isolation=list(_MESS_WEIGHTS),
    )
    if not readings:
        raise IrmanetError(f"{path} is not a text file. Save it as CSV or xlsx.")
    return content.decode(min(readings, key=_weighted_mess).encoding).removeprefix("\ufeff")


def read_table(path: Path, *keys: str) -> Table:
    """Read the table whose header is the first line that names one of ``keys`` and another column."""
    if path.suffix.lower() == ".xlsx":
        found = [table for sheet in _sheets(path) if (table := _below_header(path, sheet, keys))]
        if len(found) > 1:
            raise IrmanetError(f"{path} has {len(found)} sheets with a column '{keys[0]}'. Keep one of them.")
    else:
        text = read_text(path)
        readings = (_below_header(path, _lines(path, text, separator), keys) for separator in _SEPARATORS)
        found = list(islice(filter(None, readings), 1))
    if not found:
        raise NoHeaderError(f"{path} has no header line with a column '{keys[0]}' and at least one more.")
    return found[0]


def read_any_table(path: Path) -> Table | None:
    """For messages about a table whose key is not known. Its header is the first of its fullest lines."""
    if path.suffix.lower() == ".xlsx":
        readings = _sheets(path)
    else:
        text = read_text(path)
        readings = [_lines(path, text, separator) for separator in _SEPARATORS]
    lines: list[list[str]] = []
    for reading in readings:
        with suppress(IrmanetError):  # With the wrong separator, quotes make no sense.
            lines += [
                [cell for cell in cells if cell.strip()] for _, cells in islice(reading, _HEADER_WITHIN)
            ]
    # pandas leaves the name of its first column empty, which makes the header shorter than the rows.
    fullest = max(map(len, lines), default=0)
    header = next((cells for cells in lines if len(cells) >= max(2, fullest - 1)), None)
    return read_table(path, *map(column_name, header)) if header else None


def once_each(rows: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
    """Pass rows on by their image, and refuse an image's second row."""
    first: dict[str, tuple[Path, int]] = {}
    for image, row in rows:
        file, line = first.setdefault(image, (row.file, row.line))
        if (file, line) != (row.file, row.line):
            where = f"line {line}" if file == row.file else f"{file.name}, line {line},"
            raise IrmanetError(f"{row.place}: image {image} is in {where} too. Keep one of them.")
        yield image, row


def image_id(text: str) -> str:
    """An image's name as IRMA's files write it: ``00001877.png`` and ``1877`` are one image."""
    name = image_path(text)
    number = re.fullmatch(r"0*(\d+)(\.0+|\.[A-Za-z]\w+)?", name)
    return number[1] if number else name


def image_path(text: str) -> str:
    """A path as it is written on any system, with slashes."""
    return posixpath.normpath(text.replace("\\", "/"))


def _weighted_mess(reading: CharsetMatch) -> tuple[float, int]:
    weight = min(_MESS_WEIGHTS[encoding] for encoding in reading.could_be_from_charset)
    return weight * reading.chaos, weight


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise IrmanetError(f"{path} is not a file.")
    if path.stat().st_size > MAX_BYTES:
        raise IrmanetError(f"{path} is larger than the {MAX_BYTES >> 30} GiB that a table may have.")


def _lines(path: Path, text: str, separator: str) -> Lines:
    # A last line of our own shows whether an open quote has swallowed the rest of the file.
    source = io.StringIO(f"{text}\n{_END}", newline="")
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells == [_END]:
                return
            if cells and cells[-1].endswith(_END):
                raise csv.Error("the cell runs to the end of the file")
            if any(cell.count(separator) == cell.count("\n") * (len(cells) - 1) > 0 for cell in cells):
                raise csv.Error("a cell holds what looks like the next rows")
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise IrmanetError(f"{path}, line {line}: {error}. Is a quote left open?") from error


def _sheets(path: Path) -> list[Lines]:
    from openpyxl import load_workbook

    _require_file(path)
    try:
        workbook = load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except Exception as error:
        raise IrmanetError(f"{path} is not an xlsx workbook ({error}).") from error
    for sheet in workbook:
        sheet.reset_dimensions()  # Some programs record a wrong size, which would cut the table short.
    return [
        enumerate((["" if cell is None else str(cell) for cell in row] for row in sheet.values), start=1)
        for sheet in workbook
    ]


def _below_header(path: Path, lines: Lines, keys: Sequence[str]) -> Table | None:
    lines = iter(lines)
    for line, cells in islice(lines, _HEADER_WITHIN):
        # "Unnamed: 0" is what pandas calls the row numbers of a table that it saved before.
        header = [re.sub(r"^unnamed:_[\d.]+$", "", column_name(cell)) for cell in cells]
        named = [name for name in header if name]
        if len(named) > 1 and any(key in named for key in keys):
            name, count = Counter(named).most_common(1)[0]
            if count > 1:
                raise IrmanetError(f"{path}, line {line}: {count} columns are named '{name}'.")
            return Table(named, _rows(path, lines, header[: header.index(named[-1]) + 1]))
    return None


def _rows(path: Path, lines: Lines, header: list[str]) -> Iterator[Row]:
    for line, written in lines:
        cells = [unguarded(cell).strip().strip(_INVISIBLE).strip() for cell in written]
        if any(cells[len(header) :]):
            raise IrmanetError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {len(header)}. "
                "Name every column, and put a cell that holds the separator in quotes."
            )
        row = {
            name: cell
            for name, cell in zip(header, cells, strict=False)
            if name and not _NO_VALUE.fullmatch(cell)
        }
        # Files joined end to end repeat their header.
        if row and not all(column_name(cell) == name for name, cell in row.items()):
            yield Row(path, line, row)
