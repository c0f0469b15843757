"""A lone search in a large index of synthetic, clustered embeddings, beside the exact one."""

import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.dicom_files import forget
from benchmarks.measuring import compare, in_new_process, megabytes
from irmanet.models.retrieval import Entry, Index, Ranking
from irmanet.models.retrieval.storage import INDEX_FILE, Description, write_index

CLASSES, CLUSTERS, QUERIES, TOP = 193, 600, 100, 10
_FACTORS, _PART = 48, 5000


class _Embeddings:
    """Clusters of very different sizes, which overlap. Half of their spread is in a few directions."""

    def __init__(self, width):
        torch.manual_seed(0)
        self._directions = torch.randn(_FACTORS, width) / _FACTORS**0.5
        self._centres = torch.randn(CLUSTERS, _FACTORS)
        self._shares = 1 / torch.arange(5, CLUSTERS + 5)
        self._class_of = torch.randint(CLASSES, (CLUSTERS,))

    def clusters(self, count):
        return self._shares.multinomial(count, replacement=True)

    def of(self, clusters):
        factors = self._centres[clusters] + 0.6 * torch.randn(len(clusters), _FACTORS)
        return factors @ self._directions + 0.6 * torch.randn(len(clusters), self._directions.shape[1])

    def classes(self, clusters):
        """One in ten has another class than its cluster."""
        strays = torch.rand(len(clusters)) < 0.1
        return self._class_of[clusters].where(~strays, torch.randint(CLASSES, clusters.shape))

    def probabilities(self, clusters):
        logits = torch.randn(len(clusters), CLASSES)
        return logits.scatter(1, self.classes(clusters)[:, None], 7.0).softmax(1)


def search():
    for count, width in ((400_000, 2048), (1_000_000, 2048), (400_000, 8192)):
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(_build, Path(folder), count, width)
            forget(folder)
            in_new_process(_search, Path(folder), width)


def _build(folder, count, width):
    source, began = _Embeddings(width), time.perf_counter()
    clusters, ranking = source.clusters(count), Ranking(top_classes=None, weighted=True, distance="cosine")
    entries = [Entry(str(at), str(at), None, None, None) for at in range(count)]
    parts, described = map(source.of, clusters.split(_PART)), Description(ranking, "", multilabel=False)
    write_index(folder / INDEX_FILE, entries, parts, source.classes(clusters), described)
    size, took = (folder / INDEX_FILE).stat().st_size / 1e9, time.perf_counter() - began
    print(f"{count:,} embeddings of {width:,} values: {size:.1f} GB, drawn and written in {took:.0f} s")


def _search(folder, width):
    source, before = _Embeddings(width), megabytes("RssAnon")
    torch.manual_seed(1)
    clusters = source.clusters(QUERIES)
    queries = list(zip(source.of(clusters).split(1), source.probabilities(clusters).split(1), strict=True))
    began, index = time.perf_counter(), Index.load(folder)
    index.search(*queries[0], TOP)
    print(f"  Opening it and a first search, cache cold: {time.perf_counter() - began:.2f} s")
    cold, _ = _timed(index, queries, exact=False)
    times, found = _timed(index, queries, exact=False)
    grown = megabytes("RssAnon") - before
    print(f"  While the cache fills: {statistics.median(cold) * 1000:.1f} ms; {grown:.0f} MB of memory")
    exact_times, _ = _timed(index, queries[:11], exact=True)
    true = index.search(*map(torch.cat, zip(*queries, strict=True)), TOP, exact=True).positions
    compare("  A lone search", statistics.median(times), statistics.median(exact_times), "exact")
    share = (found[:, :, None] == true[:, None]).sum() / true.numel()
    print(
        f"  The slowest: {max(times) * 1000:.1f} ms; of the true top ten, {share:.1%} are found", flush=True
    )


def _timed(index, queries, exact):
    times, found = [], []
    for query in queries:
        began = time.perf_counter()
        found.append(index.search(*query, TOP, exact).positions)
        times.append(time.perf_counter() - began)
    return times, torch.cat(found)
