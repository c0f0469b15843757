"""A multi-label test label by label, as one page: the labels most often wrong, and a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from irmanet.evaluation.one_vs_rest import ClassFigures, label_set
from irmanet.reports.findings.class_page import EXAMPLES, LISTED, MOST_TABLE_ROWS, ScoresPage
from irmanet.scoring.scores import ScoredImage


class LabelErrors(NamedTuple):
    """A label, with the most confident mistakes of either kind."""

    figures: ClassFigures
    missed: Sequence[ScoredImage]
    false_alarms: Sequence[ScoredImage]


@dataclass(frozen=True)
class LabelPage(ScoresPage):
    template: ClassVar[str] = "labels.html"

    @cached_property
    def table(self) -> list[ClassFigures]:
        """The labels with the most errors come first."""
        return sorted(self.scores.classes, key=lambda c: (-_errors(c), -c.images))[:MOST_TABLE_ROWS]

    @cached_property
    def worst(self) -> list[LabelErrors]:
        images = sorted((image for _, image in self.scores.labelled), key=lambda image: -image.confidence)
        wrong = [(image, labels) for image in images if (labels := image.mistakes(self.scheme))]
        listed = []
        for figures in filter(_errors, self.table[:LISTED]):
            missed: list[ScoredImage] = []
            false_alarms: list[ScoredImage] = []
            for image in (image for image, labels in wrong if figures.label in labels):
                said = figures.label in label_set(self.scheme, image.prediction)
                (false_alarms if said else missed).append(image)
            listed.append(LabelErrors(figures, missed[: EXAMPLES - 1], false_alarms[: EXAMPLES - 1]))
        return listed


def _errors(figures: ClassFigures) -> int:
    return figures.images + figures.predicted - 2 * figures.correct
