"""Writing files so that a kill or a full disk never leaves half of one, and reading them back."""

import csv
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from irmanet.errors import IrmanetError

# Spreadsheets run a cell that starts with one of these; an apostrophe before it keeps it text.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path beside ``target`` to write a file or folder to, and rename it once it is whole.

    The temporary name is fixed, so the next attempt clears what a killed one left.
    Processes that may write the same target hold a lock.
    """
    partial = target.with_name(f".partial-{target.name}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove(partial)
        yield partial
        sync(partial)
        if partial.is_dir():
            _remove(target)
        partial.replace(target)
    except OSError as error:
        raise IrmanetError(f"{target} cannot be written: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            _remove(partial)


def sync(path: Path) -> None:
    """Wait until a file, or every file below a folder, is on the disk."""
    for own in [*path.rglob("*"), path]:
        if own.is_file():
            with own.open("rb+") as file:
                os.fsync(file.fileno())


def file_digest(path: Path) -> str:
    """128 bits of the SHA-256 of a file's bytes, as hexadecimal digits."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


class FileState(NamedTuple):
    """What shows without reading a file whether it is still the same.

    Attributes:
        key: A digest of its place, its size and both its times, in 16 bytes.
    """

    key: bytes
    size: int | None = None
    modified: int | None = None


def state_of(path: Path) -> FileState:
    """One that cannot be looked at has a key that never comes again."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return FileState(os.urandom(16))
    state = f"{os.path.realpath(path)!a} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return FileState(hashlib.sha256(state.encode()).digest()[:16], status.st_size, status.st_mtime_ns)


def exclusive(target: Path) -> FileLock:
    """A lock under which one process at a time makes ``target``. The system frees it if that one dies."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(target.with_name(f".{target.name}.lock"))


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def duplicate(source: Path, target: Path) -> None:
    """Copy a file or folder that is never changed in place, if possible without taking more space."""
    with replacing(target) as partial:
        if source.is_dir():
            shutil.copytree(source, partial, copy_function=_link_or_copy)
        else:
            _link_or_copy(source, partial)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path, version: int | None = None) -> Any:
    """Read one of irmanet's own files, and check its ``format`` if a version is expected."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise IrmanetError(f"{path} is damaged, or was not written by irmanet ({error}).") from error
    if version is not None:
        require_format(path, content, version)
    return content


def require_format(path: Path, content: object, version: int) -> None:
    """Accept formats 1 to ``version``. Refuse what a later release stored, rather than misread it."""
    if not isinstance(content, dict) or "format" not in content:
        raise IrmanetError(f"{path} is damaged, or was not written by irmanet (it names no format).")
    if content["format"] not in range(1, version + 1):
        raise IrmanetError(
            f"{path} has format {content['format']}, but this irmanet reads up to {version}. Upgrade irmanet."
        )


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Stream rows to a CSV file in which text stays text when a spreadsheet opens it."""
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_guarded, header))
        writer.writerows(map(_guarded, row) for row in rows)


def _guarded(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unguarded(cell: str) -> str:
    """The text that ``write_csv`` was given for this cell."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def read_csv(path: Path) -> list[dict[str, str]]:
    """Read back what ``write_csv`` wrote. Users' tables go through ``irmanet.readers.tables``."""
    with path.open(encoding="utf-8", newline="") as file:
        return [{name: unguarded(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


def require_suffix(output: Path, *suffixes: str) -> str:
    """The output's extension in lower case, if it is one of these."""
    if output.suffix.lower() not in suffixes:
        raise IrmanetError(f"{output}: the file to write must end in {' or '.join(suffixes)}.")
    return output.suffix.lower()
