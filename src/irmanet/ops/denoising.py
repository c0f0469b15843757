"""Non-local means."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import torch
from torch import Tensor

from irmanet.ops.numerics import require_grey

Offsets = list[tuple[int, int]]

_LEAST_CENTRE_WEIGHT = 1e-15
# Smaller weights vanish beside the centre's, and computing with denormal numbers is many times slower.
_LEAST_EXPONENT = -60.0
_STRIP = 32  # Rows whose work fits a core's cache.


def nl_means(images: Tensor, strength: float = 0.05, patch_radius: int = 4, search_radius: int = 4) -> Tensor:
    """Denoise by non-local means: each pixel becomes a mean of nearby pixels with similar patches.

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
    margin = patch_radius + search_radius
    padded = _mirror(images.float(), margin, [side + margin for side in images.shape[-2:]])
    return _denoise(padded, strength, patch_radius, search_radius).to(images.dtype)


def nl_means_of_each(
    images: Sequence[Tensor], strength: float = 0.05, patch_radius: int = 4, search_radius: int = 4
) -> list[Tensor]:
    """``nl_means`` of ``(1, H, W)`` images of mixed sizes, as one batch of the largest height and width."""
    margin = patch_radius + search_radius
    ends = [max(image.shape[dim] for image in images) + margin for dim in (-2, -1)]
    padded = torch.stack([_mirror(image.float(), margin, ends) for image in images])
    results = zip(_denoise(padded, strength, patch_radius, search_radius), images, strict=True)
    return [result[:, : image.shape[-2], : image.shape[-1]].to(image.dtype) for result, image in results]


def _denoise(padded: Tensor, strength: float, patch_radius: int, search_radius: int) -> Tensor:
    margin = patch_radius + search_radius
    images = padded[..., margin : padded.shape[-2] - margin, margin : padded.shape[-1] - margin]
    # A pair of pixels has one weight for both directions, so half of the offsets give all of them.
    window = product(range(search_radius + 1), range(-search_radius, search_radius + 1))
    offsets = [offset for offset in window if offset > (0, 0)]
    sums = padded.new_zeros(len(images), 3, *images.shape[-2:])
    weigh = _weigh_compiled if images.is_cpu and not images.requires_grad else _weigh_tensors
    weighted, total, largest = weigh(padded, offsets, _gaussian_taps(patch_radius), -1 / strength**2, sums)
    centre = largest.clamp(min=_LEAST_CENTRE_WEIGHT)
    return (weighted + centre * images) / (total + centre)


def _weigh_compiled(
    padded: Tensor, offsets: Offsets, taps: list[float], scale: float, sums: Tensor
) -> Sequence[Tensor]:
    from irmanet.ops.denoising_kernel import weigh_neighbours

    pairs = np.array(offsets, dtype=np.int64).reshape(-1, 2)
    constants = tuple(np.float32(tap) for tap in taps), np.float32(scale), np.float32(_LEAST_EXPONENT)
    images, results, height = padded[:, 0].contiguous().numpy(), sums.numpy(), sums.shape[-2]

    def weigh_strip(strip: tuple[int, int]) -> None:
        number, top = strip
        weigh_neighbours(images[number], pairs, *constants, results[number], top, min(top + _STRIP, height))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(weigh_strip, product(range(len(images)), range(0, height, _STRIP))))
    return sums.split(1, dim=1)


def _weigh_tensors(
    padded: Tensor, offsets: Offsets, taps: list[float], scale: float, sums: Tensor
) -> Sequence[Tensor]:
    """Return each pixel's weighted sum of neighbours, its sum of weights, and its largest weight."""
    height, width = sums.shape[-2:]
    margin, span = (padded.shape[-2] - height) // 2, len(taps) - 1
    weighted, total, largest = (part.clone() for part in sums.split(1, dim=1))

    def window(source: Tensor, top: int, left: int, extra_rows: int = 0, extra_columns: int = 0) -> Tensor:
        return source[..., top : top + height + extra_rows, left : left + width + extra_columns]

    for down, right in offsets:
        top, left = margin - span // 2 - down, margin - span // 2 - max(right, 0)
        extent = (span + down, span + abs(right))
        difference = window(padded, top, left, *extent) - window(padded, top + down, left + right, *extent)
        distance = _smooth(_smooth(difference.square(), taps, -1), taps, -2)
        weights = distance.mul_(scale).clamp_(min=_LEAST_EXPONENT).exp_()
        ahead, behind = window(weights, down, max(right, 0)), window(weights, 0, max(-right, 0))
        for weight, sign in ((ahead, 1), (behind, -1)):
            weighted.addcmul_(weight, window(padded, margin + sign * down, margin + sign * right))
            total += weight
            largest = torch.maximum(largest, weight)
    return weighted, total, largest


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


def _mirror(images: Tensor, margin: int, ends: Sequence[int]) -> Tensor:
    """Pad by reflection, to the rows and columns from ``-margin`` up to ``ends``."""
    for dim, end in zip((-2, -1), ends, strict=True):
        length = images.shape[dim]
        places = torch.arange(-margin, end, device=images.device) % (2 * length)
        images = images.index_select(dim, torch.minimum(places, 2 * length - 1 - places))
    return images
