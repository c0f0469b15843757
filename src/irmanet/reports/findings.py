"""What a test shows beyond its figures: predictions, classes, confusions, mistakes and matches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from irmanet.evaluation.metrics import ClassFigures, image_error, per_class
from irmanet.evaluation.reliability import agrees, reliability
from irmanet.files import write_csv
from irmanet.irma import Scheme, Terms
from irmanet.reports.class_page import ClassPage
from irmanet.reports.confusion import confusion_matrix
from irmanet.reports.drawing import (
    RIGHT,
    WRONG,
    Tile,
    as_picture,
    contact_sheet,
    pixels_or_blank,
    save_picture,
)
from irmanet.reports.reliability import draw_reliability
from irmanet.scoring.scores import ScoredImage, Scores

PICTURES = "pictures"  # Everything that shows a radiograph is in this folder, and nothing else is.
UNNAMED = "unnamed"  # Within it, the same sheets without the images' ids.
_QUERIES, _MISTAKES, _PER_ROW = 6, 12, 6


@dataclass(frozen=True)
class Findings:
    """Writes a test's scores into a folder."""

    scores: Scores
    scheme: Scheme
    terms: Terms

    def write(self, folder: Path, with_images: bool = True) -> None:
        images = self.scores.images
        write_predictions(folder / "predictions.csv", self.scores)
        if retrieved := [image for image in images if image.matches]:
            write_csv(
                folder / "matches.csv",
                ("image_id", "truth", "match_id", "match"),
                (
                    (image.record.id, image.sought, image.matches[0].id, image.matches[0].label)
                    for image in retrieved
                ),
            )
        if pairs := [
            (truth, self.scheme.without_wildcards(image.prediction)) for truth, image in self.scores.labelled
        ]:
            self._write_classes(folder, pairs)
            self._write_pages(folder, with_images)
            outcomes = [
                (image.confidence, agrees(truth, image.prediction)) for truth, image in self.scores.labelled
            ]
            draw_reliability(reliability(outcomes), folder / "reliability.png")
        if with_images:
            self._draw_mistakes(folder / PICTURES / "mistakes.png")
            self._draw_matches(folder / PICTURES / "matches.png")

    def _write_classes(self, folder: Path, pairs: Sequence[tuple[str, str]]) -> None:
        classes = per_class([pair[0] for pair in pairs], [pair[1] for pair in pairs])
        write_csv(
            folder / "classes.csv",
            ("class", "terms", "images", "predicted", "correct", "recall", "precision"),
            map(self._class_row, classes),
        )
        labels = [figures.label for figures in classes]
        if self.scheme.name == "irma":  # By anatomy, so that likely confusions lie near the diagonal.
            labels.sort(key=lambda code: code.split("-")[2])
        names = {label: f"{self._brief(label)}  {label}".strip() for label in labels}
        save_picture(confusion_matrix(pairs, names), folder / "confusion.png")

    def _write_pages(self, folder: Path, with_images: bool) -> None:
        page, name = ClassPage(self.scores, self.scheme, self.terms), "classes.html"
        page.write(folder / name, illustrated=f"{PICTURES}/{name}" if with_images else None)
        if with_images:
            page.write(folder / PICTURES / name, pictures=True, names=True)
            page.write(folder / PICTURES / UNNAMED / name, pictures=True)

    def _class_row(self, figures: ClassFigures) -> list[object]:
        ratios = [ratio and round(ratio, 4) for ratio in (figures.recall, figures.precision)]
        words = self.terms.describe(figures.label, self.scheme.axes)
        return [figures.label, words, figures.images, figures.predicted, figures.correct, *ratios]

    def _draw_mistakes(self, path: Path) -> None:
        wrong = [
            (truth, image) for truth, image in self.scores.labelled if not agrees(truth, image.prediction)
        ]
        wrong.sort(
            key=lambda pair: (-image_error(self.scheme, pair[0], pair[1].prediction), -pair[1].confidence)
        )
        tiles = [
            Tile(
                pixels_or_blank(image.record.path),
                [
                    image.record.id,
                    f"true {truth}",
                    self._brief(truth),
                    f"said {image.prediction} ({image.confidence:.0%})",
                    self._brief(image.prediction),
                ],
            )
            for truth, image in wrong[:_MISTAKES]
        ]
        if tiles:
            rows = [tiles[start : start + _PER_ROW] for start in range(0, len(tiles), _PER_ROW)]
            _save_sheets(path, f"The worst {len(tiles)} of {len(wrong)} test mistakes", rows)

    def _draw_matches(self, path: Path) -> None:
        queries = [image for image in self.scores.images if image.matches]
        if queries:
            chosen = np.random.default_rng(0).permutation(len(queries))[:_QUERIES]
            title = "Test images (left) and their best matches: blue has the same label, orange another"
            _save_sheets(path, title, [_match_row(queries[at]) for at in chosen], side=160)

    def _brief(self, label: str) -> str:
        return self.terms.brief(label, self.scheme.axes)


def write_predictions(path: Path, scores: Scores) -> None:
    rows = (
        (image.record.id, image.truth, image.prediction, round(image.confidence, 6))
        for image in scores.images
    )
    write_csv(path, ("image_id", "truth", "prediction", "confidence"), rows)


def draw_reconstructions(pictures: Mapping[str, Tensor], folder: Path) -> None:
    """One row for each name, and one column for each image, on the grey scale of its first row."""
    first = next(iter(pictures.values()))
    rows = [
        [
            Tile(as_picture(values.numpy(), float(reference.min()), float(reference.max())), [name])
            for values, reference in zip(batch, first, strict=True)
        ]
        for name, batch in pictures.items()
    ]
    save_picture(
        contact_sheet("Features, and what the autoencoder makes of them", rows),
        folder / PICTURES / "reconstructions.png",
    )


def _save_sheets(path: Path, title: str, rows: Sequence[Sequence[Tile]], **layout: int) -> None:
    """With and without each caption's first line, which is the image's id."""
    save_picture(contact_sheet(title, rows, **layout), path)
    unnamed = [[replace(tile, caption=tile.caption[1:]) for tile in row] for row in rows]
    save_picture(contact_sheet(title, unnamed, **layout), path.parent / UNNAMED / path.name)


def _match_row(query: ScoredImage) -> list[Tile]:
    return [
        Tile(pixels_or_blank(query.record.path), [query.record.id, query.sought or ""]),
        *(
            Tile(
                pixels_or_blank(Path(m.path)),
                [m.id, m.label or ""],
                RIGHT if m.label == query.sought else WRONG,
            )
            for m in query.matches
        ),
    ]
