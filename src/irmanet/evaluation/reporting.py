"""Writing the test report: tables of predictions and classes, and pictures of mistakes and matches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from irmanet.core.files import write_csv
from irmanet.data.drawing import RIGHT, WRONG, Tile, as_picture, contact_sheet, pixels_or_blank, save_picture
from irmanet.evaluation.answers import ALL_UNKNOWN, GROUPS, PATIENT_GROUPS, PREDICTIONS
from irmanet.evaluation.class_page import ClassPage, LabelPage
from irmanet.evaluation.metrics import OF_A_FINDING, ClassMetrics, agrees
from irmanet.evaluation.plots import (
    confusion_matrix,
    draw_bland_altman,
    draw_curves,
    draw_label_errors,
    draw_reliability,
)
from irmanet.evaluation.scores import ScoredImage, Scores
from irmanet.irma import Scheme, Terms
from irmanet.irma.error import image_error
from irmanet.irma.schemes import LABEL_SEPARATOR

PICTURES = "pictures"  # Everything that shows a radiograph is in this folder, and nothing else is.
UNNAMED = "unnamed"  # A folder within PICTURES: the same sheets without the images' ids.
_QUERIES, _MISTAKES, _PER_ROW = 6, 12, 6
GROUP_PREDICTIONS = "group_predictions.csv"


@dataclass(frozen=True)
class EvaluationReport:
    """The test report, which writes a test's scores into a folder.

    Attributes:
        subject: What was scored, as the plots and pages call it.
    """

    scores: Scores
    scheme: Scheme
    terms: Terms
    subject: str = "test images"

    def write(self, folder: Path, with_images: bool = True) -> None:
        write_tables(folder, self.scores, self.scheme, self.terms)
        if self.scores.classes:
            self._write_pages(folder, with_images)
        self.draw(folder, with_images)
        if groups := self.scores.groups:
            write_with_probabilities(
                folder / GROUP_PREDICTIONS,
                groups,
                self.scheme,
                "group",
                "images",
                [i.images for i in groups.images],
            )
            subject = self.subject.replace("images", "groups")
            EvaluationReport(groups, self.scheme, self.terms, subject).write(
                folder / GROUPS, with_images=False
            )

    def draw(self, folder: Path, with_images: bool) -> None:
        """Draw every PNG file of the report: the plots and, ``with_images``, the contact sheets."""
        if classes := self.scores.classes:
            draw_curves(classes, self._in_legend, folder / "roc_pr.png", self.scores.positive)
            if self.scheme.is_multilabel:
                draw_label_errors(classes, folder / "label_errors.png", self.subject)
            else:
                self._draw_confusions(folder / "confusion.png")
        if bands := self.scores.reliability(self.scheme):
            draw_reliability(bands, folder / "reliability.png", self.subject)
        if self.scheme.is_regression and (labelled := self.scores.labelled):
            truths = self.scheme.places(truth for truth, _ in labelled)
            predictions = self.scheme.places(image.prediction for _, image in labelled)
            covered = np.array([image.is_covered for _, image in labelled])
            names = self.scheme.column, self.subject
            draw_bland_altman(truths, predictions, covered, *names, folder / "bland_altman.png")
        if with_images:
            self._draw_mistakes(folder / PICTURES / "mistakes.png")
            self._draw_matches(folder / PICTURES / "matches.png")

    def _draw_confusions(self, path: Path) -> None:
        pairs = [(truth, self.scheme.without_wildcards(i.prediction)) for truth, i in self.scores.labelled]
        labels = [c.label for c in self.scores.classes]
        if self.scheme.name == "irma":  # By anatomy, so that likely confusions lie near the diagonal.
            labels.sort(key=lambda code: code.split("-")[2])
        names = {label: f"{self._brief(label)}  {label}".strip() for label in labels}
        save_picture(confusion_matrix(pairs, names, self.subject), path)

    def _write_pages(self, folder: Path, with_images: bool) -> None:
        kind = LabelPage if self.scheme.is_multilabel else ClassPage
        page, name = kind(self.scores, self.scheme, self.terms, self.subject), "classes.html"
        page.write(folder / name, illustrated=f"{PICTURES}/{name}" if with_images else None)
        if with_images:
            page.write(folder / PICTURES / name, pictures=True, names=True)
            page.write(folder / PICTURES / UNNAMED / name, pictures=True)

    def _error(self, truth: str, image: ScoredImage) -> float | None:
        """Return how bad a mistake is, or None if the prediction is right."""
        if self.scheme.is_multilabel:
            return len(image.mistakes(self.scheme)) or None
        return None if agrees(truth, image.prediction) else image_error(self.scheme, truth, image.prediction)

    def _draw_mistakes(self, path: Path) -> None:
        wrong = [pair for pair in self.scores.labelled if self._error(*pair) is not None]
        wrong.sort(key=lambda pair: (-(self._error(*pair) or 0), -pair[1].confidence))
        if tiles := [self._mistake_tile(*pair) for pair in wrong[:_MISTAKES]]:
            rows = [tiles[start : start + _PER_ROW] for start in range(0, len(tiles), _PER_ROW)]
            _save_sheets(path, f"The worst {len(tiles)} of {len(wrong)} mistakes on {self.subject}", rows)

    def _mistake_tile(self, truth: str, image: ScoredImage) -> Tile:
        doubt = "{:g} to {:g}".format(*image.interval) if image.interval else f"{image.confidence:.0%}"
        true, said = f"true {_spaced(truth)}", f"said {_spaced(image.prediction)} ({doubt})"
        caption = [image.record.id, true, self._brief(truth), said, self._brief(image.prediction)]
        return Tile(pixels_or_blank(image.record.path), caption)

    def _draw_matches(self, path: Path) -> None:
        if queries := [image for image in self.scores.images if image.matches]:
            chosen = np.random.default_rng(0).permutation(len(queries))[:_QUERIES]
            right = "shares a label" if self.scheme.is_multilabel else "has the same label"
            right = "is in the same bin" if self.scheme.is_regression else right
            title = f"Test images (left) and their best matches: blue {right}, orange does not"
            _save_sheets(path, title, [_match_tiles(queries[at]) for at in chosen], side=160)

    def _in_legend(self, label: str) -> str:
        return f"{label}  {self._brief(label)}"

    def _brief(self, label: str) -> str:
        return self.terms.brief(label, self.scheme.axes)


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
        header = ("class", "terms", "images", "predicted", "correct", "recall", "precision", *OF_A_FINDING)
        described = (_class_row(c, terms.describe(c.label, scheme.axes)) for c in scores.classes)
        write_csv(folder / "classes.csv", header, described)


def write_predictions(path: Path, scores: Scores, scheme: Scheme) -> None:
    rows = ((image.record.id, *_answer(image, scheme)) for image in scores.images)
    write_csv(path, ("image_id", *_answer_columns(scheme)), rows)


def write_with_probabilities(
    path: Path, scores: Scores, scheme: Scheme, id_column: str, column: str, values: Sequence[int]
) -> None:
    """Write one table with each id, its value for ``column``, its answer and its probabilities."""
    assert scores.probabilities
    header = (id_column, column, *_answer_columns(scheme), *(f"p_{c}" for c in scores.known_classes))
    parts = zip(scores.images, values, scores.probabilities.rows(), strict=True)
    write_csv(path, header, ((i.record.id, value, *_answer(i, scheme), *row) for i, value, row in parts))


def _answer_columns(scheme: Scheme) -> tuple[str, ...]:
    more = {"multilabel": ("unknown",), "regression": ("low", "high")}.get(scheme.name, ())
    return "truth", "prediction", "confidence", *more


def _answer(image: ScoredImage, scheme: Scheme) -> tuple[object, ...]:
    unknown = ALL_UNKNOWN if image.truth is None else LABEL_SEPARATOR.join(sorted(image.unknown))
    more = [unknown] if scheme.is_multilabel else image.interval or ()
    return image.truth, image.prediction, round(image.confidence, 6), *more


def _class_row(c: ClassMetrics, words: str) -> tuple[object, ...]:
    rounded = (ratio and round(ratio, 4) for ratio in (c.sensitivity, c.precision))
    return c.label, words, c.images, c.predicted, c.correct, *rounded, *(getattr(c, n) for n in OF_A_FINDING)


def _match_row(image: ScoredImage) -> tuple[object, ...]:
    right = None if image.sought is None else int(image.right_matches[0])
    return image.record.id, image.sought, image.matches[0].id, image.matches[0].label, right


def draw_reconstructions(pictures: Mapping[str, Tensor], folder: Path) -> None:
    """Draw a row for each name and a column for each image. The first row sets each column's grey scale."""
    first = next(iter(pictures.values()))
    rows = [
        [
            Tile(as_picture(values.numpy(), float(reference.min()), float(reference.max())), [name])
            for values, reference in zip(batch, first, strict=True)
        ]
        for name, batch in pictures.items()
    ]
    sheet = contact_sheet("Features, and the autoencoder's reconstructions", rows)
    save_picture(sheet, folder / PICTURES / "reconstructions.png")


def _save_sheets(path: Path, title: str, rows: Sequence[Sequence[Tile]], **layout: int) -> None:
    """Save a contact sheet twice: with and without each caption's first line, which is the image's id."""
    save_picture(contact_sheet(title, rows, **layout), path)
    unnamed = [[replace(tile, caption=tile.caption[1:]) for tile in row] for row in rows]
    save_picture(contact_sheet(title, unnamed, **layout), path.parent / UNNAMED / path.name)


def _match_tiles(query: ScoredImage) -> list[Tile]:
    tiles = [Tile(pixels_or_blank(query.record.path), [query.record.id, _spaced(query.sought)])]
    for match, is_right in zip(query.matches, query.right_matches, strict=True):
        caption = [match.id, _spaced(match.label)]
        tiles.append(Tile(pixels_or_blank(Path(match.path)), caption, RIGHT if is_right else WRONG))
    return tiles


def _spaced(label: str | None) -> str:
    """Put spaces around ``|``, so that a caption wraps between labels."""
    return "no label" if label == "" else (label or "").replace("|", " | ")
