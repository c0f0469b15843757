"""Atomic file writes: a kill or a full disk leaves no partial file, and no user's file is lost."""

import csv
import hashlib
import json
import os
import re
import shutil
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from irmanet.errors import IrmanetError

# Spreadsheets run a cell that starts with one of these; an apostrophe before it keeps it text.
_NEGATIVE_NUMBER = re.compile(r"-(0\.[0-9]*[1-9]|[1-9][0-9]{0,14}(\.[0-9]*[1-9])?)")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
RUN_RECORD, _RECORD_FORMAT = ".written.json", 1
_DEEPEST_IN_RUN = 4  # out_of_fold/pictures/unnamed/FILE
# Digests kept per file: a kill can come between recording and renaming, and the previous checkpoint is kept.
_VERSIONS_RECORDED = 3
# Folds share their large stages through hard links, so a process reads each large file only once.
_LARGE_BYTES = 8 << 20
_large_digests: dict[tuple[int, ...], str] = {}


@contextmanager
def replacing(target: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path beside ``target`` to write a file or folder to, and rename it once it is whole.

    The temporary name is fixed, so the next attempt clears what a killed one left.
    Processes that may write the same target hold a lock. A run's files are entered in its record.
    With ``durable``, the content is on the disk before the rename.
    """
    partial = target.with_name(f".partial-{target.name}")
    try:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            _remove(partial)
            yield partial
            if durable:
                sync(partial)
            if record := _record_for(target):
                record.put(partial, target)
            else:
                if partial.is_dir():
                    _remove(target)
                partial.replace(target)
    finally:
        with suppress(OSError):
            _remove(partial)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an ``OSError`` into a message that names ``path``, and not a temporary file."""
    try:
        yield
    except OSError as error:
        raise IrmanetError(f"{path} cannot be written: {error.strerror or error}.") from error


def damaged(path: Path, cause: object) -> IrmanetError:
    return IrmanetError(f"{path} is damaged, or was not written by irmanet ({cause}).")


@dataclass(frozen=True)
class Record:
    """A hidden manifest of the files that irmanet wrote, whose digests distinguish them from a user's.

    Names are relative to the record's folder. A missing or damaged record lists nothing.
    """

    path: Path

    def read(self) -> dict[str, Any]:
        """The digests under ``files``, and whatever else was stored with them."""
        with suppress(OSError, IrmanetError):
            if isinstance((content := read_json(self.path, _RECORD_FORMAT)).get("files"), dict):
                return content
        return {}

    def write(self, digests: Mapping[str, list[str]], **notes: object) -> None:
        # Waiting for the disk would slow every epoch, and a record that a power cut empties harms no file.
        with replacing(self.path, durable=False) as partial:
            content = {"format": _RECORD_FORMAT, **notes, "files": digests}
            partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def digests(self) -> dict[str, list[str]]:
        """Each file's digests. Paths through a link or ".." are ignored, as listed files may be deleted."""
        home = self.path.parent.resolve()
        return {
            name: digests
            for name, digests in self.read().get("files", {}).items()
            if (home / name).resolve() == home / name and home in (home / name).parents
        }

    def unchanged(self) -> list[Path]:
        """The files that are still as they were written."""
        home = self.path.parent.resolve()
        return [home / name for name, digests in self.digests().items() if has_digest(home / name, digests)]

    def put(self, source: Path, target: Path) -> None:
        """Record a run's new file or folder, and move it to ``target``. A user's file there is renamed."""
        content, home = self.read(), self.path.parent
        digests = content["files"]
        moves = {path: target / path.relative_to(source) for path in files_at(source)}
        for new, place in moves.items():
            name, digest = place.absolute().relative_to(home).as_posix(), recorded_digest(new)
            known = digests.get(name, [])
            if has_digest(place, [*known, digest]) or not os.path.lexists(place):
                digests[name] = [*(old for old in known if old != digest), digest][-_VERSIONS_RECORDED:]
            else:
                _set_aside(place)
                digests[name] = [digest]
        self.write(digests, names=content["names"])
        if source.is_dir() and target.is_dir():  # It is filled, since a user's files may lie in it.
            for new, place in moves.items():
                place.parent.mkdir(parents=True, exist_ok=True)
                new.replace(place)
        else:
            source.replace(target)


def _record_for(target: Path) -> Record | None:
    """The record of the run that owns ``target``. Its ``names`` list the run's entries in the folder."""
    target = target.absolute()
    for home in islice(target.parents, _DEEPEST_IN_RUN):
        parts = target.relative_to(home).parts
        if parts[0].startswith("."):  # A record itself, or a temporary file or folder.
            return None
        if (home / RUN_RECORD).exists():
            record = Record(home / RUN_RECORD)
            return record if parts[0] in record.read().get("names", ()) else None
    return None


def _set_aside(path: Path) -> None:
    names = (f"kept-{number}-{path.name}" if number > 1 else f"kept-{path.name}" for number in count(1))
    free = next(name for name in names if not os.path.lexists(path.with_name(name)))
    path.rename(path.with_name(free))
    print(f"{path} is not as the run wrote it, so it is kept as {free}.", file=sys.stderr)


def has_digest(path: Path, digests: Sequence[str]) -> bool:
    """Whether this is a plain file with one of these recorded digests. An unreadable file has none."""
    with suppress(OSError):
        return bool(digests) and path.is_file() and not path.is_symlink() and recorded_digest(path) in digests
    return False


def recorded_digest(path: Path) -> str:
    """The digest that a record stores for a file. A checkpoint's is made from its ZIP archive's CRCs.

    Checkpoints are large and written after every epoch, so reading them whole would slow training.
    """
    if path.suffix == ".ckpt":
        with suppress(zipfile.BadZipFile, NotImplementedError, ValueError), zipfile.ZipFile(path) as archive:
            members = [(member.filename, member.file_size, member.CRC) for member in archive.infolist()]
            return hashlib.sha256(ascii((path.stat().st_size, members)).encode()).hexdigest()[:32]
    if (status := path.stat()).st_size < _LARGE_BYTES:
        return file_digest(path)
    if (key := (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)) not in _large_digests:
        _large_digests[key] = file_digest(path)
    return _large_digests[key]


def files_at(path: Path) -> list[Path]:
    """The path itself if it is a file, or else all files below it."""
    return [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]


def sync(path: Path) -> None:
    """Wait until a file, or every file below a folder, is on the disk."""
    for written in files_at(path):
        with written.open("rb+") as file:
            os.fsync(file.fileno())


def file_digest(path: Path) -> str:
    """128 bits of the SHA-256 of a file's bytes, as hexadecimal digits."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


class FileState(NamedTuple):
    """A file's metadata, which shows whether the file has changed without reading it.

    Attributes:
        key: A 16-byte digest of its real path, size, mtime and ctime.
    """

    key: bytes
    size: int | None = None


def state_of(path: Path) -> FileState:
    """The file's state. If ``stat`` fails, the key is random, so it matches no other key."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return FileState(os.urandom(16))
    state = f"{os.path.realpath(path)!a} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return FileState(hashlib.sha256(state.encode()).digest()[:16], status.st_size)


def exclusive(target: Path) -> FileLock:
    """A lock that lets one process at a time make ``target``. It is released if the process dies."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(target.with_name(f".{target.name}.lock"))


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def require_readable(path: Path) -> None:
    """Raise the ``OSError`` of an unreadable file, before a library or a copy misreports cause or path."""
    for file in files_at(path) or [path]:
        if not file.is_dir():
            file.open("rb").close()


def is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)


def duplicate(source: Path, target: Path) -> None:
    """Copy a file or folder that is never changed in place, by hard links where possible.

    The copy is writable even if the source is not, so that it can be synced and deleted.
    """
    require_readable(source)
    with replacing(target) as partial:
        _link_or_copy(source, partial)


def _link_or_copy(source: Path, target: Path) -> None:
    if source.is_dir():
        target.mkdir()
        for inner in source.iterdir():
            _link_or_copy(inner, target / inner.name)
        return
    if is_writable(source):  # A link has its source's permissions.
        with suppress(OSError):
            os.link(source, target)
            return
    shutil.copyfile(source, target)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path, version: int | None = None) -> Any:
    """Read a JSON file that irmanet wrote, and check its ``format`` if a version is expected."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise damaged(path, error) from error
    if version is not None:
        require_format(path, content, version)
    return content


def require_format(path: Path, content: object, version: int) -> None:
    """Accept formats 1 to ``version``. Refuse what a later release stored, rather than misread it."""
    if not isinstance(content, dict) or "format" not in content:
        raise damaged(path, "it names no format")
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
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def unguarded(cell: str) -> str:
    """The text that ``write_csv`` was given for this cell."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def read_csv(path: Path) -> list[dict[str, str]]:
    """Read back what ``write_csv`` wrote. Users' tables go through ``irmanet.data.readers.tables``."""
    with path.open(encoding="utf-8", newline="") as file:
        return [{name: unguarded(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


def require_suffix(output: Path, *suffixes: str) -> str:
    """Return the output's extension in lower case. Raise unless it is among ``suffixes``."""
    if output.suffix.lower() not in suffixes:
        raise IrmanetError(f"{output}: the file to write must end in {' or '.join(suffixes)}.")
    return output.suffix.lower()
