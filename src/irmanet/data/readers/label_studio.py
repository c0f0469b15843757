"""Label Studio's exports: its cells of several choices, and its addresses of images."""

import json
import re
from dataclasses import replace
from urllib.parse import unquote

from irmanet.data.readers.tables import Row

_UPLOAD = re.compile(r"(?:^|/)upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)$")
_LOCAL_FILE = re.compile(r"/data/local-files/?\?d=/?(.+)")
_URL = re.compile(r"[a-z][a-z\d]+:/+[^/]+/([^?]+)")


def uploaded_name(cell: str) -> str | None:
    """The file's name in ``/data/upload/3/cfcd2084-NAME``."""
    return unquote(match[1]) if (match := _UPLOAD.search(cell)) else None


def as_uploaded(name: str) -> str:
    """A file's name as an upload leaves it: ``scan (1).png`` becomes ``scan_1.png``."""
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))


def path_in_address(cell: str) -> str | None:
    """The path in ``/data/local-files/?d=PATH`` or in a URL, which is never fetched."""
    match = _LOCAL_FILE.search(cell) or _URL.match(cell)
    return "/" + unquote(match[1]).replace("\\", "/") if match else None


def one_row_for_each_choice(row: Row) -> list[Row]:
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
