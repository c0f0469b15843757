"""A page of radiographs, each beside its heat map."""

import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from irmanet.archive.matches import FLAGS
from irmanet.core.pages import image_uri, write_page
from irmanet.irma import Scheme, Terms
from irmanet.models.annotator import Explanation

_ORANGE = np.array([255, 90, 0])  # It shows on bone as well as on air.
_MOST_COVER = 0.8  # The anatomy shows through even at the peak.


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
