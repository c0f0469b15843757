"""``irmanet predict``: each file's prediction as a row, as lines or as an embedding."""

import csv
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from irmanet.archive.grouping import by_group
from irmanet.archive.prediction_cache import Delegate, Needs, PredictionCache
from irmanet.archive.reading import Reading, Request, Result, interval_of
from irmanet.core.files import replacing, unguarded, write_csv
from irmanet.core.journal import discarded_when_done, journal_folder
from irmanet.core.terminal import show
from irmanet.data.groups import Grouping
from irmanet.data.readers.images import UnreadableImageError
from irmanet.irma import Scheme, Terms
from irmanet.irma.error import Decoding
from irmanet.models.inference import Prediction

COLUMNS = ("image", "prediction", "confidence", "flag", "terms", "runners_up", "error", "undone")


def predict(
    request: Request,
    out: Path | None,
    embeddings: Path | None,
    probabilities: bool,
    decode: Decoding | None,
    delegate: Delegate | None,
    group: Grouping | None = None,
) -> int:
    """Annotate the files or their groups, print or write the predictions, and return the exit code."""
    outs = [path for path in (out, embeddings) if path]
    journal = journal_folder(outs[0]) if outs else None
    with (
        discarded_when_done(journal),
        request.output(embeddings, "predict", ".npz") as arrays,
        request.output(out, "predict", ".csv") as table,
    ):
        annotator = request.load_model(delegate)
        annotator.choose_decoding(decode)
        terms, reading = Terms(request.code_table), Reading(annotator, request.paths)
        for path in outs:
            reading.protect(path, request.force)
        cache = PredictionCache(annotator, Needs(embeddings=bool(embeddings)), journal) if journal else None
        if cache and not request.force:
            reading.expected = chain(cache.done_before(), *map(_predicted_images, outs))
        results = reading.results(cache, delegate)
        results = saving_embeddings(results, arrays) if arrays else results
        results = by_group(results, annotator, group) if group else results
        report_predictions(
            results, annotator.scheme, terms, annotator.classes if probabilities else [], table, bool(group)
        )
    return reading.exit_code()


def _predicted_images(out: Path) -> Iterator[str]:
    """Yield the images' names from a table or a file of embeddings that ``predict`` wrote, if it exists."""
    if not (out.exists() and out.stat().st_size):
        return
    if out.suffix.lower() == ".npz":
        with np.load(out) as arrays:
            yield from map(str, arrays["images"])
        return
    with out.open(encoding="utf-8", newline="") as file:
        yield from (
            unguarded(row["image"]) for row in csv.DictReader(file) if "image" in row and not row["error"]
        )


def columns_of(scheme: Scheme) -> tuple[str, ...]:
    return (*COLUMNS, "low", "high") if scheme.is_regression else COLUMNS


def prediction_row(result: Result, scheme: Scheme, terms: Terms) -> tuple[object, ...]:
    """Return a result's value for each of the scheme's columns."""
    cells: dict[str, object]
    if isinstance(result, UnreadableImageError):
        cells = {"image": str(result.path), "error": result.reason}
    else:
        found, _ = result
        cells = {
            "image": str(found.image),
            "prediction": found.label,
            "confidence": round(found.confidence, 6),
            "terms": terms.describe(found.label, scheme.axes),
            "runners_up": _runners_up(found),
            **{name: getattr(found, name) for name in ("flag", "undone", "low", "high")},
        }
    return tuple(map(cells.get, columns_of(scheme)))


def report_predictions(
    results: Iterable[Result],
    scheme: Scheme,
    terms: Terms,
    classes: Sequence[str],
    out: Path | None,
    grouped: bool = False,
) -> None:
    """Write a table, or print. ``classes`` are those whose probabilities are wanted."""
    columns = [f"p_{name}" for name in classes]
    if out:
        header = ("group" if grouped else "image", *columns_of(scheme)[1:], *["images"] * grouped, *columns)
        rows = (
            (
                *prediction_row(result, scheme, terms),
                *[_size(result)] * grouped,
                *_probabilities(result, classes),
            )
            for result in results
        )
        write_csv(out, header, rows)
        return
    for result in (result for result in results if not isinstance(result, UnreadableImageError)):
        found, _ = result
        certainty = interval_of(found) or f"{found.confidence:.3f}"
        flag = f"  {found.flag.upper()}" if found.flag else ""
        headline = f"{found.image}: {found.label} ({certainty}){flag}"
        notes = [
            f"images: {found.images}" if grouped else None,
            terms.describe(found.label, scheme.axes),
            found.undone and f"undone: {found.undone}",
            None if scheme.is_regression else f"runners-up: {_runners_up(found)}",
        ]
        values = zip(columns, _probabilities(result, classes), strict=True)
        show(headline, *filter(None, notes), *(f"{column}: {value:.6f}" for column, value in values))


def _runners_up(found: Prediction) -> str:
    return "; ".join(f"{label} ({probability:.3f})" for label, probability in found.runners_up)


def _size(result: Result) -> int | None:
    return None if isinstance(result, UnreadableImageError) else result[0].images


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
