"""Grids of runs with intervals and tests against a baseline, their overview, and learning curves."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any, NamedTuple

from irmanet.evaluation.intervals import Estimate, holm, with_seed_variation
from irmanet.evaluation.one_vs_rest import MACRO_MEANS
from irmanet.evaluation.statistics import Statistic
from irmanet.runs.comparison.results import MEASURES, Measure, RunResult

NONE = "-"
_USUAL_ORDER = (
    *("original", "clahe", "nlmeans", "layered", "padded", "padded_layered"),
    *("technical", "directional", "anatomical", "biological", "irma"),
    *("radon", "hog", "raw"),
)

FRACTION = "split.train_fraction"

_NAMES = (*MACRO_MEANS, "sample_f1")
OVERVIEW_COLUMNS = [
    f"{name}{part}" for name in _NAMES for part in ("", "_low", "_high", "_seed_std", "_validation")
]


@dataclass(frozen=True)
class Cell:
    """The runs that differ only by seed."""

    runs: Sequence[RunResult]
    measure: Measure

    @cached_property
    def _per_run(self) -> list[Any]:
        """The statistic of each run that has the measure. All are of one type."""
        return [statistic for run in self.runs if (statistic := self.measure.statistic(run))]

    @property
    def finished(self) -> int:
        return sum(run.status == "FINISHED" for run in self.runs)

    @property
    def measured(self) -> int:
        """How many runs have the measure on their test images."""
        return sum(map(self.measure.is_tested_in, self.runs))

    @property
    def predates_measure(self) -> bool:
        """Whether a run is from before irmanet kept probabilities and gave means over classes."""
        tested = (run for run in self.runs if "test/accuracy" in run.metrics)
        older = (not (run.folder / "probabilities.csv").exists() for run in tested)
        return self.measure.name in MACRO_MEANS and any(older)

    @cached_property
    def statistic(self) -> Statistic | None:
        """The statistic, averaged over the seeds."""
        return self._per_run[0].averaged_with(self._per_run[1:]) if self._per_run else None

    @cached_property
    def estimate(self) -> Estimate | None:
        return self.statistic.interval() if self.statistic else None

    @property
    def seed_spread(self) -> float | None:
        return stdev(statistic.value for statistic in self._per_run) if len(self._per_run) > 1 else None

    def change_from(self, baseline: "Cell") -> tuple[Estimate, float]:
        """Return the difference and its p-value, over test images and seeds. Both cells must be measured."""
        statistic: Any = self.statistic
        seeds = ([statistic.value for statistic in cell._per_run] for cell in (self, baseline))
        change, p = statistic.change_from(baseline.statistic)
        return with_seed_variation(change, p, *seeds)

    def mean_of(self, prefix: str) -> float | None:
        """The finished runs' mean of the measure's metric under a prefix such as ``val``, if all have it."""
        by_class = prefix.endswith("val") and self.runs[0].uniform and not self.measure.of_matches
        by_class &= self.measure.name not in MACRO_MEANS and not self.runs[0].scheme.is_multilabel
        name = f"{prefix}/{'balanced_' if by_class else ''}{self.measure.metric(self.runs[0].scheme)}"
        finished = [run.metrics for run in self.runs if run.metrics]
        return (
            fmean(run[name] for run in finished)
            if finished and all(name in run for run in finished)
            else None
        )

    @property
    def validation(self) -> float | None:
        """The validation metric that settings are chosen by. With folds, it is their mean."""
        over_folds = self.mean_of("cv_mean/val")
        return self.mean_of("val") if over_folds is None else over_folds


@dataclass(frozen=True)
class Change:
    """A cell minus its baseline, on the same images. ``adjusted_p`` is Holm-adjusted over the grid."""

    estimate: Estimate
    p: float
    adjusted_p: float


@dataclass(frozen=True)
class Grid:
    """Cells by row and column, for one value of every other factor.

    Attributes:
        named_baseline: The row that the user chose to test the other rows against.
    """

    fixed: Mapping[str, str]
    row_factor: str
    column_factor: str
    cells: Mapping[tuple[str, str], Cell]
    named_baseline: str | None = None

    @property
    def rows(self) -> list[str]:
        return ordered(row for row, _ in self.cells)

    @property
    def columns(self) -> list[str]:
        return ordered(column for _, column in self.cells)

    @property
    def runs(self) -> list[RunResult]:
        return [run for cell in self.cells.values() for run in cell.runs]

    @property
    def title(self) -> str:
        return ", ".join(f"{factor}={value}" for factor, value in self.fixed.items())

    def heading(self, column: str) -> str:
        return column if self.column_factor == "scheme" else f"{self.column_factor}={column}"

    @cached_property
    def baseline(self) -> str:
        """The named row, or else the first row that other rows can be tested against. Ensembles come last."""
        measured = Counter(column for (_, column), cell in self.cells.items() if cell.measured)
        tested = [column for column, cells in measured.items() if cells > 1] or self.columns
        return self.named_baseline or self._first_measured(tested) or self.rows[0]

    def baseline_in(self, column: str) -> str:
        """Return a column's baseline: the first measured row, if an unnamed baseline lacks the measure."""
        cell = self.cells.get((self.baseline, column))
        if self.named_baseline or (cell and cell.measured):
            return self.baseline
        return self._first_measured([column]) or self.baseline

    def _first_measured(self, columns: Sequence[str]) -> str | None:
        rows = [
            (cell.runs[0].is_ensemble, rank(row), row)
            for (row, column), cell in self.cells.items()
            if column in columns and cell.measured
        ]
        return min(rows)[-1] if rows else None

    @cached_property
    def changes(self) -> dict[tuple[str, str], Change]:
        tests: dict[tuple[str, str], tuple[Estimate, float]] = {}
        for (row, column), cell in self.cells.items():
            base = self.cells.get((self.baseline_in(column), column))
            if base and base is not cell and base.statistic and cell.statistic:
                tests[row, column] = cell.change_from(base)
        adjusted = holm([p for _, p in tests.values()])
        return {place: Change(*test, p) for (place, test), p in zip(tests.items(), adjusted, strict=True)}

    def best(self, column: str) -> list[str]:
        """Return the rows with the best validation metric, or no rows unless all were validated alike."""
        in_column = {row: cell for (row, at), cell in self.cells.items() if at == column}
        cells = {
            row: cell for row, cell in in_column.items() if cell.statistic or cell.validation is not None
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

    @property
    def tested(self) -> bool:
        """False if runs have finished without test images."""
        finished = [run.metrics for run in self.runs if run.metrics]
        return not finished or any(name.startswith("test/") for metrics in finished for name in metrics)

    @property
    def units(self) -> str:
        """The unit that intervals and tests resample: patients or images."""
        return "patients" if self.runs[0].patients_in else "images"


def ordered(values: Iterable[str]) -> list[str]:
    """Distinct values in the papers' order, and numbers by size."""
    return sorted(set(values), key=rank)


def rank(value: str) -> tuple[int, str, float, str]:
    numbered = re.fullmatch(r"(.*?)(\d+\.?\d*(?:e-?\d+)?)( \(.*\))?", value)
    stem, number = (numbered[1], float(numbered[2])) if numbered else (value, 0.0)
    return (_USUAL_ORDER.index(stem) if stem in _USUAL_ORDER else len(_USUAL_ORDER), stem, number, value)


class Point(NamedTuple):
    fraction: float
    images: int
    cell: Cell


@dataclass(frozen=True)
class LearningCurves:
    """The learning curves of one scheme, each named by the settings that distinguish it."""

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
        if curves := {settings: curve for settings, curve in points[scheme].items() if len(curve) > 1}:
            shared = set.intersection(*map(set, curves))
            named = {
                _name(settings, shared): sorted(curve, key=lambda p: p.fraction)
                for settings, curve in curves.items()
            }
            yield LearningCurves(scheme, dict(sorted(named.items())))


def _name(settings: Sequence[tuple[str, str]], shared: set[tuple[str, str]]) -> str:
    name = ", ".join(f"{key}={value}" for key, value in settings if (key, value) not in shared)
    return name or dict(settings)["model"]


def overview(grid: Grid, tested: bool) -> tuple[list[str], list[list[str]]]:
    """Return a header and a row of metrics for each finished cell: on test images, or else validation."""
    places = [(row, column) for column in grid.columns for row in grid.rows]
    cells = {place: cell for place in places if (cell := grid.cells.get(place)) and cell.finished}
    multilabel = any(cell.runs[0].scheme.is_multilabel for cell in cells.values())
    measures = [MEASURES[name] for name in (_NAMES if multilabel else MACRO_MEANS)]
    factors = [grid.row_factor, grid.column_factor][: 1 + (len(grid.columns) > 1)]
    rows = [
        [*place[: len(factors)], *(_text(Cell(cell.runs, measure), tested) for measure in measures)]
        for place, cell in cells.items()
    ]
    return [*factors, *(f"{measure.title}{' in %' * measure.in_percent}" for measure in measures)], rows


def csv_cells(cell: Cell) -> list[float | None]:
    values: list[float | None] = []
    for c in (Cell(cell.runs, MEASURES[name]) for name in _NAMES):
        values += [*(astuple(c.estimate) if c.estimate else [None] * 3), c.seed_spread, c.validation]
    return values


def _text(cell: Cell, tested: bool) -> str:
    def number(value: float) -> str:
        return f"{100 * value:.1f}" if cell.measure.in_percent else f"{value:.3f}"

    if not tested and cell.validation is not None:
        return number(cell.validation)
    if cell.estimate is None:
        return "older run" if cell.predates_measure else NONE
    mean, low, high = map(number, astuple(cell.estimate))
    spread = "" if cell.seed_spread is None else f" ± {number(cell.seed_spread)}"
    some = f" ({cell.measured} of {cell.finished} runs)" if cell.measured < cell.finished else ""
    return f"{mean} [{low}, {high}]{spread}{some}"
