"""Finding the files or folders that a table's cells name, even if they were written on another machine."""

# os.path is used because making a Path would take longer than all other work on a file here.
# ruff: noqa: PTH112, PTH118, PTH119, PTH120, PTH121

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from irmanet.data.readers.label_studio import as_uploaded, path_in_address, uploaded_name
from irmanet.errors import IrmanetError

MAX_FILES = 2_000_000
IMAGE_SUFFIX = re.compile(
    r"\.(png|jpe?g|jp2|j2k|webp|avif|gif|tiff?|bmp|pgm|dcm|dicom|dic|ima|img)$", re.IGNORECASE
)
# What folders and files of masks are called, as in lung_masks/, ManualMask/ and 12_seg.png.
MASK_WORD = re.compile(
    r"[a-z]*masks?(?![a-z])|(?<![a-z])"
    r"(seg(mentation)?s?|gt(?!\d)|ground[ _-]?truths?|annotations?|labels?(t[rs])?)(?![a-z])",
    re.IGNORECASE,
)
# A DICOM UID or a hash, which no other patient's image has.
UNIQUE_NAME = re.compile(r"\d+(\.\d+){5,}|(?=(-?\d)*-?[a-f])(-?[0-9a-f]){16,}")
_WEB_SUFFIXES = (".webp", ".avif", ".gif")  # Beside another format, such a file is a preview.
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")

Ending = tuple[str, ...]


class AmbiguousNameError(IrmanetError):
    """A cell fits two files equally well."""

    def __init__(self, name: str, one: str, other: str) -> None:
        super().__init__(
            f"{name!r} could be {one} or {other}. Give data.root=DIR with a folder that holds only the "
            "right files, or data.image=COLUMN with a column that has their paths."
        )
        self.name = name


class Found(NamedTuple):
    """The file found for each name.

    Attributes:
        namesakes: For a name without a file, a rejected file of the same name that may be another image.
        studies: The folder of each name that stands for a study.
    """

    files: dict[str, str]
    namesakes: dict[str, str]
    studies: dict[str, str]


def find_images(
    names: Collection[str],
    root: Path,
    other_starts: Sequence[Path] = (),
    format2: bool = False,
    studies: bool = False,
) -> Found:
    """Find the file, or the study's folder, for each name. Names without one are left out.

    Args:
        names: Paths with slashes, or ids.
        root: Where relative paths start, and below which other names are looked up.
        other_starts: Other folders to resolve relative paths from, if no path is found from ``root``.
        format2: Whether to take masks and namesakes too, as the releases up to format 2 did.
        studies: Whether a name without an image's suffix may stand for a folder.
    """
    if format2:
        return Found(*_find(names, root, other_starts, format2), {})
    paths = {name: path_in_address(name) or name for name in names}
    try:
        at_paths = _files_or_studies(dict.fromkeys(paths.values()), root, other_starts, studies)
    except AmbiguousNameError as error:
        error.name = next(name for name in names if paths[name] == error.name)
        raise
    files, namesakes, folders = (
        {n: part[path] for n, path in paths.items() if path in part} for part in at_paths
    )
    files |= _uploads([name for name in names if name not in files], root)
    return Found(files, {name: file for name, file in namesakes.items() if name not in files}, folders)


def _files_or_studies(names: Collection[str], root: Path, starts: Sequence[Path], studies: bool) -> Found:
    bare = [name for name in names if studies and not IMAGE_SUFFIX.search(name)]
    try:
        files, namesakes = _find(names, root, starts)
        folders = _studies(bare, files, root, starts)
    except AmbiguousNameError:  # Study 1 also fits the 1.png of every study.
        if not (folders := _studies(bare, {}, root, starts)):
            raise
    if folders:
        files, namesakes = _find([name for name in names if IMAGE_SUFFIX.search(name)], root, starts)
    return Found(files, namesakes, folders)


def _find(
    names: Collection[str], root: Path, starts: Sequence[Path], format2: bool = False, folders: bool = False
) -> tuple[dict[str, str], dict[str, str]]:
    """The file, or the folder, for each name, and the rejected namesakes."""
    found = _found_at(names, root, folders)
    starts = [] if found else list(dict.fromkeys(starts))
    # A bare file name is ambiguous, so it is searched for inside the root before it is tried outside.
    found = found or _from_elsewhere([name for name in names if "/" in name], starts, folders)
    looked_up = _looked_up(names, found, root, format2, folders) if len(found) < len(names) else {}
    if not found and not looked_up:
        return _from_elsewhere(names, starts, folders), {}
    namesakes = {} if format2 else _namesakes(looked_up, found, root)
    return found | {name: looked_up[name] for name in looked_up if name not in namesakes}, namesakes


