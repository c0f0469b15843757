"""The image files that a command names, and whether a missing file was deleted or its disk unmounted."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import cast

from irmanet.core.terminal import log
from irmanet.data.readers.dicom.discs import DICOMDIR, radiographs_on_disc
from irmanet.data.readers.dicom.files import is_dicom_without_image
from irmanet.data.readers.images import AnyImage, is_loaded_image
from irmanet.errors import first_few

# Files that lie beside images in an archive and are never images. Any other file is tried, since DICOM files
# have any extension or none, and a file that cannot be read must be reported rather than passed over.
_COMPANION_SUFFIXES = {
    *(".csv", ".tsv", ".xlsx", ".xls", ".txt", ".md", ".jsonl", ".ndjson", ".parquet"),
    *(".json", ".xml", ".yaml", ".yml", ".html", ".pdf", ".safetensors"),
    *(".htm", ".css", ".js", ".exe", ".dll", ".jar", ".bat", ".inf", ".ini", ".ico", ".chm"),  # Viewers.
}
_COMPANION_NAMES = {"thumbs.db", "__macosx"}
# Not worth opening to see whether they are DICOM reports.
_PICTURE_SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".pgm", ".webp", ".gif"}


def files_to_read(paths: Sequence[Path], discs: bool = True) -> Iterator[Path]:
    """Yield each named file, even if it is missing, and the files below each named folder, by name.

    Args:
        discs: Whether only DICOM files count in a folder that has a DICOMDIR.
    """
    walk = _Walk(discs)
    for path in paths:
        yield from walk.below([path]) if path.is_dir() else [path]
    if pictures := [str(file) for file in walk.passed_over if file.suffix.lower() in _PICTURE_SUFFIXES]:
        log(
            f"Beside a DICOMDIR, only DICOM files are read. Passing over {len(pictures)} other pictures: "
            f"{first_few(pictures, limit=3)}."
        )


def each_image(images: "AnyImage | Iterable[AnyImage]") -> Iterator[AnyImage]:
    """Yield each of one or several images, in files or in memory. A folder stands for the files below it."""
    is_one = isinstance(images, str | os.PathLike) or is_loaded_image(images)
    for image in cast("Iterable[AnyImage]", [images] if is_one else images):
        yield from files_to_read([Path(image)]) if isinstance(image, str | os.PathLike) else [image]


class _Walk:
    """Lists folders, each of them once.

    Attributes:
        passed_over: The files on patients' discs that are no radiographs.
    """

    def __init__(self, discs: bool) -> None:
        self._discs = discs
        self._seen: set[object] = set()
        self.passed_over: list[Path] = []

    def below(self, paths: Sequence[Path]) -> Iterator[Path]:
        # A tree may be deeper than Python lets a function recurse, and os.walk recurses before 3.12.
        waiting = list(reversed(paths))
        while waiting:
            path = waiting.pop()
            try:
                contents = _unseen_contents(path, self._seen) if path.is_dir() else None
            except OSError:
                contents = None  # The reader reports it.
            if contents is None:
                yield from [] if _is_companion(path) else [path]
            elif self._discs and (directories := [p for p in contents if p.name.casefold() == DICOMDIR]):
                yield from self._on_disc(directories[0], contents)
            else:
                waiting += reversed(contents)

    def _on_disc(self, directory: Path, contents: Sequence[Path]) -> list[Path]:
        files = list(self.below(contents))
        radiographs = radiographs_on_disc(directory, files)
        self.passed_over += sorted({*files} - {*radiographs})
        return radiographs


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
    if path.name.casefold() == DICOMDIR:
        return True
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
