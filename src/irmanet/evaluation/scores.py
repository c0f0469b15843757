"""Scoring a model on labelled images: its predictions, and the matches that it retrieves."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from irmanet.data.records import Record
from irmanet.evaluation.answers import Answers, Probabilities, label_set
from irmanet.evaluation.metrics import (
    PRECISION_RANKS,
    Band,
    ClassMetrics,
    agrees,
    annotation_metrics,
    calibration_error,
    finding_metrics,
    macro_means,
    match_error,
    ranking_metrics,
    reliability,
)
from irmanet.irma import LabelSet, Scheme
from irmanet.irma.schemes import LABEL_SEPARATOR, positive_class
from irmanet.models.annotator import Annotator, Outputs
from irmanet.models.retrieval import Entry, Index

_QUERIES_AT_ONCE, _DISTANCES_AT_ONCE = 128, 2**22
_WHOLE_RANKINGS = 2000  # mAP sorts the whole archive for each query, so it samples this many queries.
_MATCHES_KEPT = 5
Labels = Sequence[str | None]
# Takes the queries' numbers and their rankings, and returns whether each match is right.
Relevance = Callable[[np.ndarray, np.ndarray], np.ndarray]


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
    classes: Sequence[ClassMetrics] = ()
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
        classes = [one.metrics() for one in answers.each_class()] if by_class else []
        if classes and positive is not None:
            metrics |= finding_metrics(answers.of_class(positive).metrics(), classes)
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
        images += [
            ScoredImage(records[at], labels[at], said.label, said.confidence, said.flag, unknown[at])
            for at, said in zip(rows, predictions, strict=True)
        ]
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


class RetrievalScorer:
    """Searches an index batch by batch, and accumulates the retrieval metrics."""

    def __init__(
        self,
        index: Index,
        scheme: Scheme,
        records: Sequence[Record],
        truths: list[str | None],
        unknown: Sequence[frozenset[str]],
    ) -> None:
        self._index = index
        self._by_code = any(record.code for record in records) and any(entry.code for entry in index.entries)
        self.sought = [record.code for record in records] if self._by_code else truths
        self._held = [entry.code if self._by_code else entry.label for entry in index.entries]
        by_sets = scheme.is_multilabel and not self._by_code
        self._relevant = (
            _sharing_a_label(scheme, self.sought, unknown, self._held)
            if by_sets
            else _having_the_label(self.sought, self._held)
        )
        self._known = np.array([label is not None for label in self.sought])
        sample = np.random.default_rng(0).permutation(np.flatnonzero(self._known))[:_WHOLE_RANKINGS]
        self._sampled = np.isin(np.arange(len(records)), sample)
        self._precisions: dict[str, list[float]] = defaultdict(list)
        self.matches: list[list[Entry]] = []
        self.right: list[list[bool]] = []

    def search(self, outputs: Outputs) -> None:
        start, entries = len(self.matches), self._index.entries
        self.matches += [[]] * len(outputs.embeddings)
        self.right += [[]] * len(outputs.embeddings)
        # Sort by likeliest class: such queries search the same few classes, so less of the index is read.
        rows = outputs.probabilities.argmax(1).numpy().argsort(kind="stable")
        for queries, order, precisions in self._ranked(outputs, rows, start, max(PRECISION_RANKS)):
            best = order[:, :_MATCHES_KEPT]
            right = self._relevant(queries, best).tolist()
            for query, positions, is_right in zip(queries, best.tolist(), right, strict=True):
                self.right[query] = is_right
                self.matches[query] = [entries[at]._replace(label=self._held[at]) for at in positions]
            for name in (f"precision_at_{rank}" for rank in PRECISION_RANKS):
                self._precisions[name] += precisions[name][self._known[queries]].tolist()
        for _, _, precisions in self._ranked(outputs, rows[self._sampled[start + rows]], start, None):
            self._precisions["map"] += precisions["map"].tolist()

    def metrics(self) -> dict[str, float]:
        if not self._known.any():
            return {}
        means = {name: fmean(values) for name, values in self._precisions.items()}
        metrics = {"images": int(self._known.sum()), "accuracy": means["precision_at_1"], **means}
        if self._by_code:
            pairs = zip(self.sought, self.matches, strict=True)
            errors = [match_error(code, row[0].label) for code, row in pairs if code]
            metrics |= {"irma_error": sum(errors), "irma_error_mean": fmean(errors)}
        return metrics

    def _ranked(
        self, outputs: Outputs, rows: np.ndarray, start: int, top: int | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]]:
        """Yield, a few queries at a time, their numbers among all queries, rankings and precisions."""
        at_once = min(_QUERIES_AT_ONCE, max(1, _DISTANCES_AT_ONCE // len(self._held)))
        for first in range(0, len(rows), at_once):
            part = rows[first : first + at_once]
            found = self._index.search(outputs.embeddings[part], outputs.probabilities[part], top, exact=True)
            order, queries = found.positions.numpy(), start + part
            yield queries, order, ranking_metrics(self._relevant(queries, order))


def _having_the_label(sought: Labels, held: Labels) -> Relevance:
    numbers = {label: number for number, label in enumerate({*sought, *held})}
    sought_numbers, held_numbers = (np.array([*map(numbers.get, labels)]) for labels in (sought, held))
    return lambda queries, order: held_numbers[order] == sought_numbers[queries, None]


def _sharing_a_label(
    scheme: Scheme, sought: Labels, unknown: Sequence[frozenset[str]], held: Labels
) -> Relevance:
    """Count a match as right if it shares a positive label with the query.

    For a query with no positive label, a right match has no label that the query is known to lack.
    """
    numbers = {label: number for number, label in enumerate(set(held))}
    held_numbers = np.array([numbers[label] for label in held])
    labelled = np.array([label is not None for label in numbers])
    sets = [label_set(scheme, label or "") for label in numbers]
    holders = {name: np.array([name in labels for labels in sets]) for name in frozenset().union(*sets)}

    def right(query: int) -> np.ndarray:
        positive = label_set(scheme, sought[query] or "")
        found = np.zeros(len(sets), dtype=bool)
        for name in holders.keys() & positive if positive else holders.keys() - unknown[query]:
            found |= holders[name]
        return found if positive else labelled & ~found

    return lambda queries, order: np.take_along_axis(np.array([*map(right, queries)]), held_numbers[order], 1)
