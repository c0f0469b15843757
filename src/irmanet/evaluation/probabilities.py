"""A table of class probabilities for each image, which spills to a temporary file when it grows large."""

import weakref
from collections.abc import Iterator, Sequence
from tempfile import SpooledTemporaryFile, gettempdir

import numpy as np

from irmanet.errors import IrmanetError

_BYTES_IN_MEMORY, _VALUE_BYTES = 2**22, 4


class Probabilities:
    """Takes one batch of rows at a time, and gives back rows or one class's column, in float32."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._batches: list[tuple[int, int]] = []  # Each batch's offset in the file, and its row count.

    def append(self, rows: np.ndarray) -> None:
        try:
            self._batches.append((self._file.seek(0, 2), len(rows)))
            self._file.write(rows.astype(np.float32).T.tobytes())  # A column is then one read in each batch.
            self._file.flush()
        except OSError as error:
            raise IrmanetError(
                f"The probabilities cannot be kept in {gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room."
            ) from error

    def column(self, number: int) -> np.ndarray:
        parts = [self._read(start + number * rows * _VALUE_BYTES, rows) for start, rows in self._batches]
        return np.concatenate(parts)

    def rows(self) -> Iterator[np.ndarray]:
        for start, rows in self._batches:
            yield from self._read(start, rows * len(self.classes)).reshape(-1, rows).T

    def _read(self, start: int, values: int) -> np.ndarray:
        self._file.seek(start)
        return np.frombuffer(self._file.read(values * _VALUE_BYTES), np.float32)
