"""Whether the files of an index are still what was indexed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from irmanet.data.image_store import pixel_digest
from irmanet.files import file_digest, state_of
from irmanet.readers.images import UnreadableImageError, is_read_as_in_format1, read_working_copy
from irmanet.retrieval.storage import Entry

Presence = Literal["in place", "changed", "not found", "not readable"]


def still_indexed(entry: Entry) -> Entry | None:
    """The entry with its file's present time, if indexing that file again would give nothing else."""
    state = state_of(Path(entry.path))
    # Format 1 cannot tell, and a training image has its true label instead of a predicted one.
    if entry.file is None or entry.content or presence(entry) != "in place":
        return None
    return entry._replace(size=state.size, modified=state.modified)


def presence(entry: Entry) -> Presence:
    """The bytes decide, so that a touched or restored file counts. Size and time only spare reading them."""
    path = Path(entry.path)
    try:
        if not path.is_file():
            return "not found"
        if entry.file is None:
            return "in place" if _may_have_its_pixels(path, entry.content) else "changed"
        status = path.stat()
        if (status.st_size, status.st_mtime_ns) == (entry.size, entry.modified):
            return "in place"
        same = entry.size in (None, status.st_size) and file_digest(path) == entry.file
    except OSError:
        return "not readable"
    return "in place" if same else "changed"


def _may_have_its_pixels(path: Path, content: str | None) -> bool:
    """Format 1 kept at most a digest of the pixels, and some kinds of file now give other pixels."""
    if content is None:
        return True
    try:
        return not is_read_as_in_format1(path) or pixel_digest(read_working_copy(path)) == content
    except UnreadableImageError:
        return False


def surviving(
    earlier: Sequence[Entry], added: Sequence[Entry], named: Sequence[Path]
) -> tuple[list[int], int, int]:
    """The earlier entries that stay: not those of files that were changed, deleted, or moved to be added.

    A missing file may be on a disk that is not mounted. It counts as deleted only if its folder still holds
    an indexed file, or if it was below one of the ``named`` folders that images were just ``added`` from.

    Returns:
        Their positions, how many entries were dropped, and how many were kept although their files are away.
    """
    paths, digests = {entry.path for entry in added}, {entry.file for entry in added}
    states = {at: presence(entry) for at, entry in enumerate(earlier) if entry.path not in paths}
    homes = {Path(path).parent for path in paths}
    read = {folder for home in homes for folder in (home, *home.parents)} & {path.resolve() for path in named}
    present = (earlier[at].path for at, state in states.items() if state in ("in place", "changed"))
    mounted = homes | {Path(path).parent for path in present}

    def gone(entry: Entry) -> bool:
        path = Path(entry.path)
        return entry.file in digests or path.parent in mounted or not read.isdisjoint(path.parents)

    kept = [
        at
        for at, state in states.items()
        if state != "changed" and not (state == "not found" and gone(earlier[at]))
    ]
    return kept, len(states) - len(kept), sum(states[at] != "in place" for at in kept)
