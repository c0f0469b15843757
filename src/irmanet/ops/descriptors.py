"""Image descriptors: Radon projections, histograms of oriented gradients, and dense SIFT (VLFeat's PHOW)."""

import math
import warnings
from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from irmanet.ops.numerics import in_parts, require_grey, true_float32

_EPSILON = 1e-5

_BINS = 4
_ORIENTATIONS = 8
_WINDOW_SIGMA = 1.5  # In bins.
DESCRIPTOR_WIDTH = _BINS * _BINS * _ORIENTATIONS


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


def hog(images: Tensor, orientations: int = 8, cells: int = 8) -> Tensor:
    """Histogram the unsigned gradient directions in each cell of a grid.

    Matches ``skimage.feature.hog`` with one cell a block and L2-Hys normalisation.
    As there, rows and columns that fill no whole cell are left out.

    Args:
        images: ``(B, 1, H, W)``.
        orientations: Number of bins over [0°, 180°).
        cells: Number of cells along each side.

    Returns:
        ``(B, cells, cells, orientations)``.
    """
    require_grey(images)
    height, width = images.shape[-2:]
    if min(height, width) < max(cells, 3):
        raise ValueError(f"{height}x{width} pixels cannot hold {cells}x{cells} cells.")
    return in_parts(partial(_hog, orientations=orientations, cells=cells), images, pixels=2**17)


def _hog(images: Tensor, orientations: int, cells: int) -> Tensor:
    batch, _, height, width = images.shape
    down = F.pad(images[..., 2:, :] - images[..., :-2, :], (0, 0, 1, 1))
    right = F.pad(images[..., 2:] - images[..., :-2], (1, 1))
    # 8-bit images have many gradients exactly on a bin's edge, such as 45°, where float32 picks either bin.
    turns = torch.atan2(down.double(), right.double()) / math.pi
    bins = (turns * orientations).floor().long() % orientations
    cell_height, cell_width = height // cells, width // cells

    def by_cell(values: Tensor) -> Tensor:
        covered = values[..., : cells * cell_height, : cells * cell_width]
        return covered.reshape(batch, cells, cell_height, cells, cell_width).transpose(2, 3).flatten(3)

    histograms = images.new_zeros(batch, cells, cells, orientations)
    histograms = histograms.scatter_add(3, by_cell(bins), by_cell(torch.hypot(down, right)))
    return _normalise(_normalise(histograms / (cell_height * cell_width)).clamp(max=0.2))


def _normalise(histograms: Tensor) -> Tensor:
    return histograms * (histograms.square().sum(-1, keepdim=True) + _EPSILON**2).rsqrt()


@true_float32()
def dense_sift(
    images: Tensor, sizes: Sequence[int] = (4, 6, 8, 10), step: int = 4, contrast: float = 0.005
) -> Tensor:
    """Describe the surroundings of every point of a grid by 4x4 histograms of 8 gradient directions.

    All scales share their centres. Each is blurred with ``sigma = size / 6`` first.

    Args:
        images: ``(B, 1, H, W)`` in [0, 1], with both sides above ``3 * max(sizes)``.
        sizes: The width of one spatial bin at each scale, in pixels.
        step: The distance between centres.
        contrast: Descriptors with a mean gradient below this are zero.

    Returns:
        ``(B, len(sizes), rows, columns, 128)``, ordered by bin row, bin column and direction.
    """
    require_grey(images)
    span = (_BINS - 1) * max(sizes)
    if min(images.shape[-2:]) <= span:
        raise ValueError(
            f"Bins of {max(sizes)} pixels need sides above {span}, got {tuple(images.shape[-2:])}."
        )
    rows, columns = ((side - 1 - span) // step + 1 for side in images.shape[-2:])
    descriptors = images.new_empty(len(images), len(sizes), rows, columns, DESCRIPTOR_WIDTH)
    for scale, size in enumerate(sizes):
        stride = math.gcd(step, size)
        pooled = _pool(_oriented_gradients(images, size / 6), size, (span - (_BINS - 1) * size) // 2, stride)
        extent = (_BINS - 1) * size // stride + 1
        frames = pooled.unfold(1, extent, step // stride).unfold(2, extent, step // stride)
        bins = frames[:, :rows, :columns, :, :: size // stride, :: size // stride].permute(0, 1, 2, 4, 5, 3)
        raw = bins.flatten(3) * _window(size, images)
        visible = raw.sum(-1, keepdim=True) >= contrast * ((_BINS - 1) * size + 1) ** 2
        clipped = F.normalize(raw, dim=-1).clamp_(max=0.2)
        descriptors[:, scale] = clipped * (visible / clipped.norm(dim=-1, keepdim=True).clamp(min=1e-12))
    return descriptors


def _oriented_gradients(images: Tensor, sigma: float) -> Tensor:
    """``(B, 8, H, W)``: each gradient's length, shared between the two directions nearest to it."""
    import kornia

    width = 2 * math.ceil(4 * sigma) + 1
    blurred = kornia.filters.gaussian_blur2d(images, width, (sigma, sigma), border_type="replicate")[:, 0]
    down, right = torch.gradient(blurred, dim=(1, 2))
    direction = torch.atan2(down, right) * (_ORIENTATIONS / (2 * math.pi))
    lower, length = direction.floor(), torch.hypot(down, right)
    upper_share = (direction - lower) * length
    nearest = torch.stack([lower, lower + 1], dim=-1).long() & (_ORIENTATIONS - 1)
    planes = images.new_zeros(*blurred.shape, _ORIENTATIONS)
    return planes.scatter_(-1, nearest, torch.stack([length - upper_share, upper_share], -1)).movedim(-1, 1)


def _pool(planes: Tensor, size: int, first: int, stride: int) -> Tensor:
    """Pool to ``(B, h, w, 8)`` with a triangular kernel that reaches the next bin, from pixel ``first``."""
    offsets = torch.arange(1 - size, size, device=planes.device, dtype=planes.dtype)
    triangle = (1 - offsets.abs() / size).expand(_ORIENTATIONS, 1, 1, -1)
    before, after = size - 1 - first, size - 1
    padded = F.pad(planes, (before, after, before, after), mode="replicate")
    across = F.conv2d(padded, triangle, stride=(1, stride), groups=_ORIENTATIONS)
    return F.conv2d(across, triangle.mT, stride=(stride, 1), groups=_ORIENTATIONS).movedim(1, -1)


def _window(size: int, like: Tensor) -> Tensor:
    """SIFT's Gaussian window, averaged over each bin, as VLFeat's fast mode has it."""
    centres = (torch.arange(_BINS, device=like.device) - (_BINS - 1) / 2) * size
    distances = centres[:, None] + torch.arange(1 - size, size, device=like.device)
    weights = torch.exp(-0.5 * (distances / (_WINDOW_SIGMA * size)) ** 2).mean(1)
    return torch.outer(weights, weights).flatten().repeat_interleave(_ORIENTATIONS).to(like.dtype)
