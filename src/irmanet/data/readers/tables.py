"""Tables as people save them: any usual separator or format, a title or no header, empty rows."""

import codecs
import io
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from irmanet.core.files import unguarded
from irmanet.core.spelling import column_name
from irmanet.core.terminal import log
from irmanet.data.readers.delimited import (
    delimited_lines,
    first_lines,
    likeliest_separator,
    without_swallowed_rows,
)
from irmanet.data.readers.other_formats import other_format
from irmanet.data.readers.typed_tables import Lines, json_lines, parquet_lines
from irmanet.errors import IrmanetError

MAX_BYTES = 2**30
_SEPARATORS = ",;\t|"
# Fixed-width exports pad with NUL, and joined files and text pasted from the web bring the others.
_INVISIBLE = "\0\ufeff\u200b\u200e\u200f"
# How databases, R, pandas and spreadsheets write that there is no value.
_NO_VALUE = re.compile(r"|\\N|n/?a|nan|null|<na>|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_WORKBOOK, _PARQUET, _JSON = (".xlsx",), (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")


class NoHeaderError(IrmanetError):
    """No line names the columns that were asked for."""


@dataclass(frozen=True)
class Row:
    """A row's cells by column, without the empty ones.

    Attributes:
        written: Every cell in the order of ``Table.headings``, also ``N/A`` and those without a heading.
    """

    file: Path
    line: int
    cells: dict[str, str]
    written: Sequence[str] = ()

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"

    def __getitem__(self, column: str) -> str:
        if column not in self.cells:
            raise IrmanetError(f"{self.place}: the column '{column}' is empty.")
        return self.cells[column]


@dataclass(frozen=True)
class Table:
    """A header, and rows that are read as they are asked for.

    Attributes:
        headings: The header's cells as they are written, empty ones too.
        guessed_encoding: The encoding that was taken for a file that is not Unicode, unless one was given.
    """

    headings: list[str]
    rows: Iterator[Row]
    guessed_encoding: str | None = None

    @property
    def columns(self) -> list[str]:
        """The names of the columns that have a heading."""
        return list(filter(None, map(_named, self.headings)))

    def position(self, column: str) -> int:
        """Where a column's cell stands in ``Row.written``."""
        return list(map(_named, self.headings)).index(column)


class Text(NamedTuple):
    """A file's text, and the encoding that it was read in."""

    content: str
    encoding: str

    @property
    def is_unicode(self) -> bool:
        return self.content.isascii() or codecs.lookup(self.encoding).name.startswith("utf")


def read_text(path: Path, encoding: str | None = None) -> Text:
    """Read a text file in this encoding, or else in the one that chardet finds."""
    import chardet  # Only tables need it, and every command loads this module.

    _require_file(path)
    content = path.read_bytes()
    encoding = encoding or chardet.detect(content, max_bytes=MAX_BYTES)["encoding"] or "UTF-8"
    try:
        return Text(content.decode(encoding).removeprefix("\ufeff"), encoding)
    except UnicodeError as error:
        _refuse_other_format(path)
        raise IrmanetError(f'{path} is not text in {encoding}. Save it as xlsx or "CSV UTF-8".') from error


def is_text(path: Path) -> bool:
    """Whether a table's file has an encoding."""
    return path.suffix.lower() not in (*_WORKBOOK, *_PARQUET)


def may_lack_header(path: Path) -> bool:
    return path.suffix.lower() not in (*_JSON, *_PARQUET)


def read_table(
    path: Path, *keys: str, encoding: str | None = None, check_quotes: bool = True, header: bool = True
) -> Table:
    """Read the table whose header is the first line that names one of ``keys`` and another column.

    Args:
        check_quotes: Whether to refuse a quoted cell that holds what look like further rows.
        header: Whether it has a header. Without one, its columns are ``1``, ``2`` and so on.
    """
    text, guessed = _text(path, encoding), None
    if text and not (encoding or text.is_unicode):
        log(
            f"{path} is not Unicode, and is read as {text.encoding}. If its letters come out garbled, "
            'save it as xlsx or "CSV UTF-8". For a data set, data.encoding=NAME works too.'
        )
        guessed = text.encoding
    read = _below_header if header else _numbered
    tables = (
        table
        for lines, separator in _readings(path, text, header)
        if (table := read(path, lines, keys, separator if check_quotes else None))
    )
    found = list(islice(tables, 1) if text else tables)
    wanted = f" with a column '{keys[0]}'" if keys else ""
    if len(found) > 1:
        raise IrmanetError(f"{path} has {len(found)} sheets{wanted}. Keep one of them.")
    if not found:
        _refuse_other_format(path)
        missing = f"header line{wanted} and at least one more" if header else f"rows{wanted}"
        raise NoHeaderError(f"{path} has no {missing}.")
    return replace(found[0], guessed_encoding=guessed)


