"""Writes a report and its plots for the terminal, HTML, Markdown, LaTeX and CSV. Users' text is escaped."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from irmanet.core.files import write_csv
from irmanet.core.pages import image_uri, write_page
from irmanet.core.terminal import print_table
from irmanet.data.drawing import COLOURS, INK, RIGHT
from irmanet.runs.comparison.grids import OVERVIEW_COLUMNS, Grid, LearningCurves, csv_cells
from irmanet.runs.comparison.tables import Section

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

_CSV_FIGURES = ("mean", "low", "high", "seed_std", "fold_mean", "fold_std", "validation")
_CSV_CHANGES = ("change", "change_low", "change_high", "p", "adjusted_p")


def interval_plot(section: Section, grid: Grid, column: str) -> bytes:
    """An SVG of one column: a dot and a bar for each row, and a line at the baseline."""
    rows, baseline = grid.rows, grid.baseline_in(column)
    runs = [run for (_, at), cell in grid.cells.items() if at == column for run in cell.runs]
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
        panel.set_title(f"{grid.heading(column)}\n{section.whose(runs).strip()}".strip(), fontsize=9)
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
            values = [
                (p.images, v * section.scale(p.cell))
                for p in points
                if (v := section.value(p.cell)) is not None
            ]
            panel.plot(*np.reshape(values, (-1, 2)).T, "o-", color=colour, markersize=4, label=f" {name}")
            ends = [
                (p.images, estimate.low * section.scale(p.cell), estimate.high * section.scale(p.cell))
                for p in points
                if (estimate := p.cell.estimate)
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
            lines += [
                f"### {_for_markdown(table.title)}",
                "",
                *(f"| {' | '.join(row)} |" for row in rows),
                "",
            ]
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
    """One row for each cell, with unrounded means, for further analysis."""
    factors = list(
        dict.fromkeys(f for section in sections for run in section.comparison.runs for f in run.factors)
    )
    header = ["data", "test_set", *factors, "measure", "runs", "finished", *_CSV_FIGURES, "best", "baseline"]
    searches = {
        folder: {"command": search.command} | {f"importance {k}": v for k, v in search.importances.items()}
        for section in sections
        for folder, search in section.searches.items()
    }
    of_searches = list(dict.fromkeys(name for columns in searches.values() for name in columns))
    rows = (
        [*row, *map(searches.get(folder, {}).get, of_searches)]
        for folder, row in _cell_rows(sections, factors)
    )
    header += [*_CSV_CHANGES, *OVERVIEW_COLUMNS, "train_images", "positive", *of_searches]
    write_csv(path, header, rows)


def _cell_rows(sections: Sequence[Section], factors: Sequence[str]) -> Iterator[tuple[Path, list[object]]]:
    for grid in (grid for section in sections for grid in section.comparison.grids):
        for (row, column), cell in grid.cells.items():
            run, change = cell.runs[0], grid.changes.get((row, column))
            figures: list[object] = [
                *(run.data, run.test_set[:6], *map(run.factors.get, factors)),
                *(cell.measure.title, len(cell.runs), cell.finished),
                *(astuple(cell.estimate) if cell.estimate else [None] * 3),
                *(
                    cell.seed_spread,
                    cell.mean_of("cv_mean/test"),
                    cell.mean_of("cv_std/test"),
                    cell.validation,
                ),
                *(row in grid.best(column), grid.baseline_in(column)),
                *((*astuple(change.estimate), change.p, change.adjusted_p) if change else [None] * 5),
                *csv_cells(cell),
                *(run.metrics.get("train/images"), run.positive),
            ]
            yield run.folder, figures


def _for_markdown(text: str) -> str:
    # An underscore inside a word, and brackets that no link target follows, mean nothing to Markdown.
    return re.sub(r"[\\`*<>|&~$#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(:\[]", r"\\\g<0>", " ".join(text.split()))


def _for_latex(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in " ".join(text.split()))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens, as before a flag, would become a dash.
