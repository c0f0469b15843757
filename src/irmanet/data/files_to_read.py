"""The image files that a command line names, one by one or as folder trees."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

# What lies beside images in an archive, and is never one. Any other file is tried, since DICOM files
# have any extension or none, and a file that cannot be read must be reported rather than passed over.
_COMPANION_SUFFIXES = {
    ".csv",
    ".tsv",
    ".xlsx",
    ".xls",
    ".txt",
    ".md",
    ".json",
    ".xml",
    ".yaml",
    ".html",
    ".pdf",
    ".safetensors",
}
_COMPANION_NAMES = {"dicomdir", "thumbs.db", "desktop.ini", "__macosx"}


def files_to_read(paths: Sequence[Path]) -> Iterator[Path]:
    """Named files as they are, missing or not, and the files below named folders in order of their names."""
    seen: set[str] = set()
    return (file for path in paths for file in (_below(path, seen) if path.is_dir() else [path]))


def _below(folder: Path, seen: set[str]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in seen:  # Links may lead in a circle.
        return
    seen.add(real)
    try:
        names = sorted(path.name for path in folder.iterdir())
    except OSError:
        yield folder  # The reader then reports it.
        return
    for name in names:
        path = folder / name
        if name.startswith(".") or name.lower() in _COMPANION_NAMES:
            continue
        if path.is_dir():
            yield from _below(path, seen)
        elif path.suffix.lower() not in _COMPANION_SUFFIXES:
            yield path
