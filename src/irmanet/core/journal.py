"""An append-only journal of what an unfinished command has computed, so that the command can resume.

Each process writes a separate file and takes no lock, so machines can share a journal on a network drive.
"""

import os
import shutil
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from irmanet.core.files import writing
from irmanet.errors import IrmanetError

_VERSION = 1  # Part of the files' names: raise it when a record would be laid out or computed differently.
_MOST_BYTES = 2**26  # A damaged length must not ask for gigabytes.
_HEAD = struct.Struct("<16sII")  # The key, the value's length, and the checksum of the key and the value.


class Journal:
    """A mapping from 16-byte keys to bytes, stored on disk. Only the keys are held in memory.

    Args:
        folder: Where the journal's files lie. Files in its subfolders are read too.
        work: An id of the computation, which separates its records from other records with the same keys.
    """

    def __init__(self, folder: Path, work: str) -> None:
        self.folder, self.work = folder, work
        self._suffix = f".{work}.v{_VERSION}"
        self._file, self._end = folder / f"{uuid4().hex}{self._suffix}", 0
        self._places: dict[bytes, tuple[Path, int]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Index the records that other processes have written."""
        for path in sorted(self.folder.rglob(f"*{self._suffix}")):
            with path.open("rb") as file:
                start = 0
                while record := _next_record(file):
                    self._places[record[0]], start = (path, start), file.tell()

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def values(self) -> Iterator[bytes]:
        return map(self.__getitem__, self._places)

    def __getitem__(self, key: bytes) -> bytes:
        path, start = self._places[key]
        with path.open("rb") as file:
            file.seek(start)
            if not (record := _next_record(file)):
                raise IrmanetError(f"{path} was changed while it was in use. Run the command again.")
        return record[1]

    def __setitem__(self, key: bytes, value: bytes) -> None:
        with writing(self.folder):
            self.create()
            with self._file.open("ab") as file:
                file.write(_HEAD.pack(key, len(value), zlib.crc32(key + value)) + value)
                self._places[key], self._end = (self._file, self._end), file.tell()

    def create(self) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)


def _next_record(file: BinaryIO) -> tuple[bytes, bytes] | None:
    """The next key and value. None at the end, or at a record cut short by a kill or a power cut."""
    with suppress(struct.error):
        key, length, checksum = _HEAD.unpack(file.read(_HEAD.size))
        value = file.read(min(length, _MOST_BYTES))
        if zlib.crc32(key + value) == checksum:
            return key, value
    return None


def journal_folder(output: Path) -> Path:
    target = Path(os.path.realpath(output))
    return target.with_name(f".{target.name}.progress")


@contextmanager
def discarded_when_done(folder: Path | None) -> Iterator[None]:
    """Delete a journal on success. Enter this before opening the output, so the output is in place first."""
    yield
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
