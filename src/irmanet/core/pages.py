"""Self-contained HTML pages: no external links or scripts, and all text is escaped."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from irmanet.core.files import replacing

_PACKAGE = Path(__file__).parents[1]
# Each package keeps the templates of its pages, which extend core's page.html.
_LOADER = FileSystemLoader([*_PACKAGE.glob("*/templates"), *_PACKAGE.glob("*/*/templates")])
_TEMPLATES = Environment(
    loader=_LOADER, undefined=StrictUndefined, autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def write_page(path: Path, template: str, script: str | Sequence[str] = (), **values: object) -> None:
    """Render a template. ``script`` names one or more files beside it, the only code that a browser runs."""
    names = [script] if isinstance(script, str) else script
    source = "\n".join(_LOADER.get_source(_TEMPLATES, name)[0] for name in names)
    digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
    values |= {"script": source, "script_digest": digest}
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(_TEMPLATES.get_template(template).generate(values))


def image_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
