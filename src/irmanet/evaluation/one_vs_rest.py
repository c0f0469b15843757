"""Each class against all others: its counts and its curves, and their means over the classes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np

from irmanet.evaluation.probabilities import Probabilities
from irmanet.irma import LabelSet, Scheme
from irmanet.irma.schemes import LABEL_SEPARATOR

MACRO_MEANS = ("auroc", "average_precision", "f1", "sensitivity", "specificity")
_CURVE_POINTS = 300


class Curves(NamedTuple):
    """A class's ROC and precision-recall curves, thinned for drawing."""

    false_positive_rate: np.ndarray
    sensitivity: np.ndarray
    precision: np.ndarray


@dataclass(frozen=True)
class ClassFigures:
    """How one class fared, where it is known. A ratio with nothing to divide by is None.

    Attributes:
        images: Those that have the class.
        negatives: Those that are known not to have it.
        auroc: None also for a class that the model does not know, like ``average_precision``.
    """

    label: str
    images: int
    negatives: int
    predicted: int
    correct: int
    auroc: float | None = None
    average_precision: float | None = None
    curves: Curves | None = field(default=None, compare=False, repr=False)

    @property
    def sensitivity(self) -> float | None:
        return self.correct / self.images if self.images else None

    @property
    def specificity(self) -> float | None:
        return 1 - (self.predicted - self.correct) / self.negatives if self.negatives else None

    @property
    def precision(self) -> float | None:
        return self.correct / self.predicted if self.predicted else None

    @property
    def f1(self) -> float | None:
        return 2 * self.correct / (self.images + self.predicted) if self.images or self.predicted else None


class OneClass(NamedTuple):
    """The images where a class is known: their positions, and for each its truth and what the model said."""

    label: str
    positions: np.ndarray
    true: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray | None

    @property
    def has_both(self) -> bool:
        """Whether it has positives and negatives, and so counts in a mean over classes."""
        return bool(self.true.any() and not self.true.all())

    def figures(self) -> ClassFigures:
        images, predicted = int(self.true.sum()), int(self.predicted.sum())
        counts = images, len(self.true) - images, predicted, int((self.true & self.predicted).sum())
        if self.probabilities is None or not self.has_both:
            return ClassFigures(self.label, *counts)
        from sklearn.metrics import roc_curve  # Takes a second to load, which a report need not wait for.

        # One curve gives both areas, in a fifth of the time of a call for each.
        false_rate, recall, _ = roc_curve(self.true, self.probabilities, drop_intermediate=False)
        found, false_alarms = recall[1:] * counts[0], false_rate[1:] * counts[1]
        precision = found / (found + false_alarms)
        areas = float(np.trapezoid(recall, false_rate)), float(np.diff(recall) @ precision)
        curves = _thinned(Curves(false_rate, recall, np.r_[precision[0], precision]))
        return ClassFigures(self.label, *counts, *areas, curves)


@dataclass(frozen=True)
class Answers:
    """Images' labels beside a model's. A single class is a set of one, and no label at all is None.

    Attributes:
        rows: Where these images are among the probabilities, if they are only some of them.
    """

    truths: Sequence[LabelSet | None]
    predictions: Sequence[Set[str]]
    probabilities: Probabilities | None = None
    rows: np.ndarray | None = None

    def among(self, positions: np.ndarray) -> "Answers":
        truths, said = [self.truths[at] for at in positions], [self.predictions[at] for at in positions]
        rows = positions if self.rows is None else self.rows[positions]
        return Answers(truths, said, self.probabilities, rows)

    def of_class(self, label: str) -> OneClass:
        """One class, even if it is neither true nor predicted anywhere."""
        return next(self.each_class([label]))

    def each_class(self, labels: Sequence[str] = ()) -> Iterator[OneClass]:
        """These classes or else, in order, all that are true or predicted. Only one is held at a time."""
        labelled = np.array([truth is not None for truth in self.truths], dtype=bool)
        true = _positions(truth.positive if truth else () for truth in self.truths)
        unknown = _positions(truth.unknown if truth else () for truth in self.truths)
        pairs = zip(self.truths, self.predictions, strict=True)
        predicted = _positions(said - truth.unknown if truth else () for truth, said in pairs)
        stored = self.probabilities
        columns = {label: number for number, label in enumerate(stored.classes)} if stored else {}
        for label in labels or sorted(true.keys() | predicted.keys()):
            marks = np.zeros((3, len(labelled)), dtype=bool)
            for row, positions in zip(marks, (true, predicted, unknown), strict=True):
                row[positions[label]] = True
            known = np.flatnonzero(labelled & ~marks[2])
            rows = known if self.rows is None else self.rows[known]
            values = stored.column(columns[label])[rows] if stored and label in columns else None
            yield OneClass(label, known, marks[0, known], marks[1, known], values)

    def sample_f1(self) -> np.ndarray:
        """Of each labelled image, over its known labels. It is 1 where none is true or predicted."""
        return np.array(
            [
                2 * len(said & truth.positive) / total if (total := len(said) + len(truth.positive)) else 1.0
                for truth, given in zip(self.truths, self.predictions, strict=True)
                if truth is not None
                for said in [given - truth.unknown]
            ]
        )


def label_set(scheme: Scheme, label: str) -> frozenset[str]:
    """The classes in a truth or a prediction as it is written."""
    if scheme.is_multilabel:
        return frozenset(filter(None, label.split(LABEL_SEPARATOR)))
    return frozenset([scheme.without_wildcards(label)])


def macro_means(classes: Sequence[ClassFigures]) -> dict[str, float]:
    """Over the classes that have both positives and negatives. A mean of no class is left out."""
    counted = [figures for figures in classes if figures.images and figures.negatives]
    values = {name: [v for c in counted if (v := getattr(c, name)) is not None] for name in MACRO_MEANS}
    return {name: fmean(own) for name, own in values.items() if own}


def _positions(sets: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for at, labels in enumerate(sets):
        for label in labels:
            positions[label].append(at)
    return positions


def _thinned(curves: Curves) -> Curves:
    """The points at even steps of sensitivity, each with the corner before it."""
    steps = np.searchsorted(curves.sensitivity, np.linspace(0, 1, _CURVE_POINTS))
    kept = np.unique(np.r_[steps, (steps - 1).clip(min=0), len(curves.sensitivity) - 1])
    return Curves(*(values[kept].astype(np.float32) for values in curves))
