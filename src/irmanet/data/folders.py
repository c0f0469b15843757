"""Images without a table: a folder for each class, or labels from DICOM headers. Masks are left out."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import translate
from pathlib import Path

import numpy as np

from irmanet.core.files import read_json
from irmanet.core.spelling import folded
from irmanet.core.terminal import log, progress
from irmanet.data.patient_clues import are_patients_folders
from irmanet.data.readers.dicom.files import header_labels, label_keyword
from irmanet.data.readers.files import files_to_read
from irmanet.data.readers.image_lookup import MASK_WORD, loose_name
from irmanet.data.readers.images import UnreadableImageError, read_working_copy
from irmanet.data.readers.other_formats import other_format
from irmanet.data.records import Record, SplitName, split_named, spread
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import CODE_COLUMN, InvalidCodeError, parse_code

FOLDER_COLUMN = "label"

_WORD, _NUMBER = re.compile(r"[^\W\d_]{2,}"), re.compile(r"\d+")
_PLAINLY_MASKS = re.compile(r"(?:^|/)masks/[^/]+$|[ _.-]mask(?:[ _.-]*\d+)?\.\w+$")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")
_LEAST_SHARE = 0.01  # Of the files, for a word to be part of the layout and not of one image's name.
_MOST_KINDS, _SAMPLED_FILES = 400, 5
# A mask has nearly all its pixels at a few grey levels, give or take what scaling and JPEG add.
_LEVELS, _LEVEL_WIDTH, _SHARE_AT_LEVELS = 4, 8, 0.95


def read_folder(
    root: Path,
    columns: Sequence[str] = (),
    need_labels: bool = True,
    exclude: Sequence[str] | None = None,
    class_folders: bool = False,
    format2: bool = False,
) -> list[Record]:
    """List every image below ``root``, with its labels.

    Args:
        columns: The labels to read: ``label`` is the class folder's name, any other is a DICOM keyword.
        need_labels: Whether to refuse a folder in which no image has a label.
        exclude: Globs of files to leave out. Masks are left out too, unless this is an empty list.
        class_folders: Whether the folders are classes even if they look like patients.
        format2: Whether to read it as the releases up to format 2 did, for one of their runs. They kept
            masks and a disc's viewer, took patients' folders for classes, and passed over more folders.
    """
    keywords = {c: label_keyword(c) for c in columns if c not in (FOLDER_COLUMN, CODE_COLUMN)}
    if not root.is_dir():
        raise IrmanetError(f"{root} is not a folder.")
    paths = _without_excluded(root, users_files(root, format2), exclude or ())
    if not format2 and (exclude is None or exclude):
        paths = without_masks(root, paths, advice=" To keep them, add 'data.exclude=[]'.")
    if not (files := [path.relative_to(root).parts for path in paths]):
        raise IrmanetError(f"{root} holds no images, and is not an IRMA folder.{_tables_in(root)}")
    depth = _wrapping_folders(files)
    splits = _split_folders(root, files, depth)
    by_folder = len(keywords) < len(columns) or not columns
    records = []
    with progress("listing images", len(files)) as bar:
        for parts in files:
            path, classes = root.joinpath(*parts), parts[depth + bool(splits) : -1]
            # An export's folders are often named after patients, so they are labels only on request.
            labels = {FOLDER_COLUMN: classes[0]} if classes and by_folder else {}
            labels |= header_labels(path, keywords) if keywords else {}
            split = splits.get(parts[depth], "train") if splits else None
            records.append(Record("/".join(parts), str(root), path, labels, split))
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
        raise IrmanetError(_why_no_labels(root, paths, list(keywords.values())))
    return _with_codes(_spelt_alike(records))


def _why_no_labels(root: Path, files: Sequence[Path], keywords: Sequence[str]) -> str:
    sample = [file for file in spread(files, _SAMPLED_FILES) if file.is_file()]
    if sample and all(kinds := list(map(other_format, sample))):
        return f"{root} holds no images that can be read. {sample[0]}: {kinds[0]}."
    if keywords:
        return f"No file below {root} has a DICOM header with {first_few(keywords)}."
    return (
        f"{root} has no folder for each class. For DICOM files, name the header's keyword that holds the "
        f"label, as in scheme.column=BodyPartExamined.{_tables_in(root, files[:1])}"
    )


def _tables_in(root: Path, files: Sequence[Path] = ()) -> str:
    """Point to the tables at the top of a folder or beside these files, as in Hugging Face's data sets."""
    folders = dict.fromkeys([root, root / "data", root / "train", *(file.parent for file in files)])
    tables = [str(p) for folder in folders for p in sorted(folder.glob("*")) if p.suffix in _TABLE_SUFFIXES]
    advice = f" If a table has the labels, name it in place of the folder: {first_few(tables, limit=3)}."
    return advice if tables else ""


def users_files(root: Path, format2: bool = False) -> list[Path]:
    """The files to read below a folder, without irmanet's results, which ``data.root=.`` would include."""
    results = {path.name for path in root.iterdir() if path.is_dir() and _holds_results(path, format2)}
    files = files_to_read([root], discs=not format2)
    return [file for file in files if file.relative_to(root).parts[0] not in results]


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
        log(f"Leaving out {len(found)} files that match {glob!r}.")
        excluded.update(found)
    return [file for file in files if file not in excluded]


def _wrapping_folders(files: Sequence[tuple[str, ...]]) -> int:
    """Count the folders that an unpacked archive has put around everything, sparing a lone class folder."""
    depth = 0
    while all(len(parts) > depth + 2 and parts[depth] == files[0][depth] for parts in files):
        if split_named(files[0][depth]):
            break
        depth += 1
    return depth


def _split_folders(root: Path, files: Sequence[tuple[str, ...]], depth: int) -> dict[str, SplitName]:
    folders = sorted({parts[depth] for parts in files if len(parts) > depth + 1})
    splits = {name: split for name in folders if (split := split_named(name))}
    if len(splits) == len(folders):
        return splits
    if "train" in splits.values():
        raise IrmanetError(
            f"{root} has the folders {first_few(list(splits))}, but also "
            f"{first_few([name for name in folders if name not in splits])}, which is none of train, val and "
            "test. Move it away, or name a folder that holds only the splits' folders."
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


def without_masks(root: Path, files: Sequence[Path], advice: str = "") -> list[Path]:
    """Return the files below ``root`` that are no masks, and name the masks to the user."""
    names = {file: "/".join(file.parts[len(root.parts) :]) for file in files}
    masks = _masks({file: name.casefold() for file, name in names.items()})
    if masks:
        listed = first_few([names[file] for file in files if file in masks], limit=3)
        log(f"Leaving out {len(masks)} masks: {listed}.{advice}")
    return [file for file in files if file not in masks]


def _masks(names: dict[Path, str]) -> set[Path]:
    """Find masks by two of three signs: few grey levels, a word such as "mask", a similarly named image."""
    kinds = _kinds(names)
    suspects = [
        (kind, by_pixels)
        for kind in kinds
        if (by_pixels := all(map(_has_few_grey_levels, spread(kind, _SAMPLED_FILES))))
        or _PLAINLY_MASKS.search(names[kind[0]])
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
    return {MASK_WORD.sub("", name).strip("_- "), *(n.lstrip("0") for n in _NUMBER.findall(name)[:1])}


def _has_few_grey_levels(file: Path) -> bool:
    try:
        counts = np.bincount(read_working_copy(file, reduced=True).ravel() // _LEVEL_WIDTH)
    except UnreadableImageError:
        return False
    return bool(np.sort(counts)[-_LEVELS:].sum() >= _SHARE_AT_LEVELS * counts.sum())
