"""Scoring a model on labelled images: its annotations, and the matches that it retrieves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from torch import Tensor

from irmanet.annotator import Annotator
from irmanet.annotator.annotator import Outputs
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
    annotator: Annotator, records: Sequence[Record], outputs: Outputs, index: Index | None
) -> Assessment:
    """Score images by their outputs. An image without a class is still a query."""
    truths = [annotator.scheme.label(record.labels) for record in records]
    answers = annotator.answers(outputs)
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
    matches: list[list[Match]] = [[] for _ in records]
    sought = truths
    if index is not None:
        by_code = any(record.code for record in records) and any(entry.code for entry in index.entries)
        sought = [record.code for record in records] if by_code else truths
        held = [entry.code if by_code else entry.label for entry in index.entries]
        leaders, retrieval = _retrieve(index, held, sought, outputs.vectors, outputs.probabilities)
        matches = [
            [Match(index.entries[at].id, Path(index.entries[at].path), held[at]) for at in row]
            for row in leaders
        ]
        if by_code:
            errors = [
                match_error(code, row[0].label) for code, row in zip(sought, matches, strict=True) if code
            ]
            retrieval |= {"irma_error": sum(errors), "irma_error_mean": fmean(errors)}
        metrics |= {f"retrieval_{name}": value for name, value in retrieval.items()}
    labels, confidences, _ = zip(*answers, strict=True)
    return Assessment(list(map(Verdict, records, truths, labels, confidences, sought, matches)), metrics)


def _retrieve(
    index: Index, held: list[str | None], sought: list[str | None], vectors: Tensor, probabilities: Tensor
) -> tuple[list[list[int]], dict[str, float]]:
    """Each query's leading positions in the index, and the precisions of the rankings."""
    numbers = {label: number for number, label in enumerate({*sought, *held})}
    held_numbers, sought_numbers = (
        np.array([numbers[label] for label in labels]) for labels in (held, sought)
    )
    at_once = min(_QUERIES_AT_ONCE, max(1, _DISTANCES_AT_ONCE // len(held)))

    def ranked(queries: np.ndarray, top: int | None) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        for start in range(0, len(queries), at_once):
            part = queries[start : start + at_once]
            order = index.search(vectors[part], probabilities[part], top).positions.numpy()
            yield (
                order[:, :_MATCHES_KEPT].copy(),
                ranking_figures(held_numbers[order] == sought_numbers[part, None]),
            )

    # Queries of one likeliest class search the same few classes, which is all that is then read.
    queries = probabilities.argmax(1).numpy().argsort(kind="stable")
    matches, figures = zip(*ranked(queries, max(PRECISION_RANKS)), strict=True)
    leaders = np.concatenate(matches)[queries.argsort()].tolist()
    known = np.array([label is not None for label in sought])
    if not known.any():
        return leaders, {}
    means = {
        name: fmean(np.concatenate([part[name] for part in figures])[known[queries]])
        for name in (f"precision_at_{rank}" for rank in PRECISION_RANKS)
    }
    sample = np.random.default_rng(0).permutation(np.flatnonzero(known))[:_WHOLE_RANKINGS]
    means["map"] = fmean(np.concatenate([part["map"] for _, part in ranked(sample, None)]))
    return leaders, {"images": int(known.sum()), "accuracy": means["precision_at_1"], **means}
