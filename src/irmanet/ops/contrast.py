"""Raising local contrast: contrast-limited adaptive histogram equalisation, and a high-pass filter."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from irmanet.ops.numerics import require_grey, true_float32

_LEVELS = 256
_SIGMA, _RADIUS = 4.0, 12  # They define the high-pass filter, and no model stores them.
KNEE = 2**-12  # One grey level of 12 bits.


@true_float32()
def high_pass(images: Tensor, knee: float = KNEE) -> Tensor:
    """Subtract a Gaussian blur of 4 pixels, and raise faint differences far more than strong ones.

    The difference ``d`` becomes ``asinh(d / knee)``, scaled to [0, 1]. Flat areas and even slopes are 0.5.

    Args:
        images: ``(B, 1, H, W)`` in [0, 1], with sides of more than 12 pixels.
        knee: The difference up to which the result is about linear. Beyond it, the result is logarithmic.

    Returns:
        ``(B, 1, H, W)`` in [0, 1].
    """
    import kornia

    require_grey(images)
    margins, inner = (_RADIUS,) * 4, slice(_RADIUS, -_RADIUS)
    # This continues a slope beyond the border, where plain mirroring would make an edge of it.
    padded = 2 * F.pad(images, margins, "replicate") - F.pad(images, margins, "reflect")
    blurred = kornia.filters.gaussian_blur2d(padded, 2 * _RADIUS + 1, (_SIGMA, _SIGMA))[..., inner, inner]
    return (0.5 + ((images - blurred) / knee).asinh() / (2 * math.asinh(1 / knee))).clamp(0, 1)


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
    import kornia

    require_grey(images)
    with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
        return kornia.enhance.equalize_clahe(images.float(), _clip_limit(limit), (tiles, tiles)).to(
            images.dtype
        )


def clahe_of_each(images: Sequence[Tensor], limit: float = 0.01, tiles: int = 8) -> list[Tensor]:
    """``clahe`` of ``(1, H, W)`` uint8 or uint16 of mixed sizes, as one batch of the largest size.

    The histograms have 256 bins either way. uint16 is interpolated within its bin, so low bits are kept.
    """
    dtype, is_deep = images[0].dtype, images[0].dtype == torch.uint16
    device, shapes = images[0].device, torch.tensor([image.shape[-2:] for image in images])
    tile_shapes = -(-shapes // tiles)
    shape = (len(images), *(tiles * tile_shapes.amax(0)).tolist())
    padded = images[0].new_zeros(shape, dtype=torch.int32 if is_deep else dtype)
    for place, image in zip(padded, images, strict=True):
        place[: image.shape[-2], : image.shape[-1]] = image[0]
    lengths, tile_lengths = (sizes.T.to(device)[..., None, None] for sizes in (shapes, tile_shapes))
    rows = _Axis(torch.arange(padded.shape[1], device=device)[:, None], lengths[0], tile_lengths[0])
    columns = _Axis(torch.arange(padded.shape[2], device=device), lengths[1], tile_lengths[1])
    numbers = torch.arange(len(images), device=device)[:, None, None]
    values = padded[numbers, rows.mirrored, columns.mirrored]
    levels = (values // _LEVELS if is_deep else values).long()

    def places(row: Tensor, column: Tensor) -> Tensor:
        """Return each pixel's index in the look-up tables of all tiles, concatenated."""
        return (
            (numbers * tiles + row.clamp(0, tiles - 1)) * tiles + column.clamp(0, tiles - 1)
        ) * _LEVELS + levels

    inside = ((rows.tile < tiles) & (columns.tile < tiles)).float()
    counts = torch.zeros(len(images) * tiles**2 * _LEVELS, device=device)
    counts.index_add_(0, places(rows.tile, columns.tile).flatten(), inside.flatten())
    pixels = rows.tile_length * columns.tile_length
    counts = _clipped(counts.view(len(images), -1, _LEVELS), pixels, limit, whole=not is_deep)
    scale = (torch.iinfo(dtype).max / pixels.double()).float()
    tables = (counts.cumsum(2) * scale).round()

    def mapped(row: Tensor, column: Tensor) -> Tensor:
        at = places(row, column)
        if not is_deep:
            return tables.take(at)
        return tables.take(at) - (counts * scale).take(at) * (1 - (values % _LEVELS + 1) / _LEVELS)

    (above, down), (left, across) = rows.between_tiles, columns.between_tiles
    upper, lower = (
        torch.lerp(mapped(row, left), mapped(row, left + 1), across) for row in (above, above + 1)
    )
    results = zip(torch.lerp(upper, lower, down).round().clamp(min=0).to(dtype), images, strict=True)
    return [result[None, : image.shape[-2], : image.shape[-1]] for result, image in results]


class _Axis(NamedTuple):
    """The rows or the columns of a padded batch, with each image's lengths as ``(B, 1, 1)``."""

    positions: Tensor
    length: Tensor
    tile_length: Tensor

    @property
    def mirrored(self) -> Tensor:
        """The positions, reflected at the image's end to fill the last tiles."""
        return torch.minimum(self.positions, 2 * (self.length - 1) - self.positions).clamp(min=0)

    @property
    def tile(self) -> Tensor:
        return self.positions // self.tile_length

    @property
    def between_tiles(self) -> tuple[Tensor, Tensor]:
        """The tile whose centre comes before each position, and the share of the way to the next."""
        way = (self.positions + 0.5) / self.tile_length - 0.5
        return way.floor().long(), way - way.floor()


def _clipped(counts: Tensor, pixels: Tensor, limit: float, whole: bool) -> Tensor:
    """Clip histograms, and spread what is cut off evenly: with ``whole``, in whole counts as OpenCV does."""
    counts = counts.minimum((_clip_limit(limit) * pixels.double() // _LEVELS).clamp(min=1).float())
    cut, levels = pixels - counts.sum(2, keepdim=True), torch.arange(_LEVELS, device=counts.device)
    if not whole:
        return counts + cut / _LEVELS
    step = _LEVELS // (cut % _LEVELS).clamp(min=1)
    return counts + cut // _LEVELS + ((levels % step == 0) & (levels // step < cut % _LEVELS))


def _clip_limit(limit: float) -> float:
    # kornia and OpenCV count in multiples of a flat histogram's height, so MATLAB's 0.01 is their 3.55.
    return 1.0 + 255 * limit
