"""Grids of runs with intervals and tests against a baseline, and learning curves."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import inf
from statistics import fmean, stdev
from typing import Any, NamedTuple, TypeVar

from irmanet.core.terminal import as_typed
from irmanet.evaluation.intervals import Estimate, holm, with_seed_variation
from irmanet.evaluation.metrics import MACRO_MEANS, OF_A_FINDING
from irmanet.evaluation.statistics import Statistic
from irmanet.runs.comparison.measures import Measure
from irmanet.runs.comparison.results import RunResult
from irmanet.runs.layout import File
from irmanet.runs.listing import varying

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

NONE = "-"
_USUAL_ORDER = (
    *("original", "clahe", "nlmeans", "layered", "padded", "padded_layered"),
    *("technical", "directional", "anatomical", "biological", "irma"),
    *("radon", "hog", "raw"),
)
FRACTION = "split.train_fraction"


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
    def folders(self) -> str:
        """The runs' folders, as the arguments of a command."""
        return " ".join(as_typed(run.folder) for run in self.runs)

    @property
    def measured(self) -> int:
        """How many runs have the measure on their test images."""
        return sum(map(self.measure.is_tested_in, self.runs))

    @property
    def predates_measure(self) -> bool:
        """Whether a run is from before irmanet kept probabilities and gave means over classes."""
        tested = (run for run in self.runs if "test/accuracy" in run.metrics)
        older = (not (run.tables / File.PROBABILITIES).exists() for run in tested)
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
        ours, theirs = ([statistic.value for statistic in cell._per_run] for cell in (self, baseline))
        change, p = statistic.change_from(baseline.statistic)
        return with_seed_variation(change, p, ours, theirs, inf if self.measure.is_unbounded else 1)

    def mean_of(self, prefix: str) -> float | None:
        """The finished runs' mean of the measure's metric under a prefix such as ``val``, if all have it."""
        by_class = prefix.endswith("val") and self.runs[0].uniform and not self.measure.of_matches
        by_class &= self.measure.name not in OF_A_FINDING and not self.runs[0].scheme.is_multilabel
        by_class &= not self.measure.is_unbounded
        name = f"{prefix}/{'balanced_' if by_class else ''}{self.measure.metric(self.runs[0].scheme)}"
        finished = [run.metrics for run in self.runs if run.metrics]
        has_it = finished and all(name in metrics for metrics in finished)
        return fmean(metrics[name] for metrics in finished) if has_it else None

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

    def column(self, name: str) -> dict[str, Cell]:
        """Return a column's cells by row."""
        return {row: cell for (row, column), cell in self.cells.items() if column == name}

    def settings_of(self, row: str) -> str:
        """Spell a row out, as ``recipe.lr=0.001, input.size=96`` for the row ``0.001, 96``."""
        run = next(cell.runs[0] for (name, _), cell in self.cells.items() if name == row)
        keys = [key for key in self.row_factor.split(", ") if key in run.factors]
        return row if run.is_ensemble else ", ".join(f"{key}={run.factors[key]}" for key in keys) or row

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
        cells = {row: c for row, c in self.column(column).items() if c.statistic or c.validation is not None}
        scores = {row: round(c.validation, 9) for row, c in cells.items() if c.validation is not None}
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
    def cells(self) -> list[Cell]:
        """The cells of all grids in the tables' order. An ensemble, which is in several grids, comes once."""
        cells = (
            grid.cells[place]
            for grid in self.grids
            for place in product(grid.rows, grid.columns)
            if place in grid.cells
        )
        return list({cell.runs[0].folder: cell for cell in cells}.values())

    @property
    def tested(self) -> bool:
        """False if runs have finished without test images."""
        finished = [run.metrics for run in self.runs if run.metrics]
        return not finished or any(name.startswith("test/") for metrics in finished for name in metrics)

    @property
    def split(self) -> str:
        """What the runs are compared on."""
        return "validation" if not self.tested else "out-of-fold" if self.runs[0].out_of_fold else "test"

    @property
    def units(self) -> str:
        """The unit that intervals and tests resample."""
        return "patients" if self.runs[0].patients_in else "groups" if self.runs[0].by_group else "images"


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def varying_factors(runs: Sequence[RunResult]) -> list[str]:
    """Return the factors that are not the same in all runs. A run may lack a factor."""
    absent = dict.fromkeys(factor for run in runs for factor in run.factors)
    return varying({**absent, **run.factors} for run in runs)


def name_of(run: RunResult, among: Sequence[RunResult]) -> str:
    """Name a run by the settings that set it apart from the others, such as ``forest, model.trees=20``."""
    plain = [other for other in among if not other.is_ensemble]
    same_model = [other for other in plain if other.factors["model"] == run.factors["model"]]
    # A setting that only varies with the model, such as the autoencoder's features, tells nothing more.
    keys = [key for key in varying_factors(same_model) if key in run.factors]
    if "scheme" not in keys and "scheme" in varying_factors(among):
        keys.append("scheme")
    has_others = len(same_model) < len(among)
    names = [run.factors["model"]] * (has_others or not keys) + [f"{key}={run.factors[key]}" for key in keys]
    return ", ".join(names)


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
    """Join the cells that differ only in the training fraction into curves."""
    cells = [cell for cell in comparison.cells if cell.finished]
    schemes = grouped(
        (c for c in cells if FRACTION in c.runs[0].factors), lambda c: c.runs[0].factors["scheme"]
    )
    for scheme in ordered(schemes):
        groups = grouped(schemes[scheme], lambda cell: tuple((cell.runs[0].factors | {FRACTION: ""}).items()))
        curves = [curve for curve in groups.values() if len(curve) > 1]
        keys = [key for key in varying_factors([curve[0].runs[0] for curve in curves]) if key != FRACTION]
        named = {
            _name(curve[0].runs[0], keys): sorted(map(_point, curve), key=lambda point: point.fraction)
            for curve in curves
        }
        if named:
            yield LearningCurves(scheme, dict(sorted(named.items())))


def _point(cell: Cell) -> Point:
    images = fmean(run.metrics.get("train/images", 0) for run in cell.runs if run.metrics)
    return Point(float(cell.runs[0].factors[FRACTION]), round(images), cell)


def _name(run: RunResult, keys: Sequence[str]) -> str:
    name = ", ".join(f"{key}={value}" for key, value in run.factors.items() if key in keys)
    return name or run.factors["model"]
