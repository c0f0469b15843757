"""``irmanet search``: similar images from an index, shown in the terminal, as CSV or as a page."""

import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from irmanet.archive.reading import Reading, Request, interval_of
from irmanet.core.files import write_csv
from irmanet.core.terminal import log, show
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme, Terms
from irmanet.models.annotator import Outputs, Prediction
from irmanet.models.annotator.storage import model_folder
from irmanet.models.flags import FLAG_MEANINGS
from irmanet.models.retrieval import Entry, Index, clusters
from irmanet.models.retrieval.ranking import NO_CLASS, Ranking
from irmanet.models.retrieval.storage import Staleness, staleness

_QUERIES_AT_ONCE = 32
_FILES_TO_PROBE = 64

COLUMNS = ("query", "rank", "match", "distance", "label")


def search(request: Request, folder: Path | None, top: int, exact: bool, out: Path | None) -> int:
    """Search the index in ``folder``, by default the run's, for each file, and return the exit code."""
    with request.output(out, "search", ".csv", ".html") as partial:
        annotator, terms = request.load_model(), Terms(request.code_table)
        if not (folder := folder or run_index(request.run)):
            raise IrmanetError(
                "This model came without its run's index. Build one, and name it with --index."
            )
        index = Index.load(folder, annotator.fingerprint())
        reading = Reading(annotator, request.paths)
        reading.protect(out, request.force)
        finder = _Finder(index, top, exact)
        results = finder.each(reading.readable())
        if partial and partial.suffix.lower() == ".csv":
            write_csv(partial, COLUMNS, _rows(results))
        else:
            shown = (_shown(query, matches, annotator.scheme, terms) for query, matches in results)
            if partial:  # A list, since the page begins with what only the whole pass shows.
                _write_page(partial, list(shown), finder, reading)
            else:
                _print(shown, index.ranking)
        if notice := finder.notice:
            log(notice)
    return reading.exit_code()


def run_index(run: Path) -> Path | None:
    """The index of a model's training images, if the model is still in its run."""
    home = model_folder(run).resolve().parent
    return home / "index" if keeps_run_index(home) and Index.exists(home / "index") else None


def keeps_run_index(folder: Path) -> bool:
    """Whether a folder is a run or an ensemble, whose ``index/`` holds the training images."""
    return any((folder / name).is_file() for name in ("run.json", "ensemble.json"))


class Match(NamedTuple):
    """An indexed image that a search found.

    Attributes:
        probability: The query's probability of this image's class, which the ranking uses.
    """

    entry: Entry
    distance: float
    staleness: Staleness
    probability: float


class _Finder:
    """Finds matches, and checks a file only once it is a candidate: an archive may be large and remote.

    Stale files are passed over, unless the whole archive seems to be away.
    """

    def __init__(self, index: Index, top: int, exact: bool) -> None:
        self.index, self._top, self._depth, self._exact = index, top, top, exact
        self._staleness = cache(lambda at: staleness(index.entries[at]))
        self._stale: set[int] = set()

    def each(self, queries: Iterable[tuple[Prediction, Outputs]]) -> Iterator[tuple[Prediction, list[Match]]]:
        """Yield each query's prediction and best matches."""
        if not (self._exact or self.index.clusters) and clusters.are_wanted(len(self.index.entries)):
            log(
                "This index is of an earlier release or from macOS, so every image is compared. "
                "`irmanet index` makes it fast."
            )
        remaining = iter(queries)
        while batch := list(islice(remaining, _QUERIES_AT_ONCE)):
            predictions, rows = zip(*batch, strict=True)
            yield from zip(predictions, self._best(Outputs.cat(rows)), strict=True)

    @property
    def notice(self) -> str:
        """What to tell the user about the stale files among the candidates so far, if there were any."""
        if not self._stale:
            return ""
        if not self._is_away:
            return f"Passed over {len(self._stale)} indexed images whose files are missing or changed."
        sample = f" in a sample of {_FILES_TO_PROBE}" if len(self.index.entries) > _FILES_TO_PROBE else ""
        return (
            f"None of the indexed files{sample}, such as {self.index.entries[self._probed[0]].path}, is in "
            "place. Is a disk not mounted? The matches are ranked as they were indexed."
        )

    @cached_property
    def _probed(self) -> list[int]:
        count = len(self.index.entries)
        return np.random.default_rng(0).choice(count, min(count, _FILES_TO_PROBE), replace=False).tolist()

    @cached_property
    def _is_away(self) -> bool:
        return all(self._staleness(at) != "in place" for at in self._probed)

    def _best(self, queries: Outputs) -> list[list[Match]]:
        by_class = self.index.class_probabilities(queries.probabilities).tolist()
        while True:
            matches = self.index.search(queries.embeddings, queries.probabilities, self._depth, self._exact)
            found = [
                list(islice(self._usable(positions.tolist(), distances.tolist(), probabilities), self._top))
                for positions, distances, probabilities in zip(*matches, by_class, strict=True)
            ]
            if min(map(len, found)) == self._top or self._depth >= len(self.index.entries):
                return found
            self._depth *= 4

    def _usable(
        self, positions: Sequence[int], distances: Sequence[float], probabilities: Sequence[float]
    ) -> Iterator[Match]:
        for at, distance in zip(positions, distances, strict=True):
            if self._staleness(at) != "in place":
                self._stale.add(at)
                if not self._is_away:
                    continue
            number = int(self.index.classes[at])
            probability = 0.0 if number == NO_CLASS else probabilities[number]
            yield Match(self.index.entries[at], round(distance, 6), self._staleness(at), probability)


