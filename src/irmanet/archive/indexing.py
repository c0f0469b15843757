"""Building or extending an index. Only new and changed files are read."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from irmanet.archive.prediction_cache import Annotated, Delegate, PredictionCache
from irmanet.archive.reading import Reading
from irmanet.core.files import FileState
from irmanet.core.terminal import progress
from irmanet.data.readers.images import VERSION, UnreadableImageError
from irmanet.errors import IrmanetError
from irmanet.models.annotator import Annotator
from irmanet.models.retrieval import Entry, Index
from irmanet.models.retrieval.index import likeliest_labels
from irmanet.models.retrieval.storage import Description, still_indexed, surviving, write_index


class Growth(NamedTuple):
    """Counts of the images that an update of the index kept, added and dropped.

    Attributes:
        named: Images that the command named and that are in the index now.
        unchanged: Named images that were in the index before.
        dropped: Images that were not named, and whose files were deleted, moved or changed.
        away: Images that were not named, and that stay although their files cannot be reached.
    """

    named: int
    unchanged: int
    dropped: int
    away: int
    total: int


class _Row(NamedTuple):
    """An index entry and its class. ``source`` locates its embedding in the earlier index or the journal."""

    entry: Entry
    number: int
    source: int | FileState


def write_grown_index(
    file: Path,
    before: Index | None,
    reading: Reading,
    kept: PredictionCache,
    delegate: Delegate | None,
    force: bool,
) -> Growth:
    """Write the earlier index's remaining entries, then the named files with their predicted labels.

    Args:
        force: Whether to read unchanged files again, and to drop all missing files below the named folders.
    """
    numbers = before.classes.tolist() if before else []
    earlier = [_Row(entry, numbers[at], at) for at, entry in enumerate(before.entries if before else ())]
    named = _named_rows([] if force else earlier, reading, kept, delegate)
    others, dropped, away = surviving(
        [row.entry for row in earlier], [row.entry for row in named], reading.paths, force
    )
    rows, annotator = (
        [*(earlier[at]._replace(entry=entry) for at, entry in others.items()), *named],
        kept.annotator,
    )

    def embeddings() -> Iterator[Tensor]:
        for _, _, source in rows:
            if isinstance(source, FileState):
                yield kept.recall(source).outputs.embeddings
            elif before:
                yield before.embeddings[source : source + 1]

    description = Description(annotator.ranking, annotator.fingerprint(), annotator.scheme.is_multilabel)
    classes = torch.tensor([row.number for row in rows])
    write_index(file, [row.entry for row in rows], embeddings(), classes, description)
    return Growth(len(named), sum(isinstance(row.source, int) for row in named), dropped, away, len(rows))


def _named_rows(
    earlier: list[_Row], reading: Reading, kept: PredictionCache, delegate: Delegate | None
) -> list[_Row]:
    files = {os.path.realpath(path): path for path in reading.files}
    known, rows = [row for row in earlier if row.entry.path in files], {}
    with progress("checking", len(known), "file") as bar:
        for row in known:
            if entry := still_indexed(row.entry):
                rows[entry.path] = row._replace(entry=entry)
            bar.update()
    left = [path for path in files if path not in rows]
    results = reading.watched(kept.annotate([files[path] for path in left], delegate), len(left))
    for path, result in zip(left, results, strict=True):
        if not isinstance(result, UnreadableImageError):
            rows[path] = _new_row(kept.annotator, path, result)
    if not rows:
        raise IrmanetError("None of these files could be read, so there is nothing to index.")
    return [rows[path] for path in files if path in rows]


def _new_row(annotator: Annotator, path: str, result: Annotated) -> _Row:
    state, digest, outputs = result
    number = int(outputs.probabilities.argmax())
    if annotator.thresholds:
        given = torch.from_numpy(annotator.thresholds.given(outputs.probabilities.numpy()))
        number = int(likeliest_labels(given.long(), outputs.probabilities))
    label = annotator.scheme.without_wildcards(annotator.predictions([Path(path)], outputs)[0].label)
    entry = Entry(path, path, label, None, None, digest, state.size, state.key.hex(), VERSION)
    return _Row(entry, number, state)
