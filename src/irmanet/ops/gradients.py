"""Histograms of oriented gradients."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from irmanet.ops.batching import in_parts
from irmanet.ops.levels import require_grey

_EPSILON = 1e-5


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
