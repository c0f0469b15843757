"""Pretrained weights from the Hugging Face cache. timm by itself asks the hub every time."""

from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file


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
