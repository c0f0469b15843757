"""How codes are related: by their common ancestors, and as each other's mirror images."""

from collections.abc import Sequence

import numpy as np

from irmanet.irma.code import AXES
from irmanet.irma.schemes import Scheme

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


def lineages(scheme: Scheme, classes: Sequence[str]) -> np.ndarray:
    """``(levels, classes)``: an id for each class's ancestor at each level of each axis."""
    levels = [
        np.unique([label.split("-")[at][:depth] for label in classes], return_inverse=True)[1]
        for at, axis in enumerate(scheme.axes)
        for depth in range(1, axis.length + 1)
    ]
    return np.array(levels, dtype=np.int64).reshape(-1, len(classes))
