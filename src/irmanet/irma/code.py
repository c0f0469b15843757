"""The four axes of the IRMA code, and reading codes as people write them."""

import json
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import accumulate

from irmanet.errors import IrmanetError

CLUTTER = "C"
WILDCARD = "*"
_BRANCH_NAMES = string.digits + string.ascii_lowercase
# Word processors and spreadsheets turn hyphens into these.
_DASHES = re.compile(r"\s*[-\u2010-\u2015\u2212]\s*")


class InvalidCodeError(IrmanetError, ValueError):
    """Text that should have been an IRMA code."""

    def __init__(self, text: str, reason: str) -> None:
        super().__init__(f"{text[:40]!r} is not an IRMA code ({reason}).")


@dataclass(frozen=True)
class Axis:
    """One of the code's four trees. A node is named by its path; its children are 0, 1, ... 9, a, b, ..."""

    name: str
    length: int
    forks: Mapping[str, int] = field(repr=False, compare=False)
    terms: Mapping[str, str] = field(repr=False, compare=False)

    def branches(self, node: str) -> int:
        """The number of a node's children, ``0`` included. Below a leaf, ``0`` is the only one."""
        return self.forks.get(node, 1)

    def __contains__(self, path: str) -> bool:
        return all(step in _BRANCH_NAMES[: self.branches(path[:depth])] for depth, step in enumerate(path))


_HIERARCHY = json.loads(files(__package__).joinpath("hierarchy.json").read_text(encoding="utf-8"))
AXES = tuple(Axis(**axis) for axis in _HIERARCHY["axes"])


def split_code(text: str) -> list[str]:
    """The four axes of ``TTTT-DDD-AAA-BBB``, with or without its dashes."""
    paths = _DASHES.split(text.strip())
    ends = list(accumulate(axis.length for axis in AXES))
    if len(paths) == 1 and len(paths[0]) == ends[-1]:
        paths = [paths[0][end - axis.length : end] for axis, end in zip(AXES, ends, strict=True)]
    if len(paths) != len(AXES):
        raise InvalidCodeError(text, "a code has the form TTTT-DDD-AAA-BBB")
    for axis, path in zip(AXES, paths, strict=True):
        if len(path) != axis.length:
            raise InvalidCodeError(text, f"the {axis.name} axis has {axis.length} characters")
        if not re.fullmatch(r"[0-9a-zA-Z*]+", path):
            raise InvalidCodeError(text, f"the {axis.name} axis is written in digits and letters")
    return paths


def parse_code(text: str) -> str:
    """The canonical form of a label: four paths of the tree, in lower case, joined by dashes."""
    return _parse(text, clutter=False)


def parse_truth(text: str) -> str:
    """Like ``parse_code``, but an axis may be clutter (``CCC``), as in ImageCLEF's truth files."""
    return _parse(text, clutter=True)


def parse_prediction(text: str) -> str:
    """The canonical form of a prediction, which may hold wildcards and may leave the tree."""
    return "-".join(split_code(text)).lower()


def _parse(text: str, clutter: bool) -> str:
    paths = []
    for axis, written in zip(AXES, split_code(text), strict=True):
        path = written.lower()
        if path in axis:
            paths.append(path)
        elif clutter and path.upper().startswith(CLUTTER):
            paths.append(CLUTTER * axis.length)
        else:
            raise InvalidCodeError(text, f"the {axis.name} axis has no {written!r}")
    return "-".join(paths)
