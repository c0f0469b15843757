"""Detail maps: small high-pass images by which a copy is found, aligned with its original and compared.

``candidates`` finds likely pairs from the Fourier spectra of rings around each map's centre, and ``align``
confirms a pair. Rotating, mirroring or inverting an image changes the phases of a ring's spectrum, but not
its magnitudes. So the magnitudes find an image's nearest neighbours, and the phases then give the angle.
The radii grow by a constant factor, so that zooming only shifts the spectra from ring to ring.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.fft import dctn, irfft, rfft
from scipy.ndimage import gaussian_filter, gaussian_filter1d, minimum_filter, uniform_filter
from scipy.sparse import csr_array

from irmanet.core.environment import may_load_faiss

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

_RINGS, _RING_FACTOR, _ZOOMS = 16, 1.08, 4
_SAMPLES, _FIRST_HARMONIC, _HARMONICS, _ANGLES = 96, 2, 32, 256
_BITS = _RINGS * _HARMONICS
# A view is 16 consecutive rings, named by its first ring. View 0 has circles in the map, and matches an
# image that was stretched to a square. The other views have circles in the image, one view for each zoom.
_STRETCHED, _UNSTRETCHED = 0, _RINGS
_VIEWS = (_STRETCHED, *range(_UNSTRETCHED, _UNSTRETCHED + _ZOOMS))
_RADII = 0.47 * SIDE * _RING_FACTOR ** -np.concatenate([np.arange(_RINGS), np.arange(_RINGS + _ZOOMS - 1)])
# Allows for a centre that has moved.
_RING_BLUR = gaussian_filter1d(np.eye(SIDE, dtype=np.float32), 1.0, axis=0)
_NEIGHBOURS, _MOST_DIFFERING = 8, round(0.39 * _BITS)
_LEAST_CORRELATION = 0.6
_LIST_SIZE, _LISTS_SEARCHED = 256, 64
_AT_ONCE, _DISTANCES_AT_ONCE = 512, 2**23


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


class Candidate(NamedTuple):
    """Two positions, and the transform between their maps as ``align`` takes it."""

    one: int
    other: int
    transform: np.ndarray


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
    """Unpack maps into ``(len(maps), SIDE, SIDE)`` float32, which is 0 where an image is flat."""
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
    warped = Image.fromarray(square).transform(square.shape, Image.Transform.AFFINE, in_pixels, resample)
    return np.asarray(warped)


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


def candidates(maps: Sequence[bytes], known: int = 0) -> Iterator[Candidate]:
    """Pairs of maps that may be copies, likeliest first. No pair has two of the first ``known`` maps."""
    aspects = np.array([width / height for height, width in map(shape_of, maps)])
    aspects = 1.02 ** np.rint(np.log(aspects) / np.log(1.02))  # Images of one aspect are sampled together.
    spectra, codes = _describe(maps, aspects)
    pairs = _neighbours(codes, known)
    peaks = np.empty((len(pairs), 3), np.float32)
    for start in range(0, len(pairs), _AT_ONCE):
        one, view, other, other_view = _views_of(pairs[start : start + _AT_ONCE])
        rings = _rings(spectra, one, view), _rings(spectra, other, other_view)
        peaks[start : start + _AT_ONCE] = _peaks(*rings)
    del spectra, codes
    for at in _likeliest_first(pairs, peaks[:, 0]):
        yield _candidate(pairs[at], peaks[at], aspects)


def _candidate(pair: np.ndarray, peak: np.ndarray, aspects: np.ndarray) -> Candidate:
    (one, view, other, other_view), (_, angle, mirrored) = map(int, _views_of(pair)), peak
    cos, sin = np.cos(angle), np.sin(angle)
    rotation = np.array([[cos, -sin], [sin, cos]]) * (1, -1 if mirrored else 1)
    linear = _radii(aspects[other])[other_view, :, None] * rotation / _radii(aspects[one])[view]
    return Candidate(one, other, np.column_stack([linear, (0, 0)]))


def _likeliest_first(pairs: np.ndarray, correlations: np.ndarray) -> np.ndarray:
    """The rows worth aligning, best first. Images that resemble all their neighbours are ranked lower."""
    one, _, other, _ = _views_of(pairs)
    ends = np.concatenate([one, other])
    usual = np.bincount(ends, np.tile(correlations, 2)) / np.bincount(ends).clip(min=1)
    order = np.argsort((usual[one] + usual[other]) / 4 - correlations, kind="stable")
    return order[correlations[order] >= _LEAST_CORRELATION]


def _radii(aspect: float) -> np.ndarray:
    """Each ring's half width and half height in the map of an image with this width over height."""
    radii = np.column_stack([_RADII, _RADII])
    radii[_UNSTRETCHED:] *= (min(1, 1 / aspect), min(1, aspect))
    return radii


