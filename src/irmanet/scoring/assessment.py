"""Scoring a model on labelled images: its annotations, and the matches that it retrieves."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from irmanet.annotator import Annotator
from irmanet.annotator.annotator import Answer, Outputs
from irmanet.data.records import Record
from irmanet.evaluation.metrics import PRECISION_RANKS, annotation_metrics, match_error, ranking_figures
from irmanet.evaluation.reliability import agrees, calibration_error, reliability
from irmanet.retrieval import Index

_QUERIES_AT_ONCE, _DISTANCES_AT_ONCE = 128, 2**22
_WHOLE_RANKINGS = 2000  # mAP sorts the whole archive for each query, so of more than these it takes a sample.
_MATCHES_KEPT = 5


@dataclass(frozen=True)
class Match:
    """A retrieved image, with its whole code or, in data without codes, its class."""

    id: str
    path: Path
    label: str | None


@dataclass(frozen=True)
class Verdict:
    """One image's result.

    Attributes:
        truth: None where the scheme gives it no class.
        sought: The label that a right match has.
    """

    record: Record
    truth: str | None
    prediction: str
    confidence: float
    sought: str | None
    matches: Sequence[Match]


@dataclass(frozen=True)
class Assessment:
    verdicts: Sequence[Verdict]
    metrics: dict[str, float]

    @property
    def scored(self) -> list[tuple[str, Verdict]]:
        """The images that have a class, each with that class."""
        return [(verdict.truth, verdict) for verdict in self.verdicts if verdict.truth is not None]


def assess(
    annotator: Annotator, records: Sequence[Record], batches: Iterable[Outputs], index: Index | None
) -> Assessment:
    """Score images by their outputs, of which one batch is held at a time. One without a class is a query."""
    truths = [annotator.scheme.label(record.labels) for record in records]
    queries = _Queries(index, records, truths) if index else None
    answers: list[Answer] = []
    for outputs in batches:
        answers += annotator.answers(outputs)
        if queries:
            queries.search(outputs)
    scored = [(truth, answer) for truth, answer in zip(truths, answers, strict=True) if truth is not None]
    metrics = annotation_metrics(
        annotator.scheme,
        [truth for truth, _ in scored],
        [answer.label for _, answer in scored],
        wildcards=annotator.decode == "wildcards",
    )
    if scored:
        outcomes = [(answer.confidence, agrees(truth, answer.label)) for truth, answer in scored]
        metrics["calibration_error"] = calibration_error(reliability(outcomes))
    if annotator.limits:
        metrics["flagged"] = fmean(answer.flag is not None for answer in answers)
    if queries:
        metrics |= {f"retrieval_{name}": value for name, value in queries.metrics().items()}
    sought, matches = (queries.sought, queries.matches) if queries else (truths, [[]] * len(records))
    labels, confidences, _ = zip(*answers, strict=True)
    return Assessment(list(map(Verdict, records, truths, labels, confidences, sought, matches)), metrics)


class _Queries:
    """Searches an index for one batch of images after another, and gathers how well that went."""

    def __init__(self, index: Index, records: Sequence[Record], truths: list[str | None]) -> None:
        self._index = index
        self._by_code = any(record.code for record in records) and any(entry.code for entry in index.entries)
        self.sought = [record.code for record in records] if self._by_code else truths
        self._held = [entry.code if self._by_code else entry.label for entry in index.entries]
        numbers = {label: number for number, label in enumerate({*self.sought, *self._held})}
        self._held_numbers, self._sought_numbers = (
            np.array([numbers[label] for label in labels]) for labels in (self._held, self.sought)
        )
        self._known = np.array([label is not None for label in self.sought])
        sample = np.random.default_rng(0).permutation(np.flatnonzero(self._known))[:_WHOLE_RANKINGS]
        self._sampled = np.isin(np.arange(len(records)), sample)
        self._figures: dict[str, list[float]] = defaultdict(list)
        self.matches: list[list[Match]] = []

    def search(self, outputs: Outputs) -> None:
        start, entries = len(self.matches), self._index.entries
        self.matches += [[]] * len(outputs.vectors)
        # Queries of one likeliest class search the same few classes, which is all that is then read.
        rows = outputs.probabilities.argmax(1).numpy().argsort(kind="stable")
        for queries, order, figures in self._ranked(outputs, rows, start, max(PRECISION_RANKS)):
            for query, leaders in zip(queries, order[:, :_MATCHES_KEPT].tolist(), strict=True):
                self.matches[query] = [
                    Match(entries[at].id, Path(entries[at].path), self._held[at]) for at in leaders
                ]
            for name in (f"precision_at_{rank}" for rank in PRECISION_RANKS):
                self._figures[name] += figures[name][self._known[queries]].tolist()
        for _, _, figures in self._ranked(outputs, rows[self._sampled[start + rows]], start, None):
            self._figures["map"] += figures["map"].tolist()

    def metrics(self) -> dict[str, float]:
        if not self._known.any():
            return {}
        means = {name: fmean(values) for name, values in self._figures.items()}
        metrics = {"images": int(self._known.sum()), "accuracy": means["precision_at_1"], **means}
        if self._by_code:
            pairs = zip(self.sought, self.matches, strict=True)
            errors = [match_error(code, row[0].label) for code, row in pairs if code]
            metrics |= {"irma_error": sum(errors), "irma_error_mean": fmean(errors)}
        return metrics

    def _ranked(
        self, outputs: Outputs, rows: np.ndarray, start: int, top: int | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]]:
        """For a few rows at a time: their numbers among all queries, their rankings and their precisions."""
        at_once = min(_QUERIES_AT_ONCE, max(1, _DISTANCES_AT_ONCE // len(self._held)))
        for first in range(0, len(rows), at_once):
            part = rows[first : first + at_once]
            found = self._index.search(outputs.vectors[part], outputs.probabilities[part], top)
            order, queries = found.positions.numpy(), start + part
            yield (
                queries,
                order,
                ranking_figures(self._held_numbers[order] == self._sought_numbers[queries, None]),
            )
