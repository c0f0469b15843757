"""Finding IRMA 2009 in a folder, and reading the lists that give each image its code."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from irmanet.core.terminal import log
from irmanet.data.readers.tables import NoHeaderError, Row, image_id, once_each, read_table, read_text
from irmanet.data.records import Record, SplitName, code_in
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import CODE_COLUMN, InvalidCodeError, parse_prediction, parse_truth

_PARTS: dict[SplitName, tuple[str, str]] = {
    "train": ("ImageCLEFmed2009_train_codes.02.csv", "ImageCLEFmed2009_train.02"),
    "test": ("ImageCLEFmed2009_test_codes.03.csv", "ImageCLEFmed2009_test.03"),
}
# Deep enough for `2009/Training Data/<folder>/<folder>` below a parent or two; a wrong root fails fast.
_DEPTH = 6
_MAX_FOLDERS = 20_000

_ID_COLUMNS = ("image_id", "image", "id")
_CODE_COLUMNS = (CODE_COLUMN, "code")
_PREDICTION_COLUMNS = ("prediction", "predicted", "pred", *_CODE_COLUMNS)
# IRMA's label files also give each image's label in the tasks of 2005 to 2008.
_IRMA_LABELS = re.compile(r"0[5-8]_(class|irma_code(_submask)?)")


def read_irma(root: Path, with_images: bool = True) -> list[Record]:
    """List the labelled training and test images below ``root``. Unlabelled images are left alone."""
    if not root.is_dir():
        raise IrmanetError(f"{root} is not a folder. Name the folder that holds the IRMA files.")
    listing = list(_walk(root))
    rows = []
    for split, (labels_name, folder_name) in _PARTS.items():
        wanted = labels_name.lower()
        label_files = [home / name for home, names in listing for name in names if name.lower() == wanted]
        if not label_files:
            raise IrmanetError(f"{root} is not an IRMA folder: there is no {labels_name} in or below it.")
        table = read_table(_only(label_files), "image_id")
        if CODE_COLUMN not in table.columns:
            raise IrmanetError(f"{label_files[0]} has no column '{CODE_COLUMN}'.")
        images = _images(root, listing, folder_name)
        if with_images and not images:
            raise IrmanetError(f"{root} has the labels but no images in a folder {folder_name}.")
        if not (listed := [(split, row, images, root / folder_name) for row in table.rows]):
            raise IrmanetError(f"{label_files[0]} has a header but no rows.")
        rows += listed
    named = once_each((image_id(row["image_id"]), row) for _, row, _, _ in rows)
    return [
        Record(
            id=name,
            place=row.place,
            path=_only(images[name]) if name in images else usual_folder / f"{name}.png",
            labels={**row.cells, CODE_COLUMN: code_in(row)},
            split=split,
        )
        for (name, row), (split, _, images, usual_folder) in zip(named, rows, strict=True)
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
    """Return the first of several files of one name, and refuse them if their contents differ."""
    for other in copies[1:]:
        if not filecmp.cmp(copies[0], other, shallow=False):
            raise IrmanetError(f"{copies[0]} and {other} differ. Name a folder that holds only one of them.")
    return copies[0]


@dataclass(frozen=True)
class _CodeList:
    """The codes of one column by image, and the cells of the columns that were passed over."""

    file: Path
    column: str
    codes: dict[str, str]
    others: dict[str, list[str]]


def pair_files(truth_file: Path, predictions_file: Path) -> dict[str, tuple[str, str]]:
    """The true and the predicted code of each image in the truth file. Other predictions are ignored."""
    truth = _read_codes(truth_file, ("truth", *_CODE_COLUMNS), parse_truth)
    predictions = _read_codes(predictions_file, _PREDICTION_COLUMNS, parse_prediction)
    pairs = _pair(truth, predictions)
    _require_predictions(predictions, all(true == given for true, given in pairs.values()))
    return pairs


def _pair(truth: _CodeList, predictions: _CodeList) -> dict[str, tuple[str, str]]:
    # One file may name an image by its path, and the other by only the end of it.
    by_ending = defaultdict(list)
    for name in predictions.codes:
        for ending in _endings(name):
            by_ending[ending].append(name)
    pairs, missing = {}, []
    taken: dict[str, str] = {}
    for name, code in truth.codes.items():
        exact = [ending for ending in (name, *_endings(name)) if ending in predictions.codes]
        matches = exact[:1] or by_ending[name]
        if len(matches) > 1:
            raise IrmanetError(
                f"{predictions.file}: {matches[0]} and {matches[1]} could both be image {name}."
            )
        if not matches or (matches[0] != name and matches[0] in truth.codes):
            missing.append(name)
        elif taken.setdefault(matches[0], name) != name:
            raise IrmanetError(
                f"{truth.file}: {taken[matches[0]]} and {name} could both be image {matches[0]}."
            )
        else:
            pairs[name] = code, predictions.codes[matches[0]]
    if missing:
        raise IrmanetError(
            f"{predictions.file} has no prediction for {len(missing)} of {len(truth.codes)} images: "
            f"{first_few(missing)}. Give ****-***-***-*** where nothing is known."
        )
    return pairs


def _endings(name: str) -> list[str]:
    parts = name.split("/")
    return [image_id("/".join(parts[start:])) for start in range(1, len(parts))]


def _read_codes(file: Path, code_columns: Sequence[str], parse: Callable[[str], str]) -> _CodeList:
    try:
        table = read_table(file, *_ID_COLUMNS)
        columns, rows = table.columns, list(table.rows)
    except NoHeaderError:
        columns, rows = ["id", "code"], list(_id_code_lines(file))
    id_column = next(name for name in _ID_COLUMNS if name in columns)
    code_column = next((name for name in code_columns if name in columns), None)
    if code_column is None:
        raise IrmanetError(f"{file} has no column named {' or '.join(code_columns)}.")
    if len(columns) > 2:
        log(f"{file}: reading the column '{code_column}'.")
    named = once_each((image_id(row[id_column]), row) for row in rows)
    codes = {name: code_in(row, code_column, parse) for name, row in named if code_column in row.cells}
    if not codes:
        raise IrmanetError(f"{file} lists no images.")
    others = {
        name: [row[name] for row in rows if name in row.cells]
        for name in columns
        if name not in (*_ID_COLUMNS, code_column) and not _IRMA_LABELS.fullmatch(name)
    }
    return _CodeList(file, code_column, codes, others)


def _require_predictions(predictions: _CodeList, all_right: bool) -> None:
    """Refuse a predictions column named like a truth column, if another column may hold the predictions."""
    if predictions.column not in _CODE_COLUMNS:
        return
    others = {name: cells for name, cells in predictions.others.items() if name != "truth"}
    rivals = [name for name, cells in others.items() if _mostly_codes(cells)]
    if rivals or (all_right and others):
        raise IrmanetError(
            f"{predictions.file}: the column '{predictions.column}' may hold the truth, and the predictions "
            f"may be in {first_few([repr(name) for name in rivals or others], ' or ', 3)}. "
            "Name the column to be scored 'prediction'."
        )


def _mostly_codes(cells: Sequence[str]) -> bool:
    codes = 0
    for cell in cells:
        with suppress(InvalidCodeError):
            parse_prediction(cell)
            codes += 1
    return codes > len(cells) / 2


def _id_code_lines(file: Path) -> Iterator[Row]:
    for line, text in enumerate(read_text(file).content.splitlines(), start=1):
        cells = [cell.strip('"') for cell in text.replace(",", " ").replace(";", " ").split()]
        if not cells or cells[0].startswith("#"):
            continue
        if len(cells) != 2:
            raise IrmanetError(
                f"{file}, line {line}: expected an image and a code, or a header with 'image_id'."
            )
        yield Row(file, line, {"id": cells[0], "code": cells[1]})
