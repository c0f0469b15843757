"""One row of a data set, whatever its source."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from irmanet.core.spelling import column_name
from irmanet.data.readers.tables import Row
from irmanet.errors import IrmanetError
from irmanet.irma import CODE_COLUMN, InvalidCodeError, parse_code

_Item = TypeVar("_Item")
SplitName = Literal["train", "val", "test"]
_SPLIT_NAMES: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training", "trn", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "validating", "dev", "development"), "val"),
    **dict.fromkeys(("tune", "tuning"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "ts", "te"), "test"),
}


class Signature(NamedTuple):
    """The hashes that identify an image's copies. ``Record`` has the same fields, and explains them."""

    content: str | None
    perceptual_hash: bytes | None
    detail: bytes | None = None


@dataclass(frozen=True, slots=True)
class Record:
    """An image and its labels.

    Attributes:
        place: The file and line that it comes from, for messages.
        split: The split that its source puts it in, if any.
        case: Its case id, if the table names cases but no patients. The case also serves as the patient,
            unless a DICOM header names a patient.
        study: The cell that names its folder, if its table lists studies.
        content: The digest of its working copy, decoded in full, once it was read.
        reduced: The digest of the working copy that a model gets instead, if its codec reduced the image.
        file: The digest of its file's bytes, once they were read.
        perceptual_hash: Nearly equal for copies of one image, once its pixels were read.
        detail: Its detail map, used to align it with a rotated or cropped copy.
        exact: The digest of all its pixels and bits, if another file has its featureless working copy.
        ambiguities: By column, the error to raise if that column is the label in use.
        placeholders: By column, a word such as ``NA`` that was read as an empty cell.
        group: Its value of ``data.group``, such as its study.
        guessed_encoding: The encoding that was taken for its table, if that is not Unicode.
    """

    id: str
    place: str
    path: Path
    labels: Mapping[str, str]
    split: SplitName | None = None
    patient: str | None = None
    content: str | None = None
    file: str | None = None
    perceptual_hash: bytes | None = None
    ambiguities: Mapping[str, str] = field(default_factory=dict)
    case: str | None = None
    reduced: str | None = None
    detail: bytes | None = field(default=None, repr=False)
    placeholders: Mapping[str, str] = field(default_factory=dict)
    guessed_encoding: str | None = None
    exact: str | None = None
    group: str | None = None
    study: str | None = None

    @property
    def signature(self) -> Signature:
        return Signature(self.exact or self.content, self.perceptual_hash, self.detail)

    @property
    def working_copy(self) -> str | None:
        """The digest of the pixels that a model gets."""
        return self.reduced or self.content

    @property
    def export_source(self) -> str | None:
        """The image that Roboflow made this file from, as its name ``SOURCE.rf.HASH.jpg`` says."""
        source, marker, _ = self.path.name.rpartition(".rf.")
        return source if marker else None

    @property
    def code(self) -> str | None:
        return None if CODE_COLUMN in self.ambiguities else self.labels.get(CODE_COLUMN)


@dataclass(frozen=True)
class LeftOut:
    """An image that is listed but not used.

    Attributes:
        keeps_place: Whether IRMA's folds are drawn as if it were there, so that no other image moves.
    """

    record: Record
    reason: str
    leaks: bool = False
    keeps_place: bool = False

    def __str__(self) -> str:
        return f"{self.record.place}: {self.record.path}: {self.reason}"


def by_name(records: Iterable[Record]) -> list[Record]:
    """Sort records by id, so that their order does not depend on the table's rows."""
    return sorted(records, key=lambda record: (len(record.id), record.id))


def columns_in(records: Iterable[Record]) -> list[str]:
    """The columns in which any record has a label, in the order of their first use."""
    return list(dict.fromkeys(column for record in records for column in record.labels))


def spread(items: Sequence[_Item], count: int) -> Sequence[_Item]:
    """At most ``count`` of the items, evenly spaced, as a sample that is the same each time."""
    return items[:: math.ceil(len(items) / count) or 1]


def split_named(text: str) -> SplitName | None:
    """The split (train, val or test) that a cell or a folder's name stands for."""
    return _SPLIT_NAMES.get(re.sub(r"_?(set|data|split|images)$", "", column_name(text)))


def code_in(row: Row, column: str = CODE_COLUMN, parse: Callable[[str], str] = parse_code) -> str:
    """The IRMA code in a row, or an error that names the line."""
    try:
        return parse(row[column])
    except InvalidCodeError as error:
        raise IrmanetError(f"{row.place}: {error}") from error
