"""Detail maps: small high-pass images, used to align a copy with its original and to compare the two."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.fft import dctn
from scipy.ndimage import gaussian_filter, gaussian_filter1d, minimum_filter, uniform_filter

SIDE = 64
_SHAPE = struct.Struct("<HH")
BYTES = _SHAPE.size + SIDE**2 // 2
_NOISE = 0.6  # In grey levels. Fainter detail is mostly rounding, and is not raised to full contrast.
_LEAST_AREA = 0.15  # The share of a map that must have detail. With less, unrelated maps agree by chance.
_LEAST_OVERLAP = 0.6  # A share of the smaller of two detailed areas, so that a shared marker is no copy.
_BLUR, _WIDER_BLUR = (
    gaussian_filter1d(np.eye(SIDE, dtype=np.float32), sigma, axis=0) for sigma in (0.8, 1.7)
)
_HALVE = (_BLUR @ _BLUR).reshape(-1, 2, SIDE).mean(1)
_COARSE_STEPS, _FINE_STEPS = 6, 2
_SETTLED = 0.003  # A step of a tenth of a pixel.
_FREQUENCY = np.hypot(*np.mgrid[:SIDE, :SIDE]) / SIDE
# Lower frequencies hold anatomy that unrelated images share, and higher ones do not survive resampling.
_BAND = (_FREQUENCY > 0.25) & (_FREQUENCY < 0.8)
_LEAST_AGREEMENT = 0.78
# A small picture in a wide frame has so few pixels in the map that unrelated images agree better.
_SMALL_EXTENT, _LEAST_AGREEMENT_IF_SMALL = 0.65, 0.88
# Rotating a small or blurred image ruins `_BAND`. So coarser detail counts too, if it agrees everywhere
# in a large share of the map, and both images are at least `_LEAST_SIDE` pixels long.
_LEAST_LOCAL_CORRELATION, _LARGE_AREA, _LEAST_SIDE = 0.68, 0.65, 48


class Alignment(NamedTuple):
    """The affine registration of two copies.

    Attributes:
        agreement: The share of their DCT coefficients that have the same sign. Chance gives 0.5.
        transform: ``(2, 3)``, from ``(x, y, 1)`` in the first to ``(x, y)`` in the second, each in [-1, 1].
        inverted: Whether one copy is the other with black and white swapped.
    """

    agreement: float
    transform: np.ndarray
    inverted: bool


def detail_map(pixels: np.ndarray) -> bytes | None:
    """A working copy's shape, and its detail at 64 x 64 pixels of 4 bits. None if most of it is flat.

    Dividing by the local contrast makes the map nearly independent of the window. Runs store these maps,
    so a change here needs a new format of ``seen.json``.
    """
    picture = Image.fromarray(pixels).convert("F")
    grey = np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BICUBIC, reducing_gap=2))
    detail = grey - gaussian_filter(grey, 1.2)
    levels = np.rint(4 * detail / (np.sqrt(gaussian_filter(detail**2, 1.5)) + _NOISE)).clip(-7, 7)
    if _inside_detail(levels).mean() < _LEAST_AREA:
        return None
    nibbles = (levels + 8).astype(np.uint8).ravel()
    return _SHAPE.pack(*pixels.shape) + (nibbles[::2] << 4 | nibbles[1::2]).tobytes()


def unpack(maps: Sequence[bytes]) -> np.ndarray:
    """``(len(maps), SIDE, SIDE)`` float32, which is 0 where an image is flat."""
    packed = np.frombuffer(b"".join(maps), np.uint8).reshape(len(maps), BYTES)[:, _SHAPE.size :]
    return np.stack([packed >> 4, packed & 15], axis=-1).reshape(-1, SIDE, SIDE).astype(np.float32) - 8


def shape_of(packed: bytes) -> tuple[int, int]:
    """The height and the width of the working copy that a map was made of."""
    return _SHAPE.unpack_from(packed)


def align(first: bytes, second: bytes, transform: np.ndarray) -> Alignment | None:
    """Register two detail maps, starting from a transform that may be wrong by a few pixels.

    Returns:
        The alignment, or None unless the registered maps show the same image.
    """
    one, other = unpack([first, second])
    transform = _refine(_HALVE @ one @ _HALVE.T, _HALVE @ other @ _HALVE.T, transform, _COARSE_STEPS)
    transform = _refine(one, other, transform, _FINE_STEPS)
    other = warp(other, transform, Image.Resampling.BICUBIC)
    # Filled corners and what a window has clipped are flat, and the edges of flat areas are not anatomy.
    masks = _inside_detail(one), _inside_detail(other)
    shared = masks[0] & masks[1]
    if shared.mean() < max(_LEAST_AREA, _LEAST_OVERLAP * min(mask.mean() for mask in masks)):
        return None
    inverted = bool((one * other)[shared].sum() < 0)
    one, other = one * shared, other * shared * (-1 if inverted else 1)
    agreement = float((dctn(one)[_BAND] * dctn(other)[_BAND] > 0).mean())
    least = _LEAST_AGREEMENT_IF_SMALL if _extent(shared) < _SMALL_EXTENT else _LEAST_AGREEMENT
    side = min(max(shape_of(first)), max(shape_of(second)))
    if agreement >= least or (
        side >= _LEAST_SIDE
        and shared.mean() >= _LARGE_AREA
        and _local_correlation(one, other, shared) >= _LEAST_LOCAL_CORRELATION
    ):
        return Alignment(agreement, transform, inverted)
    return None


def warp(
    square: np.ndarray, transform: np.ndarray, resample: Image.Resampling = Image.Resampling.BILINEAR
) -> np.ndarray:
    """Sample a square float32 image at the places that ``transform`` gives. It is 0 beyond its edges."""
    linear = transform[:, :2]
    offset = (transform[:, 2] + 1 - linear.sum(1)) * len(square) / 2
    in_pixels = np.column_stack([linear, offset]).ravel().tolist()
    return np.asarray(
        Image.fromarray(square).transform(square.shape, Image.Transform.AFFINE, in_pixels, resample)
    )


def _refine(one: np.ndarray, other: np.ndarray, transform: np.ndarray, steps: int) -> np.ndarray:
    """Lucas-Kanade steps with a free gain, which is negative for an inverted copy."""
    side, target = len(one), one.ravel()
    y, x = (np.indices(one.shape, np.float32).reshape(2, -1) * 2 + 1) / side - 1
    for _ in range(steps):
        warped = warp(other, transform)
        down, across = (slope.ravel() * (side / 2) for slope in np.gradient(warped))
        terms = np.stack([warped.ravel(), across * x, across * y, across, down * x, down * y, down])
        weights = np.linalg.solve(terms @ terms.T + 1e-3 * np.eye(len(terms)), terms @ target)
        if abs(weights[0]) < 1e-3:
            break
        # Central differences underrate the slope of fine detail, so a whole step would overshoot.
        step = (0.8 * weights[1:] / weights[0]).reshape(2, 3)
        transform = transform + transform[:, :2] @ step
        if abs(step).max() < _SETTLED:
            break
    return transform


def _local_correlation(one: np.ndarray, other: np.ndarray, shared: np.ndarray) -> float:
    """The 5th percentile of the correlation of coarser detail in 9 x 9 neighbourhoods."""
    both = np.stack([one, other])
    one, other = _BLUR @ both @ _BLUR.T - _WIDER_BLUR @ both @ _WIDER_BLUR.T
    sums = uniform_filter(np.stack([one * other, one**2, other**2]), (1, 9, 9))[:, shared]
    return float(np.quantile(sums[0] / np.sqrt(abs(sums[1] * sums[2]) + 1e-9), 0.05))


def _extent(mask: np.ndarray) -> float:
    """The larger of the shares of the rows and of the columns that a mask covers, without thin lines."""
    thick = minimum_filter(mask, 5, mode="constant")
    return float(max(thick.any(0).mean(), thick.any(1).mean()))


def _inside_detail(levels: np.ndarray) -> np.ndarray:
    return minimum_filter(uniform_filter(abs(levels), 3) > 0.3, 5, mode="constant")
