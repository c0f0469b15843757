"""Runs arranged in grids by what was varied, with intervals and tests against a baseline."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, stdev
from typing import TypeVar

import numpy as np

from irmanet.errors import IrmanetError
from irmanet.evaluation.intervals import Estimate, holm, mean_interval, paired_p_value, share_interval
from irmanet.reports.results import Measure, RunResult

NONE = "-"
_USUAL_ORDER = (
    *("original", "clahe", "nlmeans", "layered", "padded", "padded_layered"),
    *("technical", "directional", "anatomical", "biological", "irma"),
    *("radon", "hog", "raw"),
)
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Cell:
    """The runs that differ only by seed."""

    runs: Sequence[RunResult]
    measure: Measure

    @cached_property
    def _per_run(self) -> list[np.ndarray]:
        return [values for run in self.runs if (values := self.measure.per_image(run)) is not None]

    @property
    def finished(self) -> int:
        return sum(run.status == "FINISHED" for run in self.runs)

    @cached_property
    def values(self) -> np.ndarray | None:
        """Each test image's value, averaged over the seeds."""
        return np.mean(self._per_run, axis=0) if self._per_run else None

    @cached_property
    def estimate(self) -> Estimate | None:
        if self.values is None:
            return None
        return mean_interval(self.values) if self.measure.is_error else share_interval(self.values)

    @property
    def seed_spread(self) -> float | None:
        return stdev(float(values.mean()) for values in self._per_run) if len(self._per_run) > 1 else None

    def mean_of(self, prefix: str) -> float | None:
        """The finished runs' mean of the measure's metric under a prefix such as ``val``, if all have it."""
        by_class = prefix.endswith("val") and self.runs[0].uniform and not self.measure.of_matches
        name = f"{prefix}/{'balanced_' if by_class else ''}{self.measure.metric(self.runs[0].scheme)}"
        finished = [run.metrics for run in self.runs if run.metrics]
        return (
            fmean(run[name] for run in finished)
            if finished and all(name in run for run in finished)
            else None
        )

    @property
    def validation(self) -> float | None:
        """What a setting is chosen by: the mean over folds where there are folds."""
        over_folds = self.mean_of("cv_mean/val")
        return self.mean_of("val") if over_folds is None else over_folds


@dataclass(frozen=True)
class Change:
    """A cell less its baseline, image by image. ``adjusted_p`` allows for all tests in the grid."""

    estimate: Estimate
    p: float
    adjusted_p: float


@dataclass(frozen=True)
class Grid:
    """Cells by row and column, for one value of every other factor."""

    fixed: Mapping[str, str]
    row_factor: str
    column_factor: str
    cells: Mapping[tuple[str, str], Cell]
    baseline: str = field(default="")

    @property
    def rows(self) -> list[str]:
        return ordered(row for row, _ in self.cells)

    @property
    def columns(self) -> list[str]:
        return ordered(column for _, column in self.cells)

    @property
    def title(self) -> str:
        return ", ".join(f"{factor}={value}" for factor, value in self.fixed.items())

    @cached_property
    def changes(self) -> dict[tuple[str, str], Change]:
        differences = {}
        for (row, column), cell in self.cells.items():
            base = self.cells.get((self.baseline, column))
            if row != self.baseline and base and base.values is not None and cell.values is not None:
                differences[row, column] = cell.values - base.values
        p_values = [paired_p_value(values) for values in differences.values()]
        estimates = (mean_interval(values, least=-1) for values in differences.values())
        return dict(zip(differences, map(Change, estimates, p_values, holm(p_values)), strict=True))

    def best(self, column: str) -> list[str]:
        """The rows with the best validation figure. None win unless all were validated alike."""
        cells = {
            row: cell for (row, at), cell in self.cells.items() if at == column and cell.values is not None
        }
        scores = {
            row: round(cell.validation, 9) for row, cell in cells.items() if cell.validation is not None
        }
        alike = len({(cell.runs[0].validated_on, cell.runs[0].uniform) for cell in cells.values()}) == 1
        if not alike or len(scores) < len(cells):
            return []
        top = (min if next(iter(cells.values())).measure.is_error else max)(scores.values())
        return ordered(row for row, score in scores.items() if score == top)


@dataclass(frozen=True)
class Comparison:
    """The runs of one test set."""

    runs: Sequence[RunResult]
    measure: Measure
    grids: Sequence[Grid]


