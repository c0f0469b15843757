"""Recognising the segmentation masks that many data sets keep beside their radiographs."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from irmanet.core.terminal import tell
from irmanet.data.readers.image_lookup import MASK_WORD, loose_name
from irmanet.data.readers.images import UnreadableImageError, read_working_copy
from irmanet.data.records import spread
from irmanet.errors import first_few

_WORD, _NUMBER = re.compile(r"[^\W\d_]{2,}"), re.compile(r"\d+")
_PLAINLY_MASKS = re.compile(r"(?:^|/)masks/[^/]+$|[ _.-]mask(?:[ _.-]*\d+)?\.\w+$")
_LEAST_SHARE = 0.01  # Of the files, for a word to be part of the layout and not of one image's name.
_MOST_KINDS, _SAMPLED_FILES = 400, 5
# A mask has nearly all its pixels at a few grey levels, give or take what scaling and JPEG add.
_LEVELS, _LEVEL_WIDTH, _SHARE_AT_LEVELS = 4, 8, 0.95


def without_masks(root: Path, files: Sequence[Path], advice: str = "") -> list[Path]:
    """Return the files below ``root`` that are no masks, and name the masks to the user."""
    names = {file: "/".join(file.parts[len(root.parts) :]) for file in files}
    masks = _masks({file: name.casefold() for file, name in names.items()})
    if masks:
        listed = first_few([names[file] for file in files if file in masks], limit=3)
        tell(f"Leaving out {len(masks)} masks: {listed}.{advice}")
    return [file for file in files if file not in masks]


def _masks(names: dict[Path, str]) -> set[Path]:
    """Find masks by two of three signs: few grey levels, a word such as "mask", a similarly named image."""
    kinds = _kinds(names)
    suspects = [
        (kind, by_pixels)
        for kind in kinds
        if (by_pixels := _look_like_masks(kind)) or _PLAINLY_MASKS.search(names[kind[0]])
    ]
    images = names.keys() - {file for kind, _ in suspects for file in kind}
    image_keys = {key for file in images for key in _keys(file)}
    masks: set[Path] = set()
    for kind, by_pixels in suspects if images else ():
        by_images = sum(not image_keys.isdisjoint(_keys(file)) for file in kind) > len(kind) / 2
        if by_pixels + by_images + bool(MASK_WORD.search(names[kind[0]])) >= 2:
            masks.update(kind)
    return masks


def _kinds(names: dict[Path, str]) -> list[list[Path]]:
    """Group the files whose paths differ only in numbers and rare words."""
    words = {file: _WORD.findall(name) for file, name in names.items()}
    counts = Counter(word for found in words.values() for word in {*found})
    least = max(2, _LEAST_SHARE * len(names))
    usual = {word for word, count in counts.items() if count >= least or MASK_WORD.search(word)}
    kinds = defaultdict(list)
    for file, found in words.items():
        numbers = min(len(_NUMBER.findall(file.name)), 3)
        kinds[numbers, *filter(usual.__contains__, found)].append(file)
    # A lone file may be a blank radiograph, which is for `audit` to find.
    judged = [kind for kind in kinds.values() if len(kind) > 2 or MASK_WORD.search(names[kind[0]])]
    return sorted(judged, key=len, reverse=True)[:_MOST_KINDS] if len(kinds) > 1 else []


def _keys(file: Path) -> set[str]:
    """Keys that pair a mask with its image: the name's first number, and the name without a mask word."""
    name = loose_name(file.name)
    return {
        MASK_WORD.sub("", name).strip("_- "),
        *(number.lstrip("0") for number in _NUMBER.findall(name)[:1]),
    }


def _look_like_masks(files: Sequence[Path]) -> bool:
    return all(map(_has_few_grey_levels, spread(files, _SAMPLED_FILES)))


def _has_few_grey_levels(file: Path) -> bool:
    try:
        counts = np.bincount(read_working_copy(file, reduced=True).ravel() // _LEVEL_WIDTH)
    except UnreadableImageError:
        return False
    return bool(np.sort(counts)[-_LEVELS:].sum() >= _SHARE_AT_LEVELS * counts.sum())
