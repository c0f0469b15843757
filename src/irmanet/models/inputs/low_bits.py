"""Keeping an input's low bits under mixed precision, whose bfloat16 has only 8 significant bits."""

import torch
from torch import Tensor, nn


def keep_input_in_float32(network: nn.Module) -> None:
    """Make the convolutions that take the image compute in float32, even under autocast."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and layer.in_channels in (1, 3):
            layer.register_forward_hook(_without_autocast)


def _without_autocast(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    # Computing this one layer twice needs no state between hooks, so it can be copied and compiled.
    if output.dtype == inputs[0].dtype:
        return output
    with torch.autocast(output.device.type, enabled=False):
        return layer.forward(*inputs)
