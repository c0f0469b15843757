"""Non-local means."""

import math
from itertools import product

import torch
from torch import Tensor

from irmanet.ops.levels import require_grey

_LEAST_CENTRE_WEIGHT = 1e-15
# Smaller weights vanish beside the centre's, and computing with denormal numbers is many times slower.
_LEAST_EXPONENT = -60.0


def nl_means(images: Tensor, strength: float = 0.05, patch_radius: int = 4, search_radius: int = 4) -> Tensor:
    """Replace each pixel by the mean of those nearby whose surroundings look alike.

    Follows Kroon's NLMF: a neighbour weighs ``exp(-d / strength**2)``, where ``d`` is the squared
    difference of the two patches under a Gaussian. The centre weighs as much as its best neighbour.
    Borders are mirrored with the edge pixel repeated.

    Args:
        images: ``(B, 1, H, W)`` in [0, 1].
        strength: Higher values smooth more.
        patch_radius: 4 compares 9x9 patches.
        search_radius: 4 searches a 9x9 window.

    Returns:
        ``(B, 1, H, W)`` in [0, 1].
    """
    require_grey(images)
    height, width = images.shape[-2:]
    margin = patch_radius + search_radius
    padded = _mirror(images.float(), margin)
    taps = _gaussian_taps(patch_radius)

    def window(source: Tensor, top: int, left: int, extra_rows: int = 0, extra_columns: int = 0) -> Tensor:
        return source[..., top : top + height + extra_rows, left : left + width + extra_columns]

    weighted = torch.zeros_like(images, dtype=torch.float32)
    total = torch.zeros_like(weighted)
    centre = torch.full_like(weighted, _LEAST_CENTRE_WEIGHT)
    # A pair of pixels has one weight for both directions, so half of the offsets give all of them.
    for down, right in product(range(search_radius + 1), range(-search_radius, search_radius + 1)):
        if (down, right) <= (0, 0):
            continue
        top, left = search_radius - down, search_radius - max(right, 0)
        extent = (2 * patch_radius + down, 2 * patch_radius + abs(right))
        difference = window(padded, top, left, *extent) - window(padded, top + down, left + right, *extent)
        distance = _smooth(_smooth(difference.square(), taps, -1), taps, -2)
        weights = distance.mul_(-1 / strength**2).clamp_(min=_LEAST_EXPONENT).exp_()
        ahead, behind = window(weights, down, max(right, 0)), window(weights, 0, max(-right, 0))
        for weight, sign in ((ahead, 1), (behind, -1)):
            weighted.addcmul_(weight, window(padded, margin + sign * down, margin + sign * right))
            total += weight
            centre = torch.maximum(centre, weight)
    return ((weighted + centre * images) / (total + centre)).to(images.dtype)


def _gaussian_taps(radius: int) -> list[float]:
    sigma = (2 * radius + 1) / 4
    taps = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-radius, radius + 1)]
    return [tap / sum(taps) for tap in taps]


def _smooth(values: Tensor, taps: list[float], dim: int) -> Tensor:
    # Shifted sums beat a one-channel convolution on the CPU, and keep full precision on a GPU.
    length = values.shape[dim] - len(taps) + 1
    result = values.narrow(dim, 0, length) * taps[0]
    for offset, tap in enumerate(taps[1:], start=1):
        result.add_(values.narrow(dim, offset, length), alpha=tap)
    return result


def _mirror(images: Tensor, margin: int) -> Tensor:
    for dim in (-2, -1):
        length = images.shape[dim]
        places = torch.arange(-margin, length + margin, device=images.device) % (2 * length)
        images = images.index_select(dim, torch.minimum(places, 2 * length - 1 - places))
    return images
