"""A backbone's network where it is the user's own class."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from irmanet.errors import IrmanetError
from irmanet.slots import Slot, shape_of
from irmanet.targets import TARGET, class_of, specs_in

BACKBONE = Slot("model.backbone", nn.Module)


def own_network(spec: dict[str, Any], size: int, pretrained: bool) -> tuple[nn.Module, torch.Size]:
    """The network, and the shape of its output for one image."""
    for part in specs_in(spec):
        _require_defined_where_named(part)
    # A saved model brings its weights, whatever the mapping says.
    offline = {"pretrained": False} if "pretrained" in spec and not pretrained else {}
    network = BACKBONE.build(spec | offline, pretrained=pretrained)
    with BACKBONE.trying(spec, f"on images of shape (2, 3, {size}, {size})"), torch.no_grad():
        output = network.eval()(torch.zeros(2, 3, size, size))
    if not (isinstance(output, Tensor) and output.ndim in (2, 4) and len(output) == 2 and output.numel()):
        raise BACKBONE.error(
            spec,
            f"returned {shape_of(output)} for 2 images. A backbone returns one tensor: a feature map "
            "(B, C, H, W), or (B, D).",
        )
    if not output.is_floating_point():
        raise BACKBONE.error(spec, f"returned {output.dtype}, and features must be floats.")
    BACKBONE.require_tensors(spec, network)
    return network.train(), output.shape[1:]


def _require_defined_where_named(spec: Mapping[str, Any]) -> None:
    """Or trusting a package would also trust every class that it imports."""
    kind = class_of(spec, object, BACKBONE.key)
    if kind.__module__.partition(".")[0] != spec[TARGET].partition(".")[0]:
        raise IrmanetError(
            f"{BACKBONE.key}: {spec[TARGET]} comes from another package. "
            f"Name it as {kind.__module__}.{kind.__name__}."
        )
