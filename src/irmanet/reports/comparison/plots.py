"""A grid's figures with their intervals, and learning curves."""

import io
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from irmanet.reports.comparison.grids import Grid
from irmanet.reports.comparison.learning_curves import LearningCurves
from irmanet.reports.comparison.tables import Section
from irmanet.reports.drawing import COLOURS, INK, RIGHT

_STYLE: Any = {"text.parse_math": False, "font.size": 9, "svg.hashsalt": "irmanet"}
_MARGIN = 0.05
_LONGEST_NAME = 28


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
                (p.images, own.low * section.scale(p.cell), own.high * section.scale(p.cell))
                for p in points
                if (own := p.cell.estimate)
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
    """Around the intervals, but never beyond what the measure can be. Only schemes differ in their axes."""
    shares = [
        (end, section.scale(cell))
        for (_, at), cell in grid.cells.items()
        if cell.estimate and (at == column or grid.column_factor != "scheme")
        for end in (cell.estimate.low, cell.estimate.high)
    ] or [(0, 1), (1, 1)]
    (low, scale), (high, _) = min(shares), max(shares)
    margin = _MARGIN * (high - low or 1)
    return max(low - margin, 0) * scale, min(high + margin, 1) * scale
