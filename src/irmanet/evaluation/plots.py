"""A run's plots: confusions, ROC and precision-recall curves, reliability, Bland-Altman, the range test."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from PIL import Image, ImageColor, ImageDraw

from irmanet.data.drawing import COLOURS, INK, RIGHT, WRONG, font, save_picture
from irmanet.evaluation.metrics import Band, ClassMetrics, calibration_error, macro_means
from irmanet.evaluation.overlay import mean_precision_recall, mean_roc

if TYPE_CHECKING:
    from irmanet.training.range_test import RangeTest

MOST_CLASSES = 250
_MARGIN, _TITLE = 12, 44
_LONGEST_CAPTION = 70

_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titley": 1,  # A title without a fixed place costs a layout pass.
    "legend.frameon": False,
}
_GREY = "#9aa5b1"
_MANY_DOTS = 1000
_WEAKEST, _MOST_BARS, _LONGEST_NAME = 5, 100, 44


def confusion_matrix(
    pairs: Sequence[tuple[str, str]], names: Mapping[str, str], subject: str = "test images"
) -> Image.Image:
    """Draw counts of ``(truth, prediction)``, shaded by their share of the row.

    Args:
        names: What to write beside each class's row, in the order of the rows.
    """
    counts, images = Counter(pairs), Counter(truth for truth, _ in pairs)
    commonest = {
        label for label, _ in Counter(label for pair in pairs for label in pair).most_common(MOST_CLASSES)
    }
    places = {label: place for place, label in enumerate(label for label in names if label in commonest)}
    cell, text = (40, font(13)) if len(places) <= 20 else (20, font(11))
    captions = {label: names[label][:_LONGEST_CAPTION] for label in places}
    left = _MARGIN + 8 + round(max(map(text.getlength, captions.values())))
    top = _TITLE + 8 + round(max(text.getlength(label[:_LONGEST_CAPTION]) for label in places))
    title = f"{subject.capitalize()} by true class (rows) and predicted class (columns)"
    if len(places) < len(names):
        title += f", for the {len(places)} commonest of {len(names)} classes"
    extent = len(places) * cell
    width = max(left + extent, _MARGIN + round(font(16).getlength(title))) + _MARGIN
    picture = Image.new("RGB", (width, top + extent + _MARGIN), "white")
    column_heads = Image.new("RGB", (top - _TITLE, extent), "white")
    draw, draw_heads = ImageDraw.Draw(picture), ImageDraw.Draw(column_heads)
    draw.text((_MARGIN, _MARGIN), title, INK, font(16))
    for label, place in places.items():
        start = place * cell
        if place % 2:  # Stripes lead the eye from a cell to its names.
            draw.rectangle((_MARGIN, top + start, left + extent, top + start + cell - 1), "#f2f4f7")
        draw.text((left - 6, top + start + cell / 2), _one_line(captions[label]), INK, text, anchor="rm")
        draw_heads.text((6, start + cell / 2), _one_line(label[:_LONGEST_CAPTION]), INK, text, anchor="lm")
    for line in range(left, left + extent + 1, cell):
        draw.line((line, top, line, top + extent), "#dde1e6")
    picture.paste(column_heads.rotate(90, expand=True), (left, _TITLE))
    for (truth, prediction), count in counts.items():
        if truth in places and prediction in places:
            x, y = left + places[prediction] * cell, top + places[truth] * cell
            depth = 0.2 + 0.8 * count / images[truth]
            full = ImageColor.getrgb(RIGHT if truth == prediction else WRONG)
            draw.rectangle((x, y, x + cell, y + cell), tuple(round(255 - depth * (255 - c)) for c in full))
            draw.text((x + cell / 2, y + cell / 2), str(count), "white" if depth > 0.65 else INK, text, "mm")
    return picture


@matplotlib.rc_context(_STYLE)
def draw_curves(
    classes: Sequence[ClassMetrics], name: Callable[[str], str], path: Path, positive: str | None = None
) -> None:
    """Draw ROC and precision-recall curves: of the positive class if given, otherwise of every class.

    With more classes than colours, only the classes with the lowest AUROC get a colour.
    """
    classes = [one for one in classes if positive in (None, one.label)]
    curves = {one: one.curves for one in classes if one.curves}
    if not curves:
        return
    many = len(curves) > len(COLOURS)
    named = sorted(curves, key=lambda one: one.auroc or 0)[:_WEAKEST] if many else list(curves)
    means, whose = macro_means(classes), "the finding's" if positive else "mean"
    figure = Figure((12.4, 4.6), dpi=130)
    roc = _unit_axes(figure, (0.05, 0.12, 0.29, 0.78), "1 - specificity", "Sensitivity", margin=0.02)
    precision = _unit_axes(figure, (0.4, 0.12, 0.29, 0.78), "Recall (sensitivity)", "Precision", margin=0.02)
    roc.plot((0, 1), (0, 1), color=INK, linewidth=0.7, linestyle=":")
    lines = []
    for one, colour in zip(named, COLOURS, strict=False):
        false_rate, recall, precisions = curves[one]
        areas = f"AUROC {one.auroc:.3f}, AP {one.average_precision:.3f}, n = {one.images}"
        legend = f" {_short(name(one.label))}\n {areas}"  # A leading _ would hide it.
        lines += roc.plot(false_rate, recall, color=colour, label=legend)
        precision.plot(recall, precisions, color=colour, drawstyle="steps-pre")
    if many:
        grey: dict[str, Any] = {"colors": _GREY, "linewidths": 0.6, "alpha": 0.4, "zorder": 1}
        rest = [curve for one, curve in curves.items() if one not in named]
        roc.add_collection(LineCollection([np.c_[curve[0], curve[1]] for curve in rest], **grey))
        steps = [np.c_[curve[1].repeat(2)[:-1], curve[2].repeat(2)[1:]] for curve in rest]
        precision.add_collection(LineCollection(steps, **grey))
        every = list(curves.values())
        lines += roc.plot(*mean_roc(every), color=INK, linewidth=2.2, label=f" Mean of all {len(curves)}")
        precision.plot(*mean_precision_recall(every), color=INK, linewidth=2.2)
    roc.set_title(f"ROC: {whose} AUROC {means['auroc']:.3f}")
    precision.set_title(f"Precision and recall: {whose} AP {means['average_precision']:.3f}")
    title = f"The {_WEAKEST} lowest AUROCs; other classes in grey" if many else None
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (0.7, 0.92)}
    figure.legend(handles=lines, title=title, alignment="left", labelspacing=0.9, **place)
    _save(figure, path)


@matplotlib.rc_context(_STYLE)
def draw_label_errors(classes: Sequence[ClassMetrics], path: Path, subject: str = "test images") -> None:
    """Draw each label's hits, misses and false alarms, the multi-label stand-in for a confusion matrix."""
    shown = sorted(classes, key=lambda one: -one.images)[:_MOST_BARS]
    counts = np.array([(c.correct, c.images - c.correct, c.predicted - c.correct) for c in shown])
    found, missed, false_alarms = counts.T
    height, rows = 1.2 + 0.24 * len(shown), range(len(shown))
    figure = Figure((9, height), dpi=130)
    panel = figure.add_axes((0.36, 0.5 / height, 0.5, 1 - 1.1 / height))
    panel.barh(rows, found, color=RIGHT, label="Found")
    panel.barh(rows, missed, left=found, color=WRONG, label="Missed")
    panel.barh(rows, false_alarms, left=found + missed, color=_GREY, label="False alarms")
    for row, three in enumerate(counts):
        panel.text(three.sum(), row, " " + " / ".join(map(str, three)), va="center", fontsize=8)
    panel.set_yticks(rows, [_short(one.label) for one in shown])
    panel.yaxis.set_label_coords(0, 0)  # It has no label, but would measure every tick to place one.
    some = f", for the {len(shown)} commonest of {len(classes)} labels" if classes[len(shown) :] else ""
    panel.set(ylim=(len(shown) - 0.5, -0.5), xlabel=f"{subject.capitalize()}{some}")
    panel.locator_params("x", integer=True)
    panel.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
    _save(figure, path)


