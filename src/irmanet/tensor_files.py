"""Tensors on disk, as safetensors: reading one runs no code."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from irmanet.errors import IrmanetError
from irmanet.files import replacing, require_readable

Tensors = dict[str, Tensor]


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
    """The tensors and the notes."""
    require_readable(path)
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, json.loads(file.metadata()["notes"])
    except (SafetensorError, KeyError, TypeError) as error:
        raise IrmanetError(f"{path} is damaged, or was not written by irmanet ({error}).") from error


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    """Identifies tensors by their names and values."""
    summary = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        summary.update(name.encode())
        summary.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return summary.hexdigest()[:32]
