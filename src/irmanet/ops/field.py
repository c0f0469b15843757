"""Finding the exposed field: the part of a radiograph that is neither collimated nor blank."""

import torch
from torch import Tensor
from torch.nn import functional as F

from irmanet.ops.constants import Constants
from irmanet.ops.geometry import resize
from irmanet.ops.numerics import require_grey


class FieldSearch(Constants):
    """The thresholds of ``exposed_field``. ``FIELD_SEARCH`` explains each."""

    side: int
    rim: float
    taper: float
    window: int
    edge_discount: float
    strong_quantile: float
    detail_start: float
    detail_span: float
    density_window: int
    least_density: float
    strip_quantile: float
    strip_strength: float
    tail: float
    line_gradients: int
    blank: float
    margin: float


FIELD_SEARCH = FieldSearch(
    side=128,  # The search scales every image to this square, so all windows below are in its pixels.
    rim=0.15,  # Strips of unexposed plate lie within this share of each side.
    taper=0.2,  # Detail fades within this share of each side. Corners hold labels and the ends of strips.
    window=5,  # Of the structure tensor, and of a strip's edge.
    edge_discount=0.05,  # The share of the stronger direction's gradient that is taken off the weaker one's.
    strong_quantile=0.97,  # Strengths are measured against this quantile of them.
    detail_start=0.12,  # From this strength a pixel counts as detail,
    detail_span=0.2,  # and with this much more it counts in full.
    density_window=17,  # Specks and thin lines are no anatomy: detail must fill, of this window,
    least_density=0.25,  # this share to count, and twice as much to count in full.
    strip_quantile=0.3,  # A strip's edge is, in all but this share of its length,
    strip_strength=2,  # at least this strong.
    tail=0.04,  # The share of the detail, such as a side marker, that may lie beyond each side of the core.
    line_gradients=4,  # A line's variation is the mean of this many of its steepest gradients.
    blank=0.25,  # A line is blank if it varies less than this share of what the core's lines do.
    margin=0.02,  # The share of the image that is added on each side of the box.
)
# For a model that sees nothing but the field. The default cuts off smooth anatomy, such as a skull's vault.
WIDE_SEARCH = FIELD_SEARCH.model_copy(update={"blank": 0.1, "margin": 0.04})


def exposed_field(images: Tensor, search: FieldSearch = FIELD_SEARCH) -> Tensor:
    """Find the bounding box of the anatomy, without collimation and blank borders.

    The box starts from a core that holds nearly all fine detail, and grows along shafts and soft tissue up to
    the first blank line. Only gradients count, so borders may be bright or dark, and the image inverted.

    Args:
        images: ``(B, 1, H, W)`` in [0, 1].
        search: The thresholds. A saved model passes those that it was trained with.

    Returns:
        ``(B, 4)``: top, bottom, left and right, as shares of the height and the width.
    """
    import kornia

    require_grey(images)
    across, down = kornia.filters.spatial_gradient(resize(images.float(), search.side))[:, 0].unbind(1)
    from_edge = 0.5 - (torch.arange(search.side, device=images.device) / (search.side - 1) - 0.5).abs()
    taper = (from_edge / search.taper).clamp(max=1)
    detail = (_detail(across, down, from_edge < search.rim, search) + 1e-6) * taper * taper[:, None]
    rows, columns = _core(detail.sum(2), search.tail), _core(detail.sum(1), search.tail)
    along_rows = (across.abs() * columns[:, None]).topk(search.line_gradients, dim=2).values.mean(2)
    along_columns = (down.abs() * rows[..., None]).topk(search.line_gradients, dim=1).values.mean(1)
    grown = _grown(rows, along_rows, search.blank), _grown(columns, along_columns, search.blank)
    return torch.cat([_ends(lines, search.margin) for lines in grown], dim=1)


def _detail(across: Tensor, down: Tensor, in_rim: Tensor, search: FieldSearch) -> Tensor:
    """Score from 0 to 1 how much the image varies in two directions, which a straight edge does not."""
    products = torch.stack([across * across, down * down, across * down], dim=1)
    xx, yy, xy = F.avg_pool2d(products, *_sliding(search.window), count_include_pad=False).unbind(1)
    mean, spread = (xx + yy) / 2, torch.hypot((xx - yy) / 2, xy)  # Of the structure tensor's eigenvalues.
    weaker, stronger = (mean - spread).clamp(min=0).sqrt(), (mean + spread).sqrt()
    strength = (weaker - search.edge_discount * stronger).clamp(min=0)
    strong = strength.flatten(1).quantile(search.strong_quantile, dim=1).clamp(min=1e-4)[:, None, None]
    detail = ((strength / strong - search.detail_start) / search.detail_span).clamp(0, 1)
    detail = detail * ~_strips(across, strong, in_rim, search) * ~_strips(down.mT, strong, in_rim, search).mT
    window = _sliding(search.density_window)
    density = F.avg_pool1d(F.avg_pool1d(detail, *window).mT, *window).mT
    return detail * (density / search.least_density - 1).clamp(0, 1)


def _strips(across: Tensor, strong: Tensor, in_rim: Tensor, search: FieldSearch) -> Tensor:
    """``(B, 1, W)``: the columns near the sides in which an edge runs down most of the image."""
    window = _sliding(search.window)
    steepness = F.max_pool1d(across.abs(), *window).quantile(search.strip_quantile, dim=1, keepdim=True)
    return F.max_pool1d(((steepness > search.strip_strength * strong) & in_rim).float(), *window) > 0


def _sliding(window: int) -> tuple[int, int, int]:
    """A pooling's kernel, stride and padding that keep the size."""
    return window, 1, window // 2


def _core(detail: Tensor, tail: float) -> Tensor:
    shares = detail / detail.sum(1, keepdim=True)
    return (shares.cumsum(1) >= tail) & (shares.flip(1).cumsum(1).flip(1) >= tail)


def _grown(core: Tensor, variation: Tensor, blank: float) -> Tensor:
    usual = variation.where(core, torch.nan).nanquantile(0.5, dim=1, keepdim=True)
    filled = core | (variation > blank * usual)
    stretch = (~filled).cumsum(1)  # The same number for all lines between two blank ones.
    return filled & (stretch == stretch.where(core, -1).amax(1, keepdim=True))


def _ends(lines: Tensor, margin: float) -> Tensor:
    before, after = (order.float().argmax(1) / lines.shape[1] - margin for order in (lines, lines.flip(1)))
    return torch.stack([before, 1 - after], dim=1).clamp(0, 1)
