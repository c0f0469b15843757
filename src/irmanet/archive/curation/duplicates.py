"""Reporting an archive's duplicate images, and choosing the likeliest original among their files."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_gradient_magnitude, maximum_filter, minimum_filter

from irmanet.archive.curation.findings import Finding
from irmanet.data.copies import Link, alignment, copy_groups
from irmanet.data.detail import Alignment, warp
from irmanet.data.records import Record

_SIDE = 192
_MUCH_LARGER = 1.5  # Times as many pixels.
# Smaller differences are within the error of an alignment or of a JPEG.
_LEAST_SLANT, _LEAST_CROP, _LEAST_CLIPPED = 0.012, 0.014, 0.01
_MUCH_CLIPPED = 0.08
_LEAST_INVERSION_GAP, _LEAST_ROTATION_GAP = 0.5, 0.02


@dataclass(frozen=True)
class Version:
    """One of the files that show an image.

    Attributes:
        thumbnail: A JPEG.
        pixels: The file's number of pixels, at its full size.
        inverted: Its inversion score, which is the same for all files in a tiny archive.
        rotated: Its rotation score, likewise.
        mislabelled: Whether its label is likely wrong.
    """

    record: Record
    thumbnail: bytes
    pixels: int
    file_size: int
    inverted: float = 0.0
    rotated: float = 1.0
    mislabelled: bool = False

    @cached_property
    def grey(self) -> np.ndarray:
        return np.asarray(Image.open(io.BytesIO(self.thumbnail)).resize((_SIDE, _SIDE)), np.float32)


def better(one: Version, other: Version) -> Version:
    """Return the likelier original of two copies, or ``one`` in a tie."""
    return other if next(filter(None, _advantages(one, other)), 0) < 0 else one


def differences(copy: Version, original: Version) -> list[str]:
    """Describe in words how a copy differs from the original."""
    found = _aligned(original, copy)
    holds = {
        "the same pixels": copy.record.content == original.record.content,
        "smaller": original.pixels >= _MUCH_LARGER * copy.pixels,
        "rotated": found and (_is_slanted(found) or _is_sideways(found)),
        "mirrored": found and _area(found) < 0,
        "inverted": found and found.inverted,
        "cropped": found and not _is_slanted(found) and abs(_area(found)) > 1 + _LEAST_CROP,
    }
    return [word for word, is_so in holds.items() if is_so]


def _advantages(one: Version, other: Version) -> Iterator[float]:
    """Yield each criterion, most important first: above 0 if it favours ``one``, and 0 in a tie."""
    found = _aligned(one, other)
    if found and _is_slanted(found):  # Before the size, since exports enlarge what they rotate.
        back = np.linalg.inv(np.vstack([found.transform, (0, 0, 1)]))[:2]
        yield _seam(other.grey, back) - _seam(one.grey, found.transform)
    yield _beyond(np.log(one.pixels / other.pixels), np.log(_MUCH_LARGER))
    if not found or found.inverted:
        yield _beyond(other.inverted - one.inverted, _LEAST_INVERSION_GAP)
    if found and found.inverted:
        yield _centre_brightness(one.grey) - _centre_brightness(other.grey)
    if not found or _is_sideways(found):
        yield _beyond(other.rotated - one.rotated, _LEAST_ROTATION_GAP)
    less_clipped = _clipped(other.grey) - _clipped(one.grey)
    yield _beyond(less_clipped, _MUCH_CLIPPED)  # Clipping moves edges, and so looks like a crop.
    if found:
        yield _beyond(abs(_area(found)) - 1, _LEAST_CROP)
    yield _beyond(less_clipped, _LEAST_CLIPPED)
    yield one.pixels - other.pixels
    yield other.mislabelled - one.mislabelled
    if found and _area(found) > 0 and not _is_sideways(found):  # They differ only in their compression.
        yield one.file_size - other.file_size
    yield _beyond(np.log(one.file_size / other.file_size), np.log(_MUCH_LARGER))  # Saved again, with a loss.


def _aligned(one: Version, other: Version) -> Alignment | None:
    same = one.record.content == other.record.content
    return None if same else alignment(one.record.signature, other.record.signature)


def _beyond(difference: float, least: float) -> float:
    return difference if abs(difference) >= least else 0.0


def _area(found: Alignment) -> float:
    """The area that the first image shows, as a multiple of the second's. Negative for a mirror image."""
    return float(np.linalg.det(found.transform[:, :2]))


