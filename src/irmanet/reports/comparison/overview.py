"""The figures that a medical paper gives beside accuracy, for each cell of a grid."""

from dataclasses import astuple

from irmanet.evaluation.one_vs_rest import MACRO_MEANS
from irmanet.reports.comparison.grids import NONE, Cell, Grid
from irmanet.reports.comparison.results import MEASURES

_NAMES = (*MACRO_MEANS, "sample_f1")
CSV_COLUMNS = [
    f"{name}{part}" for name in _NAMES for part in ("", "_low", "_high", "_seed_std", "_validation")
]


def overview(grid: Grid, tested: bool) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each finished cell. Without test images, its figures are of validation."""
    places = [(row, column) for column in grid.columns for row in grid.rows]
    cells = {place: cell for place in places if (cell := grid.cells.get(place)) and cell.finished}
    multilabel = any(cell.runs[0].scheme.is_multilabel for cell in cells.values())
    measures = [MEASURES[name] for name in (_NAMES if multilabel else MACRO_MEANS)]
    factors = [grid.row_factor, grid.column_factor][: 1 + (len(grid.columns) > 1)]
    rows = [
        [*place[: len(factors)], *(_text(Cell(cell.runs, measure), tested) for measure in measures)]
        for place, cell in cells.items()
    ]
    return [*factors, *(f"{own.title}{' in %' * own.in_percent}" for own in measures)], rows


def csv_cells(cell: Cell) -> list[float | None]:
    values: list[float | None] = []
    for own in (Cell(cell.runs, MEASURES[name]) for name in _NAMES):
        values += [*(astuple(own.estimate) if own.estimate else [None] * 3), own.seed_spread, own.validation]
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
