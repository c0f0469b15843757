"""``irmanet search``: similar images from an index, shown in the terminal, as CSV or as a page."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from irmanet.archive.reading import Reading, Request
from irmanet.core.files import write_csv
from irmanet.core.terminal import log, show
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme, Terms
from irmanet.models.annotator import Outputs, Prediction
from irmanet.models.annotator.storage import model_folder
from irmanet.models.flags import FLAG_MEANINGS
from irmanet.models.retrieval import Entry, Index, clusters
from irmanet.models.retrieval.storage import Staleness, staleness

_QUERIES_AT_ONCE = 32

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
        report_matches(_best_matches(index, reading.readable(), top, exact), annotator.scheme, terms, partial)
    return reading.exit_code()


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


def _best_matches(
    index: Index, queries: Iterable[tuple[Prediction, Outputs]], top: int, exact: bool
) -> Iterator[tuple[Prediction, Sequence[Match]]]:
    """Yield each query's prediction and best matches. Stale files are skipped, unless all are stale."""
    if not (exact or index.clusters) and clusters.are_wanted(len(index.entries)):
        log(
            "This index is of an earlier release or from macOS, so every image is compared. "
            "`irmanet index` makes it fast."
        )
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
        self._staleness = cache(lambda at: staleness(index.entries[at]))
        self.stale: set[int] = set()

    @cached_property
    def any_in_place(self) -> bool:
        return any(self._staleness(at) == "in place" for at in range(len(self._index.entries)))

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
            if self._staleness(at) != "in place":
                self.stale.add(at)
                if self.any_in_place:
                    continue
            yield Match(self._index.entries[at], distance, self._staleness(at))


@dataclass(frozen=True)
class Shown:
    """A query or a match, as it is displayed.

    Attributes:
        name: The end of its path.
        origin: Where its label comes from.
    """

    path: Path
    name: str
    label: str
    terms: str
    origin: str
    distance: float = 0.0
    staleness: Staleness = "in place"
    flag: str | None = None


def report_matches(
    results: Iterable[tuple[Prediction, Sequence[Match]]], scheme: Scheme, terms: Terms, out: Path | None
) -> None:
    found = (_shown(query, matches, scheme, terms) for query, matches in results)
    if out is None:
        for query, *matches in found:
            lines = (
                f"{rank}. {m.distance:.4f}  {m.label}  {m.path}  ({m.origin})"
                for rank, m in enumerate(matches, start=1)
            )
            heading = f"{query.path}: {query.label}  {query.terms}".rstrip()
            show(f"{heading}  ({query.origin}{f', {query.flag}' if query.flag else ''})", *lines)
    elif out.suffix.lower() == ".html":
        from irmanet.core.pages import write_page  # Only a page waits for Jinja and matplotlib.
        from irmanet.data.drawing import thumbnail

        write_page(out, "search.html", results=found, thumbnail=thumbnail, flags=FLAG_MEANINGS)
    else:
        rows = (
            (str(query.path), rank, str(match.path), match.distance, match.label)
            for query, *matches in found
            for rank, match in enumerate(matches, start=1)
        )
        write_csv(out, COLUMNS, rows)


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
    origin = f"predicted, {query.confidence:.0%}"
    shown = [Shown(query.image, query_name, query.label, words(query.label), origin, flag=query.flag)]
    for path, name, (entry, distance, state) in zip(paths, names, matches, strict=True):
        # Only a run's images have a digest of their pixels, even after their index is copied or extended.
        origin = "no label" if not entry.label else "given" if entry.content else "predicted"
        shown.append(
            Shown(path, name, entry.label or "", words(entry.label), origin, round(distance, 6), state)
        )
    return shown
