"""Self-contained HTML pages: no link to anywhere, no script but their own, and every text escaped."""

import base64
import hashlib
import io
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader
from PIL import Image

from irmanet.files import replacing
from irmanet.reports.drawing import pixels_or_blank

_TEMPLATES = Environment(
    loader=PackageLoader("irmanet.reports"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def write_page(path: Path, template: str, script: str | None = None, **values: object) -> None:
    """Fill a template. ``script`` names a file beside it, which is all that a browser will run."""
    if script:
        source = files(__package__).joinpath("templates", script).read_text(encoding="utf-8")
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        values |= {"script": source, "script_digest": digest}
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(_TEMPLATES.get_template(template).generate(values))


def thumbnail(path: Path, side: int = 220) -> str:
    """An image file as the source of an ``img``."""
    picture, buffer = Image.fromarray(pixels_or_blank(path)), io.BytesIO()
    picture.thumbnail((side, side))
    picture.save(buffer, "JPEG", quality=85)
    return image_uri(buffer.getvalue(), "jpeg")


def image_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
