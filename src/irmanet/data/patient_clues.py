"""Detecting undeclared patient ids in cells, file names and folders. Only the user can confirm them."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from statistics import median

from irmanet.core.terminal import log
from irmanet.data.patients import NO_COLUMN, found_in_paths, paths_of, patient_in
from irmanet.data.readers.dicom.files import header_labels
from irmanet.data.readers.image_lookup import IMAGE_SUFFIX, MASK_WORD, UNIQUE_NAME
from irmanet.data.records import Record, columns_in, spread
from irmanet.data.splits import related_groups
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import Scheme

NO_PATIENTS = "No patient is named, so one patient's images could be in different splits."

_LEAST_PATIENTS, _MOST_IMAGES_EACH, _USUAL_IMAGES_EACH = 5, 20, 5
_SEPARATOR, _TOKEN = "[_. -]", "[^_. /-]"
# In the order in which they are offered: the outermost folder first, as a patient holds studies.
_FOLDERS = [rf"([^/]+){'/[^/]+' * depth}$" for depth in (3, 2, 1)]  # P001/study1/view1.png
_WORDS_FOR_PATIENTS = [
    *(rf"(?i)({word}[ _-]?\d+)" for word in ("patient", "person", "subject")),  # person12_3.jpg
    r"(?i)(?<![a-z])((?:case|pat|pt|p)[ _-]?\d+)(?![0-9a-f])",  # left_P001_ap.png
]
_PREFIXES = [  # 00013_005.png, IM-0115-0001.jpg, smith_john_ap.png
    *(
        rf"(?:^|/)({f'{_TOKEN}+{_SEPARATOR}' * before}{_TOKEN}*\d{_TOKEN}*){_SEPARATOR}[^/]+$"
        for before in range(3)
    ),
    r"(?:^|/)([^/\d]+)[_ -][^_ /-]+$",
]
_LAST_LONG_NUMBER = r"(\d{3,})(?!.*(?:\d{3}|/))"  # ap_10023.png, 9000099L.jpg
_NUMBER, _ID = re.compile(r"\d+"), re.compile(r"(\w+ )?\S*\d\S*")
_FRACTION = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*")
DATE = re.compile(r"(?<!\d)((19|20)\d\d\D?[01]\d\D?[0-3]\d|\d\d?[./-]\d\d?[./-](19|20)?\d\d)(?!\d)")
# Measurements and labels can have values that a few images share.
_NO_ID = re.compile(
    r"(^|[\W_])(age|alter|[xy]\d?|w|h|kvp|years?|months|score|grade|count|class|label|category|min|max|mean"
    r"|date|time|size|icd\d*|irma)([\W_]|$)|(patient|bone)age|(study|birth|series|content|acquisition)(date|time)"
    r"|prediction|truth|diagnos|finding|classification|angle|width|height|weight|rows|columns|window"
    r"|exposure|distance|spacing|instancenumber"
)

_HEADER_IDS = {"id": "PatientID", "name": "PatientName", "study": "StudyInstanceUID"}
_PERSON_FOLDER = re.compile(r"(patient|person|subject)[ _-]?\d+|(case|pat|pt|p)[ _-]?\d{3,}", re.IGNORECASE)
_SAMPLED_FOLDERS, _SAMPLED_FILES = 20, 8
_MANY_FOLDERS, _FEW_IMAGES = 5, 8

Values = Sequence[str | None]


def ask_about_patients(records: Sequence[Record], scheme: Scheme | None) -> None:
    """Refuse to split images whose patient is unknown while a column or their paths may name it.

    Args:
        scheme: The labels in use, whose columns are not taken for patient ids.
    """
    _warn_of_exports_in_two_splits(records)
    unnamed = [record for record in records if record.patient == record.case]
    if len(unnamed) <= len(records) / 2:
        return
    clues = _Clues(unnamed, scheme.table_columns if scheme else ())
    if columns := list(clues.columns()):
        raise IrmanetError(
            f"A few images at a time share their value in {first_few([repr(name) for name in columns])}, as "
            f"the images of one patient would. Add {shlex.quote(f'data.patient={columns[0]}')} to keep them "
            f"in the same split, or data.patient={NO_COLUMN} if no column names the patient."
        )
    if not (clue := next(clues.patterns(), None)):
        return
    pattern, (one, other) = clue
    message = (
        f"The paths may name patients: a few images at a time have a part in common, as {one} and {other} "
        f"do. Add {shlex.quote(f'data.patient_pattern={pattern}')} to keep such images in the same "
        f"split, or data.patient={NO_COLUMN} if that part is no patient."
    )
    if not any(record.split for record in records):
        raise IrmanetError(message)
    log(message)  # Only a warning: a publisher knows more about its split than file names show.


def _warn_of_exports_in_two_splits(records: Sequence[Record]) -> None:
    splits = defaultdict(set)
    for record in records:
        if record.split and record.export_source:
            splits[record.export_source].add(record.split)
    if parted := [f"{source}.rf.*" for source, found in splits.items() if len(found) > 1]:
        log(
            f"Files that are named after one source image are in two splits: {first_few(parted, limit=3)}. "
            "If they are copies, the results will be too good. Move them into one split, or for a table "
            "add data.split=none."
        )


class _Clues:
    """The columns and the parts of paths whose values could be patients.

    Args:
        in_use: The columns of the labels in use.
    """

    def __init__(self, records: Sequence[Record], in_use: Sequence[str]) -> None:
        self._records, self._in_use = records, in_use
        self._columns = columns_in(records)

    def columns(self) -> Iterator[str]:
        for column in self._columns:
            if column in self._in_use or _NO_ID.search(column):
                continue
            cells = self._cells(column)
            is_id = sum(map(bool, cells)) > len(cells) / 2 and self._are_ids(cells)
            if is_id and not self._is_a_label(cells, self._in_use) and self._sharing(cells):
                yield column

    def patterns(self) -> Iterator[tuple[str, list[str]]]:
        """Each fitting ``data.patient_pattern``, with two images that it would keep together."""
        paths = paths_of(self._records)
        for pattern in (*_FOLDERS, *_WORDS_FOR_PATIENTS, *_PREFIXES, _LAST_LONG_NUMBER):
            values = [None if v and DATE.search(v) else v for v in found_in_paths(pattern, paths)]
            counts = Counter(filter(None, values))
            if not _few_share_each(counts) or self._is_a_label(values, self._columns):
                continue
            # Plain words with many images each are more often kinds of image than people.
            if not any(map(_NUMBER.search, counts)) and median(counts.values()) > _USUAL_IMAGES_EACH:
                continue
            if pattern in _PREFIXES and _is_a_counter(counts) and self._restarts_in_each_class(values):
                continue
            if pattern == _LAST_LONG_NUMBER and (_is_a_counter(counts) or self._may_agree_by_chance(counts)):
                continue
            if pair := self._sharing(values, in_names=pattern in (*_PREFIXES, _LAST_LONG_NUMBER)):
                yield pattern, pair

    def _are_ids(self, cells: Values) -> bool:
        """Whether a column's cells look like ids or names, and not like measurements, dates or classes."""
        counts = Counter(filter(None, cells))
        if not _few_share_each(counts) or any(DATE.match(c) or _FRACTION.fullmatch(c) for c in counts):
            return False
        has_numbers = sum(bool(_ID.fullmatch(cell)) for cell in counts) > 0.8 * len(counts)
        few_each = counts.total() / len(counts) <= _USUAL_IMAGES_EACH
        if has_numbers and median(map(len, counts)) >= 5 and (few_each or len(counts) >= 50):
            return True
        # Short numbers and plain words are common as labels too, so they need a further sign.
        if len(counts) < (6 if has_numbers else 12) or max(map(len, counts)) > 40:
            return False
        is_even = few_each and _share_in_groups(counts) >= 0.3 and max(counts.values()) <= counts.total() / 5
        if is_even and (_is_a_counter(counts) or len(counts) >= 200 or not has_numbers):
            return True
        return (has_numbers or few_each) and self._stand_together(cells)

    def _stand_together(self, cells: Values) -> bool:
        """Whether the rows of each value are consecutive in the table, as a patient's rows usually are."""
        in_order = sorted(zip(self._records, cells, strict=True), key=lambda p: (len(p[0].place), p[0].place))
        filled = [cell for _, cell in in_order if cell]
        repeats = len(filled) - len({*filled})
        return sum(one == other for one, other in pairwise(filled)) >= 0.8 * repeats

    def _restarts_in_each_class(self, values: Values) -> bool:
        """Whether no two images of one class share a value, as with ``1_hand.png`` and ``1_knee.png``."""
        pairs = [
            (value, *map(record.labels.get, self._in_use))
            for record, value in zip(self._records, values, strict=True)
            if value
        ]
        return len({*pairs}) == len(pairs)

    def _may_agree_by_chance(self, counts: Counter[str]) -> bool:
        """Whether shared numbers may be coincidences, as in hashes and times of day."""
        names = (record.path.name.casefold() for record in spread(self._records, 20))
        return _share_in_groups(counts) < 0.3 or any(map(UNIQUE_NAME.search, names))

    def _sharing(self, values: Values, in_names: bool = False) -> list[str] | None:
        """Two images that share a value, if shared values could leak a tenth of all images across splits.

        Args:
            in_names: Whether the values are parts of file names. Equal names, as in ``hand/img1.png``
                and ``knee/img1.png``, then do not count.
        """
        members = defaultdict(list)
        for position, value in enumerate(values):
            if value is not None:
                members[value].append(position)
        shared = [
            positions
            for positions in members.values()
            if len(positions) > 1
            and not (in_names and len({_bare_name(self._records[at]) for at in positions}) == 1)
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


def _share_in_groups(counts: Counter[str]) -> float:
    return sum(size for size in counts.values() if size > 1) / counts.total()


def _is_a_counter(counts: Counter[str]) -> bool:
    """Whether the values' last numbers count up from 0 or 1, with few gaps."""
    numbers = {int(found[-1][:18]) for value in counts if (found := _NUMBER.findall(value))}
    return bool(numbers) and min(numbers) <= 1 and len(numbers) >= 0.8 * max(numbers)


def _bare_name(record: Record) -> str:
    """A file's name without what an export adds for a copy or a mask."""
    stem = re.sub(r"_(png|jpe?g)$", "", record.export_source or IMAGE_SUFFIX.sub("", record.path.name))
    return patient_in(MASK_WORD.sub("", stem).strip("_- "))


def _same_partition(one: Sequence[Hashable], other: Sequence[Hashable]) -> bool:
    return len({*one}) == len({*other}) == len({*zip(one, other, strict=True)})


def are_patients_folders(records: Sequence[Record], column: str) -> bool:
    """Whether the folders that ``column`` takes for classes each hold one patient or one study."""
    folders = defaultdict(list)
    for record in records:
        if column in record.labels:
            folders[record.labels[column]].append(record)
    if not folders:
        return False
    if sum(bool(_PERSON_FOLDER.fullmatch(name)) for name in folders) > len(folders) / 2:
        return True
    many_small = len(folders) >= _MANY_FOLDERS and median(map(len, folders.values())) <= _FEW_IMAGES
    if many_small and _are_like_names(folders):
        return True
    headers = {
        name: [header_labels(record.path, _HEADER_IDS) for record in spread(folders[name], _SAMPLED_FILES)]
        for name in spread(list(folders), _SAMPLED_FOLDERS)
    }
    if sum(_is_named_after(name, found) for name, found in headers.items()) > len(headers) / 2:
        return True
    for key in _HEADER_IDS:  # From the most reliable id to the least.
        values = [{header.get(key) for header in found} - {None} for found in headers.values()]
        if len(set().union(*values)) > 1:  # One value for all is what anonymisers leave behind.
            one_each = sum(len(found) == 1 for found in values) > len(values) / 2
            if one_each or key != "study":
                return one_each
    return many_small and any(any(found) for found in headers.values())


def _are_like_names(folders: Collection[str]) -> bool:
    """Whether folders are named like ``10023`` or ``Smith John``. Classes tend to share all their words."""
    if all(re.fullmatch(r"\d{4,}", name) for name in folders):
        return True
    words = Counter(word for name in folders for word in _words(name))
    in_two_words = all(len(_words(name)) > 1 and not any(map(str.isdigit, name)) for name in folders)
    return in_two_words and all(any(words[word] == 1 for word in _words(name)) for name in folders)


def _is_named_after(folder: str, headers: Sequence[Mapping[str, str]]) -> bool:
    """Whether a folder of DICOM files has a date, or their patient's name or id, in its name."""
    people = [_words(header.get(key, "")) for header in headers for key in ("id", "name")]
    is_personal = DATE.search(folder) or "^" in folder or any(p and p <= _words(folder) for p in people)
    return any(headers) and bool(is_personal)


def _words(text: str) -> set[str]:
    return {*re.findall(r"[^\W_]{3,}", text.casefold())}
