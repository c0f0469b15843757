"""Recognising one radiograph in two files, also when it was compressed, scaled or windowed differently."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image
from scipy.fft import dctn
from scipy.ndimage import gaussian_filter

_THUMBNAIL, _FREQUENCIES = 48, 32
# Of a hash's bits, a JPEG copy changes up to 10% at usual qualities, and another radiograph 30% or more.
_MOST_DIFFERING = round(0.18 * _FREQUENCIES**2)
_BANDS, _NEIGHBOURS = 128, 16
_ALTERATIONS = 8


def perceptual_hash(pixels: np.ndarray) -> bytes | None:
    """1,024 bits that follow a working copy's fine detail. None if it has too little to be told by.

    The usual hashes follow the coarse shape, in which all chests agree, as do all images in one frame.
    Here every local difference counts about the same, however faint or strong it is.
    """
    small = Image.fromarray(pixels).convert("F").resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BICUBIC)
    grey = np.asarray(small, dtype=np.float64)
    spectrum = dctn(np.tanh(grey - gaussian_filter(grey, 1)), norm="ortho")[:_FREQUENCIES, :_FREQUENCIES]
    return np.packbits(spectrum > 0).tobytes() if np.quantile(abs(spectrum), 0.25) > 1e-3 else None


def copy_pairs(hashes: Sequence[bytes | None]) -> Iterator[tuple[int, int]]:
    """Pairs of positions that link each image to its copies, directly or through other copies."""
    first: dict[bytes, int] = {}
    for position, own in enumerate(hashes):
        if own is not None and first.setdefault(own, position) != position:
            yield first[own], position
    if len(first) > 1:
        distinct = sorted(first)  # So that the order of the rows has no say.
        rows = np.frombuffer(b"".join(distinct), np.uint8).reshape(len(distinct), -1)
        yield from ((first[distinct[one]], first[distinct[other]]) for one, other in _near_rows(rows))


def altered_copy_pairs(hashes: Sequence[bytes | None]) -> dict[tuple[int, int], tuple[float, bool]]:
    """Like ``copy_pairs``, but a copy may also be turned or a negative.

    Returns:
        By pair, the share of the bits in which they agree, and whether one had to be altered for that.
    """
    versions = [_altered_hashes(own) if own else [None] * _ALTERATIONS for own in hashes]
    pairs = {}
    for both in copy_pairs([version for own in versions for version in own]):
        one, other = sorted(position // _ALTERATIONS for position in both)
        if one != other and (one, other) not in pairs:
            bits = np.frombuffer(b"".join(filter(None, versions[one])), np.uint8).reshape(_ALTERATIONS, -1)
            differing = np.bitwise_count(bits ^ np.frombuffer(hashes[other] or b"", np.uint8)).sum(1)
            pairs[one, other] = 1 - int(differing.min()) / _FREQUENCIES**2, bool(differing.argmin())
    return pairs


def _altered_hashes(own: bytes) -> Sequence[bytes | None]:
    """Those of the four turns and their negatives. Reversing an axis negates its odd frequencies."""
    turns = [np.unpackbits(np.frombuffer(own, np.uint8)).reshape(_FREQUENCIES, -1).astype(bool)]
    for _ in range(3):
        turns.append(turns[-1].T ^ (np.arange(_FREQUENCIES)[:, None] % 2 == 1))
    return [np.packbits(bits).tobytes() for bits in (*turns, *(~bits for bits in turns))]


def _near_rows(rows: np.ndarray) -> set[tuple[int, int]]:
    """Locality-sensitive hashing: only rows that agree in a whole band of bits are compared."""
    # With about as many values of a band as there are rows, the work grows no faster than the rows do.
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
