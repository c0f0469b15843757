"""Noticing patients that nobody named, by ids that a few images share. Only the user can confirm them."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from statistics import median

from irmanet.data.patient_column import NO_COLUMN, patient_in
from irmanet.data.patients import found_in_paths, paths_of
from irmanet.data.records import Record
from irmanet.data.splits import related_groups
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import Scheme
from irmanet.readers.image_lookup import IMAGE_SUFFIX, MASK_WORD
from irmanet.terminal import tell

NO_PATIENTS = "No patient is named, so one could be on both sides."

_LEAST_PATIENTS, _MOST_IMAGES_EACH = 5, 20
_SEPARATOR, _TOKEN = "[_. -]", "[^_. /-]"
# In the order in which they are offered: the outermost folder first, as a patient holds studies.
_PATTERNS = (
    *(rf"([^/]+){'/[^/]+' * depth}$" for depth in (3, 2, 1)),  # P001/study1/view1.png
    *(rf"(?i)({word}[ _-]?\d+)" for word in ("patient", "person", "subject")),  # person12_3.jpg
    r"(?i)(?<![a-z])((?:case|pat|pt|p)[ _-]?\d+)(?![0-9a-f])",  # left_P001_ap.png
    *(  # 00013_005.png, IM-0115-0001.jpg
        rf"(?:^|/)({f'{_TOKEN}+{_SEPARATOR}' * before}{_TOKEN}*\d{_TOKEN}*){_SEPARATOR}[^/]+$"
        for before in range(3)
    ),
    r"(?:^|/)([^/\d]*\d{4,})[A-Za-z]{1,3}(?:\.\w+)?$",  # 9000099L.jpg
)
DATE = re.compile(r"(?<!\d)((19|20)\d\d\D?[01]\d\D?[0-3]\d|\d\d?[./-]\d\d?[./-](19|20)?\d\d)(?!\d)")
# Measurements and labels can have values that a few images share.
_NO_ID = re.compile(
    r"(^|[\W_])(age|alter|[xy]\d?|w|h|kvp|year|score|grade|count|class|label|category)([\W_]|$)|patientage|date|time"
    r"|prediction|truth|diagnos|finding|icd|classification|irma"
    r"|width|height|weight|rows|columns|size|min|max|mean|window|exposure|distance|spacing|instancenumber"
)
_EXPORTED_COPY = re.compile(r"\.rf\.[0-9a-f]+$")

Values = Sequence[str | None]


def ask_about_patients(records: Sequence[Record], scheme: Scheme | None) -> None:
    """Refuse to split images whose patient is unknown while a column or their paths may name it.

    Args:
        scheme: The labels in use, whose columns are no patients.
    """
    unnamed = [record for record in records if record.patient == record.case]
    if len(unnamed) <= len(records) / 2:
        return
    clues = _Clues(unnamed)
    if columns := list(clues.columns(scheme.table_columns if scheme else ())):
        raise IrmanetError(
            f"A few images at a time share their value in {first_few([repr(name) for name in columns])}, as "
            f"the images of one patient would. Add {shlex.quote(f'data.patient={columns[0]}')} to keep them "
            f"on one side of the split, or data.patient={NO_COLUMN} if no column names the patient."
        )
    if not (clue := next(clues.patterns(), None)):
        return
    pattern, (one, other) = clue
    message = (
        f"The paths may name patients: a few images at a time have a part in common, as {one} and {other} "
        f"do. Add {shlex.quote(f'data.patient_pattern={pattern}')} to keep such images on one side of the "
        f"split, or data.patient={NO_COLUMN} if that part is no patient."
    )
    if not any(record.side for record in records):
        raise IrmanetError(message)
    tell(message)  # A publisher knows more about its split than its files' names tell.


class _Clues:
    """The columns and the parts of paths whose values could be patients."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self._columns = list(dict.fromkeys(column for record in records for column in record.labels))

    def columns(self, in_use: Sequence[str]) -> Iterator[str]:
        for column in self._columns:
            if column in in_use or _NO_ID.search(column):
                continue
            cells = self._cells(column)
            counts = Counter(filter(None, cells))
            is_id = counts.total() > 0.9 * len(cells) and _are_ids(counts)
            if is_id and not self._is_a_label(cells, in_use) and self._sharing(cells):
                yield column

    def patterns(self) -> Iterator[tuple[str, list[str]]]:
        """Each fitting ``data.patient_pattern``, with two images that it would keep together."""
        paths = paths_of(self._records)
        for pattern in _PATTERNS:
            values = found_in_paths(pattern, paths)
            values = [None if value and DATE.search(value) else value for value in values]
            counts = Counter(filter(None, values))
            is_id = _few_share_each(counts) and not self._is_a_label(values, self._columns)
            if is_id and (pair := self._sharing(values)):
                yield pattern, pair

    def _sharing(self, values: Values) -> list[str] | None:
        """Two images that share a value, if a tenth of all do so with one that could land on another side.

        Neither ``hand/1.png`` and ``knee/1.png`` nor an image and its copies are a sign of patients.
        """
        members = defaultdict(list)
        for position, value in enumerate(values):
            if value is not None:
                members[value].append(position)
        shared = [
            positions
            for value, positions in members.items()
            if len(positions) > 1
            and {_bare_name(self._records[at]) for at in positions} != {value}
            and len({self._groups[at] for at in positions}) > 1
        ]
        if len(shared) < 2 or sum(map(len, shared)) < 0.1 * len(values):
            return None
        return [self._records[at].id for at in shared[0][:2]]

    def _is_a_label(self, values: Values, columns: Sequence[str]) -> bool:
        """Whether the values group the images just as one of these columns does, as class folders do."""
        return any(_same_partition(values, self._cells(column)) for column in columns)

    def _cells(self, column: str) -> Values:
        return [record.labels.get(column) for record in self._records]

    @cached_property
    def _groups(self) -> dict[int, int]:
        return {at: number for number, group in enumerate(related_groups(self._records)) for at in group}


