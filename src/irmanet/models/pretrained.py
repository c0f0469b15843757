"""timm's names, and their weights from the Hugging Face cache. timm by itself asks the hub every time."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file

from irmanet.errors import IrmanetError
from irmanet.files import require_readable

HUB, LOCAL_DIR = "hf-hub:", "local-dir:"
_HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class TimmNetwork(NamedTuple):
    """What a name stands for.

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
    """A repository that was fetched before, as its folder in the cache. Other names stay as they are."""
    if not name.startswith(HUB):
        return name
    repository, _, revision = name.removeprefix(HUB).partition("@")
    config = try_to_load_from_cache(repository, "config.json", revision=revision or None)
    whole = isinstance(config, str) and any(Path(config).with_name(file).exists() for file in _HUB_WEIGHTS)
    return f"{LOCAL_DIR}{Path(str(config)).parent}" if whole else name


def cached_weights(name: str) -> dict[str, Any]:
    """timm's ``pretrained_cfg_overlay`` for weights that were fetched before, and else an empty one."""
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
    """timm prefers the safetensors file that the hub keeps beside a pickled one."""
    if not listed.endswith(".bin"):
        return [listed]
    stem = listed.removesuffix(".bin")
    return [f"{stem.replace('pytorch_model', 'model')}.safetensors", f"{stem}.safetensors", listed]