def _studies(
    names: Collection[str], files: dict[str, str], root: Path, starts: Sequence[Path]
) -> dict[str, str]:
    """The folder for each name, unless the names stand for the ``files`` that were found for them."""
    lasts = {name: last for name in names if (last := loose_parts(name)[-1]) not in ("", ".", "..")}
    files = {name: files[name] for name in lasts if name in files}
    if len(_found_at(files, root, folders=False)) == len(lasts):
        return {}
    # Study 3 also fits 2/3.png, if the images are numbered throughout.
    numbers, above = {*lasts.values()}, cache(lambda home: _folders(os.path.relpath(home, root)))
    in_other_studies = any(
        folder in numbers and folder != lasts[name]
        for name, file in files.items()
        for folder in map(loose_name, above(os.path.dirname(file)))
    )
    if len(files) == len(lasts) and not in_other_studies:
        return {}
    folders = _find(lasts, root, starts, folders=True)[0]
    # A few short ids fit folders by chance, such as those of the classes 0 and 1.
    are_meant = len(folders) > len(lasts) / 2 or all("/" in n or UNIQUE_NAME.search(n) for n in folders)
    return folders if are_meant and (in_other_studies or len(folders) > len(files)) else {}


def _uploads(names: Collection[str], root: Path) -> dict[str, str]:
    """The original file for each name that is Label Studio's address of an upload."""
    uploads = {name: original for name in names if (original := uploaded_name(name))}
    found: dict[str, str] = {}
    on_disk = defaultdict(list)
    for folder, files in _walk(root) if uploads else ():
        for file in files:
            on_disk[loose_name(as_uploaded(_caseless(file)))].append(os.path.join(folder, file))
    for name, original in uploads.items():
        if files := [f for f in on_disk[loose_name(original)] if not is_among_masks(f, original, root)]:
            found[name] = _best_match(name, files, original)[1]
    return found


def names_below(root: Path) -> set[str]:
    """The ``loose_name`` of every file and folder."""
    return {loose_name(name) for folder, names in _walk(root) for name in (os.path.basename(folder), *names)}


def loose_name(name: str) -> str:
    """Normalise a file name, so that ``0042.DCM``, ``42.png`` and ``42.0`` are equal. Other dots are kept."""
    stem = _caseless(name)
    while IMAGE_SUFFIX.search(stem):  # Converters leave names such as 42.dcm.png.
        stem = stem.rpartition(".")[0]
    number = re.fullmatch(r"0*(\d+)(\.0)?", stem)
    return number[1] if number else stem


def _found_at(names: Iterable[str], start: Path, folders: bool) -> dict[str, str]:
    paths = ((name, os.path.join(start, name)) for name in names)
    return {name: path for name, path in paths if (os.path.isdir if folders else os.path.isfile)(path)}


def _from_elsewhere(names: Collection[str], starts: Iterable[Path], folders: bool) -> dict[str, str]:
    found: dict[str, str] = {}
    for start in starts:
        for name, path in _found_at(names, start, folders).items():
            if not os.path.samefile(found.setdefault(name, path), path):
                raise AmbiguousNameError(name, found[name], path)
    return found


def _looked_up(
    names: Collection[str], found: dict[str, str], root: Path, format2: bool, folders: bool
) -> dict[str, str]:
    """For each name that is not found yet, the file whose path shares the most trailing parts with it."""
    wanted = {name: loose_parts(name) for name in names if name not in found}
    # If a name's folder exists, or other names in that folder were found, only that folder is searched.
    homes = {posixpath.dirname(name): os.path.dirname(path) for name, path in found.items()}
    for folder in {posixpath.dirname(name) for name in wanted} - {"", *homes}:
        if os.path.isdir(home := os.path.join(root, folder)):
            homes[folder] = home
    parents = {posixpath.dirname(name) for name in wanted}
    beside = {folder: _index(_listing(homes[folder], folders), depth=1) for folder in parents & homes.keys()}
    depth = max(map(len, wanted.values()))
    anywhere = _index(_walk(root, folders), depth) if parents - homes.keys() else {}
    users = Counter(
        ending for parts in {*map(loose_parts, found), *wanted.values()} for ending in endings(parts)
    )

    claims: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for name, parts in wanted.items():
        if (near := beside.get(posixpath.dirname(name))) is not None:
            files = near.get(parts[-1:])
        else:
            decisive = (ending for ending in endings(parts) if ending == parts or users[ending] == 1)
            files = next(filter(None, map(anywhere.get, decisive)), None)
        if files:
            may_hold_masks = len(files) > 1 and not format2
            images = [file for file in files if may_hold_masks and not is_among_masks(file, name, root)]
            likeness, file = _best_match(name, images or files)
            claims[file].append((likeness, name))
    taken = {os.path.normpath(path) for path in found.values()}
    return {
        name: file
        for file, claimants in claims.items()
        for likeness, name in claimants
        if likeness == max(claimants)[0] and os.path.normpath(file) not in taken
    }


