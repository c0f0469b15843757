"""Files that give each image a code: ImageCLEF's ``id code`` lists, IRMA's labels and irmanet's CSVs."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from irmanet.core.terminal import tell
from irmanet.data.readers.tables import NoHeaderError, Row, image_id, once_each, read_table, read_text
from irmanet.data.records import code_in
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import CODE_COLUMN, InvalidCodeError, parse_prediction, parse_truth

_ID_COLUMNS = ("image_id", "image", "id")
_CODE_COLUMNS = (CODE_COLUMN, "code")
# IRMA's label files also give each image's label in the tasks of 2005 to 2008.
_IRMA_LABELS = re.compile(r"0[5-8]_(class|irma_code(_submask)?)")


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
    predictions = _read_codes(
        predictions_file, ("prediction", "predicted", "pred", *_CODE_COLUMNS), parse_prediction
    )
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
        tell(f"{file}: reading the column '{code_column}'.")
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
        if len(cells) == 2:
            yield Row(file, line, {"id": cells[0], "code": cells[1]})
        else:
            raise IrmanetError(
                f"{file}, line {line}: expected an image and a code, or a header with 'image_id'."
            )
