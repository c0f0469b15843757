"""A timm network without its classifier: from images to embeddings."""

import math
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet import ops
from irmanet.errors import IrmanetError
from irmanet.models.pretrained import cached_weights


class Backbone(nn.Module):
    """Normalises as the pretrained weights expect, and pools feature maps on a coarse grid.

    Args:
        architecture: timm's name for it, without a tag for weights.
        size: The side of the images that the network sees.
        grid: 1 is global pooling; 2 keeps which quarter a feature was seen in, and so left and right.
        centre: The share of each side that is kept outside training.
        taps: The blocks or stages whose maps are pooled, counted from 0. None takes the last map.
        weights: timm's name for pretrained weights to start from. A saved model needs none.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        architecture: str,
        size: int,
        grid: int,
        centre: float = 1.0,
        taps: list[int] | None = None,
        *,
        weights: str | None = None,
    ) -> None:
        super().__init__()
        self.arguments = {
            "architecture": architecture,
            "size": size,
            "grid": grid,
            "centre": centre,
            "taps": taps,
        }
        self.size, self.grid, self.centre, self.taps = size, grid, centre, taps
        # Names such as `hf-hub:...` would make loading a model fetch something.
        if architecture not in timm.list_models():
            raise IrmanetError(f"timm has no network {architecture!r}.")
        self.network = _download(weights, size) if weights else _create(architecture, size, pretrained=False)
        self.width = (_cut_after(self.network, taps) if taps else _last_channels(self.network)) * grid**2
        for name in ("mean", "std"):
            self.register_buffer(
                name, torch.tensor(self.network.pretrained_cfg[name]).expand(3).reshape(3, 1, 1)
            )

    def forward(self, images: Tensor) -> Tensor:
        """From ``(B, 1 or 3, S, S)``, bytes or floats in [0, 1], to ``(B, width)``."""
        images = ops.to_unit(images)
        if not self.training and (cut := round(images.shape[-1] * (1 - self.centre) / 2)):
            images = images[..., cut:-cut, cut:-cut]
        if images.shape[-1] != self.size:
            images = F.interpolate(images, self.size, mode="bilinear")
        normalised = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        if self.taps:
            maps = self.network.forward_intermediates(
                normalised, indices=self.taps, norm=True, stop_early=True, intermediates_only=True
            )
        else:
            maps = list(map(self._as_map, self._last_features(normalised)))
        return torch.cat([F.adaptive_avg_pool2d(one, self.grid).flatten(1) for one in maps], dim=1)

    def _last_features(self, images: Tensor) -> list[Tensor]:
        features = self.network.forward_features(images)
        if isinstance(features, Tensor):
            return [features]
        family = _family(self.network)
        if family == "crossvit":  # Two branches side by side. The other families list their stages.
            return features
        return [features[-1].mT if family == "efficientvim" else features[-1]]

    def _as_map(self, features: Tensor) -> Tensor:
        if features.ndim == 3:
            side = math.isqrt(features.shape[1])  # Class and register tokens come before the patches.
            return features[:, -side * side :].unflatten(1, (side, side)).movedim(-1, 1)
        channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        return features.movedim(-1, 1) if channels_last else features


def _family(network: Any) -> str:
    return network.pretrained_cfg["architecture"].partition("_")[0]


def _last_channels(network: Any) -> int:
    # EfficientViM also counts its hidden states, which have no place in the image.
    return network.feature_info[-1]["num_chs"] if _family(network) == "efficientvim" else network.num_features


def _cut_after(network: Any, taps: list[int]) -> int:
    """Drop what comes after the last tap, and count the taps' channels."""
    depth = len(network.feature_info) if hasattr(network, "forward_intermediates") else 0
    if max(taps) >= depth or len(set(taps)) < len(taps):
        offered = f"0 to {depth - 1}, each once" if depth else "none"
        raise IrmanetError(f"model.taps={taps}: this network offers {offered}. null takes its last map.")
    channels = sum(network.feature_info[tap]["num_chs"] for tap in taps)
    network.prune_intermediate_layers(taps)
    return channels


def native_size(name: str) -> int:
    """The side of the images that a network was pretrained on."""
    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError as error:
        raise IrmanetError(f"model.name={name}: {error}") from error
    if config is None:
        raise IrmanetError(f"model.name={name}: timm has no such network. `timm.list_models()` lists them.")
    return config.input_size[-1]


def _download(name: str, size: int) -> Any:
    try:
        return _create(name, size, pretrained=True)
    except Exception as error:  # The hub's client raises many kinds, depending on how it failed.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise IrmanetError(
            f"The pretrained weights of {name} could not be loaded: {reason}. Run once where "
            "huggingface.co can be reached, or start from random weights with model.pretrained=false."
        ) from error


def _create(name: str, size: int, pretrained: bool) -> Any:
    # Transformers learn a vector for each position, so they must know the size when they are built.
    config = timm.get_pretrained_cfg(name)
    sized: dict[str, Any] = {"img_size": size} if config and config.fixed_input_size else {}
    cached = cached_weights(name) if pretrained else {}
    network: Any = timm.create_model(name, pretrained, pretrained_cfg_overlay=cached, num_classes=0, **sized)
    network.pretrained_cfg.pop("state_dict", None)  # Or a second copy of the weights would stay in memory.
    return network.to(memory_format=torch.channels_last)
