"""One form for the many ways in which people write a column's name or a cell."""

import re
import unicodedata
from functools import lru_cache

from irmanet.core.files import unguarded


@lru_cache(maxsize=4096)
def column_name(text: str) -> str:
    """``IRMA Code`` and ``irma-code`` both mean ``irma_code``."""
    return re.sub(r"[\s_-]+", "_", unguarded(text).strip().casefold())


def folded(cell: str) -> str:
    """Equal for spellings of one value: ``Hand`` and ``hand``, or ``2`` and a spreadsheet's ``2.0``."""
    text = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)
