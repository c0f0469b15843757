"""What curation has computed of each image, so that a second round reads no file again."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from irmanet.errors import IrmanetError

_VERSION = 2  # Part of the file's name: raise it when anything in it would come out differently.


class Cache:
    """Bytes by key. ``commit`` makes them outlast a kill."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._new: dict[str, bytes] = {}

    def get(self, key: str) -> bytes | None:
        row = self._connection.execute("SELECT value FROM entries WHERE key = ?", [key]).fetchone()
        return row[0] if row else self._new.get(key)

    def put(self, key: str, value: bytes) -> None:
        self._new[key] = value

    def commit(self) -> None:
        with self._connection:  # The only moment at which another command has to wait.
            self._connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", self._new.items())
        self._new.clear()


@contextmanager
def open_cache(cache_root: Path) -> Iterator[Cache]:
    path = cache_root / f"curation-v{_VERSION}.sqlite"
    cache_root.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=60)) as connection:
            connection.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB)")
            yield Cache(connection)
    except sqlite3.DatabaseError as error:
        raise IrmanetError(f"The cache {path} cannot be used: {error}. It can safely be deleted.") from error
