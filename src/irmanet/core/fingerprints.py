"""Short, stable hashes of content and settings."""

import hashlib
import json

from pydantic_core import to_jsonable_python


def digest(content: bytes) -> str:
    """128 bits of SHA-256, as hexadecimal digits."""
    return hashlib.sha256(content).hexdigest()[:32]


def fingerprint(*values: object) -> str:
    """The digest of JSON-like values and settings, whatever the order of their keys."""
    return digest(json.dumps(to_jsonable_python(values), sort_keys=True).encode())


def derive_seed(*values: object) -> int:
    """A seed that depends on these values alone, and so not on what was drawn before."""
    return int(fingerprint(*values)[:8], 16)