def compare(runs: Sequence[RunResult], measure: Measure, baseline: str | None = None) -> list[Comparison]:
    """One comparison for each test set. ``baseline`` is a row's name or a run's folder."""
    comparisons = [
        Comparison(group, measure, _grids(group, measure, baseline))
        for group in _grouped(runs, lambda run: run.test_set).values()
    ]
    grids = [grid for comparison in comparisons for grid in comparison.grids]
    if baseline and not any(_named_row(grid.cells, baseline) for grid in grids):
        rows = ", ".join(ordered(row for grid in grids for row in grid.rows))
        raise IrmanetError(f"The baseline {baseline} is neither one of these runs nor a row ({rows}).")
    return comparisons


def _grids(runs: Sequence[RunResult], measure: Measure, baseline: str | None) -> list[Grid]:
    """An ensemble is one more row of each grid that has its scheme, and so is tested against its members."""
    plain = [run for run in runs if not run.is_ensemble] or runs
    ensembles = [run for run in runs if run not in plain]
    row_factor, column_factor, rest = _layout(plain)
    grids = []
    by_rest = _grouped(plain, lambda run: tuple((f, run.factors[f]) for f in rest if f in run.factors))
    for fixed, members in by_rest.items():
        places = _grouped(
            members, lambda run: (run.factors.get(row_factor, NONE), run.factors[column_factor])
        )
        first, columns = ordered(row for row, _ in places)[0], {column for _, column in places}
        for run in ensembles:
            if column_factor == "scheme" and run.factors["scheme"] in columns:
                places[run.factors["model"], run.factors["scheme"]] = [run]
        cells = {place: Cell(_one_for_each_seed(same), measure) for place, same in places.items()}
        grids.append(
            Grid(dict(fixed), row_factor, column_factor, cells, _named_row(cells, baseline) or first)
        )
    shown = [run for grid in grids for cell in grid.cells.values() for run in cell.runs]
    apart = [run for run in ensembles if run not in shown]
    grids.sort(key=lambda grid: [_rank(value) for value in grid.fixed.values()])
    return [*grids, *(_grids(apart, measure, baseline) if apart else [])]


def _layout(runs: Sequence[RunResult]) -> tuple[str, str, list[str]]:
    """The factor of the rows, that of the columns, and those that part the runs into grids."""

    def varies(factor: str, among: Sequence[RunResult]) -> bool:
        return len({run.factors.get(factor) for run in among}) > 1

    factors = list(dict.fromkeys(factor for run in runs for factor in run.factors))
    models = _grouped(runs, lambda run: run.factors["model"]).values()
    # What only goes with the model, such as the autoencoder's features, is no factor of its own.
    free = [factor for factor in factors if any(varies(factor, group) for group in models)]
    # Different schemes are different questions, so they are never rows, which are tested against each other.
    candidates = [*(["input"] if "input" in free else []), *(["model"] if len(models) > 1 else [])]
    row_factor, *others = [*candidates, *(f for f in free if f not in ("input", "scheme"))] or ["model"]
    settings = [factor for factor in others if "." in factor and all(factor in run.factors for run in runs)]
    column_factor = "scheme" if varies("scheme", runs) or not settings else settings[0]
    rest = [factor for factor in factors if factor not in (row_factor, column_factor)]
    if row_factor == "model":
        rest = [factor for factor in rest if factor in free or not varies(factor, runs)]
    return row_factor, column_factor, rest


def _one_for_each_seed(runs: Sequence[RunResult]) -> list[RunResult]:
    """A run that was only repeated adds nothing to a spread. A finished one counts before any other."""
    return list({run.seed: run for run in sorted(runs, key=lambda run: run.status == "FINISHED")}.values())


def _named_row(cells: Mapping[tuple[str, str], Cell], name: str | None) -> str | None:
    rows = (row for (row, _), cell in cells.items() if name in (row, *(str(run.folder) for run in cell.runs)))
    return next(rows, None)


def _grouped(runs: Iterable[RunResult], key: Callable[[RunResult], Key]) -> dict[Key, list[RunResult]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def ordered(values: Iterable[str]) -> list[str]:
    """Distinct values in the papers' order, and numbers by size."""
    return sorted(set(values), key=_rank)


def _rank(value: str) -> tuple[int, str, float, str]:
    numbered = re.fullmatch(r"(.*?)(\d+\.?\d*(?:e-?\d+)?)", value)
    stem, number = (numbered[1], float(numbered[2])) if numbered else (value, 0.0)
    return (_USUAL_ORDER.index(stem) if stem in _USUAL_ORDER else len(_USUAL_ORDER), stem, number, value)
