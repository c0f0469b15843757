"""LoRA: training low-rank changes to a frozen backbone's weights, and merging them into those weights.

peft takes seconds to load, so it is imported only where it is used.
"""

from torch import nn

from irmanet.errors import IrmanetError
from irmanet.models.backbone import Backbone
from irmanet.models.layers import called_modules
from irmanet.ops import true_float32

_ALPHA_PER_RANK = 2  # The change is this multiple of the product of its two factors, whatever the rank.
_LEAST_SHARE = 0.25  # Of the weights, in layers that can be adapted.
_WRAPPED = ".base_layer"  # Where peft puts the layer that it adapts.


def add_lora(backbone: Backbone, rank: int, key: str) -> None:
    """Freeze the backbone, and add an adapter to each layer that was not frozen already.

    The adapters start at no change. Batch normalisation's statistics still adapt.

    Args:
        rank: 0 leaves the backbone as it is.
        key: The name of the setting, for messages.
    """
    if not rank:
        return
    targets = [name for name in _adaptable(backbone, key) if f"{name}.weight" not in backbone.frozen]
    if rank < 0 or not targets:
        problem = "a rank cannot be negative" if rank < 0 else "every layer is frozen. Freeze fewer"
        raise IrmanetError(f"{key}={rank}: {problem}.")
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=rank, lora_alpha=_ALPHA_PER_RANK * rank, target_modules=targets)
    inject_adapter_in_model(config, backbone)
    for name in targets:  # peft would convert each input to float32, only for autocast to convert it back.
        backbone.get_submodule(name).cast_input_dtype_enabled = False  # type: ignore[assignment]
    backbone.frozen.clear()  # The adapted layers' weights have new names.
    backbone.freeze([name for name, weight in backbone.named_parameters() if not weight.requires_grad])


@true_float32()
def merge_lora(backbone: Backbone) -> None:
    """Add any adapters' changes to the weights, and remove the adapters, which leaves the plain network."""
    if not hasattr(backbone, "peft_config"):
        return
    from peft.tuners.lora import LoraLayer

    for name, layer in list(backbone.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            backbone.set_submodule(name, layer.get_base_layer())
    del backbone.peft_config
    backbone.frozen = {name.replace(_WRAPPED, "") for name in backbone.frozen}


def _adaptable(backbone: Backbone, key: str) -> list[str]:
    """List the linear layers and, unless those hold most of the weights, also the convolutions."""
    layers = {name: backbone.get_submodule(name) for name in called_modules(backbone)}
    sizes = {
        name: one.weight.numel() for name, one in layers.items() if isinstance(one, nn.Linear | nn.Conv2d)
    }
    names = [name for name in sizes if _can_merge(layers[name])]
    if sum(sizes[name] for name in names) <= _LEAST_SHARE * sum(sizes.values()):
        raise IrmanetError(
            f"{key}: LoRA needs plain linear layers or convolutions, and this network has few or none. "
            "Choose another network, or freeze its first layers instead."
        )
    linear = [name for name in names if isinstance(layers[name], nn.Linear)]
    return linear if 2 * sum(sizes[name] for name in linear) > sum(sizes.values()) else names


def _can_merge(layer: nn.Module) -> bool:
    """Whether merging keeps the outputs. It would not in a layer that standardises its weights, say."""
    return type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
