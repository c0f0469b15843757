"""A DCT perceptual hash, which finds copies that were not shifted or cropped."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image
from scipy.fft import dctn
from scipy.ndimage import gaussian_filter

_THUMBNAIL, _FREQUENCIES = 48, 32
_BITS = _FREQUENCIES**2
# Of a hash's bits, a JPEG copy changes up to 10% at usual qualities, and another radiograph 30% or more.
_MOST_DIFFERING = round(0.18 * _BITS)
_BANDS, _NEIGHBOURS = 128, 16


def perceptual_hash(pixels: np.ndarray) -> bytes | None:
    """Hash a working copy's fine detail into 1,024 bits. None if it has too little detail to identify it.

    The usual hashes follow the coarse shape, in which all chests agree, as do all images in one frame.
    Here every local difference counts about the same, however faint or strong it is.
    """
    small = Image.fromarray(pixels).convert("F").resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BICUBIC)
    grey = np.asarray(small, dtype=np.float64)
    spectrum = dctn(np.tanh(grey - gaussian_filter(grey, 1)), norm="ortho")[:_FREQUENCIES, :_FREQUENCIES]
    return np.packbits(spectrum > 0).tobytes() if np.quantile(abs(spectrum), 0.25) > 1e-3 else None


def altered_hashes(original: bytes) -> list[bytes]:
    """The 15 other hashes that an image has when it is rotated by quarters, mirrored or inverted."""
    bits = np.unpackbits(np.frombuffer(original, np.uint8)).reshape(_FREQUENCIES, -1).astype(bool)
    versions = [bits, bits.T]
    odd = np.arange(_FREQUENCIES) % 2 == 1  # Reversing an axis negates its odd frequencies.
    for negated in (odd, odd[:, None], True):
        versions += [version ^ negated for version in versions]
    return [np.packbits(version).tobytes() for version in versions[1:]]


def near_hashes(hashes: Sequence[bytes | None]) -> Iterator[tuple[int, int, float]]:
    """Pairs of positions that link nearly equal hashes, each with the share of the bits that agree."""
    first: dict[bytes, int] = {}
    for position, bits in enumerate(hashes):
        if bits is not None and first.setdefault(bits, position) != position:
            yield first[bits], position, 1.0
    if len(first) > 1:
        distinct = sorted(first)  # So that the result does not depend on the order of the rows.
        rows = np.frombuffer(b"".join(distinct), np.uint8).reshape(len(distinct), -1)
        for one, other in sorted(_near_rows(rows)):
            differing = int(np.bitwise_count(rows[one] ^ rows[other]).sum())
            yield first[distinct[one]], first[distinct[other]], 1 - differing / _BITS


def _near_rows(rows: np.ndarray) -> set[tuple[int, int]]:
    """Locality-sensitive hashing: only rows that agree in a whole band of bits are compared."""
    # With about as many buckets per band as there are rows, the work grows linearly with the rows.
    dropped_bits = 24 - int(np.clip(len(rows).bit_length(), 8, 24))
    rng, words = np.random.default_rng(0), rows.view(np.uint64)
    pairs: set[tuple[int, int]] = set()
    for _ in range(_BANDS):
        keys = rows[:, rng.choice(rows.shape[1], 3, replace=False)] @ (1 << 16, 1 << 8, 1) >> dropped_bits
        order = keys.argsort(kind="stable")
        for gap in range(1, _NEIGHBOURS + 1):
            same = keys[order[gap:]] == keys[order[:-gap]]
            one, other = order[:-gap][same], order[gap:][same]
            near = np.bitwise_count(words[one] ^ words[other]).sum(1) <= _MOST_DIFFERING
            pairs.update(zip(one[near].tolist(), other[near].tolist(), strict=True))
    return pairs
