"""Images without a table: a folder for each class, or DICOM files labelled by their headers."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from irmanet.data.records import Record, Side, side_named
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import CODE_COLUMN, InvalidCodeError, parse_code
from irmanet.readers.dicom.labels import header_labels, label_keyword
from irmanet.readers.files_to_read import files_to_read
from irmanet.spelling import folded
from irmanet.terminal import progress

FOLDER_COLUMN = "label"
# With `data.root=.`, irmanet's own results lie among the classes.
_OWN_OUTPUTS = ("mlflow.db", "cache/images-v*", "cache/curation-v*", "run.json", "sweep.json", "metrics.json")


def read_folder(root: Path, columns: Sequence[str] = (), need_labels: bool = True) -> list[Record]:
    """Every image below ``root``.

    Args:
        columns: The labels to read: ``label`` is the class folder's name, and any other a DICOM keyword.
        need_labels: Whether to refuse a folder in which no image has one.
    """
    keywords = {c: label_keyword(c) for c in columns if c not in (FOLDER_COLUMN, CODE_COLUMN)}
    if not root.is_dir():
        raise IrmanetError(f"{root} is not a folder.")
    if not (files := [file.relative_to(root).parts for file in users_files(root)]):
        raise IrmanetError(f"{root} holds no images, and is not an IRMA folder.")
    depth = _wrapping_folders(files)
    sides = _sides(root, files, depth)
    by_folder = len(keywords) < len(columns) or not columns
    records = []
    with progress("listing images", len(files)) as bar:
        for parts in files:
            path, classes = root.joinpath(*parts), parts[depth + bool(sides) : -1]
            # An export's folders are often named after patients, so they are labels only on request.
            labels = {FOLDER_COLUMN: classes[0]} if classes and by_folder else {}
            labels |= header_labels(path, keywords) if keywords else {}
            side = sides.get(parts[depth], "train") if sides else None
            records.append(Record("/".join(parts), str(root), path, labels, side))
            bar.update()
    if need_labels and not any(record.labels for record in records):
        raise IrmanetError(
            f"No file below {root} has a DICOM header with {first_few(list(keywords.values()))}."
            if keywords
            else f"{root} has no folder for each class. For DICOM files, name the header's keyword that "
            "holds the label, as in scheme.column=BodyPartExamined."
        )
    return _with_codes(_spelt_alike(records))


def users_files(root: Path) -> list[Path]:
    """The files to read below a folder, without those in the folders of irmanet's own results."""
    folders = (path for path in root.iterdir() if path.is_dir())
    own = {folder.name for folder in folders if any(any(folder.glob(mark)) for mark in _OWN_OUTPUTS)}
    return [file for file in files_to_read([root]) if file.relative_to(root).parts[0] not in own]


def _wrapping_folders(files: Sequence[tuple[str, ...]]) -> int:
    """How many folders an unpacked archive has put around everything. The last may be a lone class."""
    depth = 0
    while all(len(parts) > depth + 2 and parts[depth] == files[0][depth] for parts in files):
        if side_named(files[0][depth]):
            break
        depth += 1
    return depth


def _sides(root: Path, files: Sequence[tuple[str, ...]], depth: int) -> dict[str, Side]:
    folders = sorted({parts[depth] for parts in files if len(parts) > depth + 1})
    sides = {name: side for name in folders if (side := side_named(name))}
    if len(sides) == len(folders):
        return sides
    if "train" in sides.values():
        raise IrmanetError(
            f"{root} has the folders {first_few(list(sides))}, but also "
            f"{first_few([name for name in folders if name not in sides])}, which is none of train, val and "
            "test. Move it away, or name the folder that holds only the split."
        )
    return {}


def _spelt_alike(records: Sequence[Record]) -> list[Record]:
    """``CHEST`` and ``Chest`` are one class, named as it is most often written."""
    usual: dict[tuple[str, str], str] = {}
    for (column, label), _ in Counter(item for r in records for item in r.labels.items()).most_common():
        usual.setdefault((column, folded(label)), label)
    return [replace(r, labels={c: usual[c, folded(label)] for c, label in r.labels.items()}) for r in records]


def _with_codes(records: list[Record]) -> list[Record]:
    """Class folders may be named by IRMA codes."""
    with suppress(InvalidCodeError):
        return [
            replace(r, labels={**r.labels, CODE_COLUMN: parse_code(r.labels[FOLDER_COLUMN])})
            if FOLDER_COLUMN in r.labels
            else r
            for r in records
        ]
    return records
