"""Approximate search in a large index: FAISS's inverted file, with a byte for each value of an embedding.

A search visits the clusters nearest to its query. How far it must go is measured when the clusters are made,
so embeddings that cluster badly cost time and not recall. Class weighting can rank a far image of a likely
class before a near image, so each likely class is also searched separately.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from irmanet.core.environment import may_load_faiss
from irmanet.core.terminal import progress
from irmanet.errors import IrmanetError
from irmanet.models.retrieval.ranking import Ranking

LEAST_ENTRIES = 50_000  # A smaller index is searched exactly.
_SAMPLE_FOR_A_CLUSTER, _ROUNDS = 40, 10
_ROWS_AT_ONCE = 2048
_TRIALS, _NEIGHBOURS, _RECALL = 256, 10, 0.98  # Trial queries, and the target recall of their neighbours.
# The least ratio of distances between an entry's next neighbour and its last copy, by number of copies.
# Many neighbours that are only a little nearer than the rest are images of one kind, not copies.
_JUMPS = np.repeat([1.1, 2.0], [40, 216])
_FAVOURED = 1.05  # The least divisor of distances for which a class is searched separately.


def are_wanted(entries: int) -> bool:
    """Whether an index of this size gets clusters. One without them is searched exactly on any platform."""
    return entries >= LEAST_ENTRIES and may_load_faiss()


def cluster(embeddings: Tensor, classes: Tensor, ranking: Ranking) -> dict[str, np.ndarray]:
    """Cluster the embeddings, and return the arrays to store, from which ``Clusters`` is built."""
    import faiss  # Only large archives need it.

    (count, width), lists = embeddings.shape, math.isqrt(len(embeddings))
    centroids = faiss.IndexFlatL2(width)
    inverted = faiss.IndexIVFScalarQuantizer(centroids, width, lists, faiss.ScalarQuantizer.QT_8bit)
    inverted.cp.niter, inverted.cp.min_points_per_centroid = _ROUNDS, 1
    shuffled = np.random.default_rng(0).permutation(count)
    trials, sample = shuffled[:_TRIALS], np.sort(shuffled[_TRIALS:][: _SAMPLE_FOR_A_CLUSTER * lists])
    queries = ranking.compared(embeddings[trials]).numpy()
    depth = len(_JUMPS) + _NEIGHBOURS
    members, nearest = np.empty(count, np.int64), faiss.ResultHeap(_TRIALS, depth)
    with progress("clustering", count) as bar:
        inverted.train(ranking.compared(embeddings[sample]).numpy())
        for start in range(0, count, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            part = ranking.compared(embeddings[rows]).numpy()
            members[rows] = centroids.search(part, 1)[1][:, 0]
            inverted.add_core(len(part), faiss.swig_ptr(part), None, faiss.swig_ptr(members[rows]))
            squares, positions = faiss.knn(queries, part, min(len(part), depth))
            nearest.add_result(squares, positions + start)
            bar.update(len(part))
    nearest.finalize()
    reach = _reach(centroids.search(queries, lists)[1], members, _beyond_copies(nearest.D, nearest.I))
    pairs, sizes = np.unique(np.stack([members, classes.numpy()], axis=1), axis=0, return_counts=True)
    return {
        "cluster_classes": np.column_stack([pairs, sizes]),
        "cluster_reach": np.array([reach]),
        "inverted_file": faiss.serialize_index(inverted),
    }


def _beyond_copies(squares: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return each trial entry's nearest neighbours without itself and its copies, as for a new image.

    Copies lie in the entry's cluster, and would make one cluster seem enough. They end at the last jump in
    the distances. Twice as many neighbours as copies are skipped, for a margin: with copies, a query that
    misses one image misses all its matches.

    Args:
        squares: ``(trials, depth)``, the rising squared distances of the entries at ``positions``.
    """
    most = len(_JUMPS)
    jumps = squares[:, 1 : most + 1] > _JUMPS**2 * squares[:, :most]
    copies = (jumps * np.arange(most)).max(axis=1, keepdims=True)
    first = np.minimum(1 + 2 * copies, most)
    return np.take_along_axis(positions, first + np.arange(_NEIGHBOURS), axis=1)


def _reach(orders: np.ndarray, members: np.ndarray, neighbours: np.ndarray) -> int:
    """Return how many entries a search must cover, in these orders of clusters, to reach ``_RECALL``."""
    sizes = np.bincount(members, minlength=orders.shape[1])[orders]
    before = np.take_along_axis(sizes.cumsum(1) - sizes, orders.argsort(1), axis=1)
    return int(np.quantile(np.take_along_axis(before, members[neighbours], axis=1), _RECALL)) + 1


class Clusters:
    """An index's entries in clusters.

    Args:
        stored: The index's tensors. ``cluster_classes`` has a row of cluster, class and count for each pair
            that occurs, and ``cluster_reach`` is the number of entries that a search compares.
    """

    def __init__(self, stored: Mapping[str, Tensor], ranking: Ranking) -> None:
        self._stored, self._ranking = stored, ranking
        self._clusters, self._classes, self._counts = stored["cluster_classes"].numpy().T
        self._reach = int(stored["cluster_reach"])
        self._members = lru_cache(maxsize=256)(self._bitmap)

    def nearby(self, query: Tensor, probabilities: Tensor, wanted: int) -> Tensor:
        """Return the sorted positions of at least ``wanted`` candidates, for a batch of one query."""
        faiss: Any = import_module("faiss")  # Its stubs lack the signatures that it adds in Python.
        values, inverted = query.contiguous().numpy(), self._inverted
        order, found = inverted.quantizer.search(values, inverted.nlist)[1][0], []
        for among in self._groups(probabilities):
            sizes = np.bincount(self._clusters, self._counts * among[self._classes], inverted.nlist)
            lists = int(sizes[order].cumsum().searchsorted(max(self._reach, 4 * wanted))) + 1
            selector = None if among.all() else faiss.IDSelectorBitmap(self._members(among.tobytes()))
            parameters = faiss.SearchParametersIVF(nprobe=min(lists, inverted.nlist), sel=selector)
            found.append(inverted.search(values, wanted, params=parameters)[1])
        positions = torch.from_numpy(np.unique(found))
        return positions[positions >= 0]

    def _groups(self, probabilities: Tensor) -> Iterator[np.ndarray]:
        """The sets of classes to search among, each as a mask with ``NO_CLASS`` last."""
        likely = ~self._ranking.passed_over(probabilities)[0].numpy()
        yield np.ones_like(likely)
        if not likely.all():
            yield likely
        favoured = self._ranking.divisors(probabilities)[0].numpy() >= _FAVOURED
        for number in np.flatnonzero(likely & favoured):
            yield np.arange(len(likely)) == number

    def _bitmap(self, among: bytes) -> np.ndarray:
        return np.packbits(np.frombuffer(among, bool)[self._stored["classes"].numpy()], bitorder="little")

    @cached_property
    def _inverted(self) -> Any:
        """The FAISS index, read without copying its codes from the memory-mapped file."""
        faiss: Any = import_module("faiss")
        content = self._stored["inverted_file"].numpy()
        reader = faiss.ZeroCopyIOReader(faiss.swig_ptr(content), content.size)
        try:
            return faiss.read_index(reader)
        except RuntimeError as error:
            raise IrmanetError("The index's clusters are damaged. Run `irmanet index` again.") from error
