"""An index's file. It is one file, so that adding to an index either happens whole or not at all."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from irmanet.files import replacing, require_format
from irmanet.mapped_tensors import TensorWriter, map_tensors
from irmanet.retrieval import clusters
from irmanet.retrieval.ranking import Ranking

FORMAT = 4
INDEX_FILE = "index.safetensors"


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
    """``embeddings`` come in parts, of which only one is in memory at a time."""

    def lines() -> Iterable[np.ndarray]:
        return (np.frombuffer(f"{json.dumps(entry)}\n".encode(), np.uint8) for entry in entries)

    with replacing(path) as partial, partial.open("wb") as file:
        writer = TensorWriter(file)
        writer.add("classes", [classes.long().numpy()])
        writer.add("entry_ends", [np.fromiter(map(len, lines()), np.int64).cumsum()])
        writer.add("vectors", (part.detach().float().cpu().numpy() for part in embeddings))
        if len(entries) >= clusters.LEAST_ENTRIES:
            for name, values in clusters.cluster(
                writer.written("vectors"), classes, described.ranking
            ).items():
                writer.add(name, [values])
        writer.add("entries", lines())
        writer.finish({"format": FORMAT, **described._asdict(), "ranking": described.ranking.model_dump()})


def read_index(path: Path) -> tuple[Sequence[Entry], dict[str, Tensor], Description]:
    tensors, notes = map_tensors(path)
    require_format(path, notes, FORMAT)
    fields = slice(None)
    if notes["format"] < 4:
        # These have a modification time for a state, and clusters whose reach copies of an image cut short.
        fields = slice(Entry._fields.index("state"))
        tensors.pop("inverted_file", None)
    entries: Sequence[Entry]
    if notes["format"] < 3:  # One list, which can only be parsed whole.
        entries = [Entry(*entry[fields]) for entry in json.loads(tensors["entries"].numpy().tobytes())]
    else:
        entries = _MappedEntries(tensors["entries"], tensors["entry_ends"], fields)
    described = Description(Ranking(**notes["ranking"]), notes["model"], notes.get("multilabel", False))
    return entries, tensors, described
