"""The backbone: a timm network or the user's class, without a classifier, from images to embeddings."""

import math
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet import ops
from irmanet.core.plugins.instantiate import TARGET, class_of, specs_in
from irmanet.core.plugins.registry import Registry, shape_of
from irmanet.errors import IrmanetError
from irmanet.models.onednn import fast_linear_layers
from irmanet.models.pretrained import TimmSpec, create_network, read_state_dict, transfer
from irmanet.models.timm_arguments import for_inference

BACKBONE = Registry("model.backbone", nn.Module)

# One of: timm's name without a weights tag; {"timm": that name, "options": its arguments}; or for a user's
# class {"module": its config mapping, "sources": the digests of its code}.
Architecture = str | dict[str, Any]


class Backbone(nn.Module):
    """Normalises as the pretrained weights expect, and pools feature maps on a coarse grid.

    Args:
        size: The side of the images that the network sees.
        grid: 1 is global pooling; 2 keeps which quarter a feature was seen in, and so left and right.
        centre: The share of each side that is kept outside training.
        taps: The blocks or stages whose maps are pooled, counted from 0. None takes the last map.
        overviews: Whether to keep the blocks after the taps, which ``field_features`` needs.
        weights: timm's name for pretrained weights to start from. A saved model needs none.
        init: A file of weights to start from instead.

    Attributes:
        frozen: The names of the parameters that never train: those given to ``freeze``, and those that a
            user's network has frozen itself.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        architecture: Architecture,
        size: int,
        grid: int,
        centre: float = 1.0,
        taps: list[int] | None = None,
        overviews: bool = False,
        *,
        weights: str | None = None,
        init: Path | None = None,
    ) -> None:
        super().__init__()
        pooling = {"grid": grid, "centre": centre, "taps": taps} | ({"overviews": True} if overviews else {})
        self.arguments = {"architecture": architecture, "size": size, **pooling}
        self.architecture = architecture
        self.size, self.grid, self.centre, self.taps = size, grid, centre, taps
        described: dict[str, Any] = {"timm": architecture} if isinstance(architecture, str) else architecture
        self.is_custom, fetch = "module" in described, bool(weights) and not init
        self.network: Any
        mean: tuple[float, ...]
        std: tuple[float, ...]
        if self.is_custom:
            self.network, shape = _custom_network(described["module"], size, fetch)
            mean, std, self.takes_any_size = (0.0,), (1.0,), False
            self.width = shape[0] * (grid**2 if len(shape) > 1 else 1)
        else:
            spec = TimmSpec(described["timm"], described.get("options", {}), size)
            self.network, self._family, mean, std, self.takes_any_size = create_network(
                spec, weights, fetch, any_size=overviews
            )
            self.width = self._channels(taps) * grid**2
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values).expand(3).reshape(3, 1, 1).clone())
        if init:
            self._start_from(init)
        if taps and not overviews:
            self.network.prune_intermediate_layers(taps)
        fixed = [name for name, weight in self.named_parameters() if not weight.requires_grad]
        self.frozen = set(fixed if self.is_custom else ())
        self._frozen_norms: list[str] = []
        self._has_linear_layers = any(isinstance(part, nn.Linear) for part in self.modules())

    @property
    def inference_arguments(self) -> dict[str, Any]:
        """``arguments`` without timm's drop rates, which leave the features as they are."""
        described = self.architecture
        if isinstance(described, str) or self.is_custom:
            return self.arguments
        spec = TimmSpec(described["timm"], for_inference(described["options"]), self.size)
        return self.arguments | {"architecture": timm_architecture(spec)}

    def freeze(self, names: Collection[str], statistics: bool = False) -> None:
        """Freeze these parameters for good and, with ``statistics``, their batch normalisation's too."""
        self.frozen.update(names)
        for name in names:
            self.get_parameter(name).requires_grad_(False)
        owners = sorted({name.rpartition(".")[0] for name in names}) if statistics else []
        self._frozen_norms += [name for name in owners if hasattr(self.get_submodule(name), "running_mean")]
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        """Set the mode, except in frozen batch normalisation, which stays in evaluation."""
        super().train(mode)
        for name in self._frozen_norms:
            self.get_submodule(name).training = False
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set ``requires_grad``, except on the ``frozen`` parameters."""
        super().requires_grad_(requires_grad)
        for name in self.frozen:
            self.get_parameter(name).requires_grad_(False)
        return self

    def _start_from(self, file: Path) -> None:
        stored = read_state_dict(file)
        prefix = transfer(stored, self.network, file)
        if prefix.startswith("embed."):  # One of irmanet's models, which also says how to normalise.
            for name in ("mean", "std"):
                self.get_buffer(name).copy_(stored[prefix.removesuffix("network.") + name])

    def forward(self, images: Tensor) -> Tensor:
        """From ``(B, 1 or 3, S, S)``, bytes or floats in [0, 1], to ``(B, width)``."""
        images = ops.to_unit(images)
        if not self.training and (cut := round(images.shape[-1] * (1 - self.centre) / 2)):
            images = images[..., cut:-cut, cut:-cut]
        return self._pooled_maps(self.normalised(images))

    def field_features(self, images: Tensor, size: int, every_tap: bool = False) -> Tensor:
        """Return the field features: the last tap's pooled map, and then the final embedding.

        These depend least on how an image was acquired. A transformer's final embedding is its class token.
        Without taps, the field features are the pooled last map, as in ``forward``.

        Args:
            size: The side that the network sees, if it is below ``self.size`` and the network takes any size.
            every_tap: Whether the pooled maps of the earlier taps come first.
        """
        normalised = self.normalised_field(images, size)
        if not self.taps:
            return self._pooled_maps(normalised)
        taps = sorted(self.taps) if every_tap else [max(self.taps)]
        with self._fast_linear_layers(normalised):
            last, maps = self.network.forward_intermediates(normalised, indices=taps, norm=True)
        final = self.network.forward_head(last, pre_logits=True)
        return torch.cat([*(pool_on_grid(one, self.grid) for one in maps), final], dim=1)

    @property
    def final_width(self) -> int:
        """The width of the final embedding, with which the field features end."""
        return self.network.head_hidden_size if self.taps else self.width

    @property
    def field_width(self) -> int:
        tapped = self._channels([max(self.taps)]) if self.taps else 0
        return tapped * self.grid**2 + self.final_width

    def normalised_field(self, images: Tensor, size: int) -> Tensor:
        side = min(size, self.size) if self.takes_any_size else self.size
        return self.normalised(ops.resize(ops.to_unit(images), side), side)

    def normalised(self, images: Tensor, size: int | None = None) -> Tensor:
        """Resize images to ``size``, by default ``self.size``, and normalise them for the network."""
        images, size = ops.to_unit(images), size or self.size
        if images.shape[-1] != size:
            images = F.interpolate(images, size, mode="bilinear")
        # A user's network may call `view`, which channels-last tensors refuse.
        layout = torch.contiguous_format if self.is_custom else torch.channels_last
        return (images - self.mean).div_(self.std).contiguous(memory_format=layout)

    def _pooled_maps(self, normalised: Tensor) -> Tensor:
        if self.is_custom:
            maps = [self.network(normalised)]
            if maps[0].ndim == 2:
                return maps[0]
        else:
            with self._fast_linear_layers(normalised):
                maps = self._timm_maps(normalised)
        return torch.cat([pool_on_grid(one, self.grid) for one in maps], dim=1)

    def _fast_linear_layers(self, images: Tensor) -> AbstractContextManager[object]:
        # Looking at every op costs a convolutional network a millisecond or more.
        return fast_linear_layers(images) if self._has_linear_layers else nullcontext()

    def _timm_maps(self, normalised: Tensor) -> list[Tensor]:
        if self.taps:
            return self.network.forward_intermediates(
                normalised, indices=self.taps, norm=True, stop_early=True, intermediates_only=True
            )
        return list(map(self._as_map, self._last_features(normalised)))

    def _last_features(self, images: Tensor) -> list[Tensor]:
        features = self.network.forward_features(images)
        if isinstance(features, Tensor):
            return [features]
        if self._family == "crossvit":  # Two branches side by side. The other families list their stages.
            return features
        return [features[-1].mT if self._family == "efficientvim" else features[-1]]

    def _as_map(self, features: Tensor) -> Tensor:
        if features.ndim == 3:
            side = math.isqrt(features.shape[1])  # Class and register tokens come before the patches.
            return features[:, -side * side :].unflatten(1, (side, side)).movedim(-1, 1)
        channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        return features.movedim(-1, 1) if channels_last else features

    def _channels(self, taps: list[int] | None) -> int:
        """The number of channels in these taps' maps, or in the last map."""
        network = self.network
        if not taps:  # EfficientViM also counts its hidden states, which have no place in the image.
            has_states = self._family == "efficientvim"
            return network.feature_info[-1]["num_chs"] if has_states else network.num_features
        depth = len(network.feature_info) if hasattr(network, "forward_intermediates") else 0
        if max(taps) >= depth or len(set(taps)) < len(taps):
            offered = f"0 to {depth - 1}, each once" if depth else "none"
            raise IrmanetError(f"model.taps={taps}: this network offers {offered}. null takes its last map.")
        return sum(network.feature_info[tap]["num_chs"] for tap in taps)


