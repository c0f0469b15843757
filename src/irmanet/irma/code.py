"""The IRMA code: its four axes, its terms, and how codes are related by ancestry and by mirroring."""

import json
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import accumulate
from pathlib import Path

from irmanet.core.spelling import folded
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
_CORRECTIONS = {wrong.casefold(): right for wrong, right in _HIERARCHY["corrections"].items()}
_MISSPELT = re.compile(rf"\b({'|'.join(map(re.escape, _CORRECTIONS))})\b", re.IGNORECASE)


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


def _corrected(text: str) -> str:
    """Correct the misspellings of the official table."""
    return _MISSPELT.sub(lambda found: _CORRECTIONS.get(found[0].casefold(), found[0]), text)


def _phrases(text: str) -> set[str]:
    """Split terms at their punctuation, so that ``posteroanterior (PA)`` has two names."""
    return {part.strip() for part in re.split("[;,()]", folded(_corrected(folded(text))))} - {""}


class Terms:
    """The words for the codes in the ImageCLEF labels or, given the official table, for every code."""

    def __init__(self, code_table: Path | None = None) -> None:
        self._terms: Mapping[str, Mapping[str, str]] = {axis.name: axis.terms for axis in AXES}
        if code_table:
            self._terms = {
                name: {node: _corrected(term) for node, term in terms.items()}
                for name, terms in read_code_table(code_table).items()
            }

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

    def matching(self, text: str, labels: Sequence[str], axes: Sequence[Axis] = AXES) -> list[str]:
        """The labels that have all the terms in ``text``, such as ``hand`` or ``left hand; PA``.

        Case does not matter, and the official table's spelling works too. If ``text`` is just what
        ``brief`` or ``describe`` gives for some labels, the more specific labels are left out.
        """
        if not (axes and (wanted := _phrases(text))):
            return []
        full = {label: _phrases(self.describe(label, axes)) for label in labels}
        exact = [label for label in labels if wanted in (full[label], _phrases(self.brief(label, axes)))]
        return exact or [label for label in labels if wanted <= full[label]]


_DIRECTION, _ANATOMY = AXES[1:3]
# Nodes that differ only in left and right.
_TWIN_DIRECTIONS = "21/22 49/4a 11a/11b 11g/11h 12a/12b 12g/12h 311/312 321/322 4c1/4c2"
_TWIN_PARTS = (
    "414/415 416/417 421/422 433/434 435/436 437/438 441/442 451/452 453/454 455/456 462/463 464/465 "
    "466/467 514/515 516/517 61/62 914/915 918/919 91a/91b 921/922 933/934 935/936 942/943 953/954 "
    "955/956 961/962"
)
# Skull, spine, arm, ribs and clavicles, breast, pelvis and leg. Heart, liver and stomach lie on one side.
_SYMMETRICAL = ("2", "3", "4", "514", "515", "516", "517", "6", "8", "9")


def mirrored(code: str) -> str | None:
    """The code of a radiograph's mirror image, or None where no such body exists."""
    technique, direction, anatomy, biosystem = code.split("-")
    direction, anatomy = _twin(direction, _TWIN_DIRECTIONS), _twin(anatomy, _TWIN_PARTS)
    if anatomy.startswith(_SYMMETRICAL) and direction in _DIRECTION and anatomy in _ANATOMY:
        return f"{technique}-{direction}-{anatomy}-{biosystem}"
    return None


def _twin(path: str, twins: str) -> str:
    for left, right in (pair.split("/") for pair in twins.split()):
        for node, other in ((left, right), (right, left)):
            if path.startswith(node):
                return other + path.removeprefix(node)
    return path
