"""Scoring a model on labelled images: its annotations, and the matches that it retrieves."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from irmanet.annotator import Annotator
from irmanet.data.records import Record
from irmanet.evaluation.metrics import annotation_metrics, ranking_figures
from irmanet.irma import irma_error
from irmanet.retrieval import Entry, Index

_QUERIES_AT_ONCE = 128
_MATCHES_KEPT = 5


@dataclass(frozen=True)
class Verdict:
    """One image's result. ``truth`` is None where the scheme gives it no class."""

    record: Record
    truth: str | None
    prediction: str
    confidence: float
    matches: Sequence[Entry]


@dataclass(frozen=True)
class Assessment:
    verdicts: Sequence[Verdict]
    metrics: dict[str, float]

    @property
    def scored(self) -> list[tuple[str, Verdict]]:
        """The images that have a class, each with that class."""
        return [(verdict.truth, verdict) for verdict in self.verdicts if verdict.truth is not None]


def assess(
    annotator: Annotator,
    records: Sequence[Record],
    vectors: Tensor,
    probabilities: Tensor,
    index: Index | None,
) -> Assessment:
    """Score images by their outputs. An image without a class is still a query."""
    truths = [annotator.scheme.label(record.labels) for record in records]
    confidences, numbers = probabilities.max(1)
    predictions = [annotator.classes[number] for number in numbers.tolist()]
    pairs = [(truth, given) for truth, given in zip(truths, predictions, strict=True) if truth is not None]
    metrics = annotation_metrics(annotator.scheme, [pair[0] for pair in pairs], [pair[1] for pair in pairs])
    matches: list[list[Entry]] = [[] for _ in records]
    if index is not None and records:
        matches, retrieval = _retrieve(
            index, [record.code for record in records], truths, vectors, probabilities
        )
        metrics |= {f"retrieval_{name}": value for name, value in retrieval.items()}
    return Assessment(
        list(map(Verdict, records, truths, predictions, confidences.tolist(), matches)), metrics
    )


def _retrieve(
    index: Index, codes: list[str | None], truths: list[str | None], vectors: Tensor, probabilities: Tensor
) -> tuple[list[list[Entry]], dict[str, float]]:
    """A match is right if its whole code is the query's or, in data without codes, its class."""
    by_code = any(codes) and any(entry.code for entry in index.entries)
    wanted = codes if by_code else truths
    held = [entry.code if by_code else entry.label for entry in index.entries]
    numbers = {key: number for number, key in enumerate({*wanted, *held})}
    held_numbers = np.array([numbers[key] for key in held])
    wanted_numbers = np.array([numbers[key] for key in wanted])
    matches, batches = [], []
    for part in torch.arange(len(wanted)).split(_QUERIES_AT_ONCE):
        order = index.search(vectors[part], probabilities[part]).positions.numpy()
        matches += [[index.entries[at] for at in row] for row in order[:, :_MATCHES_KEPT]]
        figures = ranking_figures(held_numbers[order] == wanted_numbers[part.numpy(), None])
        batches.append({name: values.copy() for name, values in figures.items()})
    known = np.array([key is not None for key in wanted])
    if not known.any():
        return matches, {}
    means = {name: float(np.concatenate([b[name] for b in batches])[known].mean()) for name in batches[0]}
    metrics = {"images": int(known.sum()), "accuracy": means["precision_at_1"], **means}
    if by_code:
        errors = [
            irma_error(code, best.code) if best.code else 1.0
            for code, (best, *_) in zip(codes, matches, strict=True)
            if code
        ]
        metrics |= {"irma_error": sum(errors), "irma_error_mean": fmean(errors)}
    return matches, metrics
