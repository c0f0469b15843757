"""CSV and its kin as lines of text cells: finding the separator, and refusing stray quotes."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

from irmanet.data.readers.typed_tables import Lines
from irmanet.errors import IrmanetError

_HEADER_WITHIN = 50
_END = "\uffff"
_FILE_SUFFIX = re.compile(r"\.[a-z]\w{1,4}$", re.IGNORECASE)


class _OpenQuoteError(IrmanetError):
    """A quote is never closed, which may only mean that the wrong separator was tried."""


def delimited_lines(path: Path, text: str, separator: str) -> Lines:
    """Split ``text`` into records, each with the number of the line that it starts on."""
    # An added last line shows whether an open quote has swallowed the rest of the file.
    source = io.StringIO(f"{text}\n{_END}", newline="")
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells == [_END]:
                return
            if cells and cells[-1].endswith(_END):
                raise csv.Error("the cell runs to the end of the file")
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _OpenQuoteError(f"{path}, line {line}: {error}. Is a quote left open?") from error


def first_lines(lines: Lines) -> Lines:
    """The lines that could be the header."""
    with suppress(_OpenQuoteError):
        yield from islice(lines, _HEADER_WITHIN)


def likeliest_separator(path: Path, text: str) -> str:
    """The separator that best sets a file's name apart, or else gives most lines as many cells."""

    def fit(separator: str) -> tuple[int, int]:
        lines = [cells for _, cells in first_lines(delimited_lines(path, text, separator))]
        rows = [cells for cells in lines if len(cells) > 1]
        # Spaces may also stand within the names of a plain list.
        if separator == " " and (
            len({*map(len, filter(None, lines))}) > 1 or any(_FILE_SUFFIX.search(cells[-1]) for cells in rows)
        ):
            rows = []
        names = sum(any(_FILE_SUFFIX.search(c.strip()) or c.endswith("/") for c in cells) for cells in rows)
        return names, max(Counter(map(len, rows)).values(), default=0)

    # Of equals the first wins. A decimal comma is likelier than a semicolon in every line's label.
    return max("\t;,| ", key=fit)


def without_swallowed_rows(path: Path, lines: Lines, separator: str, key: int, width: int) -> Lines:
    """Refuse a cell that two stray quotes have made out of several rows.

    Such a file is valid CSV, so only its content tells it from free text with line breaks: two lines of the
    record then have something like an image's name in the column at ``key``.
    """
    examples: set[tuple[bool, ...]] = set()
    for line, cells in lines:
        if key < len(cells) and cells[key].strip():
            examples.add(_outline(cells[key]))
        if len(parts := re.split(r"\r\n?|\n", separator.join(cells))) > 1:
            rows = [row for part in parts if len(row := part.split(separator)) > max(key, 1)]
            like_rows = [
                row
                for row in rows
                if _outline(row[key]) in examples
                and (len(row) >= width or _FILE_SUFFIX.search(row[key].strip()))
            ]
            if len(like_rows) > 1:
                raise IrmanetError(
                    f"{path}, line {line}: the quoted cell that runs to line {line + len(parts) - 1} holds "
                    "what look like the next rows. Remove the stray quotes, or the line breaks in the cell."
                )
        yield line, cells


def _outline(cell: str) -> tuple[bool, ...]:
    """The traits of a cell that differ between a file's name or an id, and a piece of a sentence."""
    cell = cell.strip()
    has_suffix, has_digit = bool(_FILE_SUFFIX.search(cell)), any(map(str.isdigit, cell))
    return bool(cell), has_suffix, " " in cell, cell.isdigit(), has_digit
