"""Searching an index for similar images, skipping files that are missing or changed since indexing."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from irmanet.core.terminal import log
from irmanet.models.annotator.predictions import Outputs, Prediction
from irmanet.models.annotator.storage import model_folder
from irmanet.models.retrieval import Entry, Index, clusters
from irmanet.models.retrieval.storage import Staleness, staleness

_QUERIES_AT_ONCE = 32


def run_index(run: Path) -> Path | None:
    """The index of a model's training images, if the model is still in its run."""
    home = model_folder(run).resolve().parent
    return home / "index" if keeps_run_index(home) and Index.exists(home / "index") else None


def keeps_run_index(folder: Path) -> bool:
    """Whether a folder is a run or an ensemble, whose ``index/`` holds the training images."""
    return any((folder / name).is_file() for name in ("run.json", "ensemble.json"))


class Match(NamedTuple):
    """An indexed image that a search found."""

    entry: Entry
    distance: float
    staleness: Staleness


def search(
    index: Index, queries: Iterable[tuple[Prediction, Outputs]], top: int, exact: bool
) -> Iterator[tuple[Prediction, Sequence[Match]]]:
    """Yield each query's prediction and best matches. Stale files are skipped, unless all are stale."""
    if not (exact or index.clusters) and len(index.entries) >= clusters.LEAST_ENTRIES:
        log("This index is of an earlier release, so every image is compared. `irmanet index` makes it fast.")
    finder, remaining = _Finder(index, top, exact), iter(queries)
    while batch := list(islice(remaining, _QUERIES_AT_ONCE)):
        predictions, rows = zip(*batch, strict=True)
        yield from zip(predictions, finder.best(Outputs.cat(rows)), strict=True)
    if finder.stale and finder.any_in_place:
        log(f"Passed over {len(finder.stale)} indexed images whose files are missing or changed.")
    elif finder.stale:
        log(
            f"None of the indexed files, such as {index.entries[0].path}, is in place. "
            "The matches are ranked as they were indexed."
        )


class _Finder:
    """Finds matches, and checks a file only once it is a candidate: an archive may be large and remote."""

    def __init__(self, index: Index, top: int, exact: bool) -> None:
        self._index, self._top, self._depth, self._exact = index, top, top, exact
        self._presence = cache(lambda at: staleness(index.entries[at]))
        self.stale: set[int] = set()

    @cached_property
    def any_in_place(self) -> bool:
        return any(self._presence(at) == "in place" for at in range(len(self._index.entries)))

    def best(self, queries: Outputs) -> list[list[Match]]:
        while True:
            matches = self._index.search(queries.embeddings, queries.probabilities, self._depth, self._exact)
            found = [
                list(islice(self._usable(positions.tolist(), distances.tolist()), self._top))
                for positions, distances in zip(matches.positions, matches.distances, strict=True)
            ]
            if min(map(len, found)) == self._top or self._depth >= len(self._index.entries):
                return found
            self._depth *= 4

    def _usable(self, positions: Sequence[int], distances: Sequence[float]) -> Iterator[Match]:
        for at, distance in zip(positions, distances, strict=True):
            if self._presence(at) != "in place":
                self.stale.add(at)
                if self.any_in_place:
                    continue
            yield Match(self._index.entries[at], distance, self._presence(at))
