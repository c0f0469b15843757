"""A report's plots: intervals, learning curves, and the runs' ROC and precision-recall curves."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from matplotlib.figure import FigureBase

from irmanet.data.drawing import COLOURS, INK, RIGHT
from irmanet.evaluation.overlay import ModelCurves, precision_recall_plot, roc_plot
from irmanet.evaluation.vector_plots import SMALL_FONT, Plot, height_of, wrapped
from irmanet.runs.comparison.grids import Grid, LearningCurves, grouped, learning_curves, name_of, ordered
from irmanet.runs.comparison.measures import finding_or_mean
from irmanet.runs.comparison.tables import Section

KINDS = ("roc", "precision_recall", "intervals", "learning")
_MARGIN = 0.05
_LONGEST_NAME = 28
_LEARNING_INCHES = 4.8


@dataclass(frozen=True)
class Overlay:
    """The curves of all runs of one scheme on one test set, each named by the settings that set it apart."""

    scheme: str
    finding: str
    models: dict[str, ModelCurves]

    @property
    def roc(self) -> Plot:
        return roc_plot(self.models, f"{self.scheme} ({self.finding})")

    @property
    def precision_recall(self) -> Plot:
        return precision_recall_plot(self.models, f"{self.scheme} ({self.finding})")


def overlays(section: Section) -> Iterator[Overlay]:
    """Yield an overlay for each scheme whose runs kept their test probabilities. Seeds are averaged."""
    cells = [cell for cell in section.comparison.cells if any(run.curves for run in cell.runs)]
    schemes = grouped(cells, lambda cell: cell.runs[0].factors["scheme"])
    for scheme in ordered(schemes):
        runs, models = [cell.runs[0] for cell in schemes[scheme]], {}
        for cell in schemes[scheme]:
            first, *others = (run.curves for run in cell.runs if run.curves)
            seeds = f" ({1 + len(others)} runs)" if others else ""
            models[name_of(cell.runs[0], runs) + seeds] = first.averaged_with(others)
        yield Overlay(scheme, finding_or_mean(runs) + section.per_group, models)


def plots_of(sections: Sequence[Section], kinds: Collection[str]) -> list[Plot]:
    """Return the plots of these kinds. Plots that only a page's headings would tell apart get a caption."""
    found = [(kind, *plot) for kind in KINDS if kind in kinds for plot in _plots_of_kind(sections, kind)]
    captions = Counter(kind for kind, _ in {(kind, caption) for kind, caption, _ in found})
    return [plot.with_caption(caption) if captions[kind] > 1 else plot for kind, caption, plot in found]


def _plots_of_kind(sections: Sequence[Section], kind: str) -> Iterator[tuple[str, Plot]]:
    for section in sections:
        comparison = section.comparison
        if kind == "intervals":
            for grid in comparison.grids if comparison.tested else ():
                caption = f"{section.title}: {grid.title}" if len(sections) > 1 else grid.title
                yield from ((caption, interval_plot(section, grid, column)) for column in grid.columns)
        elif kind == "learning":
            for learning in learning_curves(comparison):
                yield f"{section.title}: {learning.scheme}", learning_plot(section, learning)
        else:
            for overlay in overlays(section):
                yield section.title, overlay.roc if kind == "roc" else overlay.precision_recall


def interval_plot(section: Section, grid: Grid, column: str) -> Plot:
    """Plot one column: a dot and a bar for each row, and a line at the baseline."""
    rows, baseline = grid.rows, grid.baseline_in(column)
    runs = [run for cell in grid.column(column).values() for run in cell.runs]
    names = [row if len(row) <= _LONGEST_NAME else f"…{row[1 - _LONGEST_NAME :]}" for row in rows]
    width = 2.2 + 0.07 * max(map(len, names))
    title = "\n".join(
        filter(None, (wrapped(text, 2) for text in (grid.heading(column), section.suffix(runs))))
    )
    # A model's or an input's name says what it is, and a setting's value does not.
    factors = wrapped(f"Rows: {grid.row_factor}", width) if "." in grid.row_factor else ""

    def draw(figure: FigureBase) -> None:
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
        panel.set(xlim=axis_limits(section, grid, column), ylim=(len(rows) - 0.5, -0.5))
        panel.set(xlabel=section.unit, title=title)
        panel.set_yticks(range(len(rows)), [wrapped(name, width) for name in names])
        panel.locator_params("x", nbins=4)
        figure.supxlabel(factors, x=0.02, ha="left", fontsize=SMALL_FONT)

    return Plot(width, 0.7 + 0.28 * len(rows) + height_of(title, factors), draw)


def learning_plot(section: Section, learning: LearningCurves) -> Plot:
    """Plot the measure against the number of training images, with a band for the interval."""
    names = [wrapped(name, _LEARNING_INCHES - 0.5) for name in learning.curves]

    def draw(figure: FigureBase) -> None:
        panel, lines = figure.subplots(), []
        for points, colour in zip(learning.curves.values(), cycle(COLOURS)):
            scaled = [(point, section.scale(point.cell)) for point in points]
            values = [
                (p.images, v * scale) for p, scale in scaled if (v := section.value(p.cell)) is not None
            ]
            lines += panel.plot(*np.reshape(values, (-1, 2)).T, "o-", color=colour, markersize=4)
            ends = [
                (p.images, e.low * scale, e.high * scale) for p, scale in scaled if (e := p.cell.estimate)
            ]
            panel.fill_between(*np.reshape(ends, (-1, 3)).T, color=colour, alpha=0.12, linewidth=0)
        panel.set(xlabel="Training images", ylabel=section.unit, xlim=0)
        figure.legend(lines, names, loc="outside lower left", fontsize=SMALL_FONT)

    return Plot(_LEARNING_INCHES, 3.2 + height_of(*names), draw)


def axis_limits(section: Section, grid: Grid, column: str) -> tuple[float, float]:
    """Return axis limits around the intervals, within the measure's range. Only schemes get separate axes."""
    shares = [
        (end, section.scale(cell))
        for (_, at), cell in grid.cells.items()
        if cell.estimate
        and np.isfinite(cell.estimate.high - cell.estimate.low)
        and (at == column or grid.column_factor != "scheme")
        for end in (cell.estimate.low, cell.estimate.high)
    ] or [(0, 1), (1, 1)]
    (low, scale), (high, _) = min(shares), max(shares)
    margin = _MARGIN * (high - low or 1)
    if section.comparison.measure.is_unbounded:
        return low - margin, high + margin
    return max(low - margin, 0) * scale, min(high + margin, 1) * scale
