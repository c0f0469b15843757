"""Finding the exposed field: the part of a radiograph that is neither collimated nor blank."""

import torch
from kornia.filters import spatial_gradient
from torch import Tensor
from torch.nn import functional as F

from irmanet.ops.geometry import resize
from irmanet.ops.levels import require_grey

FIELD_SIDE = 128  # The search scales every image to this square, so all windows below are in its pixels.
_RIM = 0.15  # Strips of unexposed plate lie within this share of each side.
_TAIL = 0.04  # The share of the detail, such as a side marker, that may lie beyond each side of the core.
_BLANK = 0.25  # A line is blank if it varies less than this share of what the core's lines do.
_MARGIN = 0.02


def exposed_field(images: Tensor) -> Tensor:
    """The box around the anatomy, without collimation and blank borders.

    Its core holds nearly all of the fine detail, and grows along shafts and soft tissue up to the first
    blank line. Only gradients count, so borders may be bright or dark, and a negative has the same box.

    Args:
        images: ``(B, 1, H, W)`` in [0, 1].

    Returns:
        ``(B, 4)``: top, bottom, left and right, as shares of the height and the width.
    """
    require_grey(images)
    across, down = spatial_gradient(resize(images.float(), FIELD_SIDE))[:, 0].unbind(1)
    from_edge = 0.5 - (torch.arange(FIELD_SIDE, device=images.device) / (FIELD_SIDE - 1) - 0.5).abs()
    taper = (from_edge / 0.2).clamp(max=1)  # Corners hold labels and the ragged ends of strips.
    detail = (_detail(across, down, from_edge < _RIM) + 1e-6) * taper * taper[:, None]
    rows, columns = _core(detail.sum(2)), _core(detail.sum(1))
    along_rows = (across.abs() * columns[:, None]).topk(4, dim=2).values.mean(2)
    along_columns = (down.abs() * rows[..., None]).topk(4, dim=1).values.mean(1)
    return torch.cat([_ends(_grown(rows, along_rows)), _ends(_grown(columns, along_columns))], dim=1)


def _detail(across: Tensor, down: Tensor, in_rim: Tensor) -> Tensor:
    """From 0 to 1, where the image varies in two directions. A straight edge varies in only one."""
    products = torch.stack([across * across, down * down, across * down], dim=1)
    xx, yy, xy = F.avg_pool2d(products, 5, 1, 2, count_include_pad=False).unbind(1)
    mean, spread = (xx + yy) / 2, torch.hypot((xx - yy) / 2, xy)  # Of the structure tensor's eigenvalues.
    strength = ((mean - spread).clamp(min=0).sqrt() - 0.05 * (mean + spread).sqrt()).clamp(min=0)
    strong = strength.flatten(1).quantile(0.97, dim=1).clamp(min=1e-4)[:, None, None]
    detail = ((strength / strong - 0.12) / 0.2).clamp(0, 1)
    detail = detail * ~_strips(across, strong, in_rim) * ~_strips(down.mT, strong, in_rim).mT
    density = F.avg_pool1d(F.avg_pool1d(detail, 17, 1, 8).mT, 17, 1, 8).mT
    return detail * (4 * density - 1).clamp(0, 1)  # Specks and thin lines are no anatomy.


def _strips(across: Tensor, strong: Tensor, in_rim: Tensor) -> Tensor:
    """``(B, 1, W)``: the columns near the sides in which an edge runs down most of the image."""
    edges = F.max_pool1d(across.abs(), 5, 1, 2).quantile(0.3, dim=1, keepdim=True) > 2 * strong
    return F.max_pool1d((edges & in_rim).float(), 5, 1, 2) > 0


def _core(detail: Tensor) -> Tensor:
    shares = detail / detail.sum(1, keepdim=True)
    return (shares.cumsum(1) >= _TAIL) & (shares.flip(1).cumsum(1).flip(1) >= _TAIL)


def _grown(core: Tensor, variation: Tensor) -> Tensor:
    usual = variation.where(core, torch.nan).nanquantile(0.5, dim=1, keepdim=True)
    filled = core | (variation > _BLANK * usual)
    stretch = (~filled).cumsum(1)  # The same number for all lines between two blank ones.
    return filled & (stretch == stretch.where(core, -1).amax(1, keepdim=True))


def _ends(lines: Tensor) -> Tensor:
    before, after = (own.float().argmax(1) / FIELD_SIDE - _MARGIN for own in (lines, lines.flip(1)))
    return torch.stack([before, 1 - after], dim=1).clamp(0, 1)
