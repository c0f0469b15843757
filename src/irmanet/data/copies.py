"""Near-duplicate detection: finding files that show the same radiograph, even after alterations."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet
from scipy.fft import dctn
from scipy.ndimage import gaussian_filter

from irmanet.core.terminal import progress
from irmanet.data.detail import Alignment, align, candidates
from irmanet.data.records import Signature

_THUMBNAIL, _FREQUENCIES = 48, 32
_BITS = _FREQUENCIES**2
# Of a hash's bits, a JPEG copy changes up to 10% at usual qualities, and another radiograph 30% or more.
_MOST_DIFFERING = round(0.18 * _BITS)
_BANDS, _NEIGHBOURS = 128, 16

# Limits on failed alignments, which similar images would otherwise cause without end.
_FAILURES_OF_AN_IMAGE, _FAILURES_IN_ALL, _MORE_FAILURES_AN_IMAGE = 2, 2000, 0.125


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


class Link(NamedTuple):
    """The positions of two images that are copies of each other.

    Attributes:
        agreement: The share of their DCT coefficients that have the same sign.
        in_place: Whether their pixels or perceptual hashes match without any transform.
    """

    one: int
    other: int
    agreement: float
    in_place: bool


def find_copies(images: Sequence[Signature], known: int = 0) -> Sequence[Link]:
    """Link each image to its copies, directly or through other copies, whatever the images' order.

    Args:
        known: How many of the first images need no links among themselves.
    """
    return _links(tuple(images), known)


def copy_groups(links: Iterable[Link]) -> list[list[int]]:
    """Group linked positions: one sorted list for each radiograph that has several files."""
    groups = DisjointSet()
    for link in links:
        groups.add(link.one)
        groups.add(link.other)
        groups.merge(link.one, link.other)
    return sorted(map(sorted, groups.subsets()))


def alignment(one: Signature, other: Signature) -> Alignment | None:
    """The alignment of two images, or None unless their detail maps show that they are copies."""
    if not (one.detail and other.detail):
        return None
    maps = [one.detail, other.detail]
    found = (align(one.detail, other.detail, candidate.transform) for candidate in candidates(maps))
    return next(filter(None, found), None)


@lru_cache(maxsize=1)  # A launch searches the same data set for leaks, and again for each split.
def _links(images: tuple[Signature, ...], known: int) -> tuple[Link, ...]:
    groups = DisjointSet(range(len(images)))
    links = (*_in_place(images), *_by_altered_hashes(images, known))
    kept = [link for link in links if groups.merge(link.one, link.other)]
    return (*kept, *_by_alignment(images, known, groups))


def _in_place(images: Sequence[Signature]) -> Iterator[Link]:
    first: dict[str, int] = {}
    for at, image in enumerate(images):
        if image.content and first.setdefault(image.content, at) != at:
            yield Link(first[image.content], at, 1.0, in_place=True)
    for one, other, agreement in near_hashes([image.perceptual_hash for image in images]):
        yield Link(one, other, agreement, in_place=True)


def _by_altered_hashes(images: Sequence[Signature], known: int) -> Iterator[Link]:
    """Link copies that are rotated by quarters, mirrored or inverted, for images without a detail map."""
    hashes = {at: image.perceptual_hash for at, image in enumerate(images) if image.perceptual_hash}
    unmapped = [at for at in hashes if not images[at].detail]
    if not unmapped:
        return
    # Every link has a new image at one end, so it is enough to alter the new images if they are fewer.
    altered = min(unmapped, [at for at in hashes if at >= known], key=len)
    rows = [*hashes.items(), *((at, bits) for at in altered for bits in altered_hashes(hashes[at]))]
    for one, other, agreement in near_hashes([bits for _, bits in rows]):
        yield Link(rows[one][0], rows[other][0], agreement, in_place=False)


def _by_alignment(images: Sequence[Signature], known: int, groups: DisjointSet) -> Iterator[Link]:
    """Link copies by aligning their detail maps. Each link merges two of ``groups``."""
    first = {image.detail: at for at, image in reversed(list(enumerate(images))) if image.detail}
    maps = sorted(first, key=lambda detail: (first[detail] >= known, detail))
    if len(maps) < 2:
        return
    failures: Counter[int] = Counter()
    failures_left = _FAILURES_IN_ALL + _MORE_FAILURES_AN_IMAGE * len(maps)
    with progress("comparing similar images", None, unit="pair") as bar:
        for candidate in candidates(maps, known=sum(at < known for at in first.values())):
            pair = maps[candidate.one], maps[candidate.other]
            one, other = first[pair[0]], first[pair[1]]
            if groups.connected(one, other) or min(failures[one], failures[other]) >= _FAILURES_OF_AN_IMAGE:
                continue
            if found := align(*pair, candidate.transform):
                groups.merge(one, other)
                yield Link(one, other, found.agreement, in_place=False)
            else:
                failures.update((one, other))
                if (failures_left := failures_left - 1) <= 0:
                    return
            bar.update()
