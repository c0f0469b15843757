"""The arguments that a user may give to ``timm.create_model``. A saved model stores them."""

from collections.abc import Mapping
from typing import Any

# What irmanet decides itself, with the way out.
_TAKEN = {
    "num_classes": "irmanet adds its own head",
    "drop_rate": "it belongs to timm's head, which irmanet replaces. Set recipe.dropout",
    "global_pool": "irmanet pools the last feature map itself. Set recipe.grid",
    "in_chans": "irmanet gives every network three channels",
    "img_size": "set input.size",
    "patch_drop_rate": "irmanet pools patches by their place, so none may be left out",
    "pretrained": "set model.pretrained",
    "checkpoint_path": "set model.init",
    "device": "set trainer.accelerator",
    "dtype": "set trainer.precision",
}
# timm's factory takes these for itself. They name files or classes, or build something else than the network.
_FACTORY = (
    *("model_name", "cache_dir", "scriptable", "exportable", "no_jit", "model_cls", "variant", "model_cfg"),
    *("features_only", "out_indices", "feature_cls", "feature_cfg", "kwargs_filter", "pruned"),
)


def steers_factory(name: str) -> bool:
    """Whether an argument tells timm what to load or to wrap, instead of shaping the network."""
    return name in (*_FACTORY, "checkpoint_path") or "pretrained" in name


def check_argument(name: str, value: object) -> None:
    """Raise a ``ValueError`` with the reason why an argument is refused."""
    if name in _TAKEN:
        raise ValueError(f"{name} cannot be given: {_TAKEN[name]}")
    if steers_factory(name) or name.startswith("_") or not name.isidentifier():
        raise ValueError(f"{name} cannot be given: only arguments of the network itself can")
    if not _is_plain(value):
        raise ValueError(f"{name} must be a number, a word, true, false, or a list of these")
    is_share = isinstance(value, int | float) and 0 <= value < 1
    if _is_drop_rate(name) and not (is_share or value is None):
        raise ValueError(f"{name} must be a number from 0 to below 1")


def for_inference(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments without those that act only in training."""
    return {name: value for name, value in arguments.items() if not _is_drop_rate(name)}


def _is_drop_rate(name: str) -> bool:
    return "drop" in name and name.endswith("_rate")


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)