def _few_share_each(counts: Counter[str]) -> bool:
    sizes = counts.values()
    return (
        _LEAST_PATIENTS <= len(counts) < counts.total()
        and median(sizes) <= _MOST_IMAGES_EACH
        and max(sizes) <= counts.total() / 2
    )


def _are_ids(counts: Counter[str]) -> bool:
    """Whether a column's cells look like ids or names, and not like measurements, dates or classes."""
    if not _few_share_each(counts) or any(DATE.match(cell) or _is_fraction(cell) for cell in counts):
        return False
    # Short numbers and plain words are common as labels too, so most of their images must be in small groups.
    sharing = sum(size for size in counts.values() if size > 1) / counts.total()
    is_even = sharing >= 0.5 and max(counts.values()) <= counts.total() / 5
    if all(map(str.isdecimal, keys := [patient_in(cell) for cell in counts])):
        numbers = [int(key[:18]) for key in keys]
        is_long = min(map(len, counts)) >= 4 and not any("." in cell for cell in counts)
        is_count = min(numbers) <= 1 and len(numbers) >= 0.8 * max(numbers)
        return is_long or (is_even and len(numbers) >= 8 and (is_count or max(numbers) > 200))
    if sum(bool(re.fullmatch(r"(\w+ )?\S*\d\S*", cell)) for cell in counts) > 0.8 * len(counts):
        return median(map(len, counts)) >= 4 or (is_even and len(counts) >= 8)
    return is_even and len(counts) >= 12 and median(counts.values()) <= 5 and max(map(len, counts)) <= 40


def _is_fraction(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?\d*[.,]\d*[1-9]\d*", cell))


def _bare_name(record: Record) -> str:
    """A file's name without what an export adds for a copy or a mask."""
    stem = _EXPORTED_COPY.sub("", IMAGE_SUFFIX.sub("", record.path.name))
    return patient_in(MASK_WORD.sub("", re.sub(r"_(png|jpe?g)$", "", stem)).strip("_- "))


def _same_partition(one: Sequence[Hashable], other: Sequence[Hashable]) -> bool:
    return len({*one}) == len({*other}) == len({*zip(one, other, strict=True)})
