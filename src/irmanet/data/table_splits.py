"""The split that comes with a table: in one of its columns, or in a file that lists the test images."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from shlex import quote

from irmanet.core.spelling import column_name
from irmanet.core.terminal import as_typed, log
from irmanet.data.patients import NO_COLUMN
from irmanet.data.readers.image_lookup import Ending, endings, loose_parts
from irmanet.data.readers.tables import Row, Table, image_path, read_table
from irmanet.data.records import Record, SplitName, split_named
from irmanet.errors import IrmanetError, first_few

_DEFAULT_COLUMN = "split"
_MOST_SPELLINGS = 20
_LEAST_SHARE = 0.9  # Of a column's cells. A few may say "excluded" or the like.


def find_split(
    file: Path, table: Table, cells: Mapping[str, Sequence[str]], choice: str | None
) -> str | Path | None:
    """The column that holds the split, or the file that lists the test images, if there is either.

    Args:
        cells: The filled cells of each column, one for each image.
        choice: The user's ``data.split``.
    """
    column = column_name(choice or _DEFAULT_COLUMN)
    if cells.get(column):
        return column
    if column == NO_COLUMN:
        return None
    if choice and (lists := _lists(file, choice)):
        return lists[0]
    likely = {name: counts for name, values in cells.items() if (counts := _split_counts(values))}
    if choice:
        raise IrmanetError(
            f"{file} has no column '{choice}' that says train, val or test, and there is no such file with a "
            f"list of the test images. Give data.split=COLUMN with one of {first_few(list(likely or cells))}."
        )
    for name, counts in likely.items():
        if len(counts) > 1:
            heading = table.headings[table.position(name)].strip()
            sizes = ", ".join(f"{counts[part]} {part}" for part in ("train", "val", "test") if counts[part])
            log(
                f"{file}: the column '{heading}' holds a split ({sizes}), which is not used. Add "
                f"{quote(f'data.split={heading}')} to use it, or data.split={NO_COLUMN} to draw a new one "
                "without this note."
            )
    return None


def may_name_a_list(file: Path, choice: str) -> bool:
    """Whether the ``data.split`` of the table ``file`` looks like a path, or is one."""
    return bool(re.search(r"[./\\]", choice) or _lists(file, choice))


def _lists(file: Path, choice: str) -> list[Path]:
    return [path for path in (file.parent / choice, Path(choice)) if path.is_file()]


def _split_counts(cells: Sequence[str]) -> Counter[str]:
    """How many cells name each split. Empty unless nearly all do."""
    counts: Counter[str] = Counter()
    for cell, count in Counter(cells).most_common(_MOST_SPELLINGS):
        if split := split_named(cell):
            counts[split] += count
    return counts if counts.total() >= _LEAST_SHARE * len(cells) else Counter()


def with_listed_test_images(records: Sequence[Record], file: Path) -> list[Record]:
    """Put the images and studies that a file names into test, or the split it says, and others into train."""
    names = _Names(records)
    table = read_table(file, header=False)
    rows = list(table.rows)
    # A line is a name, which may hold spaces, or a row of a table in which one column names the images.
    candidates = [[(row, " ".join(row.cells.values())) for row in rows]]
    candidates += [[(row, row[name]) for row in rows if name in row.cells] for name in table.columns]
    named = [[(row, names.fitting(cell)) for row, cell in cells] for cells in candidates]
    fits = [{found[0] for _, found in listed if found} for listed in named]
    if not any(fits):
        raise IrmanetError(
            f"data.split={as_typed(file)} names none of the table's images, such as {records[0].id}. "
            "It should have a test image's name on each line."
        )
    best = max(range(len(fits)), key=lambda at: len(fits[at]))
    for row, found in named[best]:
        if len(found) > 1:
            raise IrmanetError(f"{row.place} could be {found[0]} or {found[1]}. Write it as the table does.")
    splits = _listed_splits([(found[0], row) for row, found in named[best] if found], file)
    records = [
        replace(record, split=splits.get(record.id) or splits.get(record.study or "", "train"))
        for record in records
    ]
    test = [record for record in records if record.split == "test"]
    unknown = [row.line for row, found in named[best] if not (found or (row is rows[0] and _is_header(row)))]
    log(
        f"{as_typed(file)} lists {len(test)} of the {len(records)} images, which are the test split."
        + (f" {len(unknown)} of its lines, such as line {unknown[0]}, name no image here." if unknown else "")
    )
    return list(records)


def _listed_splits(listed: Sequence[tuple[str, Row]], file: Path) -> dict[str, SplitName]:
    """The split of each name in a list: what a column beside the names says, or else test."""
    counts = Counter(column for _, row in listed for column, cell in row.cells.items() if split_named(cell))
    column = next((column for column, count in counts.most_common(1) if count > len(listed) / 2), None)
    if column is None and file.name.casefold().startswith("train"):
        raise IrmanetError(
            f"data.split={as_typed(file)} is named like a list of training images, but data.split takes the "
            "test images. Name their list, or rename this file if it is that list."
        )
    firsts: dict[str, tuple[SplitName, int]] = {}
    for name, row in listed:
        split: SplitName = split_in(row, column) if column else "test"
        first, line = firsts.setdefault(name, (split, row.line))
        if first != split:
            raise IrmanetError(f"{row.place}: {name} is in {first} in line {line} too. Keep one of them.")
    return {name: split for name, (split, _) in firsts.items()}


def split_in(row: Row, column: str) -> SplitName:
    """The split that a row names, or an error that names the line."""
    if (split := split_named(row[column])) is None:
        raise IrmanetError(f"{row.place}: the split {row[column]!r} is none of train, val and test.")
    return split


def _is_header(row: Row) -> bool:
    return not any(re.search(r"[\d./]", cell) for cell in row.cells.values())


class _Names:
    """The ids of images and studies, to be found by a path that has more folders or fewer."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._ids = dict.fromkeys(name for record in records for name in (record.id, record.study) if name)
        self._whole: dict[Ending, list[str]] = defaultdict(list)
        self._ends: dict[Ending, list[str]] = defaultdict(list)
        for name in self._ids:
            self._whole[parts := loose_parts(name)].append(name)
            for ending in endings(parts):
                self._ends[ending].append(name)

    def fitting(self, cell: str) -> list[str]:
        if (name := image_path(cell)) in self._ids:
            return [name]
        parts = loose_parts(name)
        return self._ends.get(parts) or next(filter(None, map(self._whole.get, endings(parts))), [])
