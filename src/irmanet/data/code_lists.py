"""Files that give each image a code: ImageCLEF's ``id code`` lists, IRMA's labels and irmanet's CSVs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from irmanet.data.records import code_in
from irmanet.data.tables import NoHeaderError, Row, image_id, once_each, read_table, read_text
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import CODE_COLUMN, parse_prediction, parse_truth
from irmanet.terminal import tell

_ID_COLUMNS = ("image_id", "image", "id")
_PREDICTION_COLUMNS = ("prediction", "predicted", "pred", CODE_COLUMN, "code")


def pair_files(truth_file: Path, predictions_file: Path) -> dict[str, tuple[str, str]]:
    """The true and the predicted code of each image in the truth file. Other predictions are ignored."""
    truth = _read_codes(truth_file, ("truth", CODE_COLUMN, "code"), parse_truth)
    predictions = _read_codes(predictions_file, _PREDICTION_COLUMNS, parse_prediction)
    # One file may name an image by its path, and the other by only the end of it.
    by_ending = defaultdict(list)
    for name in predictions:
        for ending in _endings(name):
            by_ending[ending].append(name)
    pairs, missing = {}, []
    taken: dict[str, str] = {}
    for name, code in truth.items():
        exact = [ending for ending in (name, *_endings(name)) if ending in predictions]
        matches = exact[:1] or by_ending[name]
        if len(matches) > 1:
            raise IrmanetError(
                f"{predictions_file}: {matches[0]} and {matches[1]} could both be image {name}."
            )
        if not matches or (matches[0] != name and matches[0] in truth):
            missing.append(name)
        elif taken.setdefault(matches[0], name) != name:
            raise IrmanetError(
                f"{truth_file}: {taken[matches[0]]} and {name} could both be image {matches[0]}."
            )
        else:
            pairs[name] = code, predictions[matches[0]]
    if missing:
        raise IrmanetError(
            f"{predictions_file} has no prediction for {len(missing)} of {len(truth)} images: "
            f"{first_few(missing)}. Give ****-***-***-*** where nothing is known."
        )
    return pairs


def _endings(name: str) -> list[str]:
    parts = name.split("/")
    return [image_id("/".join(parts[start:])) for start in range(1, len(parts))]


def _read_codes(file: Path, code_columns: Sequence[str], parse: Callable[[str], str]) -> dict[str, str]:
    try:
        table = read_table(file, *_ID_COLUMNS)
        columns, rows = table.columns, table.rows
    except NoHeaderError:
        columns, rows = ["id", "code"], _id_code_lines(file)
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
    return codes


def _id_code_lines(file: Path) -> Iterator[Row]:
    for line, text in enumerate(read_text(file).splitlines(), start=1):
        cells = [cell.strip('"') for cell in text.replace(",", " ").replace(";", " ").split()]
        if not cells or cells[0].startswith("#"):
            continue
        if len(cells) == 2:
            yield Row(file, line, {"id": cells[0], "code": cells[1]})
        else:
            raise IrmanetError(
                f"{file}, line {line}: expected an image and a code, or a header with 'image_id'."
            )
