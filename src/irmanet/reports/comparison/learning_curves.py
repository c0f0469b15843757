"""Runs that differ in the share of the training patients that they learnt from."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from irmanet.reports.comparison.grids import Cell, Comparison, rank

FRACTION = "split.train_fraction"


class Point(NamedTuple):
    fraction: float
    images: int
    cell: Cell


@dataclass(frozen=True)
class LearningCurves:
    """Those of one scheme, each under the settings that tell it from the others."""

    scheme: str
    curves: Mapping[str, Sequence[Point]]


def learning_curves(comparison: Comparison) -> Iterator[LearningCurves]:
    points: dict[str, dict[tuple[tuple[str, str], ...], list[Point]]] = defaultdict(lambda: defaultdict(list))
    for cell in (cell for grid in comparison.grids for cell in grid.cells.values() if cell.finished):
        factors = dict(cell.runs[0].factors)
        if FRACTION in factors:
            images = round(fmean(run.metrics.get("train/images", 0) for run in cell.runs if run.metrics))
            point = Point(float(factors.pop(FRACTION)), images, cell)
            points[factors.pop("scheme")][tuple(factors.items())].append(point)
    for scheme in sorted(points, key=rank):
        if curves := {settings: own for settings, own in points[scheme].items() if len(own) > 1}:
            shared = set.intersection(*map(set, curves))
            named = {
                _name(settings, shared): sorted(own, key=lambda p: p.fraction)
                for settings, own in curves.items()
            }
            yield LearningCurves(scheme, dict(sorted(named.items())))


def _name(settings: Sequence[tuple[str, str]], shared: set[tuple[str, str]]) -> str:
    own = ", ".join(f"{key}={value}" for key, value in settings if (key, value) not in shared)
    return own or dict(settings)["model"]