def _text(path: Path, encoding: str | None) -> Text | None:
    return read_text(path, encoding) if is_text(path) else None


def _readings(path: Path, text: Text | None, header: bool = True) -> list[tuple[Lines, str | None]]:
    """The lines of each sheet, or of a text under each separator that it may have, with that separator."""
    if not may_lack_header(path):
        _require_file(path)
        lines = json_lines(path, text.content) if text else parquet_lines(path)
        return [(lines if header else islice(lines, 1, None), None)]
    if not text:
        return [(sheet, None) for sheet in _sheets(path)]
    separators = _SEPARATORS if header else likeliest_separator(path, text.content)
    return [(delimited_lines(path, text.content, separator), separator) for separator in separators]


def read_any_table(path: Path, encoding: str | None = None) -> Table | None:
    """Read a table without knowing a column, for a message. The first of its fullest lines is the header."""
    if text := _text(path, encoding):
        encoding = text.encoding
    lines: list[list[str]] = []
    for reading, _ in _readings(path, text):
        lines += [[cell for cell in cells if cell.strip()] for _, cells in first_lines(reading)]
    # pandas leaves the name of its first column empty, which makes the header shorter than the rows.
    fullest = max(map(len, lines), default=0)
    header = next((cells for cells in lines if len(cells) >= max(2, fullest - 1)), None)
    return read_table(path, *map(column_name, header), encoding=encoding) if header else None


def once_each(rows: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
    """Yield the ``(image, row)`` pairs unchanged, and refuse an image's second row."""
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


def _refuse_other_format(path: Path) -> None:
    """Name a file that could not be read as a table. It is tried first, since many an .xls is text."""
    if kind := is_text(path) and other_format(path):
        raise IrmanetError(f"{path} is no table that irmanet reads: {kind}.")


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise IrmanetError(f"{path} is not a file.")
    if path.stat().st_size > MAX_BYTES:
        raise IrmanetError(f"{path} is larger than the {MAX_BYTES >> 30} GiB that a table may have.")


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


def _named(heading: str) -> str:
    # "Unnamed: 0" is what pandas calls the row numbers of a table that it saved before.
    return re.sub(r"^unnamed:_[\d.]+$", "", column_name(heading))


def _below_header(
    path: Path, lines: Lines, keys: Sequence[str], separator: str | None = None
) -> Table | None:
    """The table below the header, if there is one. Quotes are checked if a ``separator`` is given."""
    lines = iter(lines)
    for line, cells in first_lines(lines):
        header = list(map(_named, cells))
        named = [name for name in header if name]
        if len(named) > 1 and (key := next((key for key in keys if key in named), None)):
            name, count = Counter(named).most_common(1)[0]
            if count > 1:
                raise IrmanetError(f"{path}, line {line}: {count} columns are named '{name}'.")
            width = header.index(named[-1]) + 1
            if separator:
                lines = without_swallowed_rows(path, lines, separator, header.index(key), width)
            return Table(list(map(unguarded, cells[:width])), _rows(path, lines, header[:width]))
    return None


def _numbered(path: Path, lines: Lines, keys: Sequence[str], separator: str | None = None) -> Table | None:
    """The table whose columns are ``1``, ``2`` and so on, unless it is empty or lacks all of ``keys``."""
    filled = [(line, cells) for line, cells in lines if any(map(str.strip, cells))]
    if filled and re.fullmatch("sep=.?", "".join(filled[0][1])):  # Excel's hint.
        del filled[0]
    widths = Counter(len(cells) for _, cells in filled)
    # In text, a row with more cells than most has a separator within a cell.
    width = max(widths, key=lambda width: (widths[width] if separator else 0, width), default=0)
    header = [str(number) for number in range(1, width + 1)]
    if not (key := next((key for key in keys or ["1"] if key in header), None)):
        return None
    lines = without_swallowed_rows(path, filled, separator, header.index(key), width) if separator else filled
    return Table(header, _rows(path, lines, header, numbered=True))


def _rows(path: Path, lines: Lines, header: list[str], numbered: bool = False) -> Iterator[Row]:
    for line, written in lines:
        cells = [unguarded(cell).strip().strip(_INVISIBLE).strip() for cell in written]
        if any(cells[len(header) :]):
            usual = "most rows have {}. Put" if numbered else "the header has {}. Name every column, and put"
            raise IrmanetError(
                f"{path}, line {line}: {len(cells)} cells, but {usual.format(len(header))} a cell that holds "
                "the separator in quotes."
            )
        cells = cells[: len(header)] + [""] * (len(header) - len(cells))
        pairs = zip(header, cells, strict=True)
        row = {name: cell for name, cell in pairs if name and not _NO_VALUE.fullmatch(cell)}
        # Files joined end to end repeat their header.
        if row and (numbered or not all(column_name(cell) == name for name, cell in row.items())):
            yield Row(path, line, row, cells)
