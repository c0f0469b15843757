"""Safetensors files that may be larger than the memory.

The library writes only whole tensors, and maps a file as writable, which the system refuses beyond its
memory. The format is the length of a header, the header in JSON, and the tensors' bytes end to end.
"""

import json
import struct
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from irmanet.errors import IrmanetError

_LENGTH = struct.Struct("<Q")
_DATA_START = 4096  # The header is written last, and filled up to here with spaces.
_MOST_HEADER_BYTES = 2**20
_TYPES = {"I64": "<i8", "F32": "<f4", "U8": "|u1"}
_NAMES = {code: name for name, code in _TYPES.items()}


class TensorWriter:
    """Add the tensors of wider types first, so that each is aligned."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._header: dict[str, Any] = {}
        file.seek(_DATA_START)

    def add(self, name: str, parts: Iterable[np.ndarray]) -> None:
        """One tensor, from at least one part along its first dimension."""
        start, rows = self._file.tell(), 0
        for part in parts:
            self._file.write(np.ascontiguousarray(part).data)
            rows += len(part)
        offsets = [start - _DATA_START, self._file.tell() - _DATA_START]
        shape = [rows, *part.shape[1:]]
        self._header[name] = {"dtype": _NAMES[part.dtype.str], "shape": shape, "data_offsets": offsets}

    def written(self, name: str) -> Tensor:
        self._file.flush()
        return _tensor(np.memmap(self._file.name, mode="r")[_DATA_START:], self._header[name])

    def finish(self, notes: object) -> None:
        header = json.dumps({"__metadata__": {"notes": json.dumps(notes)}, **self._header}).encode()
        room = _DATA_START - _LENGTH.size
        assert len(header) <= room
        self._file.seek(0)
        self._file.write(_LENGTH.pack(room) + header.ljust(room))


def map_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """The tensors and the notes. The tensors are read as they are used, and must not be written to."""
    try:
        content = np.memmap(path, mode="r")
        start = _LENGTH.size + min(_LENGTH.unpack_from(content.data)[0], _MOST_HEADER_BYTES)
        header = json.loads(content[_LENGTH.size : start].tobytes())
        notes = json.loads(header.pop("__metadata__")["notes"])
        return {name: _tensor(content[start:], described) for name, described in header.items()}, notes
    except (ValueError, KeyError, TypeError, AttributeError, struct.error) as error:
        raise IrmanetError(f"{path} is damaged, or was not written by irmanet ({error}).") from error


def _tensor(content: np.ndarray, described: dict[str, Any]) -> Tensor:
    values = content[slice(*described["data_offsets"])].view(_TYPES[described["dtype"]])
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and says so.
        return torch.from_numpy(values.reshape(described["shape"]))