def _describe(maps: Sequence[bytes], aspects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each map's spectra as int8 ``(rings, harmonics, 2)``, and a binary code for each view of them."""
    spectra = np.empty((len(maps), len(_RADII), _HARMONICS, 2), np.int8)
    codes = np.empty((len(_VIEWS), len(maps), _BITS // 8), np.uint8)
    by_aspect = defaultdict(list)
    for at, aspect in enumerate(aspects.tolist()):
        by_aspect[aspect].append(at)
    for aspect, positions in by_aspect.items():
        for start in range(0, len(positions), _AT_ONCE):
            batch = positions[start : start + _AT_ONCE]
            rings = _sample_rings(_RING_BLUR @ unpack([maps[at] for at in batch]) @ _RING_BLUR.T, aspect)
            spectrum = rfft(rings)[..., _FIRST_HARMONIC : _FIRST_HARMONIC + _HARMONICS]
            roots = np.sqrt(abs(spectrum)) + 1e-6  # So that a few strong edges do not decide alone.
            spectra[batch] = np.rint(5 * spectrum / roots)[..., None].view(np.float32)
            roots /= roots.mean(-1, keepdims=True)
            for view, first in enumerate(_VIEWS):
                part = roots[:, first : first + _RINGS]
                bits = part > uniform_filter(part.mean(1, keepdims=True), (1, 1, 7))
                codes[view, batch] = np.packbits(bits.reshape(len(batch), -1), axis=1)
    return spectra, codes


def _sample_rings(images: np.ndarray, aspect: float) -> np.ndarray:
    """Sample each image along its rings, by linear interpolation, into ``(images, rings, samples)``."""
    angles, radii = np.arange(_SAMPLES) * 2 * np.pi / _SAMPLES, _radii(aspect)
    left, across = np.divmod((SIDE - 1) / 2 + np.outer(radii[:, 0], np.cos(angles)), 1)
    top, down = np.divmod((SIDE - 1) / 2 + np.outer(radii[:, 1], np.sin(angles)), 1)
    corners = (top * SIDE + left).astype(int).reshape(-1, 1) + np.array([0, 1, SIDE, SIDE + 1])
    up, back = 1 - down, 1 - across
    weights = np.stack([up * back, up * across, down * back, down * across], -1)
    sampler = csr_array(
        (weights.ravel().astype(np.float32), corners.ravel(), np.arange(0, corners.size + 1, 4)),
        shape=(len(corners), SIDE**2),
    )
    return (sampler @ images.reshape(len(images), -1).T).T.reshape(len(images), len(radii), _SAMPLES)


def _neighbours(codes: np.ndarray, known: int) -> np.ndarray:
    """Sorted pairs of views that are near neighbours, packed into integers that ``_views_of`` unpacks."""
    count, found = codes.shape[1], [np.empty(0, np.int64)]
    numbers = np.arange(count) * len(_RADII) + np.array(_VIEWS)[:, None]
    # Zoomed views are only queries. Every image queries, so a pair is found whichever image is zoomed.
    for asking, answering in ((slice(known, None), slice(None)), (slice(known), slice(known, None))):
        for views, view in ((slice(1), 0), (slice(1, None), 1)):
            queries, targets = numbers[views, asking].ravel(), numbers[view, answering]
            if len(queries) and len(targets):
                asked = codes[views, asking].reshape(len(queries), -1)
                rows, nearest = _nearest(asked, codes[view, answering])
                low, high = np.sort([queries[rows], targets[nearest]], axis=0)
                found.append((low << 32 | high)[low // len(_RADII) != high // len(_RADII)])
    return np.unique(np.concatenate(found))


def _views_of(pairs: np.ndarray) -> tuple[np.ndarray, ...]:
    """Unpack pairs into the first map's position and view, and the second map's position and view."""
    return (*np.divmod(pairs >> 32, len(_RADII)), *np.divmod(pairs & 0xFFFFFFFF, len(_RADII)))


def _nearest(queries: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Matching rows of ``queries`` and ``codes``, by Hamming distance."""
    search = _search_with_faiss if may_load_faiss() else _search_exactly
    differing, found = map(np.concatenate, zip(*search(queries, codes), strict=True))
    near = (found >= 0) & (differing <= _MOST_DIFFERING)
    return near.nonzero()[0], found[near]


def _search_with_faiss(queries: np.ndarray, codes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the distances and rows of each query's nearest codes, in parts. Many codes get an IVF index."""
    import faiss  # The processes that read images do not need it.

    index: faiss.IndexBinary = faiss.IndexBinaryFlat(_BITS)
    if (lists := len(codes) // _LIST_SIZE) > _LISTS_SEARCHED:
        inverted = faiss.IndexBinaryIVF(index, _BITS, lists)
        inverted.nprobe, inverted.cp.max_points_per_centroid = _LISTS_SEARCHED, 40
        inverted.train(codes)
        index = inverted
    index.add(codes)
    for start in range(0, len(queries), 8 * _AT_ONCE):
        yield index.search(queries[start : start + 8 * _AT_ONCE], _NEIGHBOURS)


def _search_exactly(queries: np.ndarray, codes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Like FAISS's flat index, by a matrix product of the bits. Ties go to the earlier row, as there."""

    def signs(packed: np.ndarray) -> np.ndarray:
        return np.unpackbits(packed, axis=1) - np.float32(0.5)

    known, count, most = signs(codes).T, len(codes), min(_NEIGHBOURS, len(codes))
    at_once = max(1, _DISTANCES_AT_ONCE // count)
    for start in range(0, len(queries), at_once):
        differing = (_BITS / 2 - 2 * signs(queries[start : start + at_once]) @ known).astype(np.int64)
        yield np.divmod(np.partition(differing * count + np.arange(count), most - 1)[:, :most], count)


def _rings(spectra: np.ndarray, positions: np.ndarray, views: np.ndarray) -> np.ndarray:
    """Complex ``(positions, rings, harmonics)``, each of unit length."""
    rings = spectra[positions[:, None], views[:, None] + np.arange(_RINGS)].astype(np.float32)
    lengths = np.sqrt(np.einsum("nrhc,nrhc->n", rings, rings)).clip(min=1)
    return (rings / lengths[:, None, None, None]).view(np.complex64)[..., 0]


def _peaks(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Each pair's peak circular cross-correlation, the peak's angle, and whether it needs mirroring."""
    spectra = np.stack([(one.conj() * other).sum(1), (one * other).sum(1)], axis=1)
    padded = np.pad(spectra, ((0, 0), (0, 0), (_FIRST_HARMONIC, 0)))
    correlations = abs(irfft(padded, _ANGLES)).reshape(len(one), -1) * (_ANGLES / 2)
    mirrored, step = np.divmod(correlations.argmax(1), _ANGLES)
    return np.column_stack([correlations.max(1), step * 2 * np.pi / _ANGLES, mirrored])
