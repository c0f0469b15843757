"""One-vs-rest metrics: the counts and curves of each class, their macro means, and the positive class."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from statistics import fmean
from tempfile import SpooledTemporaryFile, gettempdir
from typing import NamedTuple

import numpy as np

from irmanet.errors import IrmanetError, first_few
from irmanet.irma import LabelSet, Scheme
from irmanet.irma.schemes import LABEL_SEPARATOR, positive_class

_BYTES_IN_MEMORY, _VALUE_BYTES = 2**22, 4

MACRO_MEANS = ("auroc", "average_precision", "f1", "sensitivity", "specificity")
_CURVE_POINTS = 300

# Only a split scored for a positive class has this metric. Earlier releases stored only macro means.
PREVALENCE = "prevalence"
_MACRO = "macro_"


class Probabilities:
    """A float32 matrix of images by classes that grows batch by batch, and spills to a temporary file."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._batches: list[tuple[int, int]] = []  # Each batch's offset in the file, and its row count.

    def append(self, rows: np.ndarray) -> None:
        try:
            self._batches.append((self._file.seek(0, 2), len(rows)))
            self._file.write(rows.astype(np.float32).T.tobytes())  # A column is then one read in each batch.
            self._file.flush()
        except OSError as error:
            raise IrmanetError(
                f"The probabilities cannot be kept in {gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room."
            ) from error

    def column(self, number: int) -> np.ndarray:
        parts = [self._read(start + number * rows * _VALUE_BYTES, rows) for start, rows in self._batches]
        return np.concatenate(parts)

    def rows(self) -> Iterator[np.ndarray]:
        for start, rows in self._batches:
            yield from self._read(start, rows * len(self.classes)).reshape(-1, rows).T

    def _read(self, start: int, values: int) -> np.ndarray:
        self._file.seek(start)
        return np.frombuffer(self._file.read(values * _VALUE_BYTES), np.float32)


class Curves(NamedTuple):
    """A class's ROC and precision-recall curves, thinned for drawing."""

    false_positive_rate: np.ndarray
    sensitivity: np.ndarray
    precision: np.ndarray


@dataclass(frozen=True)
class ClassMetrics:
    """One class's metrics, over the images where it is known. A ratio with a zero denominator is None.

    Attributes:
        images: How many images have the class.
        negatives: How many images are known not to have it.
        auroc: Also None for a class that the model does not know, as is ``average_precision``.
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
    """One class's truths, predictions and probabilities, for the images where the class is known."""

    label: str
    positions: np.ndarray
    true: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray | None

    @property
    def has_both(self) -> bool:
        """Whether the class has positives and negatives, and so counts in a macro mean."""
        return bool(self.true.any() and not self.true.all())

    def metrics(self) -> ClassMetrics:
        images, predicted = int(self.true.sum()), int(self.predicted.sum())
        counts = images, len(self.true) - images, predicted, int((self.true & self.predicted).sum())
        if self.probabilities is None or not self.has_both:
            return ClassMetrics(self.label, *counts)
        from sklearn.metrics import roc_curve  # Takes a second to load, which a report need not wait for.

        # One curve gives both areas, in a fifth of the time of a call for each.
        false_rate, recall, _ = roc_curve(self.true, self.probabilities, drop_intermediate=False)
        found, false_alarms = recall[1:] * counts[0], false_rate[1:] * counts[1]
        precision = found / (found + false_alarms)
        areas = float(np.trapezoid(recall, false_rate)), float(np.diff(recall) @ precision)
        curves = _thinned(Curves(false_rate, recall, np.r_[precision[0], precision]))
        return ClassMetrics(self.label, *counts, *areas, curves)


