"""A test's tables, with a row for each image or class, and reading them back."""

import csv
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from irmanet.annotator.storage import read_description
from irmanet.evaluation.one_vs_rest import MACRO_MEANS, Answers, label_set
from irmanet.evaluation.probabilities import Probabilities
from irmanet.files import read_csv, write_csv
from irmanet.irma import LabelSet, Scheme, Terms
from irmanet.irma.schemes import LABEL_SEPARATOR
from irmanet.scoring.scores import ScoredImage, Scores

PATIENT_GROUPS, PREDICTIONS, VALIDATION = "patient_groups.csv", "predictions.csv", "validation.csv"
_ALL_UNKNOWN = "*"
_ROWS_AT_ONCE = 256


def write_tables(folder: Path, scores: Scores, scheme: Scheme, terms: Terms) -> None:
    images = scores.images
    write_predictions(folder / PREDICTIONS, scores, scheme)
    if stored := scores.probabilities:
        # float32 is written with the fewest digits that tell it from any other, so no curve changes.
        rows = ((image.record.id, *row) for image, row in zip(images, stored.rows(), strict=True))
        write_csv(folder / "probabilities.csv", ("image_id", *(f"p_{c}" for c in stored.classes)), rows)
    if (groups := scores.patient_groups) is not None:
        numbered = zip((image.record.id for image in images), groups.tolist(), strict=True)
        write_csv(folder / PATIENT_GROUPS, ("image_id", "group"), numbered)
    if retrieved := [image for image in images if image.matches]:
        header = ("image_id", "truth", "match_id", "match", *(["right"] if scheme.is_multilabel else []))
        write_csv(folder / "matches.csv", header, (_match_row(image)[: len(header)] for image in retrieved))
    if scores.classes:
        write_csv(
            folder / "classes.csv",
            ("class", "terms", "images", "predicted", "correct", "recall", "precision", *MACRO_MEANS),
            (
                [
                    *(c.label, terms.describe(c.label, scheme.axes), c.images, c.predicted, c.correct),
                    *(ratio and round(ratio, 4) for ratio in (c.sensitivity, c.precision)),
                    *(getattr(c, name) for name in MACRO_MEANS),
                ]
                for c in scores.classes
            ),
        )


def write_predictions(path: Path, scores: Scores, scheme: Scheme) -> None:
    header = ("image_id", "truth", "prediction", "confidence", *(["unknown"] if scheme.is_multilabel else []))
    write_csv(path, header, (_prediction_row(image)[: len(header)] for image in scores.images))


def read_patient_groups(folder: Path) -> dict[str, int]:
    file = folder / PATIENT_GROUPS
    return {row["image_id"]: int(row["group"]) for row in read_csv(file)} if file.is_file() else {}


def truth_in(row: Mapping[str, str], scheme: Scheme) -> LabelSet | None:
    """From a row of ``predictions.csv``."""
    if not scheme.is_multilabel:
        return LabelSet(frozenset([row["truth"]])) if row["truth"] else None
    if row["unknown"] == _ALL_UNKNOWN:
        return None
    return LabelSet(label_set(scheme, row["truth"]), label_set(scheme, row["unknown"]))


def read_classes(folder: Path) -> list[str]:
    """The classes of the model that a folder has the results of. None are known of an unfinished run."""
    if (table := folder / "probabilities.csv").is_file():
        with table.open(encoding="utf-8", newline="") as file:
            return _classes_in(next(csv.reader(file)))
    try:
        return list(read_description(folder / "model")["classes"])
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


def _prediction_row(image: ScoredImage) -> tuple[object, ...]:
    unknown = _ALL_UNKNOWN if image.truth is None else LABEL_SEPARATOR.join(sorted(image.unknown))
    return image.record.id, image.truth, image.prediction, round(image.confidence, 6), unknown


def _match_row(image: ScoredImage) -> tuple[object, ...]:
    right = None if image.sought is None else int(image.right_matches[0])
    return image.record.id, image.sought, image.matches[0].id, image.matches[0].label, right
