"""Listing the images to curate, and choosing the scheme that gives their labels."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from irmanet.core.spelling import column_name
from irmanet.core.terminal import log
from irmanet.data.dataset import DataSet
from irmanet.data.folders import FOLDER_COLUMN, users_files, without_masks
from irmanet.data.readers.dicom.files import is_dicom
from irmanet.data.readers.tables import read_table
from irmanet.data.records import Record, by_name, spread
from irmanet.data.sources import FolderSource, TableSource, UserSource
from irmanet.errors import IrmanetError
from irmanet.irma import CODE_COLUMN, Scheme

_FILES_TO_PROBE = 20
_UNDECODED = re.compile("[\ud800-\udfff]")


def labelled_images(
    source: UserSource, scheme: Scheme | None, with_labels: bool
) -> tuple[list[Record], Scheme | None]:
    """Return a data set's records and its scheme: the named scheme, or else an obvious one, or None."""
    if scheme and not with_labels:
        raise IrmanetError("--no-labels contradicts the scheme that is named. Leave one of them out.")
    if isinstance(source, FolderSource) and scheme is None:
        records = source.listed(need_labels=False)
    else:
        records = source.listed()
    if scheme := scheme or (_obvious_scheme(source, records) if with_labels else None):
        DataSet(records).require_learnable_labels(scheme)
    return by_name(records), scheme


def _obvious_scheme(source: UserSource, records: Sequence[Record]) -> Scheme | None:
    if isinstance(source, FolderSource) and _holds_dicom(records):
        return None  # An export's folders are patients or studies.
    filled = {column for record in records for column in record.labels}
    if CODE_COLUMN in filled:
        return Scheme(name="irma")
    if isinstance(source, TableSource) and FOLDER_COLUMN in _columns(source, records[0]):
        filled &= {FOLDER_COLUMN}  # This column holds the labels, even if it is still empty.
    return Scheme(name="column", column=filled.pop()) if len(filled) == 1 else None


def _columns(source: TableSource, record: Record) -> list[str]:
    encoding = source.encoding or record.guessed_encoding
    return read_table(source.file, column_name(source.image), encoding=encoding).columns


def _holds_dicom(records: Sequence[Record]) -> bool:
    for record in spread(records, _FILES_TO_PROBE):
        with suppress(OSError):
            if record.path.is_file() and is_dicom(record.path):
                return True
    return False


def images_below(path: Path, also: Sequence[Path]) -> list[Record]:
    """List the images below ``path`` and in ``also``, each file once, named by ``real_name``."""
    if not path.exists():
        raise IrmanetError(f"There is no {path}.")
    below = without_masks(path, users_files(path)) if path.is_dir() else [path]
    files = {real_name(file): file for file in (*also, *below)}
    for name in [name for name, file in files.items() if _UNDECODED.search(str(file.absolute()))]:
        log(f"{files.pop(name)}: its name is not UTF-8, so no table can name it. Rename it.")
    if not files:
        raise IrmanetError(f"There are no image files in {path}.")
    return [Record(name, str(path), files[name], {}) for name in sorted(files)]


def real_name(file: Path) -> str:
    """Return the same name for all paths to one file. ``Path.resolve`` would raise on a symlink loop."""
    return os.path.realpath(file)