def _namesakes(looked_up: dict[str, str], found: dict[str, str], root: Path) -> dict[str, str]:
    """The looked-up files to reject: those in a folder of masks, or in another folder than their name says.

    Another folder is accepted if the file name is unique (a UID or a hash), or if the table was written on
    another machine and names one folder, whose files all lie in one folder here.
    """
    homes = {(posixpath.dirname(name), os.path.dirname(path)) for name, path in found.items()}
    keeps_folders = any("/" in name for name in found)

    @cache  # Many images share their two folders.
    def compared(named_folder: str, folder: str) -> tuple[bool, bool]:
        named, actual = _folders(named_folder), _folders(os.path.relpath(folder, root))
        differs = any(one != other for one, other in zip(named[::-1], actual[::-1], strict=False))
        return _hold_masks(actual, named), differs or (bool(named) and not actual and keeps_folders)

    masks, elsewhere = {}, {}
    for name, file in looked_up.items():
        if (folders := (posixpath.dirname(name), os.path.dirname(file))) in homes:
            continue
        among_masks, differs = compared(*folders)
        if among_masks:
            masks[name] = file
        elif differs and not UNIQUE_NAME.search(loose_parts(name)[-1]):
            elsewhere[name] = file
    moves = {(posixpath.dirname(name), os.path.dirname(file)) for name, file in (found | looked_up).items()}
    is_moved_whole = len(moves) == 1 and all(map(_ABSOLUTE.match, elsewhere))
    return masks if is_moved_whole else masks | elsewhere


def is_among_masks(file: str, name: str, root: Path) -> bool:
    """Whether a file lies in a folder of masks that its name in the table does not mention."""
    actual = _folders(os.path.relpath(os.path.dirname(file), root))
    return _hold_masks(actual, _folders(posixpath.dirname(name)))


def _hold_masks(folders: Ending, named: Ending) -> bool:
    # Further up, a word such as "segmentation" is more often the data set's title.
    decisive = {*folders[-1:], *(folder for folder in folders if "mask" in folder or "label" in folder)}
    return any(map(MASK_WORD.search, decisive - {*named}))


def _folders(path: str) -> Ending:
    return tuple(_caseless(folder) for folder in re.split(r"[/\\]", path) if folder not in ("", "."))


def _best_match(name: str, files: list[str], file_name: str = "") -> tuple[int, str]:
    """The best match and its score: an exact name wins, then another suffix, then other case or zeros."""
    wanted = file_name or posixpath.basename(name)

    def likeness(file: str) -> int:
        other = os.path.basename(file)
        alike = (wanted == other) + (IMAGE_SUFFIX.sub("", wanted) == IMAGE_SUFFIX.sub("", other))
        return 2 * alike + (not other.lower().endswith(_WEB_SUFFIXES))

    best = max(map(likeness, files))
    first, *others = (file for file in files if likeness(file) == best)
    for other in others:
        if os.path.realpath(first) != os.path.realpath(other):
            raise AmbiguousNameError(name, first, other)
    return best, first


def _index(listings: Iterable[tuple[str, list[str]]], depth: int) -> dict[Ending, list[str]]:
    files = defaultdict(list)
    for folder, names in listings:
        above = tuple(map(_caseless, Path(folder).parts))
        for name in names:
            path = os.path.join(folder, name)
            for ending in endings((*above, loose_name(name))[-depth:]):
                files[ending].append(path)
    return files


def loose_parts(name: str) -> Ending:
    *folders, last = name.split("/")
    return (*map(_caseless, folders), loose_name(last))


def endings(parts: Ending) -> Iterator[Ending]:
    """Every trailing run of a path's parts, the longest first."""
    return (parts[start:] for start in range(len(parts)))


def _caseless(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()  # macOS stores accents apart from their letters.


def _listing(folder: str, of_folders: bool) -> list[tuple[str, list[str]]]:
    _, folders, names = next(os.walk(folder), ("", [], []))
    return [(folder, sorted(folders if of_folders else names))]


def _walk(root: Path, of_folders: bool = False) -> Iterator[tuple[str, list[str]]]:
    """Each folder with the names of its files, or of its folders."""
    seen, count = set(), 0
    for folder, folders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # Links may form a cycle.
            folders.clear()
            continue
        seen.add(real)
        if (count := count + len(names) + 1) > MAX_FILES:
            raise IrmanetError(f"{root} holds over {MAX_FILES:,} files. Give a smaller data.root.")
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield folder, [*folders] if of_folders else sorted(names)
