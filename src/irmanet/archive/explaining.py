"""``irmanet explain``: a page that shows each file beside its heat map."""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from irmanet.archive.reading import Reading, Request, interval_of
from irmanet.core.pages import image_uri, write_page
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import AXES, InvalidCodeError, Terms, parse_code
from irmanet.irma.schemes import class_named
from irmanet.models.annotator import Annotator, Explanation, Prediction
from irmanet.models.annotator.saliency import explanation_of, require_explainable
from irmanet.models.flags import FLAG_MEANINGS

_ORANGE = np.array([255, 90, 0])  # It shows on bone as well as on air.
_MOST_COVER = 0.8  # The anatomy shows through even at the peak.


def explain(request: Request, out: Path, name: str | None) -> int:
    """Write a page of the files, each beside its heat map, and return the exit code.

    Args:
        name: A class, or terms. Of several classes with these terms, each image's likeliest is explained.
    """
    with request.output(out, "explain", ".html") as page:
        assert page
        annotator, terms = request.load_model(), Terms(request.code_table)
        require_explainable(annotator, None)
        classes = [] if name is None else _classes_named(name, annotator, terms)
        reading = Reading(annotator, request.paths)
        reading.protect(out, request.force)
        # A list, since the page begins with the files that could not be read.
        predictions = [prediction for prediction, _ in reading.readable()]

        def explained(prediction: Prediction) -> Explanation:
            label = max(classes, key=prediction.probabilities.__getitem__, default=None)
            return explanation_of(annotator, prediction, prediction.image, label)

        write_page(
            page,
            "explain.html",
            script="enlarge.js",
            explanations=map(explained, predictions),
            unreadable=reading.unreadable,
            name=name,
            classes=classes,
            legend=overlay(np.full((1, 201), 128, np.uint8), np.linspace(0, 1, 201)[None]),
            overlay=overlay,
            interval_of=interval_of,
            source=lambda pixels: image_uri(_jpeg(pixels), "jpeg"),
            words=lambda label: terms.brief(label, annotator.scheme.axes),
            flags=FLAG_MEANINGS,
        )
    return reading.exit_code()


def _classes_named(name: str, annotator: Annotator, terms: Terms) -> list[str]:
    """Return the class with this name or code, or else all classes with these terms."""
    classes, axes, spelling = annotator.classes, annotator.scheme.axes, name
    if axes == AXES:
        with suppress(InvalidCodeError):
            spelling = parse_code(name)
    if label := class_named(spelling, classes):
        return [label]
    if matching := terms.matching(name, classes, axes):
        return matching
    known = [f"{label} ({terms.brief(label, axes)})" if axes else label for label in classes]
    raise IrmanetError(f"The model has no class {name!r}. Name one of {first_few(known)}.")


def overlay(pixels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """A radiograph tinted by its heat map: ``(H, W, 3)`` bytes, grey where the heat is zero."""
    cover = _MOST_COVER * heat[..., None] ** 1.5  # The power keeps faint noise from tinting everything.
    return ((1 - cover) * pixels[..., None] + cover * _ORANGE).round().astype(np.uint8)


def _jpeg(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=92, subsampling=0)
    return buffer.getvalue()
