"""The page that shows a test class by class, or label by label."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import ClassVar, NamedTuple

from irmanet.core.pages import write_page
from irmanet.data.drawing import thumbnail
from irmanet.evaluation.answers import label_set
from irmanet.evaluation.metrics import ClassMetrics
from irmanet.evaluation.plots import MOST_CLASSES
from irmanet.evaluation.scores import ScoredImage, Scores
from irmanet.irma import Scheme, Terms

MOST_TABLE_ROWS = 1000
LISTED, EXAMPLES, _THUMBNAIL_SIDE = 10, 3, 160
Pair = tuple[str, str]  # The true class, and the predicted one.


class Confusion(NamedTuple):
    """Images of one class that were predicted as another class.

    Attributes:
        differences: Each axis on which the two codes differ, with both in words.
        examples: The most confident of these mistakes.
        counterpart: An image that does have the predicted class.
    """

    truth: ClassMetrics
    prediction: str
    images: int
    differences: Sequence[tuple[str, str, str]]
    examples: Sequence[ScoredImage]
    counterpart: ScoredImage | None


class MatrixRow(NamedTuple):
    """A row of the confusion matrix: a true class, with its non-zero counts by column."""

    label: str
    images: int
    counts: Mapping[int, int]
    words: str = ""
    region: str = ""


@dataclass(frozen=True)
class ScoresPage:
    """An HTML page of a test's scores. Its size is bounded however many classes and images there are."""

    template: ClassVar[str]
    scores: Scores
    scheme: Scheme
    terms: Terms
    subject: str = "test images"

    def write(
        self, path: Path, pictures: bool = False, names: bool = False, illustrated: str | None = None
    ) -> None:
        """Write the page, by default without any image's picture or name.

        Args:
            illustrated: Where the reader finds the page with pictures.
        """
        write_page(
            path,
            self.template,
            script="classes.js",
            page=self,
            thumbnail=cache(partial(thumbnail, side=_THUMBNAIL_SIDE)) if pictures else None,
            names=names,
            illustrated=illustrated,
        )


@dataclass(frozen=True)
class ClassPage(ScoresPage):
    template: ClassVar[str] = "classes.html"

    @cached_property
    def classes(self) -> dict[str, ClassMetrics]:
        return {c.label: c for c in self.scores.classes}

    @cached_property
    def table(self) -> list[ClassMetrics]:
        """The classes, sorted by their number of misclassified images, highest first."""
        return sorted(self.scores.classes, key=lambda c: (c.correct - c.images, -c.images))[:MOST_TABLE_ROWS]

    @cached_property
    def taken_for(self) -> dict[str, tuple[str, int]]:
        """Each class's commonest wrong answer, and its count."""
        return {truth: (said, self._counts[truth, said]) for truth, said in reversed(self._mistakes)}

    @cached_property
    def confusions(self) -> list[Confusion]:
        return [self._confusion(*pair) for pair in self._mistakes[:LISTED]]

    @cached_property
    def matrix(self) -> list[MatrixRow]:
        """The confusion matrix of the commonest classes, sorted by anatomy to keep confusions together."""
        commonest = sorted(self.classes.values(), key=lambda c: -c.images - c.predicted)[:MOST_CLASSES]
        labels = sorted((c.label for c in commonest), key=lambda label: (self._anatomy(label), label))
        labels = self.scheme.in_order(labels) if self.scheme.is_ordered else labels
        rows = _rows(self._counts, labels)
        return [row._replace(words=self.brief(row.label), region=self._region(row.label)) for row in rows]

    @cached_property
    def region_matrix(self) -> list[MatrixRow]:
        """The matrix summed by body region, if the classes have one."""
        counts: Counter[Pair] = Counter()
        for (truth, said), count in self._counts.items():
            counts[self._region(truth), self._region(said)] += count
        regions = list(dict.fromkeys(map(self._region, sorted(self.classes, key=self._anatomy))))
        return _rows(counts, regions) if 1 < len(regions) < len(self.classes) else []

    def brief(self, label: str) -> str:
        return self.terms.brief(label, self.scheme.axes)

    def _confusion(self, truth: str, said: str) -> Confusion:
        differences = [
            (axis.name, self.terms.describe(true, [axis]), self.terms.describe(given, [axis]))
            for axis, true, given in zip(self.scheme.axes, truth.split("-"), said.split("-"), strict=False)
            if true != given
        ]
        images, right = self._images[truth, said], self._images.get((said, said), [None])
        return Confusion(self.classes[truth], said, len(images), differences, images[:EXAMPLES], right[0])

    def _anatomy(self, label: str) -> str:
        paths = zip(self.scheme.axes, label.split("-"), strict=False)
        return next((path for axis, path in paths if axis.name == "anatomy"), "")

    def _region(self, label: str) -> str:
        axis = next((axis for axis in self.scheme.axes if axis.name == "anatomy"), None)
        return self.terms.along(axis, self._anatomy(label))[0] if axis else ""

    @cached_property
    def _images(self) -> dict[Pair, list[ScoredImage]]:
        """The images by true and predicted class, the most confident first."""
        images = defaultdict(list)
        for truth, image in sorted(self.scores.labelled, key=lambda pair: -pair[1].confidence):
            images[truth, self.scheme.without_wildcards(image.prediction)].append(image)
        return dict(images)

    @cached_property
    def _counts(self) -> Counter[Pair]:
        return Counter({pair: len(images) for pair, images in self._images.items()})

    @cached_property
    def _mistakes(self) -> list[Pair]:
        """The confused pairs of classes, the commonest first."""
        return [(truth, said) for (truth, said), _ in self._counts.most_common() if truth != said]


def _rows(counts: Mapping[Pair, int], labels: Sequence[str]) -> list[MatrixRow]:
    columns = {label: column for column, label in enumerate(labels)}
    images: Counter[str] = Counter()
    cells: dict[str, dict[int, int]] = defaultdict(dict)
    for (truth, said), count in counts.items():
        images[truth] += count
        if said in columns:
            cells[truth][columns[said]] = count
    return [MatrixRow(label, images[label], cells[label]) for label in labels]


class LabelErrors(NamedTuple):
    """A label, with its most confident misses and false alarms."""

    metrics: ClassMetrics
    missed: Sequence[ScoredImage]
    false_alarms: Sequence[ScoredImage]


@dataclass(frozen=True)
class LabelPage(ScoresPage):
    template: ClassVar[str] = "labels.html"

    @cached_property
    def table(self) -> list[ClassMetrics]:
        """The labels, sorted by their number of errors, highest first."""
        return sorted(self.scores.classes, key=lambda c: (-_errors(c), -c.images))[:MOST_TABLE_ROWS]

    @cached_property
    def worst(self) -> list[LabelErrors]:
        images = sorted((image for _, image in self.scores.labelled), key=lambda image: -image.confidence)
        wrong = [(image, labels) for image in images if (labels := image.mistakes(self.scheme))]
        listed = []
        for metrics in filter(_errors, self.table[:LISTED]):
            missed: list[ScoredImage] = []
            false_alarms: list[ScoredImage] = []
            for image in (image for image, labels in wrong if metrics.label in labels):
                said = metrics.label in label_set(self.scheme, image.prediction)
                (false_alarms if said else missed).append(image)
            listed.append(LabelErrors(metrics, missed[: EXAMPLES - 1], false_alarms[: EXAMPLES - 1]))
        return listed


def _errors(metrics: ClassMetrics) -> int:
    return metrics.images + metrics.predicted - 2 * metrics.correct
