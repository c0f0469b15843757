"""Scoring a model on labelled images: its predictions, and the matches that it retrieves."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from irmanet.data.groups import group_truths
from irmanet.data.records import Record
from irmanet.evaluation.answers import Answers, Probabilities, label_set
from irmanet.evaluation.metrics import (
    Band,
    ClassMetrics,
    agrees,
    annotation_metrics,
    calibration_error,
    finding_metrics,
    macro_means,
    reliability,
)
from irmanet.evaluation.ordered import agreements
from irmanet.evaluation.retrieval import RetrievalScorer
from irmanet.irma import LabelSet, Scheme
from irmanet.models.annotator import Annotator, Outputs
from irmanet.models.annotator.pooling import Pool
from irmanet.models.flags import UNCHECKED
from irmanet.models.inference import Prediction
from irmanet.models.retrieval import Entry, Index


@dataclass(frozen=True)
class ScoredImage:
    """One image's truth and the model's prediction.

    Attributes:
        truth: None where the scheme gives it no class. Several labels are joined by ``|``.
        unknown: With several labels, the labels that are not known for this image.
        sought: The label that a right match has: the whole code or, in data without codes, the class.
        matches: The best matches in the index, each labelled with its code or class, like ``sought``.
        right_matches: Whether each match is right.
        interval: For a regression, the ends of the 90% interval.
        images: For a group, the number of its images. ``record`` is then its first, under the group's name.
    """

    record: Record
    truth: str | None
    prediction: str
    confidence: float
    flag: str | None
    unknown: frozenset[str] = frozenset()
    sought: str | None = None
    matches: Sequence[Entry] = ()
    right_matches: Sequence[bool] = ()
    interval: tuple[float, float] | None = None
    images: int = 1

    @classmethod
    def of(cls, record: Record, truth: LabelSet | None, said: Prediction) -> "ScoredImage":
        unknown = truth.unknown if truth else frozenset()
        interval = None if said.low is None or said.high is None else (said.low, said.high)
        return cls(
            record, truth and truth.joined, said.label, said.confidence, said.flag, unknown, interval=interval
        )

    @property
    def is_covered(self) -> bool:
        """Whether the true number lies in the interval."""
        return bool(
            self.truth and self.interval and self.interval[0] <= float(self.truth) <= self.interval[1]
        )

    def mistakes(self, scheme: Scheme, answer: str | None = None) -> frozenset[str]:
        """The known labels on which the prediction, or another answer, differs from the truth."""
        said = label_set(scheme, self.prediction if answer is None else answer)
        return (said ^ label_set(scheme, self.truth or "")) - self.unknown


@dataclass(frozen=True)
class Scores:
    """A set of images, each with its result, and the metrics over them.

    Attributes:
        positive: The positive class, if its metrics replace the macro means.
        groups: The scores of the images' groups, if they have any. ``metrics`` has theirs as ``group_*``.
    """

    images: Sequence[ScoredImage]
    metrics: dict[str, float]
    classes: Sequence[ClassMetrics] = ()
    probabilities: Probabilities | None = None
    positive: str | None = None
    groups: "Scores | None" = None

    @classmethod
    def of(
        cls,
        scheme: Scheme,
        images: Sequence[ScoredImage],
        probabilities: Probabilities | None,
        wildcards: bool = False,
        by_class: bool = True,
        positive: str | None = None,
    ) -> "Scores":
        scores = cls(images, {}, probabilities=probabilities, positive=positive)
        labelled, answers = scores.labelled, scores.answers(scheme)
        truths, said = [truth for truth, _ in labelled], [image.prediction for _, image in labelled]
        measures = (
            agreements(scheme, truths, said, scores.known_classes) if scheme.is_ordered and labelled else {}
        )
        nearness = {name: measure.value for name, measure in measures.items()}
        if scheme.is_regression:
            covered = {"coverage": fmean(image.is_covered for _, image in labelled)} if labelled else {}
            return replace(scores, metrics={"images": len(labelled), **nearness, **covered})
        if scheme.is_multilabel and labelled:
            metrics = {
                "images": len(labelled),
                "accuracy": fmean(not image.mistakes(scheme) for _, image in labelled),
                "sample_f1": fmean(answers.sample_f1()),
            }
        else:
            metrics = annotation_metrics(scheme, truths, said, wildcards) | nearness
        in_order = scheme.in_order({*truths, *said}) if scheme.is_ordered else []
        classes = [one.metrics() for one in answers.each_class(in_order)] if by_class else []
        if classes and positive is not None:
            metrics |= finding_metrics(answers.of_class(positive).metrics(), classes)
        else:
            metrics |= macro_means(classes)
        if bands := scores.reliability(scheme):
            metrics["calibration_error"] = calibration_error(bands)
        return replace(scores, metrics=metrics, classes=classes)

    @property
    def known_classes(self) -> Sequence[str]:
        """The model's classes, if its probabilities were kept."""
        return self.probabilities.classes if self.probabilities else ()

    @property
    def labelled(self) -> list[tuple[str, ScoredImage]]:
        """The images that have a class, each with that class."""
        return [(image.truth, image) for image in self.images if image.truth is not None]

    @cached_property
    def patient_groups(self) -> np.ndarray | None:
        """Each image's patient number. None if there is only one patient, or no patient has two images."""
        keys = [image.record.patient or image.record.group or at for at, image in enumerate(self.images)]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        return np.array([numbers[key] for key in keys]) if 1 < len(numbers) < len(keys) else None

    def answers(self, scheme: Scheme, among: np.ndarray | None = None) -> Answers:
        images = self.images if among is None else [self.images[at] for at in among]
        truths = [
            None if i.truth is None else LabelSet(label_set(scheme, i.truth), i.unknown) for i in images
        ]
        return Answers(truths, [label_set(scheme, i.prediction) for i in images], self.probabilities, among)

    def reliability(self, scheme: Scheme) -> list[Band]:
        """Bin the images by confidence. Skip images with an unknown label: a confidence covers all labels."""
        if scheme.is_regression:
            return []
        return reliability(
            (i.confidence, not i.mistakes(scheme) if scheme.is_multilabel else agrees(truth, i.prediction))
            for truth, i in self.labelled
            if not i.unknown
        )


