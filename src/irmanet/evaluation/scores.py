"""Scoring a model on labelled images: its predictions, and the matches that it retrieves."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from irmanet.data.records import Record
from irmanet.evaluation.metrics import Band, agrees, annotation_metrics, calibration_error, reliability
from irmanet.evaluation.one_vs_rest import Answers, ClassFigures, label_set, macro_means
from irmanet.evaluation.positive_class import finding_metrics
from irmanet.evaluation.probabilities import Probabilities
from irmanet.evaluation.retrieval import RetrievalScorer
from irmanet.irma import LabelSet, Scheme
from irmanet.irma.schemes import LABEL_SEPARATOR, positive_class
from irmanet.models.annotator import Annotator, Outputs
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

    def mistakes(self, scheme: Scheme, answer: str | None = None) -> frozenset[str]:
        """The known labels on which the prediction, or another answer, differs from the truth."""
        said = label_set(scheme, self.prediction if answer is None else answer)
        return (said ^ label_set(scheme, self.truth or "")) - self.unknown


@dataclass(frozen=True)
class Scores:
    """A set of images, each with its result, and the metrics over them.

    Attributes:
        positive: The positive class, if its metrics replace the macro means.
    """

    images: Sequence[ScoredImage]
    metrics: dict[str, float]
    classes: Sequence[ClassFigures] = ()
    probabilities: Probabilities | None = None
    positive: str | None = None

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
        if scheme.is_multilabel and labelled:
            metrics = {
                "images": len(labelled),
                "accuracy": fmean(not image.mistakes(scheme) for _, image in labelled),
                "sample_f1": fmean(answers.sample_f1()),
            }
        else:
            truths, said = [truth for truth, _ in labelled], [image.prediction for _, image in labelled]
            metrics = annotation_metrics(scheme, truths, said, wildcards)
        classes = [one.figures() for one in answers.each_class()] if by_class else []
        if classes and positive is not None:
            metrics |= finding_metrics(answers.of_class(positive).figures(), classes)
        else:
            metrics |= macro_means(classes)
        if bands := scores.reliability(scheme):
            metrics["calibration_error"] = calibration_error(bands)
        return replace(scores, metrics=metrics, classes=classes)

    @property
    def labelled(self) -> list[tuple[str, ScoredImage]]:
        """The images that have a class, each with that class."""
        return [(image.truth, image) for image in self.images if image.truth is not None]

    @cached_property
    def patient_groups(self) -> np.ndarray | None:
        """Each image's patient number. None if there is only one patient, or no patient has two images."""
        keys = [image.record.patient or at for at, image in enumerate(self.images)]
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
    """Score images from their outputs, one batch at a time. An image without a class is still a query.

    Args:
        truths: By default, what the model's scheme reads in the records.
        by_class: Whether to compute each class's metrics, and the macro means.
        positive: The positive class. Overrides the model's.
    """
    scheme = annotator.scheme
    if truths is None:
        truths = [scheme.label_set(record.labels) for record in records]
    labels = [truth and LABEL_SEPARATOR.join(sorted(truth.positive)) for truth in truths]
    unknown = [truth.unknown if truth else frozenset() for truth in truths]
    retrieval = RetrievalScorer(index, scheme, records, labels, unknown) if index else None
    probabilities = Probabilities(annotator.classes) if by_class else None
    images: list[ScoredImage] = []
    for outputs in batches:
        rows = range(len(images), len(images) + len(outputs.probabilities))
        predictions = annotator.predictions([records[at].path for at in rows], outputs)
        for at, said in zip(rows, predictions, strict=True):
            images.append(
                ScoredImage(records[at], labels[at], said.label, said.confidence, said.flag, unknown[at])
            )
        if probabilities:
            probabilities.append(outputs.probabilities.numpy())
        if retrieval:
            retrieval.search(outputs)
    if retrieval:
        found = zip(images, retrieval.sought, retrieval.matches, retrieval.right, strict=True)
        images = [replace(i, sought=s, matches=m, right_matches=right) for i, s, m, right in found]
    positive = positive or positive_class(scheme, annotator.classes)
    scores = Scores.of(scheme, images, probabilities, annotator.decode == "wildcards", by_class, positive)
    if annotator.limits:
        scores.metrics["flagged"] = fmean(image.flag is not None for image in images)
    if retrieval:
        scores.metrics.update({f"retrieval_{name}": value for name, value in retrieval.metrics().items()})
    return scores
