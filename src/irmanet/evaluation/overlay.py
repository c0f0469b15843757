"""The ROC and precision-recall curves of several models in one plot, with their areas in the legend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from matplotlib.figure import FigureBase

from irmanet.data.drawing import COLOURS, INK
from irmanet.evaluation.answers import Answers
from irmanet.evaluation.metrics import Curves
from irmanet.evaluation.statistics import Jackknife, Statistic
from irmanet.evaluation.vector_plots import SMALL_FONT, Plot, height_of, wrapped

_SIDE, _LEGEND_INCHES = 3.5, 3.0  # One column of a journal, and what the legend's lines leave of it.
# Curves differ in their dashes too, so that they stay apart in a grey print.
_DASHES = ("solid", (0, (4, 1.2)), (0, (4, 1, 1, 1)), (0, (1, 1)))
_STEPS = np.linspace(0, 1, 1001)

Line = tuple[np.ndarray, np.ndarray]


def mean_roc(curves: Sequence[Curves]) -> Line:
    """Average the sensitivity at each false-positive rate. A single curve keeps its own corners."""
    if len(curves) == 1:
        return curves[0].false_positive_rate, curves[0].sensitivity
    each = [np.interp(_STEPS, one.false_positive_rate, one.sensitivity) for one in curves]
    return np.r_[0, _STEPS], np.r_[0, np.mean(each, axis=0)]


def mean_precision_recall(curves: Sequence[Curves]) -> Line:
    """Average the precision at each recall. A precision holds from the recall before it up to its own."""
    if len(curves) == 1:
        return curves[0].sensitivity, curves[0].precision
    mean = np.mean([one.precision[np.searchsorted(one.sensitivity, _STEPS[1:])] for one in curves], axis=0)
    return _STEPS, np.r_[mean[0], mean]


@dataclass(frozen=True)
class ModelCurves:
    """One model's curves on a set of answers, and the areas under them.

    Attributes:
        curves: Those that are averaged: the positive class's or each class's, for each seed.
        prevalence: The mean share of positives, which is the precision of guessing.
    """

    curves: Sequence[Curves]
    auroc: Jackknife
    average_precision: Jackknife
    prevalence: float

    @classmethod
    def of(cls, answers: Answers, statistics: Mapping[str, Statistic], positive: str | None) -> Self | None:
        """Compute the positive class's curves, or else every class's. None if no class has a curve.

        Args:
            statistics: What ``statistics_of`` gives for these answers and this positive class.
        """
        auroc, average_precision = statistics.get("auroc"), statistics.get("average_precision")
        if not (isinstance(auroc, Jackknife) and isinstance(average_precision, Jackknife)):
            return None
        classes = [one.metrics() for one in answers.each_class([] if positive is None else [positive])]
        prevalence = np.mean([one.images / (one.images + one.negatives) for one in classes if one.curves])
        return cls([one.curves for one in classes if one.curves], auroc, average_precision, float(prevalence))

    def averaged_with(self, others: Sequence[Self]) -> Self:
        """Average the curves of several seeds on the same images."""
        return replace(
            self,
            curves=[curve for model in (self, *others) for curve in model.curves],
            auroc=self.auroc.averaged_with([model.auroc for model in others]),
            average_precision=self.average_precision.averaged_with([m.average_precision for m in others]),
        )


def roc_plot(models: Mapping[str, ModelCurves], title: str) -> Plot:
    """Overlay the ROC curves of models, given by name, that answered for the same images."""
    lines = {_legend(name, "AUROC", model.auroc): mean_roc(model.curves) for name, model in models.items()}
    return _overlay(lines, title, "1 \N{MINUS SIGN} specificity", "Sensitivity", (0, 1), "default")


def precision_recall_plot(models: Mapping[str, ModelCurves], title: str) -> Plot:
    """Overlay the precision-recall curves of models, given by name, that answered for the same images."""
    lines = {
        _legend(name, "AP", model.average_precision): mean_precision_recall(model.curves)
        for name, model in models.items()
    }
    guessing = next(iter(models.values())).prevalence
    return _overlay(lines, title, "Recall (sensitivity)", "Precision", (guessing, guessing), "steps-pre")


def _legend(name: str, area: str, statistic: Jackknife) -> str:
    estimate, name = statistic.interval(), wrapped(name, _LEGEND_INCHES)
    numbers = f"{area} {estimate.mean:.3f} [{estimate.low:.3f}, {estimate.high:.3f}]"
    one_line = f"{name}: {numbers}"
    return one_line if wrapped(one_line, _LEGEND_INCHES) == one_line else f"{name}\n{numbers}"


def _overlay(
    lines: Mapping[str, Line], title: str, across: str, up: str, guessing: tuple[float, float], steps: str
) -> Plot:
    title = wrapped(title, _LEGEND_INCHES - 0.3)

    def draw(figure: FigureBase) -> None:
        panel, limits = figure.subplots(), (-0.02, 1.02)
        panel.set(xlim=limits, ylim=limits, xlabel=across, ylabel=up, title=title, aspect="equal")
        panel.plot((0, 1), guessing, color=INK, linewidth=0.6, linestyle=":")
        drawn = []
        for number, line in enumerate(lines.values()):
            repeats, colour = divmod(number, len(COLOURS))
            dashes: Any = _DASHES[(number + repeats) % len(_DASHES)]
            drawn += panel.plot(*line, color=COLOURS[colour], ls=dashes, linewidth=1.3, drawstyle=steps)
        figure.legend(drawn, list(lines), loc="outside lower center", fontsize=SMALL_FONT, handlelength=2.4)

    return Plot(_SIDE, _SIDE + height_of(title, *lines), draw)
