"""Normalising the many ways in which people spell a column's name or a cell."""

import re
import unicodedata
from functools import lru_cache

from irmanet.core.files import unguarded


@lru_cache(maxsize=4096)
def column_name(text: str) -> str:
    """Normalise a column's name: ``IRMA Code`` and ``irma-code`` both become ``irma_code``."""
    name = unicodedata.normalize("NFC", unguarded(text).strip().casefold())  # macOS writes ö as o and ¨.
    return re.sub(r"[\s_-]+", "_", name)


def folded(cell: str) -> str:
    """Normalise a cell, so that ``Hand`` equals ``hand``, and a spreadsheet's ``2.0`` equals ``2``."""
    text = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)
