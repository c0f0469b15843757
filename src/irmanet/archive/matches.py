"""The results of a search: in the terminal, as CSV, or as a page."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from irmanet.archive.searching import Match
from irmanet.core.files import write_csv
from irmanet.core.pages import write_page
from irmanet.core.terminal import show
from irmanet.data.drawing import thumbnail
from irmanet.irma import Scheme, Terms
from irmanet.models.annotator import Prediction
from irmanet.models.retrieval import Entry
from irmanet.models.retrieval.storage import Staleness

COLUMNS = ("query", "rank", "match", "distance", "label")
FLAGS = {
    "unsure": "the model doubts this label",
    "unfamiliar": "like nothing that the model was trained on",
    "unchecked": "this model cannot tell when it is in doubt",
}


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
        write_page(out, "search.html", results=found, thumbnail=thumbnail, flags=FLAGS)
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
    return [
        Shown(query.image, query_name, query.label, words(query.label), origin, flag=query.flag),
        *(
            Shown(
                path,
                name,
                entry.label or "",
                words(entry.label),
                _origin(entry),
                round(distance, 6),
                staleness,
            )
            for path, name, (entry, distance, staleness) in zip(paths, names, matches, strict=True)
        ),
    ]


def _origin(entry: Entry) -> str:
    """Say whether an entry's label was given or predicted.

    Only a run's images have a digest of their pixels, even after their index is copied or extended.
    """
    if not entry.label:
        return "no label"
    return "given" if entry.content else "predicted"
