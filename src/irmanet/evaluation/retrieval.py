"""Scoring the matches that a model retrieves for labelled images."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

import numpy as np

from irmanet.data.records import Record
from irmanet.evaluation.answers import label_set
from irmanet.evaluation.metrics import PRECISION_RANKS, match_error, ranking_metrics
from irmanet.irma import LabelSet, Scheme
from irmanet.irma.error import image_error
from irmanet.irma.numbers import nearest
from irmanet.models.annotator import Outputs
from irmanet.models.retrieval import Entry, Index

_QUERIES_AT_ONCE, _DISTANCES_AT_ONCE = 128, 2**22
_WHOLE_RANKINGS = 2000  # mAP sorts the whole archive for each query, so it samples this many queries.
_MATCHES_KEPT = 5
Labels = Sequence[str | None]
# Takes the queries' numbers and their rankings, and returns whether each match is right.
Relevance = Callable[[np.ndarray, np.ndarray], np.ndarray]


class RetrievalScorer:
    """Searches an index batch by batch, and accumulates the retrieval metrics."""

    def __init__(
        self,
        index: Index,
        scheme: Scheme,
        classes: Sequence[str],
        records: Sequence[Record],
        labels: Sequence[LabelSet | None],
    ) -> None:
        self._index, self._scheme = index, scheme
        truths = [truth and truth.joined for truth in labels]
        unknown = [truth.unknown if truth else frozenset() for truth in labels]
        self._by_code = any(record.code for record in records) and any(entry.code for entry in index.entries)
        self.sought = [record.code for record in records] if self._by_code else truths
        self._held = [entry.code if self._by_code else entry.label for entry in index.entries]
        if scheme.is_multilabel and not self._by_code:
            self._relevant = _sharing_a_label(scheme, self.sought, unknown, self._held)
        elif scheme.is_regression and not self._by_code:
            self._relevant = _having_the_label(
                *(_bins(scheme, classes, one) for one in (self.sought, self._held))
            )
        else:
            self._relevant = _having_the_label(self.sought, self._held)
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
        elif self._scheme.is_ordered:
            pairs = zip(self.sought, self.matches, strict=True)
            errors = [
                image_error(self._scheme, true, row[0].label) for true, row in pairs if true and row[0].label
            ]
            metrics = {"images": metrics["images"]} if self._scheme.is_regression else metrics
            metrics |= {"mae": fmean(errors)} if errors else {}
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


def _bins(scheme: Scheme, classes: Sequence[str], numbers: Labels) -> Labels:
    """Return each number's nearest bin, since a match with the very same number is too much to ask."""
    bins = nearest(scheme.places(classes), scheme.places(number or "" for number in numbers))
    return [number and classes[at] for number, at in zip(numbers, bins, strict=True)]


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