def _is_slanted(found: Alignment) -> bool:
    """Rotated by an angle that is no multiple of 90 degrees."""
    return bool(abs(found.transform[:, :2]).min(1).mean() > _LEAST_SLANT)


def _is_sideways(found: Alignment) -> bool:
    """Whether one image is on its side or upside down, relative to the other."""
    return bool(found.transform[1, 1] < abs(found.transform[1, 0]))


def _seam(grey: np.ndarray, transform: np.ndarray) -> float:
    """Measure the edge strength along the other image's frame, where a rotation's filled corners begin."""
    inside = warp(np.ones_like(grey), transform) > 0.5
    along_frame = (maximum_filter(inside, 3) & ~minimum_filter(inside, 3))[2:-2, 2:-2]
    return float(gaussian_gradient_magnitude(grey, 0.7)[2:-2, 2:-2][along_frame].sum())


def _centre_brightness(grey: np.ndarray) -> float:
    """Measure how much brighter the centre is than the rim, ignoring white as collimation.

    The value is positive for most radiographs, in which air surrounds the body.
    """
    radius, kept = np.hypot(*np.indices(grey.shape) - (_SIDE - 1) / 2), grey < 235
    return -float(np.cov(grey[kept], radius[kept])[0, 1]) if kept.sum() > 1 else 0.0


def _clipped(grey: np.ndarray) -> float:
    """The share of the pixels at either end of the grey scale, which a narrower window raises."""
    darkest, brightest = np.percentile(grey, [1, 99])
    return float(((grey <= darkest + 3) | (grey >= brightest - 3)).mean())


def with_duplicates(
    findings: Sequence[Finding],
    links: Sequence[Link],
    version: Callable[[int], Version],
    labels: Sequence[str | None],
) -> Iterator[Finding]:
    """Yield the findings, and one for each copy. Deleting every listed file keeps each original.

    A finding about an original therefore gets no row, and goes into the notes of its copies.

    Args:
        version: Describes the file at a position.
    """
    about = defaultdict(list)
    for finding in findings:
        about[finding.record.id].append(finding)
    agreement = {at: link.agreement for link in sorted(links, key=lambda x: x.agreement) for at in link[:2]}
    for group in copy_groups(links):
        versions = {at: version(at) for at in group}
        original = reduce(better, versions.values())
        kept = next(at for at in group if versions[at] is original)
        suspicions = [_note_on_original(finding) for finding in about.pop(original.record.id, ())]
        for at in (at for at in group if at != kept):
            copy, altered = versions[at].record, differences(versions[at], original)
            notes = [", ".join(altered)]
            if altered == ["mirrored"]:
                notes.append("either file may be the original, so check the side")
            if copy.split != original.record.split:
                notes.append(f"crosses the split: {copy.split} and {original.record.split}")
            if len({labels[at], labels[kept]} - {None}) > 1:
                notes.append(f"labels disagree: {labels[at]} and {labels[kept]}")
            note = "; ".join(filter(None, (*notes, *suspicions)))
            yield Finding(
                copy, "duplicate", agreement[at], original.record.id, note, [("original", original.record)]
            )
    for remaining in about.values():
        yield from remaining


def _note_on_original(finding: Finding) -> str:
    if finding.kind == "label":
        return f"the kept file's likelier label is {finding.other or 'none'}"
    return f"the kept file may be {'an outlier' if finding.kind == 'outlier' else finding.kind}"
