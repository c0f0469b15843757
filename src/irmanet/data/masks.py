"""Recognising the segmentation masks that many data sets keep beside their radiographs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from irmanet.data.records import spread
from irmanet.errors import first_few
from irmanet.readers.image_lookup import MASK_WORD, loose_name
from irmanet.readers.images import UnreadableImageError, read_working_copy
from irmanet.terminal import tell

_LETTERS = re.compile(r"[^\W\d_]+")
_LEAST_SHARE = 0.05  # Of the files, for a word that does not sound like a mask to be looked at.
_SAMPLED_FILES = 5
# A mask has nearly all its pixels at a few grey levels, give or take what scaling and JPEG add.
_LEVELS, _LEVEL_WIDTH, _SHARE_AT_LEVELS = 4, 8, 0.95


def without_masks(root: Path, files: Sequence[Path], advice: str = "") -> list[Path]:
    """The files below ``root`` that are no masks. The masks are named to the user.

    The files that share a folder's name or a word in their own name are masks if two of these hold: the word
    sounds like a mask, each file is named after another file, and their pixels look like a mask's.
    """
    masks: set[Path] = set()
    for (word, is_folder), marked in _by_word(root, files).items():
        is_mask_word = bool(MASK_WORD.search(word))
        if len(marked) == len(files) or not (is_mask_word or len(marked) > _LEAST_SHARE * len(files)):
            continue
        images = _namesakes(marked, files, "" if is_folder else word)
        has_images = len(images) > len(marked) / 2
        # A folder such as segmentation_data/ may hold the radiographs too, in a folder below it.
        holds_them = not is_folder or all(file.parent.name.casefold() == word for file in marked)
        if is_mask_word:
            are_masks = (has_images and holds_them) or _look_like_masks(marked)
        else:
            are_masks = has_images and _look_like_masks(marked) and not _look_like_masks(images)
        masks.update(marked if are_masks else ())
    if masks:
        names = [file.relative_to(root).as_posix() for file in files if file in masks]
        tell(f"Leaving out {len(masks)} masks: {first_few(names, limit=3)}.{advice}")
    return [file for file in files if file not in masks]


def _by_word(root: Path, files: Sequence[Path]) -> dict[tuple[str, bool], list[Path]]:
    """The files by each of their folders and each word of their names, with whether it is a folder."""
    marked, depth = defaultdict(list), len(root.parts)
    for file in files:
        for folder in {folder.casefold() for folder in file.parts[depth:-1]}:
            marked[folder, True].append(file)
        for word in set(_LETTERS.findall(file.stem.casefold())):
            marked[word, False].append(file)
    return marked


def _namesakes(marked: Sequence[Path], files: Sequence[Path], word: str) -> list[Path]:
    """For each marked file, another one with the same name but for ``word``, if there is one."""
    skipped = set(marked)
    others = {loose_name(file.name): file for file in files if file not in skipped}
    names = [loose_name(file.name) for file in marked]
    if word:  # As in mask_12, 12_mask and 12_mask_1.
        addition = re.compile(rf"^{re.escape(word)}[\W_]*|(?<=.)[\W_]*{re.escape(word)}([\W_]*\d+)?$")
        names = [loose_name(addition.sub("", name)) for name in names]
    return [others[name] for name in names if name in others]


def _look_like_masks(files: Sequence[Path]) -> bool:
    verdicts = []
    for file in spread(files, _SAMPLED_FILES):
        with suppress(UnreadableImageError):
            counts = np.bincount(read_working_copy(file).ravel() // _LEVEL_WIDTH)
            verdicts.append(np.sort(counts)[-_LEVELS:].sum() >= _SHARE_AT_LEVELS * counts.sum())
    return bool(verdicts) and all(verdicts)
