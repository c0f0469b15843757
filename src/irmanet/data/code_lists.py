"""Files that give each image a code: ImageCLEF's ``id code`` lists, IRMA's labels and irmanet's CSVs."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from irmanet.data.records import code_in
from irmanet.data.tables import NoHeaderError, Row, image_id, once_each, read_table, read_text
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import CODE_COLUMN, irma_error, parse_prediction, parse_truth

_ID_COLUMNS = ("image_id", "image", "id")


def score_files(truth_file: Path, predictions_file: Path) -> dict[str, float]:
    """The IRMA error of each image in the truth file. Predictions for other images are ignored."""
    truth = _read_codes(truth_file, ("truth", CODE_COLUMN, "code"), parse_truth)
    predictions = _read_codes(predictions_file, ("prediction", CODE_COLUMN, "code"), parse_prediction)
    # `irmanet predict` names images by their paths, of which the truth file knows only the end.
    by_ending: dict[str, list[str]] = {}
    for name in predictions:
        parts = name.split("/")
        for start in range(1, len(parts)):
            by_ending.setdefault(image_id("/".join(parts[start:])), []).append(name)
    errors, missing = {}, []
    for name, code in truth.items():
        matches = [name] if name in predictions else by_ending.get(name, [])
        if len(matches) > 1:
            raise IrmanetError(
                f"{predictions_file}: {matches[0]} and {matches[1]} could both be image {name}."
            )
        if matches:
            errors[name] = irma_error(code, predictions[matches[0]])
        else:
            missing.append(name)
    if missing:
        raise IrmanetError(
            f"{predictions_file} has no prediction for {len(missing)} of {len(truth)} images: "
            f"{first_few(missing)}. Give ****-***-***-*** where nothing is known."
        )
    return errors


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
    named = once_each((image_id(row[id_column]), row) for row in rows)
    codes = {name: code_in(row, code_column, parse) for name, row in named}
    if not codes:
        raise IrmanetError(f"{file} lists no images.")
    return codes


def _id_code_lines(file: Path) -> Iterator[Row]:
    for line, text in enumerate(read_text(file).splitlines(), start=1):
        cells = [cell.strip('"') for cell in text.replace(",", " ").replace(";", " ").split()]
        if len(cells) == 2:
            yield Row(file, line, {"id": cells[0], "code": cells[1]})
        elif cells and not cells[0].startswith("#"):
            raise IrmanetError(
                f"{file}, line {line}: expected an image and a code, or a header with 'image_id'."
            )
