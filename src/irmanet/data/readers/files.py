"""The image files that a command names, and whether a missing file was deleted or its disk unmounted."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import cast

from irmanet.data.readers.dicom.files import is_dicom_without_image
from irmanet.data.readers.images import AnyImage, is_loaded_image

# Files that lie beside images in an archive and are never images. Any other file is tried, since DICOM files
# have any extension or none, and a file that cannot be read must be reported rather than passed over.
_COMPANION_SUFFIXES = {
    *(".csv", ".tsv", ".xlsx", ".xls", ".txt", ".md"),
    *(".json", ".xml", ".yaml", ".html", ".pdf", ".safetensors"),
}
_COMPANION_NAMES = {"dicomdir", "thumbs.db", "desktop.ini", "__macosx"}
# Not worth opening to see whether they are DICOM reports.
_PICTURE_SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".pgm"}


def files_to_read(paths: Sequence[Path]) -> Iterator[Path]:
    """Yield each named file, even if it is missing, and the files below each named folder, by name."""
    seen: set[object] = set()
    return (file for path in paths for file in (_below(path, seen) if path.is_dir() else [path]))


def each_image(images: "AnyImage | Iterable[AnyImage]") -> Iterator[AnyImage]:
    """Yield each of one or several images, in files or in memory. A folder stands for the files below it."""
    is_one = isinstance(images, str | os.PathLike) or is_loaded_image(images)
    for image in cast("Iterable[AnyImage]", [images] if is_one else images):
        yield from files_to_read([Path(image)]) if isinstance(image, str | os.PathLike) else [image]


def _below(root: Path, seen: set[object]) -> Iterator[Path]:
    # A tree may be deeper than Python lets a function recurse, and os.walk recurses before 3.12.
    waiting = [root]
    while waiting:
        path = waiting.pop()
        try:
            if path.is_dir():
                waiting += reversed(_unseen_contents(path, seen))
                continue
        except OSError:
            pass  # The reader reports it.
        if not _is_companion(path):
            yield path


def _unseen_contents(folder: Path, seen: set[object]) -> list[Path]:
    status = folder.stat()
    # Links may form a cycle. Some network drives give no inode numbers.
    identity = (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(folder)
    if identity in seen:
        return []
    seen.add(identity)
    names = sorted(path.name for path in folder.iterdir())
    return [folder / name for name in names if name[0] != "." and name.lower() not in _COMPANION_NAMES]


def _is_companion(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in _COMPANION_SUFFIXES or (suffix not in _PICTURE_SUFFIXES and is_dicom_without_image(path))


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
