"""Pretrained weights: timm's, from the Hugging Face cache, or the file that ``model.init`` names.

The cache is read directly, since timm by itself asks the hub every time.
"""

import json
import pickle
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from irmanet.core.files import require_readable
from irmanet.core.tensor_files import Tensors
from irmanet.errors import IrmanetError, first_few

HUB, LOCAL_DIR = "hf-hub:", "local-dir:"
_HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")

# The keys under which training scripts keep the weights, beside an optimiser's state and the like.
_WRAPPERS = ("state_dict", "model_state_dict", "model")


class TimmNetwork(NamedTuple):
    """The timm network that a ``model.name`` stands for.

    Attributes:
        options: The arguments that a folder's or a repository's config gives the architecture.
        size: The side of the images that it was pretrained on.
    """

    architecture: str
    options: dict[str, Any]
    size: int


def look_up(name: str) -> TimmNetwork:
    try:
        config = _config(nearest(name))
        architecture, options = config["architecture"], dict(config.get("model_args") or {})
        size = config.get("pretrained_cfg", config).get("input_size", [224])[-1]
    except KeyError as error:
        raise IrmanetError(f"model.name={name}: its config.json is not in timm's layout.") from error
    except Exception as error:  # The hub's client raises many kinds, depending on how it failed.
        reason = str(error).strip().partition("\n")[0]
        raise IrmanetError(f"model.name={name}: {reason}") from error
    if architecture not in timm.list_models():
        raise IrmanetError(f"model.name={name}: timm has no such network. `timm.list_models()` lists them.")
    return TimmNetwork(architecture, options, size)


def _config(name: str) -> dict[str, Any]:
    if folder := local_folder(name):
        return json.loads((folder / "config.json").read_bytes())
    if name.startswith(HUB):
        repository, _, revision = name.removeprefix(HUB).partition("@")
        return json.loads(
            Path(hf_hub_download(repository, "config.json", revision=revision or None)).read_bytes()
        )
    listed = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    return {"architecture": name.partition(".")[0], "pretrained_cfg": listed.to_dict() if listed else {}}


def local_folder(name: str) -> Path | None:
    return Path(name.removeprefix(LOCAL_DIR)) if name.startswith(LOCAL_DIR) else None


def nearest(name: str) -> str:
    """Replace a cached repository's name by its folder in the cache. Other names stay as they are."""
    if not name.startswith(HUB):
        return name
    repository, _, revision = name.removeprefix(HUB).partition("@")
    config = try_to_load_from_cache(repository, "config.json", revision=revision or None)
    whole = isinstance(config, str) and any(Path(config).with_name(file).exists() for file in _HUB_WEIGHTS)
    return f"{LOCAL_DIR}{Path(str(config)).parent}" if whole else name


def cached_weights(name: str) -> dict[str, Any]:
    """Return timm's ``pretrained_cfg_overlay`` for cached weights, or an empty dict if there are none."""
    config = timm.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id:
        return {}
    repository, _, revision = config.hf_hub_id.partition("@")
    for filename in _filenames(config.hf_hub_filename or "pytorch_model.bin"):
        file = try_to_load_from_cache(repository, filename, revision=revision or None)
        if not isinstance(file, str):
            continue
        require_readable(Path(file))
        if config.custom_load == "hf":  # A format that only the network itself reads.
            return {"file": file}
        # Given as a file, timm would rename and unwrap tensors in ways that it does not for the hub's.
        if Path(filename).suffix == ".safetensors":
            return {"state_dict": load_file(file)}
        return {"state_dict": torch.load(file, map_location="cpu", weights_only=True)}
    return {}


def _filenames(listed: str) -> list[str]:
    """Return the file names to try. timm prefers the safetensors file beside a pickled file."""
    if not listed.endswith(".bin"):
        return [listed]
    stem = listed.removesuffix(".bin")
    return [f"{stem.replace('pytorch_model', 'model')}.safetensors", f"{stem}.safetensors", listed]


def read_state_dict(file: Path) -> Tensors:
    """Read the tensors of a safetensors or torch file, without running any code from it."""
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

    A stored classifier is left out. Any other mismatch is refused, since it means another network.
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
    """Find the stored names' prefix, such as DDP's ``module.`` or a LightningModule's attribute."""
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
    """Whether a weight belongs to a part that the network lacks or has replaced by ``nn.Identity``."""
    modules, parts = dict(network.named_modules()), name.split(".")
    owners = [modules.get(".".join(parts[:end])) for end in range(1, len(parts))]
    return not owners or owners[0] is None or any(isinstance(owner, nn.Identity) for owner in owners)


def _misfit(source: Path, reason: str) -> IrmanetError:
    return IrmanetError(
        f"model.init: {source} does not fit this backbone: {reason}. Give it the model.name or "
        "model.backbone, and the input.size, that the weights were trained with."
    )
