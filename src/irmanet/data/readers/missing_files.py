"""Telling files that were deleted from files on a disk that is not mounted."""

import os
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path


def is_reachable(path: Path) -> bool:
    """Whether a path exists. ``Path.exists`` raises an error instead where a disk does not answer."""
    return os.access(path, os.F_OK)


def deleted_files(missing: Sequence[Path], images: Iterable[Path], searched: set[Path]) -> set[Path]:
    """Return the ``missing`` files whose disk is evidently there. All paths are absolute.

    The evidence is an image below the nearest folder that still exists, since a mount point is empty
    without its disk. If the file's folder is gone too, that folder may have been the mount point, so the
    file counts as deleted only inside a folder that was ``searched``.

    Args:
        images: Files that were found a moment ago.
    """
    if not missing:
        return set()
    witnesses: dict[Path, Path] = {}
    for image in images:
        for folder in image.parents:
            if witnesses.setdefault(folder, image) is not image:
                break

    @cache
    def is_mounted(folder: Path) -> bool:
        nearest = next((parent for parent in (folder, *folder.parents) if os.path.lexists(parent)), folder)
        if nearest != folder and searched.isdisjoint((nearest, *nearest.parents)):
            return False
        # The disk may have gone since the image was found.
        return nearest in witnesses and is_reachable(witnesses[nearest])

    # A file that has reappeared, or a link whose target is missing, was only unreachable for a while.
    return {path for path in missing if is_mounted(path.parent) and not os.path.lexists(path)}