@matplotlib.rc_context(_STYLE | {"font.size": 10})
def draw_reliability(bands: Sequence[Band], path: Path, subject: str = "test images") -> None:
    """Draw a reliability diagram: accuracy against confidence, with the number of images at each dot."""
    figure = Figure((4.6, 4.6), dpi=110)
    panel = _unit_axes(figure, (0.14, 0.11, 0.8, 0.77), "Confidence", "Share of right answers")
    panel.plot((0, 1), (0, 1), color=INK, linewidth=0.7, linestyle=":")
    most = max(band.images for band in bands)
    for band in bands:
        place = (band.confidence, band.accuracy)
        panel.plot(*place, "o", color=RIGHT, markersize=4 + 8 * (band.images / most) ** 0.5, clip_on=False)
        panel.annotate(str(band.images), place, (-8, 3), textcoords="offset points", ha="right", fontsize=8)
    title = f"Calibration error {calibration_error(bands):.3f}; numbers count\n{subject}"
    panel.set_title(title, fontsize=10, pad=10)
    _save(figure, path)


@matplotlib.rc_context(_STYLE | {"font.size": 10})
def draw_bland_altman(
    truths: np.ndarray, predictions: np.ndarray, covered: np.ndarray, name: str, subject: str, path: Path
) -> None:
    """Draw predictions against true numbers, and their differences against their means.

    Args:
        covered: Whether each true number lies in its prediction's interval.
        name: What the numbers measure.
    """
    figure, name = Figure((11, 4.8), dpi=120), _short(name)
    left = figure.add_axes((0.07, 0.12, 0.35, 0.78), xlabel=f"True {name}", ylabel=f"Predicted {name}")
    labels: dict[str, Any] = {"xlabel": "Mean of true and predicted", "ylabel": "Predicted minus true"}
    right = figure.add_axes((0.51, 0.12, 0.36, 0.78), **labels)
    differences, means = predictions - truths, (predictions + truths) / 2
    dots: dict[str, Any] = {"linestyle": "", "marker": "o", "markeredgewidth": 0}
    dots |= {"markersize": 4, "alpha": 0.7} if len(truths) < _MANY_DOTS else {"markersize": 2, "alpha": 0.3}
    for shown, colour, place in ((covered, RIGHT, "Inside"), (~covered, WRONG, "Outside")):
        legend = f"{place} its 90% interval ({shown.mean():.0%})"
        left.plot(truths[shown], predictions[shown], color=colour, label=legend, **dots)
        right.plot(means[shown], differences[shown], color=colour, **dots)
    left.axline((truths[0], truths[0]), slope=1, color=INK, linewidth=0.7, linestyle=":")
    ends = [*left.get_xlim(), *left.get_ylim()]
    left.set(xlim=(min(ends), max(ends)), ylim=(min(ends), max(ends)))
    left.legend(loc="upper left", fontsize=9, handletextpad=0)
    left.set_title(f"{len(truths)} {subject}: MAE {abs(differences).mean():.3g}")
    bias, margin = differences.mean(), 1.96 * differences.std(ddof=int(len(truths) > 1))
    for level, text in ((bias, "Bias"), (bias + margin, "+1.96 SD"), (bias - margin, "-1.96 SD")):
        right.axhline(level, color=INK, linewidth=0.8, linestyle="-" if text == "Bias" else "--")
        right.text(1.01, level, f"{text}: {level:.3g}", va="center", transform=right.get_yaxis_transform())
    right.set_title("Bland-Altman plot")
    _save(figure, path)


