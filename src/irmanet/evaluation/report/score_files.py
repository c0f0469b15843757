"""Writing a test's tables, with a row for each image or class."""

from pathlib import Path

from irmanet.core.files import write_csv
from irmanet.evaluation.one_vs_rest import MACRO_MEANS
from irmanet.evaluation.scores import ScoredImage, Scores
from irmanet.evaluation.stored_answers import ALL_UNKNOWN, PATIENT_GROUPS, PREDICTIONS
from irmanet.irma import Scheme, Terms
from irmanet.irma.schemes import LABEL_SEPARATOR


def write_tables(folder: Path, scores: Scores, scheme: Scheme, terms: Terms) -> None:
    images = scores.images
    write_predictions(folder / PREDICTIONS, scores, scheme)
    if stored := scores.probabilities:
        # float32 is written with the fewest digits that read back exactly, so no curve changes.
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


def _prediction_row(image: ScoredImage) -> tuple[object, ...]:
    unknown = ALL_UNKNOWN if image.truth is None else LABEL_SEPARATOR.join(sorted(image.unknown))
    return image.record.id, image.truth, image.prediction, round(image.confidence, 6), unknown


def _match_row(image: ScoredImage) -> tuple[object, ...]:
    right = None if image.sought is None else int(image.right_matches[0])
    return image.record.id, image.sought, image.matches[0].id, image.matches[0].label, right
