"""Images that are in an archive more than once."""

from collections.abc import Iterator, Sequence

from scipy.cluster.hierarchy import DisjointSet

from irmanet.curation.findings import Finding
from irmanet.data.copies import altered_copy_pairs
from irmanet.data.records import Record


def duplicates(records: Sequence[Record], labels: Sequence[str | None]) -> Iterator[tuple[Finding, int, int]]:
    """One finding fewer than an image has files, so that removing every finding leaves one of them.

    Each comes with the positions of the copy and of its twin.
    """
    pairs = altered_copy_pairs([record.perceptual_hash for record in records])
    first: dict[str | None, int] = {}
    for position, record in enumerate(records):  # Images without detail have no hash.
        if first.setdefault(record.content, position) != position:
            pairs[first[record.content], position] = 1.0, False
    linked, likeness = DisjointSet({at for pair in pairs for at in pair}), {}
    for pair, (agreement, _) in sorted(pairs.items(), key=lambda item: item[1]):
        linked.merge(*pair)
        likeness.update(dict.fromkeys(pair, agreement))
    for kept, *copies in map(sorted, linked.subsets()):
        for copy in copies:
            one, other = records[copy], records[kept]
            agreement, altered = pairs.get((kept, copy), (likeness[copy], False))
            notes = {
                "the same pixels": one.content == other.content,
                "turned or negative": altered,
                f"crosses the split: {one.side} and {other.side}": one.side != other.side,
                f"labels disagree: {labels[copy]} and {labels[kept]}": len(
                    {labels[copy], labels[kept]} - {None}
                )
                > 1,
            }
            note = "; ".join(text for text, holds in notes.items() if holds)
            yield Finding(one, "duplicate", agreement, other.id, note, [("twin", other)]), copy, kept
