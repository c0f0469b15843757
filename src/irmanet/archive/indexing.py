"""``irmanet index``: building or extending an index. Only new and changed files are read."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from irmanet.archive.prediction_cache import Annotated, Delegate, Needs, PredictionCache
from irmanet.archive.reading import Reading, Request
from irmanet.archive.searching import keeps_run_index
from irmanet.core.files import FileState
from irmanet.core.journal import discarded_when_done, journal_folder
from irmanet.core.outputs import output_file
from irmanet.core.terminal import progress
from irmanet.data.readers.images import VERSION, UnreadableImageError
from irmanet.errors import IrmanetError
from irmanet.models.annotator import Annotator
from irmanet.models.retrieval import Entry, Index
from irmanet.models.retrieval.index import likeliest_labels
from irmanet.models.retrieval.storage import INDEX_FILE, Description, still_indexed, surviving, write_index


class _Row(NamedTuple):
    """An index entry and its class. ``source`` locates its embedding in the earlier index or in the cache."""

    entry: Entry
    number: int
    source: int | FileState


def index(request: Request, out: Path, delegate: Delegate | None) -> int:
    """Add the files to the index in ``out``, drop its stale entries, and return the exit code.

    With ``force``, unchanged files are read again, and all missing files below the named folders are dropped.
    """
    folder, force = out.resolve(), request.force
    if keeps_run_index(folder.parent) and folder.name == "index":
        raise IrmanetError(f"{folder} is a run's own index, which stays as it is. Name another folder.")
    if folder.is_file():
        raise IrmanetError(f"{out} is a file. Name a folder.")
    annotator = request.load_model(delegate)
    reading, journal = Reading(annotator, request.paths), journal_folder(folder / INDEX_FILE)
    # An index needs no record to be recognised: it names its model, and is added to rather than replaced.
    with discarded_when_done(journal), output_file(folder / INDEX_FILE, "index", force=True) as partial:
        cache = PredictionCache(annotator, Needs(embeddings=True, digests=True), journal)
        before = _earlier_index(folder, cache.model, force)
        reading.out, reading.expected = out / INDEX_FILE, [] if force else cache.done_before()
        entries, numbers = (list(before.entries), before.classes.tolist()) if before else ([], [])
        earlier = list(map(_Row, entries, numbers, range(len(entries))))
        named = _named_rows([] if force else earlier, reading, cache, delegate)
        others, dropped, unreachable = surviving(entries, [row.entry for row in named], request.paths, force)
        rows = [*(earlier[at]._replace(entry=entry) for at, entry in others.items()), *named]
        _write(partial, rows, before, cache)
    print(f"Indexed {len(named)} images; {out} holds {len(rows)}.")
    if unchanged := sum(isinstance(row.source, int) for row in named):
        print(f"{unchanged} of them were in it already and unchanged, and were not read again.")
    if dropped:
        print(f"Dropped {dropped} whose files were deleted, moved or changed.")
    if unreachable:
        print(f"Kept {unreachable} whose files cannot be reached, in case their disk is not mounted.")
        print("If you deleted them, remove their empty folder too, and index the folder above it.")
    return reading.exit_code()


def _earlier_index(folder: Path, model: str, force: bool) -> Index | None:
    try:
        return Index.load(folder, model) if Index.exists(folder) else None
    except IrmanetError as error:
        if force:
            return None
        raise IrmanetError(f"{error} With --force, a new index replaces it.") from error


def _write(file: Path, rows: list[_Row], before: Index | None, cache: PredictionCache) -> None:
    def embeddings() -> Iterator[Tensor]:
        for _, _, source in rows:
            if isinstance(source, FileState):
                yield cache.recall(source).outputs.embeddings
            elif before:
                yield before.embeddings[source : source + 1]

    description = Description(cache.annotator.ranking, cache.model, cache.annotator.scheme.is_multilabel)
    classes = torch.tensor([row.number for row in rows])
    write_index(file, [row.entry for row in rows], embeddings(), classes, description)


def _named_rows(
    earlier: list[_Row], reading: Reading, cache: PredictionCache, delegate: Delegate | None
) -> list[_Row]:
    files = {os.path.realpath(path): path for path in reading.files}
    known, rows = [row for row in earlier if row.entry.path in files], {}
    with progress("checking", len(known), "file") as bar:
        for row in known:
            if entry := still_indexed(row.entry):
                rows[entry.path] = row._replace(entry=entry)
            bar.update()
    left = [path for path in files if path not in rows]
    results = reading.watched(cache.annotate([files[path] for path in left], delegate), len(left))
    for path, result in zip(left, results, strict=True):
        if not isinstance(result, UnreadableImageError):
            rows[path] = _new_row(cache.annotator, path, result)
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
