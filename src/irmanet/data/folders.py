"""Images without a table: a folder for each class, or DICOM files labelled by their headers."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import translate
from pathlib import Path

from irmanet.core.files import read_json
from irmanet.core.spelling import folded
from irmanet.core.terminal import progress, tell
from irmanet.data.masks import without_masks
from irmanet.data.patient_folders import are_patients_folders
from irmanet.data.readers.dicom.files import header_labels, label_keyword
from irmanet.data.readers.files_to_read import files_to_read
from irmanet.data.records import Record, Side, side_named
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import CODE_COLUMN, InvalidCodeError, parse_code

FOLDER_COLUMN = "label"


def read_folder(
    root: Path,
    columns: Sequence[str] = (),
    need_labels: bool = True,
    exclude: Sequence[str] | None = None,
    class_folders: bool = False,
    format2: bool = False,
) -> list[Record]:
    """Every image below ``root``.

    Args:
        columns: The labels to read: ``label`` is the class folder's name, any other is a DICOM keyword.
        need_labels: Whether to refuse a folder in which no image has a label.
        exclude: Globs of files to leave out. Masks are left out too, unless this is an empty list.
        class_folders: Whether the folders are classes even if they look like patients.
        format2: Whether to read it as the releases up to format 2 did, for one of their runs. They kept
            masks, took patients' folders for classes, and passed over more folders.
    """
    keywords = {c: label_keyword(c) for c in columns if c not in (FOLDER_COLUMN, CODE_COLUMN)}
    if not root.is_dir():
        raise IrmanetError(f"{root} is not a folder.")
    paths = _without_excluded(root, users_files(root, format2), exclude or ())
    if not format2 and (exclude is None or exclude):
        paths = without_masks(root, paths, advice=" To keep them, add 'data.exclude=[]'.")
    if not (files := [path.relative_to(root).parts for path in paths]):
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
    if not (class_folders or format2) and are_patients_folders(records, FOLDER_COLUMN):
        if need_labels:
            raise IrmanetError(
                f"The folders in {root} look like patients or studies, and not like classes. For DICOM "
                "files, name the header's keyword that holds the label, as in "
                "scheme.column=BodyPartExamined. For other files, list the labels in a table. Only if the "
                "folders are classes, and their names may be stored with the model, add "
                "data.class_folders=true."
            )
        return [replace(record, labels={}) for record in records]
    if need_labels and not any(record.labels for record in records):
        raise IrmanetError(
            f"No file below {root} has a DICOM header with {first_few(list(keywords.values()))}."
            if keywords
            else f"{root} has no folder for each class. For DICOM files, name the header's keyword that "
            "holds the label, as in scheme.column=BodyPartExamined."
        )
    return _with_codes(_spelt_alike(records))


def users_files(root: Path, format2: bool = False) -> list[Path]:
    """The files to read below a folder, without irmanet's results, which ``data.root=.`` would include."""
    results = {path.name for path in root.iterdir() if path.is_dir() and _holds_results(path, format2)}
    return [file for file in files_to_read([root]) if file.relative_to(root).parts[0] not in results]


def _holds_results(folder: Path, format2: bool) -> bool:
    """Whether irmanet wrote a folder. A user's class may hold files of the same names."""
    if any(any(folder.glob(mark)) for mark in ("mlflow.db", "cache/images-v*", "cache/curation-v*")):
        return True
    if format2:
        return any((folder / name).exists() for name in ("run.json", "sweep.json", "metrics.json"))
    # A run, a sweep, a command's --out, or an evaluation or ensemble of format 1.
    return (
        _has_keys(folder / "run.json", "format", "job")
        or _has_keys(folder / "sweep.json", "format", "launcher")
        or _has_keys(folder / ".irmanet", "format")
        or (_has_keys(folder / "metrics.json", "test/images") and (folder / "predictions.csv").exists())
    )


def _has_keys(file: Path, *keys: str) -> bool:
    with suppress(OSError, IrmanetError):
        return isinstance(content := read_json(file), dict) and content.keys() >= {*keys}
    return False


def _without_excluded(root: Path, files: list[Path], globs: Sequence[str]) -> list[Path]:
    """Drop the files that match a glob. A glob may name a file or a folder, at any depth."""
    excluded: set[Path] = set()
    for glob in globs:
        pattern = glob.replace("\\", "/").removeprefix("./").strip("/").casefold()
        matches = re.compile("|".join(translate(f"*/{pattern}{rest}") for rest in ("", "/*"))).match
        found = [file for file in files if matches(f"/{file.relative_to(root).as_posix().casefold()}")]
        tell(f"Leaving out {len(found)} files that match {glob!r}.")
        excluded.update(found)
    return [file for file in files if file not in excluded]


def _wrapping_folders(files: Sequence[tuple[str, ...]]) -> int:
    """Count the folders that an unpacked archive has put around everything, sparing a lone class folder."""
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
    """Merge spellings of a class, such as ``CHEST`` and ``Chest``, into the most frequent spelling."""
    usual: dict[tuple[str, str], str] = {}
    for (column, label), _ in Counter(item for r in records for item in r.labels.items()).most_common():
        usual.setdefault((column, folded(label)), label)
    return [replace(r, labels={c: usual[c, folded(label)] for c, label in r.labels.items()}) for r in records]


def _with_codes(records: list[Record]) -> list[Record]:
    """Add an IRMA code to each record if all class folders are named by IRMA codes."""
    with suppress(InvalidCodeError):
        return [
            replace(r, labels={**r.labels, CODE_COLUMN: parse_code(r.labels[FOLDER_COLUMN])})
            if FOLDER_COLUMN in r.labels
            else r
            for r in records
        ]
    return records
