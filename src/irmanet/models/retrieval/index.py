"""Nearest-neighbour search by embedding: exact, or in a large index among candidates from its clusters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from irmanet.errors import IrmanetError
from irmanet.models.retrieval.clusters import Clusters
from irmanet.models.retrieval.ranking import NO_CLASS, Ranking
from irmanet.models.retrieval.storage import INDEX_FILE, Description, Entry, read_index, write_index

_REMEASURED = 32
_ROWS_AT_ONCE = 128
_MOST_APPROXIMATE = 1000  # Matches. More would lie beyond the clusters that a search visits.


class Matches(NamedTuple):
    """For each query, positions in the index from best to worst, and their unweighted distances."""

    positions: Tensor
    distances: Tensor


@dataclass(frozen=True)
class Index:
    """An archive's embeddings.

    Attributes:
        classes: Each entry's class number, or ``NO_CLASS``.
        model: The fingerprint of the Annotator that made the embeddings.
        multilabel: Whether the classes come from ``likeliest_labels``, where "no label" is a class too.
        clusters: For approximate search. Only a large index that was saved has them.
    """

    entries: Sequence[Entry]
    embeddings: Tensor
    classes: Tensor
    ranking: Ranking
    model: str
    multilabel: bool = False
    clusters: Clusters | None = None

    def search(
        self, embeddings: Tensor, probabilities: Tensor, top: int | None = None, exact: bool = False
    ) -> Matches:
        """The ``top`` matches of each query, or the whole archive in order. Ties go to the earlier entry.

        Args:
            exact: Whether to ignore the clusters, which can miss a match. Distances are exact either way.
        """
        queries, probabilities = self.ranking.compared(embeddings), self.class_probabilities(probabilities)
        if exact or not self.clusters or not top or top > _MOST_APPROXIMATE:
            return self._exact(queries, probabilities, top)
        pairs = zip(queries.split(1), probabilities.split(1), strict=True)
        found = [self._approximate(self.clusters, *pair, top) for pair in pairs]
        return Matches(*map(torch.cat, zip(*found, strict=True)))

    def class_probabilities(self, probabilities: Tensor) -> Tensor:
        """Return a model's probabilities with a column for each of the index's classes."""
        if self.multilabel:
            return torch.cat([probabilities, (1 - probabilities).prod(1, keepdim=True)], dim=1)
        return probabilities

    def _approximate(self, clusters: Clusters, query: Tensor, probabilities: Tensor, top: int) -> Matches:
        shortlist = clusters.nearby(query, probabilities, 2 * top + _REMEASURED)
        few = replace(self, embeddings=self.embeddings[shortlist], classes=self.classes[shortlist])
        matches = few._exact(query, probabilities, top)
        return Matches(shortlist[matches.positions], matches.distances)

    def _exact(self, queries: Tensor, probabilities: Tensor, top: int | None) -> Matches:
        scale, squares = self._lengths
        rows = self._candidates(probabilities, top)
        classes, products = self.classes[rows], self._products(queries, rows) * scale[rows]
        squared = queries.square().sum(1, keepdim=True) + squares[rows] - 2 * products
        distances = squared.clamp_(min=0).sqrt_()
        # The expansion above is fast but loses digits for near embeddings, so the best are measured again.
        best = self.ranking.order(distances, probabilities, classes, (top or 0) + _REMEASURED)
        shortlist = best.sort().values
        for query, row, chosen in zip(queries, distances, shortlist, strict=True):
            row[chosen] = (self.embeddings[rows[chosen]] * scale[rows[chosen], None] - query).norm(dim=1)
        if top is None:
            order = self.ranking.order(distances, probabilities, classes)
        else:
            among = self.ranking.order(distances.gather(1, shortlist), probabilities, classes[shortlist])
            order = shortlist.gather(1, among[:, :top])
        return Matches(rows[order], distances.gather(1, order))

    def _candidates(self, probabilities: Tensor, top: int | None) -> Tensor:
        """Return the rows that can be among the matches, since reading the archive is what takes time."""
        if top and self.ranking.top_classes:
            likely = ~self.ranking.passed_over(probabilities)
            sizes = (self.classes % likely.shape[1]).bincount(minlength=likely.shape[1])
            if (likely * sizes).sum(1).min() >= top and sizes[likely.any(0)].sum() < len(self.embeddings) / 2:
                return likely.any(0)[self.classes].nonzero()[:, 0]
        return torch.arange(len(self.embeddings))

    def _products(self, queries: Tensor, rows: Tensor) -> Tensor:
        if len(rows) == len(self.embeddings):
            return (self.embeddings @ queries.T).T
        parts = [queries @ self.embeddings.index_select(0, part).T for part in rows.split(_ROWS_AT_ONCE)]
        return torch.cat(parts, dim=1)

    @cached_property
    def _lengths(self) -> tuple[Tensor, Tensor]:
        """Each embedding's scale factor for comparison, and its squared length after scaling."""
        lengths = self.embeddings.norm(dim=1)
        is_cosine = self.ranking.distance == "cosine"
        scale = 1 / lengths.clamp(min=1e-12) if is_cosine else torch.ones_like(lengths)
        return scale, (lengths * scale).square()

    def save(self, folder: Path) -> None:
        described = Description(self.ranking, self.model, self.multilabel)
        write_index(folder / INDEX_FILE, self.entries, [self.embeddings], self.classes, described)

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / INDEX_FILE).is_file()

    @classmethod
    def load(cls, folder: Path, model: str | None = None) -> "Index":
        """Map an index into memory. Raise if ``model`` is given and is not the fingerprint that built it."""
        if not cls.exists(folder):
            raise IrmanetError(f"{folder} holds no index. Build one with `irmanet index`.")
        entries, tensors, described = read_index(folder / INDEX_FILE)
        if model not in (None, described.model):
            raise IrmanetError(
                f"{folder} was built by another model, whose embeddings cannot be compared with this one's. "
                "Use that model, or build a new index."
            )
        clusters = Clusters(tensors, described.ranking) if "inverted_file" in tensors else None
        return cls(entries, tensors["vectors"], tensors["classes"], *described, clusters)


def likeliest_labels(labels: Tensor, probabilities: Tensor) -> Tensor:
    """Return each image's class in the index: its likeliest label, or an extra class if it has no label.

    Args:
        labels: ``(images, labels)``, each 1, 0, or ``NO_CLASS`` if it is unknown.
    """
    without = torch.where((labels == NO_CLASS).all(1), NO_CLASS, labels.shape[1])
    return torch.where((labels == 1).any(1), probabilities.where(labels == 1, -1).argmax(1), without)
