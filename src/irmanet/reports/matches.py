"""The results of a search: in the terminal, as CSV, or as a page."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from irmanet.annotator import Prediction
from irmanet.annotator.searching import Match
from irmanet.files import write_csv
from irmanet.irma import Scheme, Terms
from irmanet.reports.pages import Shown, write_search_page
from irmanet.retrieval.presence import Presence
from irmanet.terminal import show

COLUMNS = ("query", "rank", "match", "distance", "label")


def report_matches(
    results: Iterable[tuple[Prediction, Sequence[Match]]],
    scheme: Scheme,
    terms: Terms,
    out: Path | None,
) -> None:
    def shown(path: Path, label: str | None, distance: float = 0.0, presence: Presence = "in place") -> Shown:
        words = terms.brief(label, scheme.axes) if label else ""
        return Shown(path, label or "", words, round(distance, 6), presence)

    found = (
        (
            shown(query.image, query.label),
            [shown(Path(m.entry.path), m.entry.label, m.distance, m.presence) for m in matches],
        )
        for query, matches in results
    )
    if out is None:
        for query, matches in found:
            lines = (
                f"{rank}. {m.distance:.4f}  {m.label}  {m.path}" for rank, m in enumerate(matches, start=1)
            )
            show(f"{query.path}: {query.label}  {query.terms}".rstrip(), *lines)
        return
    if out.suffix.lower() == ".html":
        write_search_page(out, found)
    else:
        rows = (
            (str(query.path), rank, str(match.path), match.distance, match.label)
            for query, matches in found
            for rank, match in enumerate(matches, start=1)
        )
        write_csv(out, COLUMNS, rows)
