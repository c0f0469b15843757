"""A model's answers beside the truth, in memory or read back from a test's tables. No torch."""

import csv
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir

import numpy as np

from irmanet.core.files import read_csv, read_json
from irmanet.errors import IrmanetError
from irmanet.evaluation.metrics import OneClass
from irmanet.irma import LabelSet, Scheme
from irmanet.irma.schemes import LABEL_SEPARATOR

PATIENT_GROUPS, PREDICTIONS, VALIDATION = "patient_groups.csv", "predictions.csv", "validation.csv"
# Subfolders with the same files as a test has: for the groups of `data.group`, and for all folds together.
GROUPS, OUT_OF_FOLD = "groups", "out_of_fold"
ALL_UNKNOWN = "*"
_ROWS_AT_ONCE = 256
_BYTES_IN_MEMORY, _VALUE_BYTES = 2**22, 4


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


def _positions(sets: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for at, labels in enumerate(sets):
        for label in labels:
            positions[label].append(at)
    return positions


def read_patient_groups(folder: Path) -> dict[str, int]:
    file = folder / PATIENT_GROUPS
    return {row["image_id"]: int(row["group"]) for row in read_csv(file)} if file.is_file() else {}


def truth_in(row: Mapping[str, str], scheme: Scheme) -> LabelSet | None:
    """Read the true labels from a row of ``predictions.csv``."""
    if not scheme.is_multilabel:
        return LabelSet(frozenset([row["truth"]])) if row["truth"] else None
    if row["unknown"] == ALL_UNKNOWN:
        return None
    return LabelSet(label_set(scheme, row["truth"]), label_set(scheme, row["unknown"]))


def read_classes(folder: Path) -> list[str]:
    """Read the classes of the model whose results are in a folder. An unfinished run gives an empty list."""
    if (table := folder / "probabilities.csv").is_file():
        with table.open(encoding="utf-8", newline="") as file:
            return _classes_in(next(csv.reader(file)))
    try:
        return list(read_json(folder / "model" / "annotator.json")["classes"])
    except FileNotFoundError:
        return []


def read_answers(folder: Path, scheme: Scheme, table: str = PREDICTIONS) -> tuple[list[str], Answers]:
    """The ids and answers of the test images, or of the validation images, which have no probabilities."""
    rows, file = read_csv(folder / table), folder / "probabilities.csv"
    truths = [truth_in(row, scheme) for row in rows]
    predictions = [label_set(scheme, row["prediction"]) for row in rows]
    probabilities = _read_probabilities(file) if table == PREDICTIONS and file.is_file() else None
    return [row["image_id"] for row in rows], Answers(truths, predictions, probabilities)


def _classes_in(header: Sequence[str]) -> list[str]:
    return [name.removeprefix("p_") for name in header[1:]]


def _read_probabilities(path: Path) -> Probabilities:
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        probabilities = Probabilities(_classes_in(next(rows)))
        while batch := [row[1:] for row in islice(rows, _ROWS_AT_ONCE)]:
            probabilities.append(np.array(batch, dtype=np.float32))
    return probabilities