@dataclass(frozen=True)
class Answers:
    """Images' true and predicted label sets. A single class is a set of one; an unlabelled image has None.

    Attributes:
        rows: These images' rows in ``probabilities``, if the images are a subset.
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
        """Return one class, even if it is neither true nor predicted for any image."""
        return next(self.each_class([label]))

    def each_class(self, labels: Sequence[str] = ()) -> Iterator[OneClass]:
        """Yield the given classes one at a time; by default, all true or predicted classes, sorted."""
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
        """Return each labelled image's F1 over its known labels: 1 if no label is true or predicted."""
        return np.array(
            [
                2 * len(said & truth.positive) / total if (total := len(said) + len(truth.positive)) else 1.0
                for truth, given in zip(self.truths, self.predictions, strict=True)
                if truth is not None
                for said in [given - truth.unknown]
            ]
        )


def label_set(scheme: Scheme, label: str) -> frozenset[str]:
    """Parse a written truth or prediction into its set of classes."""
    if scheme.is_multilabel:
        return frozenset(filter(None, label.split(LABEL_SEPARATOR)))
    return frozenset([scheme.without_wildcards(label)])


def macro_means(classes: Sequence[ClassMetrics]) -> dict[str, float]:
    """Average each metric over the classes with both positives and negatives. Omit it if no class has it."""
    counted = [c for c in classes if c.images and c.negatives]
    values = {name: [v for c in counted if (v := getattr(c, name)) is not None] for name in MACRO_MEANS}
    return {name: fmean(by_class) for name, by_class in values.items() if by_class}


def _positions(sets: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for at, labels in enumerate(sets):
        for label in labels:
            positions[label].append(at)
    return positions


def _thinned(curves: Curves) -> Curves:
    """Keep the points at even steps of sensitivity, each with the corner before it."""
    steps = np.searchsorted(curves.sensitivity, np.linspace(0, 1, _CURVE_POINTS))
    kept = np.unique(np.r_[steps, (steps - 1).clip(min=0), len(curves.sensitivity) - 1])
    return Curves(*(values[kept].astype(np.float32) for values in curves))


def require_positive_class(scheme: Scheme, classes: Sequence[str]) -> None:
    """Refuse a ``scheme.positive`` that is not one of exactly two classes."""
    if scheme.positive is None or positive_class(scheme, classes):
        return
    if scheme.is_multilabel:
        problem = "with scheme=multilabel, every label is a finding. Leave it out."
    elif len(classes) == 2:
        problem = f"the model's classes are {classes[0]!r} and {classes[1]!r}. Name one of them."
    else:
        problem = (
            f"a finding is one of two classes, and the model has {len(classes)} ({first_few(classes)}). "
            "Leave it out; classes.csv has the metrics of each class."
        )
    raise IrmanetError(f"scheme.positive={scheme.positive}: {problem}")


def finding_metrics(finding: ClassMetrics, classes: Sequence[ClassMetrics]) -> dict[str, float]:
    """Return the positive class's metrics under the plain names, and the macro means as ``macro_*``."""
    values = {name: getattr(finding, name) for name in MACRO_MEANS if finding.images or name != "f1"}
    return {
        **{name: value for name, value in values.items() if value is not None},
        PREVALENCE: finding.images / (finding.images + finding.negatives),
        **{f"{_MACRO}{name}": value for name, value in macro_means(classes).items()},
    }


def is_of_finding(metrics: Mapping[str, float], name: str) -> bool:
    """Whether the split of the metric ``name``, such as ``test/f1``, was scored for a positive class."""
    return f"{name.rpartition('/')[0]}/{PREVALENCE}" in metrics


def as_macro_means(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return a run's metrics as they would be without a positive class."""
    return {
        name.replace(f"/{_MACRO}", "/"): value
        for name, value in metrics.items()
        if not (is_of_finding(metrics, name) and name.rpartition("/")[2] in (*MACRO_MEANS, PREVALENCE))
    }


def describe_metrics(positive: str | None) -> str:
    """Return a sentence that says whether the metrics are macro means or the positive class's."""
    whose = "macro means over the classes" if positive is None else f"those of the finding {positive!r}"
    return f"AUROC, average precision, F1, sensitivity and specificity are {whose}."
