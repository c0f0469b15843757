"""Sequence packing: several views go through a DINOv2 in one pass, with the results of separate passes.

Every layer but attention works token by token, so the views' tokens can be concatenated. The weights are then
read from memory once, and not once for each view. The last block computes only the class token.

This is the only module that relies on the insides of timm's ViT blocks: it repeats their forward pass.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from irmanet.models.backbone import Backbone

_NETWORKS = [f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")]


def can_pack(backbone: Backbone) -> bool:
    """Whether this backbone can be packed. Packing works in place, which rules out gradients and export."""
    if backbone.architecture not in _NETWORKS or torch.is_grad_enabled() or torch.compiler.is_exporting():
        return False
    return bool(backbone.taps) and max(backbone.taps or []) < len(backbone.network.blocks) - 1


def packed_features(backbone: Backbone, whole: Sequence[Tensor], field: Tensor, size: int) -> Tensor:
    """Return ``backbone`` of each whole view and ``backbone.field_features`` of the field, concatenated."""
    if len(whole) == 2 and torch.equal(*whole):  # A square radiograph is the same squashed and padded.
        once = packed_features(backbone, whole[:1], field, size)
        return torch.cat([once[:, : backbone.width], once], dim=1)
    network, taps = backbone.network, sorted(backbone.taps or [])
    pictures = [*map(backbone.normalised, whole), backbone.normalised_field(field, size)]
    views = [_tokens(network, picture) for picture in pictures]
    tokens, lengths = torch.cat(views, dim=1), [view.shape[1] for view in views]
    pooled: list[list[Tensor]] = [[] for _ in views]
    *blocks, last = network.blocks
    for number, block in enumerate(blocks):
        tokens = _after(block, tokens, _attended(block, tokens, lengths, queries=None))
        if number in taps:
            for maps, view in zip(pooled, tokens.split(lengths, dim=1), strict=True):
                maps.append(_pooled(network.norm(view[:, 1:]), backbone.grid))
        if number == taps[-1]:  # The whole views go no further.
            tokens, lengths = tokens[:, -lengths[-1] :].contiguous(), lengths[-1:]
    final = network.norm(_after(last, tokens[:, :1].clone(), _attended(last, tokens, lengths, queries=1)))
    return torch.cat(
        [*(features for maps in pooled[:-1] for features in maps), pooled[-1][-1], final[:, 0]], dim=1
    )


def _tokens(network: Any, pictures: Tensor) -> Tensor:
    """The class token and then the patches, each with its position."""
    from timm.layers import resample_abs_pos_embed  # A model without a backbone need not load timm.

    patches = network.patch_embed(pictures)
    positions = resample_abs_pos_embed(network.pos_embed, patches.shape[1:3], network.patch_embed.grid_size)
    return torch.cat([network.cls_token.expand(len(patches), -1, -1), patches.flatten(1, 2)], 1) + positions


def _attended(block: Any, tokens: Tensor, lengths: list[int], queries: int | None) -> Tensor:
    """Attention within each view, for all of its tokens or for the first ``queries``."""
    heads = block.attn.qkv(block.norm1(tokens)).unflatten(2, (3, block.attn.num_heads, -1))
    views = (view.permute(2, 0, 3, 1, 4) for view in heads.split(lengths, dim=1))
    mixed = [F.scaled_dot_product_attention(q[:, :, :queries], k, v).transpose(1, 2) for q, k, v in views]
    return torch.cat(mixed, dim=1).flatten(2)


def _after(block: Any, tokens: Tensor, attended: Tensor) -> Tensor:
    tokens.addcmul_(block.attn.proj(attended), block.ls1.gamma)
    hidden = torch.ops.aten.gelu_(block.mlp.fc1(block.norm2(tokens)))
    return tokens.addcmul_(block.mlp.fc2(hidden), block.ls2.gamma)


def _pooled(patches: Tensor, grid: int) -> Tensor:
    side = math.isqrt(patches.shape[1])
    return F.adaptive_avg_pool2d(patches.unflatten(1, (side, side)).movedim(-1, 1), grid).flatten(1)
