"""Reading and writing an index, and checking its entries for staleness.

An index is one file, so that adding to it is atomic.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from irmanet.core.environment import may_load_faiss
from irmanet.core.files import file_digest, replacing, require_format, state_of
from irmanet.core.tensor_files import TensorWriter, map_tensors
from irmanet.core.terminal import progress
from irmanet.data.readers.files import deleted_files
from irmanet.data.readers.images import (
    VERSION,
    UnreadableImageError,
    is_read_as_in_format1,
    is_read_as_in_version_2,
    read_working_copy,
)
from irmanet.data.readers.parallel import read_each
from irmanet.models.retrieval import clusters
from irmanet.models.retrieval.ranking import Ranking

FORMAT = 4
INDEX_FILE = "index.safetensors"

Staleness = Literal["in place", "changed", "not found", "not readable"]


class Entry(NamedTuple):
    """An indexed image, with its class, whole code and pixel digest where they are known.

    Attributes:
        file: The digest of the file's bytes. Format 1 has none.
        state: The key of the file's ``FileState``, which shows that it is untouched. From format 4 on.
        reader: The version of the image reader that the embedding came from. From format 4 on.
    """

    id: str
    path: str
    label: str | None
    code: str | None
    content: str | None
    file: str | None = None
    size: int | None = None
    state: str | None = None
    reader: int | None = None


class Description(NamedTuple):
    """The fields of an ``Index`` that are the same for all its entries."""

    ranking: Ranking
    model: str
    multilabel: bool


class _MappedEntries(Sequence[Entry]):
    """Lines of JSON, each parsed when it is asked for."""

    def __init__(self, text: Tensor, ends: Tensor, fields: slice) -> None:
        self._text, self._ends, self._fields = text.numpy(), ends.numpy(), fields

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(at := range(len(self))[position], range):
            return [self[each] for each in at]
        line = self._text[self._ends[at - 1] if at else 0 : self._ends[at]].tobytes()
        return Entry(*json.loads(line)[self._fields])


def write_index(
    path: Path,
    entries: Sequence[Entry],
    embeddings: Iterable[Tensor],
    classes: Tensor,
    described: Description,
) -> None:
    """Write an index. ``embeddings`` come in parts, of which only one is in memory at a time."""

    def lines() -> Iterable[np.ndarray]:
        return (np.frombuffer(f"{json.dumps(entry)}\n".encode(), np.uint8) for entry in entries)

    with replacing(path) as partial, partial.open("wb") as file:
        writer = TensorWriter(file)
        writer.add("classes", [classes.long().numpy()])
        writer.add("entry_ends", [np.fromiter(map(len, lines()), np.int64).cumsum()])
        writer.add("vectors", (part.detach().float().cpu().numpy() for part in embeddings))
        if clusters.are_wanted(len(entries)):
            stored = writer.written("vectors")
            for name, values in clusters.cluster(stored, classes, described.ranking).items():
                writer.add(name, [values])
        writer.add("entries", lines())
        writer.finish({"format": FORMAT, **described._asdict(), "ranking": described.ranking.model_dump()})


def read_index(path: Path) -> tuple[Sequence[Entry], dict[str, Tensor], Description]:
    tensors, notes = map_tensors(path)
    require_format(path, notes, FORMAT)
    fields = slice(None)
    if notes["format"] < 4:
        # Older formats store a modification time as the state, and a reach that duplicates made too short.
        fields = slice(Entry._fields.index("state"))
    if notes["format"] < 4 or not may_load_faiss():
        tensors.pop("inverted_file", None)
    entries: Sequence[Entry]
    if notes["format"] < 3:  # One list, which can only be parsed whole.
        entries = [Entry(*entry[fields]) for entry in json.loads(tensors["entries"].numpy().tobytes())]
    else:
        entries = _MappedEntries(tensors["entries"], tensors["entry_ends"], fields)
    described = Description(Ranking(**notes["ranking"]), notes["model"], notes.get("multilabel", False))
    return entries, tensors, described


def still_indexed(entry: Entry) -> Entry | None:
    """Return the entry with its file's present state, or None if indexing the file again might change it."""
    # Format 1 cannot tell, and a training image has its true label instead of a predicted one.
    if entry.file is None or entry.content:
        return None
    if entry.reader != VERSION and not is_read_as_in_version_2(Path(entry.path)):
        return None
    found, entry = _checked(entry)
    return entry._replace(reader=VERSION) if found == "in place" else None


def staleness(entry: Entry) -> Staleness:
    """Check an entry for staleness by its file's bytes, so that a touched or restored file is in place."""
    return _checked(entry)[0]


def _checked(entry: Entry) -> tuple[Staleness, Entry]:
    """Return an entry's staleness, and the entry with its file's present state if the bytes are the same."""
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
    """Compare a file with format 1's pixel digest, unless there is none or the file now reads differently."""
    from irmanet.data.image_store import pixel_digest  # Slow to load, and only format 1 needs it.

    if content is None or not is_read_as_in_format1(path):
        return True
    (pixels,) = read_each(read_working_copy, [path])
    return not isinstance(pixels, UnreadableImageError) and pixel_digest(pixels) == content


def surviving(
    earlier: Sequence[Entry], added: Sequence[Entry], named: Sequence[Path], force: bool
) -> tuple[dict[int, Entry], int, int]:
    """Select the earlier entries to keep: all but those of changed, deleted, or moved and re-added files.

    Args:
        named: The files and folders that the ``added`` entries come from.
        force: Whether every missing file below those folders counts as deleted.

    Returns:
        The kept entries by position, the number dropped, and the number kept whose files cannot be read now.
    """
    paths, digests = {entry.path for entry in added}, {entry.file for entry in added}
    entries = {at: entry for at, entry in enumerate(earlier) if entry.path not in paths}
    states: dict[int, Staleness] = {}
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