@dataclass(frozen=True)
class Shown:
    """A query or a match, as it is displayed.

    Attributes:
        name: The end of its path.
        origin: Where its label comes from.
        identity: Says so if a match is the query's own file, or a copy of that file.
        nearer_than: The rank of the first match that comes before this one although it is farther.
    """

    path: Path
    name: str
    label: str
    terms: str
    origin: str
    distance: float = 0.0
    staleness: Staleness = "in place"
    probability: float = 0.0
    identity: str = ""
    nearer_than: int | None = None
    flag: str | None = None
    undone: str | None = None


def _rows(results: Iterable[tuple[Prediction, Sequence[Match]]]) -> Iterator[tuple[object, ...]]:
    for query, matches in results:
        for rank, (entry, distance, *_) in enumerate(matches, start=1):
            yield str(query.image), rank, entry.path, distance, entry.label or ""


def _print(results: Iterable[Sequence[Shown]], ranking: Ranking) -> None:
    def remarks(*words: str | None) -> str:
        return f"({', '.join(filter(None, words))})"

    by_distance = True
    for query, *matches in results:
        lines = (
            f"{rank}. {m.distance:.4f}  {m.label}  {m.path}  {remarks(m.origin, m.identity)}"
            for rank, m in enumerate(matches, start=1)
        )
        heading = f"{query.path}: {query.label}  {query.terms}".rstrip()
        heading += f"  undone: {query.undone}" if query.undone else ""
        show(f"{heading}  {remarks(query.origin, query.flag)}", *lines)
        by_distance &= not any(match.nearer_than for match in matches)
    if not by_distance:
        log(_ranking_rule(ranking))


def _write_page(out: Path, results: Sequence[Sequence[Shown]], finder: _Finder, reading: Reading) -> None:
    from irmanet.core.pages import write_page  # Only a page waits for Jinja and matplotlib.
    from irmanet.data.drawing import thumbnail

    write_page(
        out,
        "search.html",
        script="enlarge.js",
        results=results,
        rule=_ranking_rule(finder.index.ranking),
        notice=finder.notice,
        unreadable=reading.unreadable,
        thumbnail=thumbnail,
        flags=FLAG_MEANINGS,
    )


def _ranking_rule(ranking: Ranking) -> str:
    """Say in words how matches are ordered."""
    sentences = [
        "p is the query's probability of a match's class.",
        f"Matches are ranked by distance{' / (1 + p)' if ranking.weighted else ''}.",
    ]
    if ranking.top_classes:
        sentences.append(f"Those of the top {ranking.top_classes} classes by p come first.")
    if ranking.weighted or ranking.top_classes:
        sentences.append("So a later match can be nearer.")
    return " ".join(sentences)


def distinct_endings(paths: Sequence[Path]) -> list[str]:
    """Return each path's shortest suffix of whole components that no other path ends with."""

    def endings(path: Path) -> Iterator[tuple[str, ...]]:
        return (path.parts[-length:] for length in range(1, len(path.parts) + 1))

    counts = Counter(ending for path in set(paths) for ending in endings(path))
    return [str(Path(*next((e for e in endings(path) if counts[e] == 1), path.parts))) for path in paths]


def _shown(query: Prediction, matches: Sequence[Match], scheme: Scheme, terms: Terms) -> list[Shown]:
    """The query, and then its matches."""

    def words(label: str | None) -> str:
        return terms.brief(label, scheme.axes) if label else ""

    paths = [Path(match.entry.path) for match in matches]
    query_name, *names = distinct_endings([query.image.resolve(), *paths])
    origin = f"predicted, {interval_of(query) or format(query.confidence, '.0%')}"
    shown = [
        Shown(
            query.image,
            query_name,
            query.label,
            words(query.label),
            origin,
            flag=query.flag,
            undone=query.undone,
        )
    ]
    # The greatest distance up to each rank.
    farthest = list(accumulate((match.distance for match in matches), max))
    for at, (path, name, (entry, distance, state, probability)) in enumerate(
        zip(paths, names, matches, strict=True)
    ):
        # Only a run's images have a digest of their pixels, even after their index is copied or extended.
        origin = "no label" if not entry.label else "given" if entry.content else "predicted"
        first_farther = bisect_right(farthest, distance)
        shown.append(
            Shown(
                path,
                name,
                entry.label or "",
                words(entry.label),
                origin,
                distance,
                state,
                probability,
                _identity(query.image, entry),
                nearer_than=first_farther + 1 if first_farther < at else None,
            )
        )
    return shown


def _identity(query: Path, entry: Entry) -> str:
    if os.path.realpath(query) == os.path.realpath(entry.path):
        return "the query itself"
    has_its_bytes = entry.file and staleness(entry._replace(path=str(query))) == "in place"
    return "a copy of the query" if has_its_bytes else ""
