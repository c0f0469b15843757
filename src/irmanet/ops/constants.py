"""Tuning constants that a saved model stores, so that a new default never changes an old model's answers.

A module keeps each group of constants in a class attribute, whose values new models get. Loading a model
sets an attribute of the same name on the instance.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from irmanet.core.settings import Settings

# The values for models that stored no constants, by attribute name. Never edit a value here.
_FORMAT_2: Mapping[str, Mapping[str, float]] = {
    "filters": {"clahe_tiles": 8, "patch_radius": 4, "search_radius": 4},
    "sift": {"least_contrast": 0.005},
    "field_search": {
        "side": 128,
        "rim": 0.15,
        "taper": 0.2,
        "window": 5,
        "edge_discount": 0.05,
        "strong_quantile": 0.97,
        "detail_start": 0.12,
        "detail_span": 0.2,
        "density_window": 17,
        "least_density": 0.25,
        "strip_quantile": 0.3,
        "strip_strength": 2.0,
        "tail": 0.04,
        "line_gradients": 4,
        "blank": 0.25,
        "margin": 0.02,
    },
    "stretch": {"clipped": 0.01},
    "weighting": {"steepness": 6.0, "final_weight": 0.1},
    "margins": {"to_try": 1.1, "to_keep": 1.3, "beyond_doubt": 2.0},
    "cosine_floor": {"value": 0.02},
    "probability_floor": {"value": 1e-12},
    "never_unsure": {"of_two": 0.75, "of_more": 0.5},
}


class Constants(Settings):
    """A group of constants. Its fields have no defaults, which a stored model could otherwise pick up."""


class Floor(Constants):
    """A lower bound to clamp values to."""

    value: float


def constants_of(model: nn.Module) -> dict[str, dict[str, float]]:
    """The constants of a module and of all modules in it, by dotted names as in a state dict."""
    return {key: getattr(module, name).model_dump() for key, module, name in _groups(model)}


def retuned_constants(model: nn.Module) -> list[dict[str, dict[str, float]]]:
    """Return the groups that differ from format 2's constants, to be added to a fingerprint.

    Indexes, journals and stages that were stored before models held their constants thus still match.
    """
    groups = constants_of(model).items()
    retuned = {key: values for key, values in groups if values != _FORMAT_2[key.rpartition(".")[2]]}
    return [retuned] if retuned else []


def restore_constants(model: nn.Module, stored: Mapping[str, Any] | None) -> None:
    """Set a model's constants to the stored values or, with None, to those of formats 1 and 2."""
    for key, module, name in _groups(model):
        values = _FORMAT_2[name] if stored is None else stored[key]
        setattr(module, name, type(getattr(module, name)).model_validate(values))


def _groups(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Each group's dotted name, its module, and its attribute's name."""
    for path, module in model.named_modules():
        attributes = {name: value for kind in type(module).__mro__ for name, value in vars(kind).items()}
        for name in sorted(name for name, value in attributes.items() if isinstance(value, Constants)):
            yield f"{path}.{name}".lstrip("."), module, name
