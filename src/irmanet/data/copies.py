"""Near-duplicate detection: finding copies, which are files that show the same radiograph, even altered."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from irmanet.core.terminal import progress
from irmanet.data.detail import Alignment, align
from irmanet.data.hashing import altered_hashes, near_hashes
from irmanet.data.polar import candidates
from irmanet.data.records import Signature

# Limits on failed alignments, which similar images would otherwise cause without end.
_FAILURES_OF_AN_IMAGE, _FAILURES_IN_ALL, _MORE_FAILURES_AN_IMAGE = 2, 2000, 0.125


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
