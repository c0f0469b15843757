"""Predicting."""

import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from zipfile import ZipFile

import numpy as np
from PIL import Image

from irmanet.archive.reading import Result
from irmanet.archive.searching import FLAGS
from irmanet.core.files import replacing, write_csv
from irmanet.core.pages import image_uri, write_page
from irmanet.core.terminal import show
from irmanet.data.readers.images import UnreadableImageError
from irmanet.irma import Scheme, Terms
from irmanet.models.annotator import Explanation

COLUMNS = ("image", "prediction", "confidence", "flag", "terms", "runners_up", "error", "undone")
Row = tuple[str, str | None, float | None, str | None, str | None, str | None, str | None, str | None]

_ORANGE = np.array([255, 90, 0])  # It shows on bone as well as on air.
_MOST_COVER = 0.8  # The anatomy shows through even at the peak.


def prediction_row(result: Result, scheme: Scheme, terms: Terms) -> Row:
    if isinstance(result, UnreadableImageError):
        return str(result.path), None, None, None, None, None, result.reason, None
    found, _ = result
    words = terms.describe(found.label, scheme.axes)
    others = "; ".join(f"{label} ({probability:.3f})" for label, probability in found.runners_up)
    return (
        str(found.image),
        found.label,
        round(found.confidence, 6),
        found.flag,
        words,
        others,
        None,
        found.undone,
    )


def report_predictions(
    results: Iterable[Result], scheme: Scheme, terms: Terms, classes: Sequence[str], out: Path | None
) -> None:
    """Write a table, or print. ``classes`` are those whose probabilities are wanted."""
    rows = ((prediction_row(result, scheme, terms), _probabilities(result, classes)) for result in results)
    columns = [f"p_{name}" for name in classes]
    if out:
        write_csv(out, (*COLUMNS, *columns), ((*row, *values) for row, values in rows))
        return
    for (image, label, confidence, flag, words, others, error, undone), values in rows:
        if error is None:
            headline = f"{image}: {label} ({confidence:.3f}){f'  {flag.upper()}' if flag else ''}"
            lines = (f"{column}: {value:.6f}" for column, value in zip(columns, values, strict=True))
            show(
                headline,
                *filter(None, [words, undone and f"undone: {undone}", f"runners-up: {others}"]),
                *lines,
            )


def _probabilities(result: Result, classes: Sequence[str]) -> Sequence[np.float32 | None]:
    if isinstance(result, UnreadableImageError) or not classes:
        return [None] * len(classes)
    # Rounding to decimal places would tie small probabilities, and so change a ROC curve.
    by_class = result[0].probabilities
    return [np.float32(by_class[name]) for name in classes]


def saving_embeddings(results: Iterable[Result], out: Path) -> Iterator[Result]:
    """Pass results on, and after the last one write the readable images' names and embeddings."""
    names, width = [], 0
    with tempfile.TemporaryFile(dir=out.parent) as values:  # The embeddings may not fit in memory.
        for result in results:
            if not isinstance(result, UnreadableImageError):
                names.append(str(result[0].image))
                values.write(result[0].embedding.tobytes())
                width = len(result[0].embedding)
            yield result
        values.seek(0)
        header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (len(names), width)}
        with replacing(out) as partial, ZipFile(partial, "w") as arrays:
            with arrays.open("images.npy", "w", force_zip64=True) as file:
                np.save(file, np.array(names, dtype=str))
            with arrays.open("embeddings.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array_header_1_0(file, header)
                shutil.copyfileobj(values, file)


def write_heat_maps(path: Path, explanations: Iterable[Explanation], scheme: Scheme, terms: Terms) -> None:
    legend = overlay(np.full((1, 201), 128, np.uint8), np.linspace(0, 1, 201)[None])
    write_page(
        path,
        "explain.html",
        explanations=explanations,
        legend=legend,
        overlay=overlay,
        source=_source,
        words=lambda label: terms.brief(label, scheme.axes),
        flags=FLAGS,
    )


def overlay(pixels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """A radiograph tinted by its heat map: ``(H, W, 3)`` bytes, grey where the heat is zero."""
    cover = _MOST_COVER * heat[..., None] ** 1.5  # The power keeps faint noise from tinting everything.
    return ((1 - cover) * pixels[..., None] + cover * _ORANGE).round().astype(np.uint8)


def _source(pixels: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=92, subsampling=0)
    return image_uri(buffer.getvalue(), "jpeg")
