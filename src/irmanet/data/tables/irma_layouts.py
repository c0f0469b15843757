"""Finding IRMA 2009 in a folder, as RWTH, Kaggle and other copies lay it out."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from irmanet.data.readers.tables import image_id, once_each, read_table
from irmanet.data.records import Record, Side, code_in
from irmanet.errors import IrmanetError
from irmanet.irma import CODE_COLUMN

_PARTS: dict[Side, tuple[str, str]] = {
    "train": ("ImageCLEFmed2009_train_codes.02.csv", "ImageCLEFmed2009_train.02"),
    "test": ("ImageCLEFmed2009_test_codes.03.csv", "ImageCLEFmed2009_test.03"),
}
# Deep enough for `2009/Training Data/<folder>/<folder>` below a parent or two; a wrong root fails fast.
_DEPTH = 6
_MAX_FOLDERS = 20_000


def read_irma(root: Path, with_images: bool = True) -> list[Record]:
    """The labelled training and test images below ``root``. Unlabelled images are left alone."""
    if not root.is_dir():
        raise IrmanetError(f"{root} is not a folder. Name the one that holds the IRMA files.")
    listing = list(_walk(root))
    rows = []
    for side, (labels_name, folder_name) in _PARTS.items():
        label_files = [
            folder / name
            for folder, names in listing
            for name in names
            if name.lower() == labels_name.lower()
        ]
        if not label_files:
            raise IrmanetError(f"{root} is not an IRMA folder: there is no {labels_name} in or below it.")
        table = read_table(_only(label_files), "image_id")
        if CODE_COLUMN not in table.columns:
            raise IrmanetError(f"{label_files[0]} has no column '{CODE_COLUMN}'.")
        images = _images(root, listing, folder_name)
        if with_images and not images:
            raise IrmanetError(f"{root} has the labels but no images in a folder {folder_name}.")
        if not (listed := [(side, row, images, root / folder_name) for row in table.rows]):
            raise IrmanetError(f"{label_files[0]} has a header but no rows.")
        rows += listed
    named = once_each((image_id(row["image_id"]), row) for _, row, _, _ in rows)
    return [
        Record(
            id=name,
            place=row.place,
            path=_only(images[name]) if name in images else usual_folder / f"{name}.png",
            labels={**row.cells, CODE_COLUMN: code_in(row)},
            side=side,
        )
        for (name, row), (side, _, images, usual_folder) in zip(named, rows, strict=True)
    ]


def holds_irma(root: Path) -> bool:
    """Whether anything below a folder is named as IRMA's files are."""
    with suppress(IrmanetError):
        names = (name for folder, files in _walk(root) for name in (folder.name, *files))
        return any(name.lower().startswith("imageclefmed2009_t") for name in names)
    return False


def _walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    for count, (name, folders, files) in enumerate(os.walk(root, followlinks=True)):
        if count > _MAX_FOLDERS:
            raise IrmanetError(f"{root} has over {_MAX_FOLDERS:,} subfolders. Name the IRMA folder itself.")
        folder = Path(name)
        deeper = len(folder.relative_to(root).parts) < _DEPTH
        folders[:] = sorted(sub for sub in folders if deeper and not sub.startswith((".", "__MACOSX")))
        yield folder, sorted(files)


def _images(root: Path, listing: list[tuple[Path, list[str]]], folder_name: str) -> dict[str, list[Path]]:
    images = defaultdict(list)
    for folder, names in listing:
        if folder_name.lower() in (part.lower() for part in folder.relative_to(root).parts):
            for name in names:
                if name.lower().endswith(".png"):
                    images[image_id(name[:-4])].append(folder / name)
    return images


def _only(copies: Sequence[Path]) -> Path:
    for other in copies[1:]:
        if not filecmp.cmp(copies[0], other, shallow=False):
            raise IrmanetError(f"{copies[0]} and {other} differ. Name a folder that holds only one of them.")
    return copies[0]
