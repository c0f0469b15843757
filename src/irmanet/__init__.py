"""Annotate radiographs with their IRMA code, and find similar ones."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from irmanet.annotator import Annotator

__all__ = ["Annotator"]


def __getattr__(name: str) -> Any:
    # Loading torch takes seconds, which `irmanet --help` and `irmanet.irma` should not pay.
    if name == "Annotator":
        return import_module("irmanet.annotator").Annotator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
