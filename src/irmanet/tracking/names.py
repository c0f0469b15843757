"""Names and texts in a form that MLflow accepts. Users' callbacks, classes and settings may hold anything."""

import os
import re

from mlflow.utils.validation import MAX_ENTITY_KEY_LENGTH

from irmanet.fingerprints import digest

_REFUSED = re.compile(r"[^/\w.\- ]" if os.name == "nt" else r"[^/\w.\- :]")
_DIGITS = 6


def accepted_name(name: str) -> str:
    """The name of a metric, a parameter or a tag, changed only if MLflow would refuse it.

    A changed name ends in a digest of the original, so ``recall@5`` never meets ``recall#5`` or ``recall_5``.
    """
    # MLflow treats a name as a relative path, which must be in its shortest form.
    parts = [part if part.strip(".") or len(part) > 2 else "_" for part in _REFUSED.sub("_", name).split("/")]
    cleaned = re.sub(r"^\.\.", "_", "/".join(parts))
    if cleaned == name and len(name) <= MAX_ENTITY_KEY_LENGTH:
        return name
    suffix = f"-{digest(name.encode(errors='surrogatepass'))[:_DIGITS]}"
    return cleaned[: MAX_ENTITY_KEY_LENGTH - len(suffix)] + suffix


def accepted_text(text: str, longest: int) -> str:
    """A value, cut to MLflow's limit, with escapes for the characters that databases cannot store."""
    return text.replace("\0", r"\x00").encode(errors="backslashreplace").decode()[:longest]
