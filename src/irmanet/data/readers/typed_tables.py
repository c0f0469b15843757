"""JSON, JSON Lines and Parquet as lines of text cells, the first of which is the header."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from irmanet.data.readers.other_formats import other_format
from irmanet.errors import IrmanetError, first_line

Lines = Iterable[tuple[int, Sequence[str]]]

_ROWS_AT_ONCE = 256  # A row may hold a whole image.


def json_lines(path: Path, text: str) -> Lines:
    """The lines of a text with an object on each line, or with one list of objects."""
    if text.lstrip().startswith("["):
        objects = list(enumerate(_parsed(path, text, 1), start=1))
    else:
        lines = enumerate(io.StringIO(text, newline=None), start=1)
        objects = [(at, _parsed(path, line.strip("\ufeff\r\n"), at)) for at, line in lines if line.strip()]
    for line, value in objects:
        if not isinstance(value, dict):
            raise IrmanetError(f'{path}, line {line}: a row is an object, as in {{"image": "a.png"}}.')
    if len(objects) == 1 and (cells := objects[0][1].values()) and all(isinstance(c, dict) for c in cells):
        raise IrmanetError(
            f"{path} is one object of objects, as pandas saves a table by default. Save it with "
            'to_json(orient="records"), or as CSV.'
        )
    header = list(dict.fromkeys(key for _, value in objects for key in value))
    yield 1, header
    yield from ((line, [_cell(value.get(key)) for key in header]) for line, value in objects)


def _parsed(path: Path, text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise IrmanetError(
            f"{path}, line {line}: this is not a table in JSON ({getattr(error, 'msg', 'it is too large')}). "
            "Such a table has an object on each line, or is one list of objects."
        ) from error


def parquet_lines(path: Path) -> Lines:
    """The lines of a Parquet file. Hugging Face's class numbers become the classes' names."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            # pandas stores its row numbers under such a name.
            header = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = described.get("info", {}).get("features", {})
            yield 1, header
            rows = (row for batch in file.iter_batches(_ROWS_AT_ONCE) for row in batch.to_pylist())
            for line, row in enumerate(rows, start=1):
                _refuse_embedded_images(path, row)
                yield line, [_cell(_with_class_names(row[name], features.get(name))) for name in header]
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = other_format(path) or first_line(error).rstrip(".")
        raise IrmanetError(f"{path} is not a Parquet file, or is damaged: {cause}.") from error


def _refuse_embedded_images(path: Path, row: Mapping[str, Any]) -> None:
    for column, value in row.items():
        if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):
            raise IrmanetError(
                f"{path} holds the images themselves in the column '{column}', but irmanet reads them from "
                f"files. Write each row's {column}['bytes'] to a file, and save the table with the files' "
                "names in that column."
            )


def _with_class_names(value: Any, feature: Any) -> Any:
    """Replace the numbers of a ``ClassLabel``, or of a list of them, by names. -1 is no label."""
    if isinstance(value, list) and feature:
        inner = feature[0] if isinstance(feature, list) else feature.get("feature")
        return [_with_class_names(item, inner) for item in value]
    if isinstance(value, int) and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        return dict(enumerate(feature.get("names", ()))).get(value, value if value >= 0 else None)
    return value


def _cell(value: Any) -> str:
    """A value as pandas or Label Studio would write it into a CSV file."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # Hugging Face's Image.
        value = value["path"]
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_cell)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)
