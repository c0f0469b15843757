"""IRMA codes in words."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from irmanet.errors import IrmanetError
from irmanet.irma.code import AXES, WILDCARD, Axis


def read_code_table(path: Path) -> dict[str, dict[str, str]]:
    """Every node's term by axis, from the official table (``code-2008-04-14.txt``)."""
    # The table is ASCII. Any other file only has to decode far enough to be refused.
    _, *sections = re.split(r"(?m)^\W*\*+ *(\w+) *\*+\s*$", path.read_text("utf-8", errors="replace"))
    table = {
        name.lower(): dict(re.findall(r"(?m)^\s*\[(\w+)\] *(.*?)\s*$", body))
        for name, body in zip(sections[::2], sections[1::2], strict=True)
    }
    if missing := [axis.name for axis in AXES if not table.get(axis.name)]:
        raise IrmanetError(f"{path} is not the IRMA code table: it has no section '*** {missing[0]} ***'.")
    return table


class Terms:
    """The words for the codes in the ImageCLEF labels or, given the official table, for every code."""

    def __init__(self, code_table: Path | None = None) -> None:
        self._terms: Mapping[str, Mapping[str, str]] = (
            read_code_table(code_table) if code_table else {axis.name: axis.terms for axis in AXES}
        )

    def along(self, axis: Axis, path: str) -> list[str]:
        """The terms from the root down to where the path stops being specific; ``[93z]`` if unknown."""
        specific = path.split(WILDCARD)[0].rstrip("0")
        nodes = [specific[:depth] for depth in range(1, len(specific) + 1)]
        return [self._terms[axis.name].get(node, f"[{node}]") for node in nodes] or ["unspecified"]

    def describe(self, label: str, axes: Sequence[Axis] = AXES) -> str:
        """A label in words, such as ``chest, bones, left ribs``, with ``;`` between axes."""
        return "; ".join(", ".join(words) for words in map(self.along, axes, label.split("-")))

    def brief(self, label: str, axes: Sequence[Axis] = AXES) -> str:
        """A label in few words; of a whole code, the body part and view: ``left hand; posteroanterior``."""
        words = {
            axis.name: self.along(axis, path) for axis, path in zip(axes, label.split("-"), strict=False)
        }
        if "direction" in words:  # The last level is a posture, which says little without the view.
            view = words["direction"][1:] or words["direction"]
            words["direction"] = [", ".join(term.partition(" (")[0] for term in view)]
        return "; ".join(words[name][-1] for name in (["anatomy", "direction"] if len(axes) > 1 else words))
