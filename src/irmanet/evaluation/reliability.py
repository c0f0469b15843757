"""Whether answers given with some confidence are right that often."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from irmanet.irma.code import WILDCARD

BANDS = 10


@dataclass(frozen=True)
class Band:
    """The answers whose confidence lies in one tenth of the range."""

    images: int
    confidence: float
    accuracy: float


def agrees(truth: str, answer: str) -> bool:
    """Whether nothing that an answer says is wrong. A wildcard says nothing."""
    return len(truth) == len(answer) and all(b in (a, WILDCARD) for a, b in zip(truth, answer, strict=True))


def reliability(outcomes: Iterable[tuple[float, bool]]) -> list[Band]:
    """The bands that hold any of these pairs of confidence and whether the answer was right."""
    bands = defaultdict(list)
    for confidence, right in outcomes:
        bands[min(int(confidence * BANDS), BANDS - 1)].append((confidence, right))
    return [Band(len(band), *map(fmean, zip(*band, strict=True))) for _, band in sorted(bands.items())]


def calibration_error(bands: Sequence[Band]) -> float:
    """The expected calibration error: the mean gap between an image's band's confidence and accuracy."""
    return fmean([abs(band.confidence - band.accuracy) for band in bands], [band.images for band in bands])
