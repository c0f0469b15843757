"""An exposed field as another hospital might have taken and processed it."""

import torch
from kornia.geometry import get_rotation_matrix2d, warp_affine
from torch import Tensor
from torch.nn import functional as F

from irmanet import ops

_GAMMA_OCTAVES = 1.1
_MOST_SHARPENING = 1.5
_PAIRS, _NARROW = 0.4, 0.85  # How often a field is shown twice, if it is narrower than this.
_MOST_ZOOM_OUT = 1.6
_ROTATION = 18  # A standard deviation, in degrees.
_MOST_FOG = 0.2


def variants(fields: Tensor, random: torch.Generator) -> Tensor:
    """Random changes to ``(B, 1, S, S)`` bytes that are padded with black.

    They are another contrast curve, a detector's local contrast, both sides on one plate, a wider border,
    a slanted limb and a grey background.
    """

    def between(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(len(fields), 1, 1, 1, generator=random)

    images, side = ops.to_unit(fields) ** 2 ** between(-_GAMMA_OCTAVES, _GAMMA_OCTAVES), fields.shape[-1]
    blurred = F.interpolate(F.adaptive_avg_pool2d(images, max(2, side // 12)), side, mode="bicubic")
    images = (images + between(-_MOST_SHARPENING / 2, _MOST_SHARPENING).relu() * (images - blurred)).clamp(
        0, 1
    )
    paired = (between(0, 1) < _PAIRS).flatten().tolist()
    images = torch.stack([_pair(one) if both else one for one, both in zip(images, paired, strict=True)])
    angles = _ROTATION * torch.randn(len(fields), generator=random)
    scales = (1 / between(1, _MOST_ZOOM_OUT)).view(-1, 1).expand(-1, 2)
    moves = get_rotation_matrix2d(torch.full((len(fields), 2), (side - 1) / 2), angles, scales)
    moves[..., 2] += side * (1 - scales) * (torch.rand(len(fields), 2, generator=random) - 0.5) / 2
    fog = between(0, _MOST_FOG)
    return ops.to_bytes(fog + (1 - fog) * warp_affine(images, moves, (side, side)))


def _pair(image: Tensor) -> Tensor:
    """A narrow field beside its mirror image."""
    side, used = image.shape[-1], image[0].amax(0).nonzero()[:, 0]
    if not len(used) or used[-1] - used[0] > _NARROW * side:
        return image
    field = image[None, ..., used[0] : used[-1] + 1]
    return ops.resize(ops.pad_to_square(torch.cat([field, field.flip(-1)], dim=-1), "constant"), side)[0]
