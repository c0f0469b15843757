"""Finding the images that a source's own split puts on the wrong side."""

from collections.abc import Sequence

from irmanet.data.records import LeftOut, Record
from irmanet.data.splits import related_groups


def find_leaks(records: Sequence[Record]) -> list[LeftOut]:
    """The images that share a patient or a picture with one that is held out from them."""
    if len({record.side for record in records}) < 2:
        return []
    leaks = []
    for group in related_groups(records):
        members = [records[position] for position in group]
        held_out = max(members, key=lambda record: (None, "train", "val", "test").index(record.side))
        for record in members:
            if record.side != held_out.side:
                shared = _shared(record, held_out)
                reason = f"in {record.side}, but the same {shared} as {held_out.id} in {held_out.side}"
                leaks.append(LeftOut(record, reason, leaks=True))
    return leaks


def _shared(one: Record, other: Record) -> str:
    if (one.content and one.content == other.content) or not (one.patient or other.patient):
        return "picture"
    return "patient" if one.patient == other.patient else "picture or patient"
