"""Finding the images that a source's own split puts on the wrong side."""

from collections.abc import Iterable, Iterator, Sequence

from irmanet.data.copies import Link, copy_groups, find_copies
from irmanet.data.records import LeftOut, Record, Side
from irmanet.data.splits import linked_groups

_ORDER = (None, "train", "val", "test")


def find_leaks(records: Sequence[Record]) -> list[LeftOut]:
    """The images that share a patient or a picture with one that is held out from them."""
    if len({record.side for record in records}) < 2:
        return []
    links = find_copies([record.signature for record in records])
    in_place = {at for at, _ in _leaking(records, [link for link in links if link.in_place])}
    twins: dict[int, dict[Side | None, Record]] = {}  # By position, the first copy on each side.
    for group in copy_groups(links):
        by_side = {records[at].side: records[at] for at in reversed(group)}
        twins.update(dict.fromkeys(group, by_side))
    leaks = []
    for at, held_out in _leaking(records, links):
        record, twin = records[at], twins.get(at, {}).get(held_out.side)
        same_patient = record.patient and record.patient == held_out.patient
        shared = "picture" if twin else "patient" if same_patient else "picture or patient"
        reason = f"in {record.side}, but the same {shared} as {(twin or held_out).id} in {held_out.side}"
        leaks.append(LeftOut(record, reason, leaks=True, keeps_place=at not in in_place))
    return leaks


def _leaking(records: Sequence[Record], links: Iterable[Link]) -> Iterator[tuple[int, Record]]:
    """Each leaking position, with an image of its group that is held out from it."""
    for group in linked_groups(records, links):
        held_out = max((records[at] for at in group), key=lambda record: _ORDER.index(record.side))
        yield from ((at, held_out) for at in group if records[at].side != held_out.side)
