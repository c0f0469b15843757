"""Non-local means as one Numba kernel, which keeps its rows in the CPU's cache between steps."""

from contextlib import suppress

import numpy as np
from numba import njit

Taps = tuple[np.float32, ...]

_ONE = np.float32(1)
_SQUARINGS = 7
_SHRINK = np.float32(2.0**-_SQUARINGS)
_SERIES = tuple(np.float32(1 / order) for order in range(7, 0, -1))


@njit(inline="always")
def _exp(exponent: np.float32) -> np.float32:
    """Approximate exp on [-60, 0], to a relative 2e-5. Calling the C library's exp would prevent SIMD."""
    small, result = exponent * _SHRINK, _ONE
    for factor in _SERIES:
        result = _ONE + result * (small * factor)
    for _ in range(_SQUARINGS):
        result *= result
    return result


@njit(inline="always")
def _smooth(values: np.ndarray, taps: Taps, stride: int, result: np.ndarray) -> None:
    for x in range(len(result)):
        total = np.float32(0)
        for tap in range(len(taps)):
            total += taps[tap] * values[np.uint64(x + tap * stride)]  # Unsigned, so it cannot wrap around.
        result[x] = total


@njit(nogil=True, fastmath=True, error_model="numpy")
def weigh_neighbours(
    padded: np.ndarray,
    offsets: np.ndarray,
    taps: Taps,
    scale: np.float32,
    least_exponent: np.float32,
    sums: np.ndarray,
    first: int,
    last: int,
) -> None:
    """Write weighted sums, total weights and largest weights of some rows to ``sums``, ``(3, H, W)``."""
    span, stride = len(taps) - 1, padded.shape[1]
    margin, pixels = (stride - sums.shape[2]) // 2, padded.ravel()
    # Rows lie end to end, so that each step is one long loop. What it computes between two rows goes unused.
    squares = np.empty((last - first + 2 * margin) * stride, np.float32)
    across = np.empty_like(squares)
    length, corner = (last - first - 1) * stride + sums.shape[2], (first + margin) * stride + margin
    weighted, total, largest = (
        np.zeros(length, np.float32),
        np.zeros(length, np.float32),
        np.zeros(length, np.float32),
    )
    for down, right in offsets:
        step = down * stride + right
        start = (first + margin - span // 2 - down) * stride + margin - span // 2 - max(right, 0)
        count = length + down * stride + abs(right)
        here, there = pixels[start:], pixels[start + step :]
        for x in range(count + span * stride + span):
            squares[x] = (here[x] - there[x]) * (here[x] - there[x])
        _smooth(squares, taps, 1, across[: count + span * stride])
        weights = squares[:count]
        _smooth(across, taps, stride, weights)
        for x in range(count):
            exponent = weights[x] * scale
            weights[x] = _exp(exponent if exponent > least_exponent else least_exponent)
        to_ahead, ahead = weights[down * stride + max(right, 0) :], pixels[corner + step :]
        to_behind, behind = weights[max(-right, 0) :], pixels[corner - step :]
        for x in range(length):
            one, other = to_ahead[x], to_behind[x]
            weighted[x] += one * ahead[x] + other * behind[x]
            total[x] += one + other
            larger = one if one > other else other
            largest[x] = larger if larger > largest[x] else largest[x]
    for plane, values in enumerate((weighted, total, largest)):
        for y in range(last - first):
            for x in range(sums.shape[2]):
                sums[plane, first + y, x] = values[y * stride + x]


with suppress(RuntimeError):  # Where no folder can be written to, each process compiles for itself.
    weigh_neighbours.enable_caching()
