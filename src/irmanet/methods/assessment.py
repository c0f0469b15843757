"""Scoring a model on labelled images: its annotations, and the matches that it retrieves."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from irmanet.annotator import Annotator
from irmanet.annotator.annotator import Outputs
from irmanet.data.records import Record
from irmanet.evaluation.metrics import annotation_metrics, match_error, ranking_figures
from irmanet.evaluation.reliability import agrees, calibration_error, reliability
from irmanet.retrieval import Index

_QUERIES_AT_ONCE = 128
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
    """Each query's leading positions in the index, and the precisions of the whole rankings."""
    numbers = {label: number for number, label in enumerate({*sought, *held})}
    held_numbers, sought_numbers = (
        np.array([numbers[label] for label in labels]) for labels in (held, sought)
    )
    leaders: list[list[int]] = []
    figures: dict[str, list[float]] = defaultdict(list)
    for part in torch.arange(len(sought)).split(_QUERIES_AT_ONCE):
        order = index.search(vectors[part], probabilities[part]).positions.numpy()
        leaders += order[:, :_MATCHES_KEPT].tolist()
        for name, values in ranking_figures(
            held_numbers[order] == sought_numbers[part.numpy(), None]
        ).items():
            figures[name] += values.tolist()
    known = [at for at, label in enumerate(sought) if label is not None]
    if not known:
        return leaders, {}
    means = {name: fmean(values[at] for at in known) for name, values in figures.items()}
    return leaders, {"images": len(known), "accuracy": means["precision_at_1"], **means}
