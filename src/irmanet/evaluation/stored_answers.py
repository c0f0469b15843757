"""Reading back the tables in a test's folder. A report needs only these tables, and so no torch."""

import csv
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from irmanet.core.files import read_csv, read_json
from irmanet.evaluation.one_vs_rest import Answers, Probabilities, label_set
from irmanet.irma import LabelSet, Scheme

PATIENT_GROUPS, PREDICTIONS, VALIDATION = "patient_groups.csv", "predictions.csv", "validation.csv"
ALL_UNKNOWN = "*"
_ROWS_AT_ONCE = 256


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
