"""The Radon transform, which kornia lacks."""

import math
import warnings
from functools import lru_cache

import torch
from torch import Tensor

from irmanet.ops.levels import require_grey
from irmanet.ops.numerics import in_parts


def radon(images: Tensor, angles: int = 16) -> Tensor:
    """Project square images along evenly spaced directions in [0°, 180°).

    Matches ``skimage.transform.radon(..., circle=False)``, transposed. Differentiable.

    Args:
        images: ``(B, 1, N, N)``.
        angles: Number of directions.

    Returns:
        ``(B, angles, ceil(N * sqrt(2)))``.
    """
    require_grey(images)
    batch, _, side, width = images.shape
    if side != width or angles < 1:
        raise ValueError(f"Expected square images and at least one angle, got {side}x{width} and {angles}.")
    # Sparse products have no half-precision kernels on the CPU.
    exact = images.to(torch.promote_types(images.dtype, torch.float32))
    projector = _projector(side, angles, exact.device, exact.dtype)
    with torch.autocast(images.device.type, enabled=False):
        sums = in_parts(lambda part: (projector @ part.flatten(1).T.contiguous()).T, exact, pixels=2**21)
    return sums.reshape(batch, angles, projection_length(side)).to(images.dtype)


def projection_length(side: int) -> int:
    """The number of rays that cover a square's diagonal."""
    return math.ceil(side * math.sqrt(2))


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # A matrix first built for inference must still serve a later backward pass.
def _projector(side: int, angles: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Build the Radon transform, which is linear, as a sparse matrix from pixels to rays."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # "Sparse CSR support is in beta"
        views = [_rays(side, math.pi * step / angles) for step in range(angles)]
        matrix = torch.cat(views).coalesce().to_sparse_csr()
        indices = (matrix.crow_indices().int(), matrix.col_indices().int())
        return torch.sparse_csr_tensor(*indices, matrix.values(), matrix.shape, dtype=dtype, device=device)


def _rays(side: int, angle: float) -> Tensor:
    """Return each pixel's weight in each ray of one angle, sampled bilinearly at unit steps."""
    length = projection_length(side)
    steps = torch.arange(length, dtype=torch.float64) - length // 2
    along, across = torch.meshgrid(steps, steps, indexing="ij")
    x = math.cos(angle) * across + math.sin(angle) * along + side // 2
    y = math.cos(angle) * along - math.sin(angle) * across + side // 2
    columns = torch.stack([x.floor(), x.floor() + 1] * 2)
    rows = torch.stack([y.floor()] * 2 + [y.floor() + 1] * 2)
    weights = (1 - (x - columns).abs()) * (1 - (y - rows).abs())
    hits = (weights > 1e-12) & (columns >= 0) & (columns < side) & (rows >= 0) & (rows < side)
    rays = torch.arange(length).expand_as(weights)
    places = torch.stack([rays[hits], (rows * side + columns)[hits].long()])
    return torch.sparse_coo_tensor(places, weights[hits], (length, side * side)).coalesce()
