"""Plots as vector graphics for a page or a paper: SVG whose text stays text, and PDF with TrueType fonts."""

import io
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import matplotlib
from matplotlib.figure import Figure, FigureBase

_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Journals refuse Type 3, which is Matplotlib's default.
    "svg.fonttype": "none",
    "svg.hashsalt": "irmanet",
}
SMALL_FONT = 8
# At that size. Capitals are wider than the average letter, so this leaves some room.
_CHARACTERS_PER_INCH, _LINE_INCHES = 14, 0.135


@dataclass(frozen=True)
class Plot:
    """A plot that can be drawn alone, or as one part of a larger figure. Its size is in inches."""

    width: float
    height: float
    draw: Callable[[FigureBase], None]

    def with_caption(self, text: str) -> "Plot":
        caption = wrapped(text, self.width)

        def draw(figure: FigureBase) -> None:
            self.draw(figure)
            figure.suptitle(caption, fontsize=SMALL_FONT)

        return replace(self, height=self.height + height_of(caption), draw=draw)


def wrapped(text: str, inches: float) -> str:
    """Break text in the small font into lines of this width, without the characters that XML forbids."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.fill(printable, round(inches * _CHARACTERS_PER_INCH), break_on_hyphens=False)


def height_of(*texts: str) -> float:
    """Return the inches that texts in the small font take below each other, with a gap after each."""
    return sum(text.count("\n") + 1.5 for text in texts) * _LINE_INCHES


@matplotlib.rc_context(_STYLE)
def as_svg(plots: Sequence[Plot]) -> bytes:
    """Draw the plots below each other in one picture."""
    width, heights = max(plot.width for plot in plots), [plot.height for plot in plots]
    figure, content = Figure((width, sum(heights)), layout="constrained"), io.BytesIO()
    for plot, part in zip(plots, figure.subfigures(len(plots), 1, False, height_ratios=heights), strict=True):
        plot.draw(part[0])
    figure.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return content.getvalue()


@matplotlib.rc_context(_STYLE)
def as_pdf(plots: Sequence[Plot]) -> bytes:
    """Draw each plot on a page of its own size."""
    from matplotlib.backends.backend_pdf import PdfPages  # It loads fontTools, which a page does not need.

    content = io.BytesIO()
    with PdfPages(content, metadata={"CreationDate": None}) as pages:
        for plot in plots:
            figure = Figure((plot.width, plot.height), layout="constrained")
            plot.draw(figure)
            pages.savefig(figure)
    return content.getvalue()
