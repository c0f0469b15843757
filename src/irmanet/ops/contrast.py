"""Contrast-limited adaptive histogram equalisation."""

import torch
from kornia.enhance import equalize_clahe
from torch import Tensor

from irmanet.ops.levels import require_grey


def clahe(images: Tensor, limit: float = 0.01, tiles: int = 8) -> Tensor:
    """Equalise the histogram of each tile, and blend between tiles.

    Within 5 grey levels of OpenCV's CLAHE where both sides divide by 16.

    Args:
        images: ``(B, 1, H, W)`` in [0, 1].
        limit: The contrast limit in the unit of MATLAB's ``adapthisteq``, from 0 (no change) to 1 (no limit).
        tiles: Number of tiles along each side.

    Returns:
        ``(B, 1, H, W)`` in [0, 1].
    """
    require_grey(images)
    # kornia and OpenCV count in multiples of a flat histogram's height, so MATLAB's 0.01 is their 3.55.
    clip_limit = 1.0 + 255 * limit
    with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
        return equalize_clahe(images.float(), clip_limit, (tiles, tiles)).to(images.dtype)
