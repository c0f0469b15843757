"""A comparison as tables of text, which every output format shows alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import yaml

from irmanet.evaluation.intervals import Estimate
from irmanet.evaluation.metrics import OF_A_FINDING
from irmanet.evaluation.statistics import ImageMean
from irmanet.runs.comparison.grids import (
    FRACTION,
    NONE,
    Cell,
    Change,
    Comparison,
    Grid,
    LearningCurves,
    learning_curves,
    name_of,
)
from irmanet.runs.comparison.measures import MEASURES, finding_or_mean, further_measures
from irmanet.runs.comparison.results import RunResult

SIGNIFICANCE = 0.05
_PUBLISHED = yaml.safe_load(files(__package__).joinpath("published.yaml").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class TextTable:
    """A table of text. The HTML page also plots the ``grid`` or ``learning`` curves behind it."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    grid: Grid | None = None
    learning: LearningCurves | None = None


@dataclass(frozen=True)
class TuningSummary:
    """A tuning's tables, the command that trains like its best trial, and each tuned key's importance."""

    tables: Sequence[TextTable]
    command: str
    importances: Mapping[str, float]


@dataclass(frozen=True)
class Section:
    """All tables of one test set. ``tunings`` holds the tunings, by the folder of their best trial."""

    comparison: Comparison
    tunings: Mapping[Path, TuningSummary] = field(default_factory=dict)

    @property
    def title(self) -> str:
        runs = self.comparison.runs
        split = "the official split" if self._official else "not comparable with published figures"
        test = f"{self._split} set {runs[0].test_set[:6]}{self.per_group}; {split}"
        test = test if self.comparison.tested else "no test images"
        return f"{', '.join(sorted({run.data for run in runs}))} ({test})"

    @property
    def per_group(self) -> str:
        return ", for each group" * self.comparison.runs[0].by_group

    @property
    def unit(self) -> str:
        measure = self.comparison.measure
        if measure.is_unbounded or not measure.is_error:
            return f"{self._split.capitalize()} {measure.heading}"
        return f"{'Total' if self._official else 'Mean'} {self._split} {measure.title}"

    def suffix(self, runs: Sequence[RunResult]) -> str:
        """Return a title's suffix that says whether the measure is of a positive class or a macro mean."""
        return f" ({finding_or_mean(runs)})" if self.comparison.measure.name in OF_A_FINDING else ""

    def value(self, cell: Cell) -> float | None:
        """Return a cell's mean on the test images or, if there are none, on the validation images."""
        if not self.comparison.tested:
            return cell.validation
        return cell.estimate.mean if cell.estimate else None

    def scale(self, cell: Cell) -> float:
        """Return the factor from a mean to the number shown. On the official split, errors are totals."""
        if not cell.measure.is_error:
            return 100 if cell.measure.in_percent else 1
        return len(cell.statistic.values) if self._official and isinstance(cell.statistic, ImageMean) else 1

    def tables(self) -> Iterator[TextTable]:
        for run in (run for run in self.comparison.runs if run.folder in self.tunings):
            yield from self.tunings[run.folder].tables
        for grid in self.comparison.grids:
            yield self._results(grid)
            if grid.changes:
                yield self._changes(grid)
            if self._official:
                yield from self._published(grid)
            yield from self._class_metrics(grid)
        yield from map(self._learning, learning_curves(self.comparison))
        if best := [row for grid in self.comparison.grids if len(grid.rows) > 1 for row in self._best(grid)]:
            header = [
                self.comparison.grids[0].column_factor,
                "runs",
                "best",
                "validation",
                self._scored,
                "folder",
            ]
            title = f"The best of each column, chosen on validation{self.suffix(self.comparison.runs)}"
            yield TextTable(title, header, best)
        if self._official:
            header = ["source", "method", "measure", "figure", "compare with"]
            yield TextTable("Published on this split", header, _PUBLISHED["headlines"])
        yield self._folders()
        if unfinished := [[run.name, run.status] for run in self.comparison.runs if run.status != "FINISHED"]:
            yield TextTable("Unfinished runs", ["run", "status"], unfinished)

    @property
    def _official(self) -> bool:
        return self.comparison.tested and all(run.official for run in self.comparison.runs)

    @property
    def _split(self) -> str:
        return self.comparison.split

    @property
    def _scored(self) -> str:
        return self._split if self.comparison.tested else "test"

    def _number(self, value: float, cell: Cell, sign: str = "") -> str:
        scale = self.scale(cell)
        return f"{value * scale:{sign}.{3 if scale == 1 else 1}f}"

    def _interval(self, estimate: Estimate, cell: Cell, sign: str = "") -> str:
        mean, low, high = (self._number(v, cell, sign) for v in (estimate.mean, estimate.low, estimate.high))
        return f"{mean} [{low}, {high}]"

    def _text(self, cell: Cell) -> str:
        if not self.comparison.tested and cell.validation is not None:
            return self._number(cell.validation, cell) + f"; {cell.finished} runs" * (cell.finished > 1)
        if cell.estimate is None and cell.predates_measure:
            return "older run: no such measure"
        wildcards = cell.runs[0].wildcards and not self.comparison.measure.of_matches
        if cell.estimate is None and wildcards and cell.finished:
            return "with wildcards: see --measure wildcard_error"
        if cell.estimate is None:
            return "no such measure" if cell.finished else cell.runs[0].status.lower()
        parts = [self._interval(cell.estimate, cell), *(["with wildcards"] if wildcards else [])]
        if (spread := cell.seed_spread) is not None:
            parts.append(f"{cell.measured} runs ± {self._number(spread, cell)}")
        mean, spread = cell.mean_of("cv_mean/test"), cell.mean_of("cv_std/test")
        if mean is not None and spread is not None:
            parts.append(f"folds {self._number(mean, cell)} ± {self._number(spread, cell)}")
        if unfinished := len(cell.runs) - cell.finished:
            parts.append(f"{unfinished} unfinished")
        return "; ".join(parts)

    def _short_text(self, cell: Cell) -> str:
        if not self.comparison.tested and cell.validation is not None:
            return self._number(cell.validation, cell)
        if cell.estimate is None:
            return "older run" if cell.predates_measure else NONE
        spread = "" if cell.seed_spread is None else f" ± {self._number(cell.seed_spread, cell)}"
        some = f" ({cell.measured} of {cell.finished} runs)" if cell.measured < cell.finished else ""
        return self._interval(cell.estimate, cell) + spread + some

    def _change(self, change: Change, cell: Cell) -> str:
        clear = change.adjusted_p < SIGNIFICANCE
        better = (change.estimate.mean < 0) == self.comparison.measure.is_error
        verdict = (" better" if better else " worse") if clear else ""
        p = "p<0.01" if change.adjusted_p < 0.01 else f"p={change.adjusted_p:.2f}"
        return f"{self._interval(change.estimate, cell, '+')} {p}{verdict}"

    def _results(self, grid: Grid) -> TextTable:
        rows = _pivot(grid, grid.rows, lambda place: self._text(grid.cells[place]))
        title = f"{self.unit}{self.suffix(grid.runs)}: {grid.title}".removesuffix(": ")
        note = self._note(rows) + (_how_to_name_a_finding(grid) if self.suffix(grid.runs) else "")
        return TextTable(title, _header(grid), rows, note, grid if self.comparison.tested else None)

    def _class_metrics(self, grid: Grid) -> Iterator[TextTable]:
        """Yield a table of ``further_measures``, with a row for each finished cell."""
        places = [(row, column) for column in grid.columns for row in grid.rows]
        cells = {place: cell for place in places if (cell := grid.cells.get(place)) and cell.finished}
        measures = [MEASURES[name] for name in further_measures([cell.runs[0] for cell in cells.values()])]
        factors = [grid.row_factor, grid.column_factor][: 1 + (len(grid.columns) > 1)]
        header = [*factors, *(measure.heading for measure in measures)]
        rows = [
            [*place[: len(factors)], *(self._short_text(Cell(cell.runs, measure)) for measure in measures)]
            for place, cell in cells.items()
        ]
        if rows:
            has_finding = any(run.positive for run in grid.runs)
            what = f"metrics ({finding_or_mean(grid.runs)})" if has_finding else "macro means over classes"
            what = "metrics" if all(run.scheme.is_ordered for run in grid.runs) else what
            title = f"{self._split.capitalize()} {what}: {grid.title}".removesuffix(": ")
            yield TextTable(title, header, rows, self._note(rows) + _how_to_name_a_finding(grid))

    def _learning(self, learning: LearningCurves) -> TextTable:
        rows = [
            [name, f"{point.fraction:g}", str(point.images), self._text(point.cell)]
            for name, points in learning.curves.items()
            for point in points
        ]
        header = ["runs", FRACTION, "training images", self.unit]
        runs = [run for points in learning.curves.values() for point in points for run in point.cell.runs]
        title = f"Learning curve: {learning.scheme}{self.suffix(runs)}"
        return TextTable(title, header, rows, self._note(rows), learning=learning)

    def _note(self, rows: Sequence[Sequence[str]]) -> str:
        if not self.comparison.tested:
            return "The validation images also chose checkpoints and thresholds, so these are optimistic."
        note = f"In brackets: 95% interval over the {self._split} {self.comparison.units}."
        if any("±" in text for row in rows for text in row):
            note += " ±: standard deviation over runs or folds."
        if any("; folds " in text for row in rows for text in row):
            note += ' The number before "folds" is that of the fold that validated best.'
        if any(text.startswith("older run") for row in rows for text in row):
            note += " An older run kept no probabilities; irmanet evaluate gives its metrics."
        return note

    def _changes(self, grid: Grid) -> TextTable:
        def text(place: tuple[str, str]) -> str:
            if place not in grid.changes:
                return NONE
            baseline = grid.baseline_in(place[1])
            stands_in = f" (from {baseline})" if baseline != grid.baseline else ""
            return self._change(grid.changes[place], grid.cells[place]) + stands_in

        rows = _pivot(grid, [row for row in grid.rows if row != grid.baseline], text)
        note = (
            f"Paired by {self.comparison.units.removesuffix('s')}; "
            f"p is adjusted for the number of tests in this table, {len(grid.changes)} (Holm). "
            f'Without "better" or "worse", these runs do not show a difference. {_seeds_note(grid)}'
        )
        title = f"Change from {grid.row_factor}={grid.baseline}{self.suffix(grid.runs)}: {grid.title}"
        return TextTable(title.removesuffix(": "), _header(grid), rows, note)

    def _best(self, grid: Grid) -> Iterator[list[str]]:
        """Yield a row for each column's winner, or for each of several that tie."""
        for column in grid.columns:
            cells, best = grid.column(column), grid.best(column)
            finished = [cell.finished for cell in cells.values()]
            if not best:
                reason = "no common validation" if any(finished) else "unfinished"
                yield [column, grid.title, f"none: {reason}", NONE, NONE, NONE]
            remarks = " (tied)" * (len(best) > 1) + ("" if all(finished) else " (so far)")
            for row in best:
                cell, mean = cells[row], cells[row].validation or 0.0
                validation = f"{mean:.3f}" if self.comparison.measure.is_error else self._number(mean, cell)
                test = self._number(cell.estimate.mean, cell) if cell.estimate else NONE
                yield [column, grid.title, grid.settings_of(row) + remarks, validation, test, cell.folders]

    def _folders(self) -> TextTable:
        """List the runs behind each cell, so that a reader can go on with one of them."""
        cells = self.comparison.cells
        runs = [cell.runs[0] for cell in cells]
        rows = [[name_of(cell.runs[0], runs), cell.folders] for cell in cells]
        return TextTable("Folders", ["runs", "folder"], rows)

    def _published(self, grid: Grid) -> Iterator[TextTable]:
        by_model = _PUBLISHED.get(self.comparison.measure.title, {})

        def published(place: tuple[str, str]) -> str:
            factors = grid.cells[place].runs[0].factors
            by_column = by_model.get(factors["model"], {}).get(factors["input"], {})
            return str(by_column.get(factors.get("features.size", factors["scheme"]), NONE))

        rows = _pivot(grid, grid.rows, published)
        if any(text != NONE for row in rows for text in row[1:]):
            yield TextTable(f"As published, beside {grid.title}", _header(grid), rows)


def _how_to_name_a_finding(grid: Grid) -> str:
    if any(run.has_two_classes and run.positive is None for run in grid.runs):
        return " If one of two classes is a finding, --positive LABEL gives its metrics."
    return ""


def _seeds_note(grid: Grid) -> str:
    with_seeds = [
        max(grid.cells[row, column].measured, grid.cells[grid.baseline_in(column), column].measured) > 1
        for row, column in grid.changes
    ]
    if all(with_seeds):
        return "Intervals and p also count the variation between seeds."
    if any(with_seeds):
        return "Intervals and p also count the variation between seeds, where either row has several."
    return "With one seed each, the luck of a training run is not counted."


def _header(grid: Grid) -> list[str]:
    return [grid.row_factor, *map(grid.heading, grid.columns)]


def _pivot(grid: Grid, rows: Sequence[str], text: Callable[[tuple[str, str]], str]) -> list[list[str]]:
    return [
        [row, *(text((row, column)) if (row, column) in grid.cells else NONE for column in grid.columns)]
        for row in rows
    ]
