"""``irmanet report``: writes a comparison for the terminal, HTML, Markdown, LaTeX and CSV, text escaped."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import astuple
from itertools import cycle
from os.path import realpath
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from irmanet.core.files import require_suffix, write_csv, write_text
from irmanet.core.outputs import output_file
from irmanet.core.pages import image_uri, write_page
from irmanet.core.terminal import log, print_table
from irmanet.data.drawing import COLOURS, INK, RIGHT
from irmanet.evaluation.intervals import Estimate
from irmanet.runs.comparison.grids import Cell, Grid, LearningCurves
from irmanet.runs.comparison.layout import compare, why_uncompared
from irmanet.runs.comparison.measures import MEASURES, usual_measure
from irmanet.runs.comparison.results import RunResult, read_results
from irmanet.runs.comparison.tables import CLASS_MEASURES, Section, TuningSummary

# Reduces each tuning to its best trial and the named runs, and also returns the tunings' summaries.
BestTrials = Callable[[list[RunResult], list[Path]], tuple[list[RunResult], dict[Path, TuningSummary]]]

_DEFAULT = Path("outputs/report.html")
_STYLE: Any = {"text.parse_math": False, "font.size": 9, "svg.hashsalt": "irmanet"}
_MARGIN = 0.05
_LONGEST_NAME = 28

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "±": r"$\pm$",
    "[": "{[}",  # After \\, a bracket would open an optional argument.
    "*": "{*}",
}


def report(
    folders: Sequence[Path],
    best_trials: BestTrials,
    *,
    out: Sequence[Path] | None,
    force: bool,
    measure: str | None,
    baseline: str | None,
    positive: str | None,
) -> None:
    """Compare the runs below these folders, print the tables, and write them to each file in ``out``."""
    files = {realpath(file): file for file in out or [_DEFAULT]}.values()
    writers = {file: _WRITERS[require_suffix(file, *_WRITERS)] for file in files}
    runs, tunings = best_trials(read_results(folders), [*folders, *([Path(baseline)] if baseline else [])])
    places = {realpath(run.folder): str(run.folder) for run in runs}
    named = baseline and places.get(realpath(baseline), baseline)
    inputs = [table for run in runs for table in run.folder.glob("*.csv")]
    with ExitStack() as stack:
        partials = []
        for file in files:
            overwrite = force or file.absolute() == _DEFAULT.absolute()
            partials.append(stack.enter_context(output_file(file, "report", overwrite, inputs)))
        comparisons = compare(runs, MEASURES[measure] if measure else usual_measure(runs), named, positive)
        sections = [Section(comparison, tunings) for comparison in comparisons]
        print_report(sections)
        for write, partial in zip(writers.values(), partials, strict=True):
            write(partial, sections)
    for file in files:
        print(f"Wrote {file}")
    if named and (reason := why_uncompared(comparisons, named)):
        log(f"Nothing was compared with the baseline {baseline}: {reason}.")


def print_report(sections: Sequence[Section]) -> None:
    for section in sections:
        print(f"{section.title}\n")
        for table in section.tables():
            print_table(table.header, table.rows, table.title, table.note)


def write_report_page(path: Path, sections: Sequence[Section]) -> None:
    write_page(
        path,
        "report.html",
        sections=sections,
        plot=lambda *what: image_uri(interval_plot(*what), "svg+xml"),
        learning_plot=lambda *what: image_uri(learning_plot(*what), "svg+xml"),
    )


def markdown(sections: Sequence[Section]) -> str:
    lines = []
    for section in sections:
        lines += [f"## {_for_markdown(section.title)}", ""]
        for table in section.tables():
            rows = [[_for_markdown(text) for text in row] for row in (table.header, *table.rows)]
            rows.insert(1, ["---"] * len(table.header))
            lines += [f"### {_for_markdown(table.title)}", ""]
            lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
            lines += [_for_markdown(table.note), ""] if table.note else []
    return "\n".join(lines)


def latex(sections: Sequence[Section]) -> str:
    lines = [r"% Needs \usepackage{booktabs,adjustbox}."]
    for section in sections:
        for table in section.tables():
            header, *rows = (" & ".join(map(_for_latex, row)) + r" \\" for row in (table.header, *table.rows))
            lines += [
                r"\begin{table}[htbp]\centering",
                rf"\caption{{{_for_latex(f'{table.title}. {section.title}. {table.note}'.strip())}}}",
                r"\begin{adjustbox}{max width=\linewidth}",
                rf"\begin{{tabular}}{{{'l' * len(table.header)}}}",
                *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
                r"\end{tabular}\end{adjustbox}\end{table}",
                "",
            ]
    return "\n".join(lines)


def write_cells(path: Path, sections: Sequence[Section]) -> None:
    """Write one row for each cell, with unrounded means, for further analysis."""
    factors = dict.fromkeys(f for section in sections for run in section.comparison.runs for f in run.factors)
    rows = [row for section in sections for row in _cell_rows(section, factors)]
    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(path, header, (list(map(row.get, header)) for row in rows))


def _cell_rows(section: Section, factors: dict[str, None]) -> Iterator[dict[str, object]]:
    for grid in section.comparison.grids:
        for (row, column), cell in grid.cells.items():
            run, change = cell.runs[0], grid.changes.get((row, column))
            values: dict[str, object] = {
                "data": run.data,
                "test_set": run.test_set[:6],
                **factors,
                **run.factors,
            }
            values |= {"measure": cell.measure.title, "runs": len(cell.runs), "finished": cell.finished}
            values |= _estimate("mean", "", cell.estimate) | {"seed_std": cell.seed_spread}
            values |= {"fold_mean": cell.mean_of("cv_mean/test"), "fold_std": cell.mean_of("cv_std/test")}
            values |= {"validation": cell.validation, "best": row in grid.best(column)}
            values |= {"baseline": grid.baseline_in(column)}
            values |= _estimate("change", "change_", change.estimate if change else None)
            values |= {"p": change and change.p, "adjusted_p": change and change.adjusted_p}
            for name in CLASS_MEASURES:
                other = Cell(cell.runs, MEASURES[name])
                values |= _estimate(name, f"{name}_", other.estimate)
                values |= {f"{name}_seed_std": other.seed_spread, f"{name}_validation": other.validation}
            values |= {"train_images": run.metrics.get("train/images"), "positive": run.positive}
            if tuning := section.tunings.get(run.folder):
                values |= {"command": tuning.command}
                values |= {f"importance {key}": share for key, share in tuning.importances.items()}
            yield values


def _estimate(name: str, prefix: str, estimate: Estimate | None) -> dict[str, object]:
    numbers = astuple(estimate) if estimate else [None] * 3
    return dict(zip((name, f"{prefix}low", f"{prefix}high"), numbers, strict=True))


_WRITERS: dict[str, Callable[[Path, Sequence[Section]], object]] = {
    ".html": write_report_page,
    ".csv": write_cells,
    ".md": lambda path, sections: write_text(path, markdown(sections)),
    ".tex": lambda path, sections: write_text(path, latex(sections)),
}


def _for_markdown(text: str) -> str:
    # An underscore inside a word, and brackets that no link target follows, mean nothing to Markdown.
    return re.sub(r"[\\`*<>|&~$#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(:\[]", r"\\\g<0>", " ".join(text.split()))


def _for_latex(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in " ".join(text.split()))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens, as before a flag, would become a dash.


def interval_plot(section: Section, grid: Grid, column: str) -> bytes:
    """An SVG of one column: a dot and a bar for each row, and a line at the baseline."""
    rows, baseline = grid.rows, grid.baseline_in(column)
    runs = [run for cell in grid.column(column).values() for run in cell.runs]
    names = [row if len(row) <= _LONGEST_NAME else f"…{row[1 - _LONGEST_NAME :]}" for row in rows]
    with matplotlib.rc_context(_STYLE):
        size = (2.2 + 0.07 * max(map(len, names)), 0.9 + 0.28 * len(rows))
        figure = Figure(size, layout="constrained")
        panel = figure.subplots()
        for place, row in enumerate(rows):
            cell = grid.cells.get((row, column))
            if cell is None or cell.estimate is None:
                continue
            scale, colour = section.scale(cell), INK if row == baseline else RIGHT
            panel.hlines(place, cell.estimate.low * scale, cell.estimate.high * scale, colour)
            panel.plot(cell.estimate.mean * scale, place, "o", color=colour, markersize=5, clip_on=False)
            if row == baseline and len(rows) > 1:
                panel.axvline(cell.estimate.mean * scale, color=INK, linewidth=0.6, linestyle=":")
        panel.set(xlim=axis_limits(section, grid, column), ylim=(len(rows) - 0.5, -0.5), xlabel=section.unit)
        panel.set_title(f"{grid.heading(column)}\n{section.suffix(runs).strip()}".strip(), fontsize=9)
        panel.set_yticks(range(len(rows)), names)
        panel.locator_params("x", nbins=4)
        panel.spines[["top", "right"]].set_visible(False)
        return _svg(figure)


def learning_plot(section: Section, learning: LearningCurves) -> bytes:
    """An SVG of the measure against the number of training images, with a band for the interval."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((4.8, 3.2 + 0.2 * len(learning.curves)), layout="constrained")
        panel = figure.subplots()
        for (name, points), colour in zip(learning.curves.items(), cycle(COLOURS)):
            scaled = [(point, section.scale(point.cell)) for point in points]
            values = [
                (p.images, v * scale) for p, scale in scaled if (v := section.value(p.cell)) is not None
            ]
            panel.plot(*np.reshape(values, (-1, 2)).T, "o-", color=colour, markersize=4, label=f" {name}")
            ends = [
                (p.images, e.low * scale, e.high * scale) for p, scale in scaled if (e := p.cell.estimate)
            ]
            panel.fill_between(*np.reshape(ends, (-1, 3)).T, color=colour, alpha=0.12, linewidth=0)
        panel.set(xlabel="Training images", ylabel=section.unit, xlim=0)
        panel.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower left", frameon=False)
        return _svg(figure)


def _svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def axis_limits(section: Section, grid: Grid, column: str) -> tuple[float, float]:
    """Return axis limits around the intervals, within the measure's range. Only schemes get separate axes."""
    shares = [
        (end, section.scale(cell))
        for (_, at), cell in grid.cells.items()
        if cell.estimate and (at == column or grid.column_factor != "scheme")
        for end in (cell.estimate.low, cell.estimate.high)
    ] or [(0, 1), (1, 1)]
    (low, scale), (high, _) = min(shares), max(shares)
    margin = _MARGIN * (high - low or 1)
    return max(low - margin, 0) * scale, min(high + margin, 1) * scale
