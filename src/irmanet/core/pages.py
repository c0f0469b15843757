"""Self-contained HTML pages: no external links or scripts, and all text is escaped."""

import base64
import hashlib
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from irmanet.core.files import replacing

_PACKAGE = Path(__file__).parents[1]
# Each package keeps the templates of its pages, which extend core's page.html.
_LOADER = FileSystemLoader([*_PACKAGE.glob("*/templates"), *_PACKAGE.glob("*/*/templates")])
_TEMPLATES = Environment(
    loader=_LOADER, undefined=StrictUndefined, autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def write_page(path: Path, template: str, script: str | None = None, **values: object) -> None:
    """Render a template. ``script`` names a file beside it, the only script that a browser will run."""
    values["script"] = None
    if script:
        source = _LOADER.get_source(_TEMPLATES, script)[0]
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        values |= {"script": source, "script_digest": digest}
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(_TEMPLATES.get_template(template).generate(values))


def image_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
