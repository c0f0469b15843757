"""``model.init``: a network's first weights from an earlier run or from a file."""

import pickle
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from irmanet.errors import IrmanetError, first_few
from irmanet.files import require_readable
from irmanet.tensor_files import Tensors

# Under which training scripts keep the weights, beside an optimiser's state and the like.
_WRAPPERS = ("state_dict", "model_state_dict", "model")


def read_state_dict(file: Path) -> Tensors:
    """Runs no code from the file."""
    require_readable(file)
    try:
        stored: Any = (
            load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
        )
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        LookupError,
        ValueError,
    ) as error:
        raise IrmanetError(
            f"model.init: {file} is damaged, or holds more than weights, and so could run code. Name a "
            ".safetensors file, or one that was written by torch.save(network.state_dict(), FILE)."
        ) from error
    if not isinstance(stored, Mapping):
        return {}
    weights: Any = next((stored[key] for key in _WRAPPERS if isinstance(stored.get(key), Mapping)), stored)
    return {str(name): value for name, value in weights.items() if isinstance(value, Tensor)}


def transfer(stored: Tensors, network: nn.Module, source: Path) -> str:
    """Load all of the network's weights, and return the prefix that their stored names have.

    A stored classifier is left out. Any other misfit is refused, since it means another network.
    """
    wanted = network.state_dict()
    prefix = _prefix(stored, wanted, source)
    found = {name.removeprefix(prefix): value for name, value in stored.items() if name.startswith(prefix)}
    problems = {
        "lacks": [name for name in wanted if name not in found and not name.endswith("num_batches_tracked")],
        "has other shapes for": [
            name for name in wanted if found.get(name, wanted[name]).shape != wanted[name].shape
        ],
        "also has": [name for name in found if name not in wanted and not _was_removed(name, network)],
    }
    for problem, names in problems.items():
        if names:
            raise _misfit(source, f"it {problem} {first_few(names, limit=3)}")
    network.load_state_dict({name: found.get(name, value) for name, value in wanted.items()})
    return prefix


def _prefix(stored: Collection[str], wanted: Collection[str], source: Path) -> str:
    """Such as DDP's ``module.``, or the attribute of a Lightning module that held the network."""
    starts = (
        (name, start) for name in stored for start in range(len(name)) if not start or name[start - 1] == "."
    )
    matches = Counter(name[:start] for name, start in starts if name[start:] in wanted)
    if not matches:
        raise _misfit(source, "it has none of its weights")
    best = sorted(prefix for prefix, count in matches.items() if count == max(matches.values()))
    if len(best) > 1 and matches[best[0]] == len(wanted):
        raise IrmanetError(
            f"model.init: {source} holds the network more than once ({first_few(best, limit=3)}). "
            "Name a single model."
        )
    return best[0]


def _was_removed(name: str, network: nn.Module) -> bool:
    """Whether a weight belongs to a part that the network lacks or has emptied, as it does a classifier."""
    modules, parts = dict(network.named_modules()), name.split(".")
    owners = [modules.get(".".join(parts[:end])) for end in range(1, len(parts))]
    return not owners or owners[0] is None or any(isinstance(owner, nn.Identity) for owner in owners)


def _misfit(source: Path, reason: str) -> IrmanetError:
    return IrmanetError(
        f"model.init: {source} does not fit this backbone: {reason}. Give it the model.name or "
        "model.backbone, and the input.size, that the weights were trained with."
    )