@matplotlib.rc_context(_STYLE)
def draw_range_test(test: "RangeTest", path: Path) -> None:
    """Draw the loss against the learning rate, and mark the chosen rate."""
    figure = Figure((6.4, 4.2), dpi=110)
    labels: dict[str, Any] = {"xlabel": "Learning rate", "ylabel": "Loss on a sample of training images"}
    panel = figure.add_axes((0.11, 0.12, 0.85, 0.78), xscale="log", **labels)
    panel.xaxis.set_major_formatter("{x:g}")
    panel.plot(test.rates, test.losses, "o-", color=INK, markersize=3)
    panel.axhline(test.guess, color=_GREY, linestyle=":", label="Guessing")
    panel.axvline(test.lr, color=RIGHT, label=f"Chosen: {test.lr:g}")
    if test.turn:
        panel.axvline(test.turn, color=WRONG, linestyle="--", label=f"Halfway to guessing: {test.turn:.2g}")
    bottom, top = panel.get_ylim()
    panel.set_ylim(max(0, bottom), min(top, 2 * max(test.guess, test.losses[0])))  # The last can be huge.
    panel.set_title("Range test" + ": inconclusive" * bool(test.problem), fontsize=10)
    panel.legend(loc="best")
    _save(figure, path)


def _unit_axes(
    figure: Figure, box: tuple[float, float, float, float], across: str, up: str, margin: float = 0
) -> Axes:
    """Add axes from 0 to 1. Their ticks and labels have fixed places, since finding places is slow."""
    limits, ticks = (-margin, 1 + margin), np.linspace(0, 1, 6)
    axes = figure.add_axes(
        box, xticks=ticks, yticks=ticks, xlim=limits, ylim=limits, xlabel=across, ylabel=up
    )
    axes.xaxis.set_label_coords(0.5, -0.08)
    axes.yaxis.set_label_coords(-0.1, 0.5)
    return axes


def _save(figure: Figure, path: Path) -> None:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    save_picture(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"), path)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _short(name: str) -> str:
    line = _one_line(name)
    return line if len(line) <= _LONGEST_NAME else f"{line[: _LONGEST_NAME - 1]}…"
