"""Running a model's backbones in bfloat16, while the model itself keeps its float32 weights."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from irmanet.errors import IrmanetError
from irmanet.models.backbone import Backbone

PRECISION_VARIABLE = "IRMANET_PRECISION"
_FLOAT32 = ("32-true", "32", "float32")
_CAST_LAYERS = (nn.Linear, nn.Conv2d)
# Below this mean for a layer, as with small inputs or depthwise networks, casting costs what it saves.
_LEAST_FLOPS = 12e6


def float32_is_asked() -> bool:
    """Whether the user's environment asks for predictions in float32."""
    value = os.environ.get(PRECISION_VARIABLE) or "auto"
    if value not in ("auto", *_FLOAT32):
        raise IrmanetError(f"{PRECISION_VARIABLE}={value} is not a precision. Use auto or 32-true.")
    return value != "auto"


def backbones_of(model: nn.Module) -> list[Backbone]:
    return [part for part in model.modules() if isinstance(part, Backbone)]


@torch.no_grad()
def gains_from_bfloat16(backbone: Backbone) -> bool:
    """Whether a backbone is faster in bfloat16. This counts operations, since a timing would not repeat."""
    layers, flops = _layers(backbone), []

    def count(layer: Any, _: object, output: Tensor) -> None:
        flops.append(2 * output.numel() * layer.weight.shape[1:].numel())

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(count))
        backbone.eval()(backbone.mean.new_zeros(1, 3, backbone.size, backbone.size))
    return sum(flops) > _LEAST_FLOPS * len(layers)


class _Copy(NamedTuple):
    """A copy of a module, with the weights that were cast for it and their state at that time."""

    module: nn.Module
    device: torch.device
    originals: list[nn.Parameter]
    states: list[tuple[int, int]]


_copies: WeakKeyDictionary[nn.Module, _Copy] = WeakKeyDictionary()
_lock = threading.Lock()


def in_bfloat16(embed: nn.Module, device: torch.device) -> nn.Module:
    """Return a copy of ``embed`` whose backbones run under autocast, and give float32 features.

    Autocast alone would cast all weights for each image. The copy has them cast once, shares every other
    tensor with ``embed``, and is kept until those weights change, or ``embed`` is on another ``device``.
    """
    with _lock:
        copy = _copies.get(embed)
        if copy is None or (copy.device, copy.states) != (device, _states(copy.originals)):
            copy = _copies[embed] = _copy_of(embed, device)
        return copy.module


def _copy_of(embed: nn.Module, device: torch.device) -> _Copy:
    shared: dict[int, Any] = {id(tensor): tensor for tensor in chain(embed.parameters(), embed.buffers())}
    originals: list[nn.Parameter] = []
    for backbone in backbones_of(embed):
        if backbone.is_custom:  # A user's network need not survive being copied.
            shared[id(backbone.network)] = backbone.network
            continue
        # Not subclasses, which may compute with their weights before they use them.
        layers = (layer for layer in _layers(backbone)[1:] if type(layer) in _CAST_LAYERS)
        originals += chain.from_iterable(layer.parameters() for layer in layers)
    for weight in originals:
        layout = torch.channels_last if weight.ndim == 4 else torch.preserve_format
        shared[id(weight)] = nn.Parameter(weight.detach().to(torch.bfloat16, memory_format=layout), False)
    module = deepcopy(embed, shared)
    for backbone in backbones_of(module):
        for method in ("forward", "field_features"):
            setattr(backbone, method, partial(_autocast, True, getattr(backbone, method)))
        # Colour filters nearly cancel on a grey image, and batch normalisation scales up what is left. In a
        # ResNet-18, rounding the first layer therefore errs ten times as much as rounding all others.
        for first in [] if backbone.is_custom else _layers(backbone)[:1]:
            first.forward = partial(_autocast, False, first.forward)
    return _Copy(module.eval(), device, originals, _states(originals))


def _states(weights: list[nn.Parameter]) -> list[tuple[int, int]]:
    return [(weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in weights]


def _layers(backbone: Backbone) -> list[nn.Module]:
    return [layer for layer in backbone.modules() if isinstance(layer, _CAST_LAYERS)]


def _autocast(
    enabled: bool, method: Callable[..., Tensor], images: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    with torch.autocast(images.device.type, torch.bfloat16, enabled):
        return method(images if enabled else images.float(), *args, **kwargs).float()
