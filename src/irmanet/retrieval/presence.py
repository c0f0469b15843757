"""Whether the files of an index are still what was indexed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from irmanet.data.image_store import pixel_digest
from irmanet.files import file_digest, state_of
from irmanet.readers.images import (
    VERSION,
    UnreadableImageError,
    is_read_as_in_format1,
    is_read_as_in_version_2,
    read_working_copy,
)
from irmanet.readers.missing_files import deleted_files
from irmanet.retrieval.storage import Entry
from irmanet.terminal import progress

Presence = Literal["in place", "changed", "not found", "not readable"]


def still_indexed(entry: Entry) -> Entry | None:
    """The entry with its file's present state, if indexing that file again would give nothing else."""
    # Format 1 cannot tell, and a training image has its true label instead of a predicted one.
    if entry.file is None or entry.content:
        return None
    if entry.reader != VERSION and not is_read_as_in_version_2(Path(entry.path)):
        return None
    found, entry = _checked(entry)
    return entry._replace(reader=VERSION) if found == "in place" else None


def presence(entry: Entry) -> Presence:
    """The bytes decide, so that a touched or restored file counts. Its state only spares reading them."""
    return _checked(entry)[0]


def _checked(entry: Entry) -> tuple[Presence, Entry]:
    """An entry's presence, and the entry with its file's present state if the bytes are the same."""
    path = Path(entry.path)
    state = state_of(path)  # Before the bytes are read, so that a change meanwhile shows next time.
    try:
        if not path.is_file():
            return "not found", entry
        if entry.file is None:
            return "in place" if _may_have_its_pixels(path, entry.content) else "changed", entry
        if entry.state == state.key.hex() or (
            entry.size in (None, state.size) and file_digest(path) == entry.file
        ):
            return "in place", entry._replace(size=state.size, state=state.key.hex())
    except OSError:
        return "not readable", entry
    return "changed", entry


def _may_have_its_pixels(path: Path, content: str | None) -> bool:
    """Format 1 kept at most a digest of the pixels, and some kinds of file now give other pixels."""
    if content is None:
        return True
    try:
        return not is_read_as_in_format1(path) or pixel_digest(read_working_copy(path)) == content
    except UnreadableImageError:
        return False


def surviving(
    earlier: Sequence[Entry], added: Sequence[Entry], named: Sequence[Path], force: bool
) -> tuple[dict[int, Entry], int, int]:
    """The earlier entries that stay: not those of files that were changed, deleted, or moved to be added.

    Args:
        named: The files and folders that the ``added`` entries come from.
        force: Whether every missing file below those folders counts as deleted.

    Returns:
        The entries by position, how many were dropped, and how many were kept although their files are away.
    """
    paths, digests = {entry.path for entry in added}, {entry.file for entry in added}
    entries = {at: entry for at, entry in enumerate(earlier) if entry.path not in paths}
    states: dict[int, Presence] = {}
    with progress("checking", len(entries), "file") as bar:
        for at, entry in entries.items():
            states[at], entries[at] = _checked(entry)
            bar.update()
    missing = {at: Path(entries[at].path) for at, state in states.items() if state == "not found"}
    paths |= {entries[at].path for at, state in states.items() if state in ("in place", "changed")}
    folders = {path.resolve() for path in named}
    deleted = deleted_files(list(missing.values()), map(Path, paths), folders)
    if force:
        deleted |= {path for path in missing.values() if not folders.isdisjoint(path.parents)}
    gone = {at for at, path in missing.items() if path in deleted or entries[at].file in digests}
    kept = {at: entry for at, entry in entries.items() if states[at] != "changed" and at not in gone}
    return kept, len(entries) - len(kept), sum(states[at] != "in place" for at in kept)
