"""Approximate search in a large index: FAISS's inverted file, with a byte for each value of an embedding.

Class weighting can put a far image of a likely class before a near one. So clusters are not visited by
distance alone, but by the best score that the classes in them allow.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from irmanet.errors import IrmanetError
from irmanet.retrieval.ranking import Ranking
from irmanet.terminal import progress

LEAST_ENTRIES = 50_000  # A smaller index is searched exactly.
_SAMPLE_FOR_A_CLUSTER, _ROUNDS = 40, 8
_ROWS_AT_ONCE = 2048
# A search visits the best few clusters, and goes on while others promise nearly as much, up to a share.
_LEAST_VISITED, _NEARLY_AS_GOOD, _MOST_SHARE = 8, 1.1, 0.06
_NEAREST_VISITED = 2  # In any case, since a copy of the query is the best match under any weight.


def cluster(embeddings: Tensor, classes: Tensor, ranking: Ranking) -> dict[str, np.ndarray]:
    """What ``Clusters`` is made of, as arrays to store."""
    import faiss  # Only large archives need it.

    (count, width), lists = embeddings.shape, math.isqrt(len(embeddings))
    centroids = faiss.IndexFlatL2(width)
    inverted = faiss.IndexIVFScalarQuantizer(centroids, width, lists, faiss.ScalarQuantizer.QT_8bit)
    inverted.cp.niter, inverted.cp.min_points_per_centroid = _ROUNDS, 1
    sample = np.sort(np.random.default_rng(0).permutation(count)[: _SAMPLE_FOR_A_CLUSTER * lists])
    members, squares = np.empty(count, np.int64), np.empty(count, np.float32)
    with progress("clustering", count) as bar:
        inverted.train(ranking.compared(embeddings[sample]).numpy())
        for start in range(0, count, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            part = ranking.compared(embeddings[rows]).numpy()
            squares[rows], members[rows] = (own[:, 0] for own in centroids.search(part, 1))
            inverted.add_core(len(part), faiss.swig_ptr(part), None, faiss.swig_ptr(members[rows]))
            bar.update(len(part))
    spreads = np.bincount(members, squares, lists) / np.bincount(members, minlength=lists).clip(min=1)
    pairs, sizes = np.unique(np.stack([members, classes.numpy()], axis=1), axis=0, return_counts=True)
    return {
        "cluster_classes": np.column_stack([pairs, sizes]),
        "cluster_spreads": spreads.astype(np.float32),
        "inverted_file": faiss.serialize_index(inverted),
    }


class Clusters:
    """An index's entries in clusters.

    Args:
        stored: ``cluster_classes`` has a row of cluster, class and count for each pair that occurs.
            ``cluster_spreads`` are the mean squared distances from the centroids.
    """

    def __init__(self, stored: Mapping[str, Tensor], ranking: Ranking) -> None:
        self._stored, self._ranking = stored, ranking
        self._clusters, self._classes, self._counts = stored["cluster_classes"].unbind(1)
        self._spreads = stored["cluster_spreads"]
        self._sizes = self._clusters.bincount(self._counts, len(self._spreads))

    def nearby(self, query: Tensor, probabilities: Tensor, wanted: int) -> tuple[Tensor, Tensor]:
        """For a batch of one query: at least ``wanted`` positions, and their approximate distances."""
        values = query.contiguous().numpy()
        squares, nearest = map(torch.from_numpy, self._inverted.quantizer.search(values, len(self._spreads)))
        distances = (
            torch.empty_like(self._spreads).scatter_(0, nearest[0], squares[0]) + self._spreads
        ).sqrt()
        visited = torch.cat(
            [self._promising(distances, probabilities, wanted), nearest[0, :_NEAREST_VISITED]]
        )
        visited = visited.unique()
        self._inverted.nprobe = len(visited)
        count = int(self._sizes[visited].sum())
        squares, positions = self._inverted.search_preassigned(values, count, visited[None].numpy(), None)
        return torch.from_numpy(positions[0]), torch.from_numpy(squares).sqrt()

    def _promising(self, distances: Tensor, probabilities: Tensor, wanted: int) -> Tensor:
        """The clusters to visit, given how far the members of each are expected to be."""
        counts = self._counts * ~self._ranking.passed_over(probabilities)[0, self._classes]
        likely = self._clusters.bincount(counts, len(distances))
        if likely.sum() < wanted:  # Images of other classes have to make up the number.
            return torch.arange(len(distances))
        divisors = self._ranking.divisors(probabilities)[0, self._classes] * (counts > 0)
        best = torch.zeros_like(distances).scatter_reduce_(0, self._clusters, divisors, "amax")
        scores, order = (distances / best).where(best > 0, math.inf).sort(stable=True)
        within_share = self._sizes[order].cumsum(0) <= _MOST_SHARE * self._sizes.sum()
        close = (scores <= _NEARLY_AS_GOOD * scores[0]) & within_share
        too_few = likely[order].cumsum(0) < wanted
        return order[: max(_LEAST_VISITED, int(close.sum()), int(too_few.sum()) + 1)]

    @cached_property
    def _inverted(self) -> Any:
        """Its codes stay in the mapped file."""
        import faiss

        content = self._stored["inverted_file"].numpy()
        reader = faiss.ZeroCopyIOReader(faiss.swig_ptr(content), content.size)  # type: ignore[attr-defined]
        try:
            return faiss.read_index(reader)
        except RuntimeError as error:
            raise IrmanetError("The index's clusters are damaged. Run `irmanet index` again.") from error
