"""A backbone's layers from its stem to its top: freezing them or their statistics, and a rate for each."""

from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

import torch
from torch import Tensor, nn

from irmanet.errors import IrmanetError
from irmanet.models.backbone import Backbone

_LEAST_VARIANCE = 0.05  # As a share of the features' mean variance.


def freeze_first(backbone: Backbone, count: int, key: str) -> None:
    """Freeze the stem and the next ``count`` blocks or stages. ``key`` names the setting in messages."""
    if not count:
        return
    layers = layers_of(backbone, coarse=True)
    if not 0 < count < len(layers):
        raise IrmanetError(
            f"{key}={count}: this network has {len(layers) - 1} blocks or stages after its stem. "
            f"Choose from 0 to {len(layers) - 1}."
        )
    names = [name for layer in layers[: count + 1] for name in layer]
    backbone.freeze(names, statistics=True)


def rate_scales(backbone: Backbone, decay: float) -> dict[str, float]:
    """Return each parameter's share of the top layer's rate, by name. It shrinks by ``decay`` a layer."""
    layers = layers_of(backbone, coarse=False) if decay != 1 else []
    return {name: decay**depth for depth, layer in enumerate(reversed(layers)) for name in layer}


def without_weight_decay(backbone: Backbone) -> list[str]:
    """List the parameters that timm exempts from weight decay, such as position embeddings and tokens."""
    network = backbone.network
    patterns = network.no_weight_decay() if hasattr(network, "no_weight_decay") else ()
    names = [name for name, _ in network.named_parameters()]
    return [f"network.{name}" for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


def layers_of(backbone: Backbone, coarse: bool) -> list[list[str]]:
    """Group the names of the parameters by layer, from the stem up.

    Args:
        coarse: Whether a stage of several blocks, as in a ResNet, is one layer.
    """
    called, weights = called_modules(backbone), dict(backbone.named_parameters())
    layers: list[list[str]] = []
    for group in _groups(backbone.network, "network", coarse, called):
        group = [name for name in group if name in weights]  # A shared weight has only its first name.
        if not any(name.rpartition(".")[0] in called for name in group):
            continue  # Such as the rest of timm's head, which pooling skips.
        if layers and all(weights[name].ndim <= 1 for name in group):
            layers[-1] += group  # A normalisation is no layer of its own.
        else:
            layers.append(group)
    return layers


def called_modules(backbone: Backbone) -> dict[str, int]:
    """Return the names of the modules that an image passes through, each with its place in the order."""
    names, modes = {}, {}
    for name, module in backbone.named_modules():
        names[module], modes[module] = name, module.training
    called: dict[str, int] = {}

    def note(module: nn.Module, _: object) -> None:
        called.setdefault(names.get(module, ""), len(called))

    with nn.modules.module.register_module_forward_pre_hook(note), torch.no_grad():
        backbone.eval()(backbone.mean.new_zeros(1, 3, backbone.size, backbone.size))
    for module, mode in modes.items():
        module.training = mode
    return called


def _groups(network: Any, prefix: str, coarse: bool, called: Mapping[str, int]) -> list[list[str]]:
    """Group parameters by timm's ``group_matcher`` or, in a network without one, by its direct parts."""
    from timm.models import group_parameters

    if hasattr(network, "group_matcher"):
        matched = group_parameters(network, network.group_matcher(coarse=coarse)).values()
        groups = [[f"{prefix}.{name}" for name in group if "." in name] for group in matched]
    elif len(parts := _parts(network, prefix)) == 1:
        groups = _groups(parts[0][1], parts[0][0], coarse, called)
    else:
        parts.sort(key=lambda part: called.get(part[0], len(called)))
        groups = [[name for name, _ in part.named_parameters(path)] for path, part in parts]
    # Tokens and position embeddings belong to the stem, but timm's matchers miss some, such as registers.
    tokens = [name for name, _ in network.named_parameters(prefix, recurse=False)]
    stem, *others = groups or [[]]
    return [tokens + stem, *others]


def _parts(module: nn.Module, prefix: str) -> list[tuple[str, nn.Module]]:
    """List a module's children that have parameters. A ``ModuleList`` stands for its items."""
    parts = []
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            parts += _parts(child, f"{prefix}.{name}")
        elif any(True for _ in child.parameters()):
            parts.append((f"{prefix}.{name}", child))
    return parts


def fix_statistics(*modules: nn.Module) -> None:
    """Make every batch normalisation in these modules use its stored statistics, also in training.

    A batch's own statistics take its mean out of its images. For a grade or a number, that mean is a
    large part of what is to be predicted.
    """
    for layer in (layer for module in modules for layer in module.modules()):
        if isinstance(variance := getattr(layer, "running_var", None), Tensor):
            if isinstance(layer, nn.BatchNorm1d):  # A head's feature that never varied may begin to.
                variance.clamp_(min=_LEAST_VARIANCE * float(variance.mean()))
            layer.register_forward_pre_hook(_to_evaluation)


def _to_evaluation(layer: nn.Module, inputs: object) -> None:
    layer.training = False
