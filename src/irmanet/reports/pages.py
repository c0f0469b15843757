"""Self-contained HTML pages: no script, no link to anywhere, and every text escaped."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader
from PIL import Image

from irmanet.files import replacing
from irmanet.reports.drawing import pixels_or_blank
from irmanet.reports.plots import interval_plot
from irmanet.reports.tables import Section
from irmanet.retrieval.presence import Presence

_TEMPLATES = Environment(
    loader=PackageLoader("irmanet.reports"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_THUMBNAIL = (220, 220)


@dataclass(frozen=True)
class Shown:
    """An image on the page of a search."""

    path: Path
    label: str
    terms: str
    distance: float | None = None
    presence: Presence = "in place"


def write_report_page(path: Path, sections: Sequence[Section]) -> None:
    _write(path, "report.html", sections=sections, plot=lambda *what: _uri(interval_plot(*what), "svg+xml"))


def write_search_page(path: Path, results: Iterable[tuple[Shown, Sequence[Shown]]]) -> None:
    """Each query with its matches."""
    _write(path, "search.html", results=results, thumbnail=_thumbnail)


def _write(path: Path, template: str, **values: object) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(_TEMPLATES.get_template(template).generate(values))


def _thumbnail(path: Path) -> str:
    picture, buffer = Image.fromarray(pixels_or_blank(path)), io.BytesIO()
    picture.thumbnail(_THUMBNAIL)
    picture.save(buffer, "JPEG", quality=85)
    return _uri(buffer.getvalue(), "jpeg")


def _uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
