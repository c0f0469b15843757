"""Arranges runs in grids by the settings that were varied, each grid with its baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from irmanet.errors import IrmanetError
from irmanet.runs.comparison.grids import (
    NONE,
    Cell,
    Comparison,
    Grid,
    grouped,
    ordered,
    rank,
    varying_factors,
)
from irmanet.runs.comparison.measures import Measure, require_finding, with_one_finding
from irmanet.runs.comparison.results import RunResult
from irmanet.runs.layout import File

Cells = Mapping[tuple[str, str], Cell]


def compare(
    runs: Sequence[RunResult], measure: Measure, baseline: str | None = None, positive: str | None = None
) -> list[Comparison]:
    """Return one comparison for each test set.

    Args:
        baseline: A row's name or a run's folder.
        positive: The positive class, for the runs that have it as one of two classes.
    """
    tasks = grouped(runs, lambda run: (run.test_set, run.factors["scheme"])).values()
    runs = [run for task in tasks for run in with_one_finding(task, measure, positive)]
    if positive is not None:
        require_finding(runs, positive)
    named = next((run for run in runs if str(run.folder) == baseline), baseline)
    comparisons = [
        Comparison(group, measure, _arranged(group, measure, named))
        for group in map(_with_patients, grouped(runs, lambda run: run.test_set).values())
    ]
    grids = [grid for comparison in comparisons for grid in comparison.grids]
    if baseline and not any(_named_row(grid.cells, named) for grid in grids):
        rows = ", ".join(ordered(row for grid in grids for row in grid.rows))
        raise IrmanetError(f"The baseline {baseline} is neither one of these runs nor a row ({rows}).")
    return comparisons


def why_uncompared(comparisons: Sequence[Comparison], baseline: str) -> str | None:
    """Why nothing was tested against a named baseline, or None if something was."""
    named = next((r for part in comparisons for r in part.runs if str(r.folder) == baseline), baseline)
    places = [
        (grid, cell, column)
        for part in comparisons
        for grid in part.grids
        for (row, column), cell in grid.cells.items()
        if _is_named(row, cell, named)
    ]
    if any(at == column for grid, _, column in places for _, at in grid.changes):
        return None
    measure = comparisons[0].measure.title
    if all(cell.statistic is None for _, cell, _ in places):
        return f"it has no test {measure}"
    if isinstance(named, str):
        return f"no other row in its columns has a test {measure}. Name a run's folder instead"
    return f"no run with other settings has a test {measure} on the same test set and scheme"


def _with_patients(runs: Sequence[RunResult]) -> list[RunResult]:
    """Give all runs of a test set the patient groups of one run, since a paired test needs them to agree."""
    folder = next((run.tables for run in runs if (run.tables / File.PATIENT_GROUPS).is_file()), None)
    return [replace(run, patients_in=folder) if folder else run for run in runs]


def _arranged(runs: Sequence[RunResult], measure: Measure, baseline: RunResult | str | None) -> list[Grid]:
    """Return the usual grids, or a single grid if they compare nothing or split a named run's rivals."""
    grids, single = _grids(runs, measure, baseline), _single_grid(runs, measure, baseline)
    any_measured = any(map(measure.is_tested_in, runs))

    def rivals(grid: Grid) -> int:
        """How many cells share a column with the named run or, without one, with any other cell.

        Once some runs have the measure, only their cells count, since no others can be tested.
        """
        filled = [at for (_, at), cell in grid.cells.items() if cell.measured or not any_measured]
        if not isinstance(baseline, RunResult):
            return len(filled) - len(set(filled))
        columns = {at for (row, at), cell in grid.cells.items() if _is_named(row, cell, baseline)}
        return sum(at in columns for at in filled) - len(columns.intersection(filled))

    if isinstance(baseline, RunResult):
        return [single] if rivals(single) > max(map(rivals, grids)) else grids
    keeps_name = any(_named_row(grid.cells, baseline) for grid in grids)
    return [single] if rivals(single) and not keeps_name and not any(map(rivals, grids)) else grids


