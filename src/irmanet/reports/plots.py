"""A grid's figures with their intervals."""

import io
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from irmanet.reports.comparison import Grid
from irmanet.reports.drawing import INK, RIGHT
from irmanet.reports.tables import Section

_STYLE: Any = {"text.parse_math": False, "font.size": 9, "svg.hashsalt": "irmanet"}


def interval_plot(section: Section, grid: Grid) -> bytes:
    """An SVG with a panel for each column: a dot and a bar for each row, and a line at the baseline."""
    rows, columns = grid.rows, grid.columns
    with matplotlib.rc_context(_STYLE):
        figure = Figure((1.4 + 1.9 * max(2, len(columns)), 0.9 + 0.28 * len(rows)), layout="constrained")
        panels = figure.subplots(
            1, len(columns), sharey=True, sharex=grid.column_factor != "scheme", squeeze=False
        )[0]
        for panel, column in zip(panels, columns, strict=True):
            for place, row in enumerate(rows):
                cell = grid.cells.get((row, column))
                if cell is None or cell.estimate is None:
                    continue
                scale, colour = section.scale(cell), INK if row == grid.baseline else RIGHT
                panel.hlines(place, cell.estimate.low * scale, cell.estimate.high * scale, colour)
                panel.plot(cell.estimate.mean * scale, place, "o", color=colour, markersize=5)
                if row == grid.baseline and len(rows) > 1:
                    panel.axvline(cell.estimate.mean * scale, color=INK, linewidth=0.6, linestyle=":")
            panel.set_title(column, fontsize=9)
            panel.locator_params("x", nbins=4)
            panel.spines[["top", "right"]].set_visible(False)
        panels[0].set_yticks(range(len(rows)), rows)
        panels[0].set_ylim(len(rows) - 0.5, -0.5)
        figure.supxlabel(section.unit, fontsize=9)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
