"""Tensors on disk as safetensors, which load without running code. Large files are memory-mapped.

Large files bypass the library, which writes only whole tensors, and maps files as writable, which fails for
a file larger than memory. The format is the header's length, the JSON header, and the tensors' bytes.
"""

import hashlib
import json
import struct
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from irmanet.core.files import damaged, replacing, require_readable

Tensors = dict[str, Tensor]

_LENGTH = struct.Struct("<Q")
_DATA_START = 4096  # The header is written last, and filled up to here with spaces.
_MOST_HEADER_BYTES = 2**20
_TYPES = {"I64": "<i8", "F32": "<f4", "U8": "|u1"}
_NAMES = {code: name for name, code in _TYPES.items()}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: object = None) -> None:
    """Store tensors, and with them ``notes`` of JSON values."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    # safetensors refuses tensors that share memory, as a network's tied weights do.
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in plain.values())
    plain = {name: t.clone() if users[t.untyped_storage().data_ptr()] > 1 else t for name, t in plain.items()}
    with replacing(path) as partial:
        partial.touch()
        usual_mode = partial.stat().st_mode
        try:
            save_file(plain, partial, {"notes": json.dumps(notes)})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        partial.chmod(usual_mode)  # safetensors makes its files private, whatever the umask says.


def read_tensors(path: Path) -> tuple[Tensors, Any]:
    """Read a file's tensors and notes into memory."""
    require_readable(path)
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, json.loads(file.metadata()["notes"])
    except (SafetensorError, KeyError, TypeError) as error:
        raise damaged(path, error) from error


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    """The digest of tensors' names and values."""
    summary = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        summary.update(name.encode())
        summary.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return summary.hexdigest()[:32]


class TensorWriter:
    """Streams tensors into a safetensors file. Add wider dtypes first, so that each tensor is aligned."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._header: dict[str, Any] = {}
        file.seek(_DATA_START)

    def add(self, name: str, parts: Iterable[np.ndarray]) -> None:
        """Write one tensor from one or more chunks along its first dimension."""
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
    """Memory-map a file, and return its tensors and notes. The tensors must not be written to."""
    try:
        content = np.memmap(path, mode="r")
        start = _LENGTH.size + min(_LENGTH.unpack_from(content.data)[0], _MOST_HEADER_BYTES)
        header = json.loads(content[_LENGTH.size : start].tobytes())
        notes = json.loads(header.pop("__metadata__")["notes"])
        return {name: _tensor(content[start:], described) for name, described in header.items()}, notes
    except (ValueError, KeyError, TypeError, AttributeError, struct.error) as error:
        raise damaged(path, error) from error


def _tensor(content: np.ndarray, described: dict[str, Any]) -> Tensor:
    values = content[slice(*described["data_offsets"])].view(_TYPES[described["dtype"]])
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and says so.
        return torch.from_numpy(values.reshape(described["shape"]))