def timm_architecture(spec: TimmSpec) -> Architecture:
    return {"timm": spec.architecture, "options": spec.options} if spec.options else spec.architecture


def timm_name_of(architecture: Architecture) -> str:
    """Return timm's name for an architecture. A user's class has an empty one."""
    return architecture if isinstance(architecture, str) else architecture.get("timm", "")


def pool_on_grid(maps: Tensor, grid: int) -> Tensor:
    """Adaptive average pooling, from ``(B, C, H, W)`` to ``(B, C * grid**2)``."""
    if maps.is_cpu or not torch.are_deterministic_algorithms_enabled():
        return F.adaptive_avg_pool2d(maps, grid).flatten(1)
    # CUDA has no deterministic backward for that op, so its cells are averaged one axis after the other.
    for dim in (-2, -1):
        length = maps.shape[dim]
        cells = [(cell * length // grid, math.ceil((cell + 1) * length / grid)) for cell in range(grid)]
        maps = torch.stack([maps.narrow(dim, start, end - start).mean(dim) for start, end in cells], dim)
    return maps.flatten(1)


def _custom_network(spec: dict[str, Any], size: int, pretrained: bool) -> tuple[nn.Module, torch.Size]:
    """Instantiate and check a user's network, and return it with the shape of its output for one image."""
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
    """Refuse a class that is re-exported from another package, or trust would extend to every import."""
    kind = class_of(spec, object, BACKBONE.key)
    if kind.__module__.partition(".")[0] != spec[TARGET].partition(".")[0]:
        raise IrmanetError(
            f"{BACKBONE.key}: {spec[TARGET]} comes from another package. "
            f"Name it as {kind.__module__}.{kind.__name__}."
        )
