"""ROC and precision-recall curves, and the picture of a multi-label test's errors."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from irmanet.evaluation.one_vs_rest import ClassFigures, macro_means
from irmanet.files import replacing
from irmanet.reports.drawing import COLOURS, INK, RIGHT, WRONG

_STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_WEAKEST, _MOST_BARS, _LONGEST_NAME = 5, 100, 44


def draw_curves(
    classes: Sequence[ClassFigures], name: Callable[[str], str], path: Path, positive: str | None = None
) -> None:
    """The finding's curves, or a colour for each of a few classes. Of many, only the weakest get one."""
    classes = [figures for figures in classes if positive in (None, figures.label)]
    curves = {figures: figures.curves for figures in classes if figures.curves}
    if not curves:
        return
    many = len(curves) > len(COLOURS)
    named = sorted(curves, key=lambda figures: figures.auroc or 0)[:_WEAKEST] if many else list(curves)
    means, whose = macro_means(classes), "the finding's" if positive else "mean"
    with matplotlib.rc_context(_STYLE):
        figure = Figure((12.4, 4.6))
        roc, precision = (figure.add_axes((left, 0.12, 0.29, 0.78)) for left in (0.05, 0.4))
        roc.plot((0, 1), (0, 1), color=INK, linewidth=0.7, linestyle=":")
        lines = []
        for figures, colour in zip(named, COLOURS, strict=False):
            false_rate, recall, precisions = curves[figures]
            areas = f"AUROC {figures.auroc:.3f}, AP {figures.average_precision:.3f}, n = {figures.images}"
            lines += roc.plot(false_rate, recall, color=colour)
            lines[-1].set_label(f" {_short(name(figures.label))}\n {areas}")  # A leading _ would hide it.
            precision.plot(recall, precisions, color=colour, drawstyle="steps-pre")
        if many:
            grey: dict[str, Any] = {"colors": "#9aa5b1", "linewidths": 0.6, "alpha": 0.4, "zorder": 1}
            rest = [own for figures, own in curves.items() if figures not in named]
            roc.add_collection(LineCollection([np.c_[own[0], own[1]] for own in rest], **grey))
            steps = [np.c_[own[1].repeat(2)[:-1], own[2].repeat(2)[1:]] for own in rest]
            precision.add_collection(LineCollection(steps, **grey))
            grid = np.linspace(0, 1, 501)
            mean_roc = np.mean([np.interp(grid, own[0], own[1]) for own in curves.values()], axis=0)
            lines += roc.plot(grid, mean_roc, color=INK, linewidth=2.2, label=f" Mean of all {len(curves)}")
            at_recall = [own[2][np.searchsorted(own[1], grid[1:])] for own in curves.values()]
            precision.plot(grid[1:], np.mean(at_recall, axis=0), color=INK, linewidth=2.2)
        limits = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02)}
        roc.set(**limits, xlabel="1 - specificity", ylabel="Sensitivity")
        precision.set(**limits, xlabel="Recall (sensitivity)", ylabel="Precision")
        roc.set_title(f"ROC: {whose} AUROC {means['auroc']:.3f}", y=1)
        precision.set_title(f"Precision and recall: {whose} AP {means['average_precision']:.3f}", y=1)
        title = f"The {_WEAKEST} lowest AUROCs; other classes in grey" if many else None
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (0.7, 0.92)}
        figure.legend(handles=lines, title=title, frameon=False, alignment="left", labelspacing=0.9, **place)
        _save(figure, path)


def draw_label_errors(classes: Sequence[ClassFigures], path: Path) -> None:
    """With several labels an image there is no confusion matrix, but each label has its own counts."""
    shown = sorted(classes, key=lambda figures: -figures.images)[:_MOST_BARS]
    found = np.array([figures.correct for figures in shown])
    missed = np.array([figures.images for figures in shown]) - found
    false_alarms = np.array([figures.predicted for figures in shown]) - found
    height, rows = 1.2 + 0.24 * len(shown), range(len(shown))
    with matplotlib.rc_context(_STYLE):
        figure = Figure((9, height))
        panel = figure.add_axes((0.36, 0.5 / height, 0.5, 1 - 1.1 / height))
        panel.barh(rows, found, color=RIGHT, label="Found")
        panel.barh(rows, missed, left=found, color=WRONG, label="Missed")
        last = panel.barh(rows, false_alarms, left=found + missed, color="#9aa5b1", label="False alarms")
        counts = [" / ".join(map(str, own)) for own in zip(found, missed, false_alarms, strict=True)]
        for row, bar, text in zip(rows, last, counts, strict=True):
            panel.text(bar.get_x() + bar.get_width(), row, f" {text}", va="center", fontsize=8)
        panel.set_yticks(rows, [_short(figures.label) for figures in shown])
        some = f", for the {len(shown)} commonest of {len(classes)} labels" if classes[len(shown) :] else ""
        panel.set(ylim=(len(shown) - 0.5, -0.5), xlabel=f"Test images{some}")
        panel.locator_params("x", integer=True)
        panel.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
        _save(figure, path)


def _short(name: str) -> str:
    line = " ".join(name.split())
    return line if len(line) <= _LONGEST_NAME else f"{line[: _LONGEST_NAME - 1]}…"


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=130, metadata={"Software": None})
