"""Scoring a model on labelled images: its predictions, and the matches that it retrieves."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from irmanet.annotator import Annotator, Outputs
from irmanet.data.records import Record
from irmanet.evaluation.metrics import annotation_metrics
from irmanet.evaluation.reliability import agrees, calibration_error, reliability
from irmanet.retrieval import Entry, Index
from irmanet.scoring.retrieval import RetrievalScorer


@dataclass(frozen=True)
class ScoredImage:
    """One image's truth beside what the model said of it.

    Attributes:
        truth: None where the scheme gives it no class.
        sought: The label that a right match has: the whole code or, in data without codes, the class.
        matches: The best of the index, each under a label of that same kind.
    """

    record: Record
    truth: str | None
    prediction: str
    confidence: float
    flag: str | None
    sought: str | None = None
    matches: Sequence[Entry] = ()


@dataclass(frozen=True)
class Scores:
    """A set of images, each with its result, and the metrics over them."""

    images: Sequence[ScoredImage]
    metrics: dict[str, float]

    @property
    def labelled(self) -> list[tuple[str, ScoredImage]]:
        """The images that have a class, each with that class."""
        return [(image.truth, image) for image in self.images if image.truth is not None]


def score(
    annotator: Annotator, records: Sequence[Record], batches: Iterable[Outputs], index: Index | None
) -> Scores:
    """Score images by their outputs, of which one batch is held at a time. One without a class is a query."""
    truths = [annotator.scheme.label(record.labels) for record in records]
    retrieval = RetrievalScorer(index, records, truths) if index else None
    images: list[ScoredImage] = []
    for outputs in batches:
        rows = range(len(images), len(images) + len(outputs.probabilities))
        predictions = annotator.predictions([records[at].path for at in rows], outputs)
        for at, said in zip(rows, predictions, strict=True):
            images.append(ScoredImage(records[at], truths[at], said.label, said.confidence, said.flag))
        if retrieval:
            retrieval.search(outputs)
    metrics = _classification_metrics(annotator, images)
    if retrieval:
        metrics |= {f"retrieval_{name}": value for name, value in retrieval.metrics().items()}
        found = zip(images, retrieval.sought, retrieval.matches, strict=True)
        images = [replace(image, sought=sought, matches=matches) for image, sought, matches in found]
    return Scores(images, metrics)


def _classification_metrics(annotator: Annotator, images: Sequence[ScoredImage]) -> dict[str, float]:
    labelled = [(image.truth, image) for image in images if image.truth is not None]
    metrics = annotation_metrics(
        annotator.scheme,
        [truth for truth, _ in labelled],
        [image.prediction for _, image in labelled],
        wildcards=annotator.decode == "wildcards",
    )
    if labelled:
        outcomes = [(image.confidence, agrees(truth, image.prediction)) for truth, image in labelled]
        metrics["calibration_error"] = calibration_error(reliability(outcomes))
    if annotator.limits:
        metrics["flagged"] = fmean(image.flag is not None for image in images)
    return metrics