def score(
    annotator: Annotator,
    records: Sequence[Record],
    batches: Iterable[Outputs],
    index: Index | None,
    truths: Sequence[LabelSet | None] | None = None,
    by_class: bool = True,
    positive: str | None = None,
) -> Scores:
    """Score images from their outputs. ``Scorer`` explains the arguments."""
    scorer = Scorer(annotator, records, index, truths, by_class, positive)
    for outputs in batches:
        scorer.add(outputs)
    return scorer.scores()


class Scorer:
    """Scores images and their groups, a batch of outputs at a time. An unlabelled image is still a query.

    Args:
        truths: By default, what the model's scheme reads in the records.
        by_class: Whether to compute each class's metrics, and the macro means.
        positive: The positive class. Overrides the model's.
    """

    def __init__(
        self,
        annotator: Annotator,
        records: Sequence[Record],
        index: Index | None = None,
        truths: Sequence[LabelSet | None] | None = None,
        by_class: bool = True,
        positive: str | None = None,
    ) -> None:
        self._annotator, self._records, self._by_class = annotator, records, by_class
        self._positive, scheme = positive or annotator.positive, annotator.scheme
        self._truths = [scheme.label_set(record.labels) for record in records] if truths is None else truths
        self._group_truths = group_truths(records, self._truths, scheme, self._positive) if by_class else {}
        self._retrieval = (
            RetrievalScorer(index, scheme, annotator.classes, records, self._truths) if index else None
        )
        self._probabilities = Probabilities(annotator.classes) if by_class else None
        self._images: list[ScoredImage] = []
        self._groups: dict[str, tuple[Record, Annotator, Pool]] = {}

    def add(self, outputs: Outputs, annotator: Annotator | None = None) -> None:
        """Score the next records. ``annotator`` overrides the model that turns outputs into answers."""
        annotator = annotator or self._annotator
        rows = slice(len(self._images), len(self._images) + len(outputs.probabilities))
        records = self._records[rows]
        predictions = annotator.predictions([record.path for record in records], outputs)
        self._images += map(ScoredImage.of, records, self._truths[rows], predictions)
        for row, record in enumerate(records):
            if (name := record.group) and name in self._group_truths:
                self._groups.setdefault(name, (record, annotator, Pool.empty(len(annotator.classes))))
                self._groups[name][-1].add(outputs, row)
        if self._probabilities:
            self._probabilities.append(outputs.probabilities.numpy())
        if self._retrieval:
            self._retrieval.search(outputs)

    def scores(self) -> Scores:
        images, retrieval = self._images, self._retrieval
        if retrieval:
            found = zip(images, retrieval.sought, retrieval.matches, retrieval.right, strict=True)
            images = [replace(i, sought=s, matches=m, right_matches=right) for i, s, m, right in found]
        scores = self._scores_of(images, self._probabilities)
        if any(image.flag != UNCHECKED for image in images):
            scores.metrics["flagged"] = fmean(image.flag is not None for image in images)
        if retrieval:
            scores.metrics.update({f"retrieval_{name}": value for name, value in retrieval.metrics().items()})
        if not self._groups:
            return scores
        groups = self._group_scores()
        for name, value in groups.metrics.items():
            scores.metrics["groups" if name == "images" else f"group_{name}"] = value
        return replace(scores, groups=groups)

    def _group_scores(self) -> Scores:
        groups, rows = [], []
        for name, (first, annotator, pool) in self._groups.items():
            outputs = pool.outputs(annotator.scheme, annotator.classes, self._positive)
            (said,) = annotator.predictions([first.path], outputs)
            scored = ScoredImage.of(replace(first, id=name), self._group_truths[name], said)
            groups.append(replace(scored, images=pool.images))
            rows.append(outputs.probabilities.numpy())
        probabilities = Probabilities(self._annotator.classes)
        probabilities.append(np.concatenate(rows))
        return self._scores_of(groups, probabilities)

    def _scores_of(self, images: Sequence[ScoredImage], probabilities: Probabilities | None) -> Scores:
        scheme, wildcards = self._annotator.scheme, self._annotator.decode == "wildcards"
        return Scores.of(scheme, images, probabilities, wildcards, self._by_class, self._positive)