def _single_grid(runs: Sequence[RunResult], measure: Measure, baseline: RunResult | str | None) -> Grid:
    """Build one grid with a row for each combination of the settings that vary."""
    plain = [run for run in runs if not run.is_ensemble] or runs
    factors = list(dict.fromkeys(factor for run in plain for factor in run.factors if factor != "scheme"))
    varying = [factor for factor in varying_factors(plain) if factor != "scheme"] or ["model"]

    def place(run: RunResult) -> tuple[str, str]:
        shown = ["model"] if run.is_ensemble else varying
        return ", ".join(run.factors.get(factor, NONE) for factor in shown), run.factors["scheme"]

    cells = {at: Cell(_one_for_each_seed(same), measure) for at, same in grouped(runs, place).items()}
    fixed = {factor: plain[0].factors[factor] for factor in factors if factor not in varying}
    return Grid(fixed, ", ".join(varying), "scheme", cells, _named_row(cells, baseline))


def _grids(runs: Sequence[RunResult], measure: Measure, baseline: RunResult | str | None) -> list[Grid]:
    """Build the usual grids. An ensemble joins each grid of its scheme, and so meets its members."""
    plain = [run for run in runs if not run.is_ensemble] or runs
    ensembles = [run for run in runs if run not in plain]
    row_factor, column_factor, rest = _layout(plain)
    grids = []
    by_rest = grouped(plain, lambda run: tuple((f, run.factors[f]) for f in rest if f in run.factors))
    for fixed, members in by_rest.items():
        places = grouped(members, lambda run: (run.factors.get(row_factor, NONE), run.factors[column_factor]))
        columns = {column for _, column in places}
        for run in ensembles:
            if column_factor == "scheme" and run.factors["scheme"] in columns:
                places[run.factors["model"], run.factors["scheme"]] = [run]
        cells = {place: Cell(_one_for_each_seed(same), measure) for place, same in places.items()}
        grids.append(Grid(dict(fixed), row_factor, column_factor, cells, _named_row(cells, baseline)))
    shown = [run for grid in grids for cell in grid.cells.values() for run in cell.runs]
    apart = [run for run in ensembles if run not in shown]
    grids.sort(key=lambda grid: [rank(value) for value in grid.fixed.values()])
    return [*grids, *(_grids(apart, measure, baseline) if apart else [])]


def _layout(runs: Sequence[RunResult]) -> tuple[str, str, list[str]]:
    """Choose the row factor, the column factor, and the factors that divide the runs into grids."""
    factors = list(dict.fromkeys(factor for run in runs for factor in run.factors))
    models = grouped(runs, lambda run: run.factors["model"]).values()
    # A setting that only varies with the model, such as the autoencoder's features, is not a factor.
    within_models = {factor for group in models for factor in varying_factors(group)}
    free, varying = [factor for factor in factors if factor in within_models], varying_factors(runs)
    # Different schemes are different questions, so they are never rows, which are tested against each other.
    candidates = [*(["input"] if "input" in free else []), *(["model"] if len(models) > 1 else [])]
    row_factor, *others = [*candidates, *(f for f in free if f not in ("input", "scheme"))] or ["model"]
    settings = [factor for factor in others if "." in factor and all(factor in run.factors for run in runs)]
    column_factor = "scheme" if "scheme" in varying or not settings else settings[0]
    rest = [factor for factor in factors if factor not in (row_factor, column_factor)]
    if row_factor == "model":
        rest = [factor for factor in rest if factor in free or factor not in varying]
    return row_factor, column_factor, rest


def _one_for_each_seed(runs: Sequence[RunResult]) -> list[RunResult]:
    """Keep one run for each seed, a finished run if possible. A repetition adds nothing to the spread."""
    by_seed = {run.seed: run for run in sorted(runs, key=lambda run: run.status == "FINISHED")}
    return sorted(by_seed.values(), key=lambda run: run.status != "FINISHED")


def _named_row(cells: Cells, baseline: RunResult | str | None) -> str | None:
    return next((row for (row, _), cell in cells.items() if _is_named(row, cell, baseline)), None)


def _is_named(row: str, cell: Cell, baseline: RunResult | str | None) -> bool:
    """Whether a cell is the named baseline. A run matches by its settings, so its repetition does too."""
    if isinstance(baseline, RunResult):
        return (cell.runs[0].factors, cell.runs[0].test_set) == (baseline.factors, baseline.test_set)
    return row == baseline
