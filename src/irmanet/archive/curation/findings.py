"""An audit's findings, each about one image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from irmanet.data.records import Record

Kind = Literal["duplicate", "label", "inverted", "turned", "outlier", "unreadable"]
KINDS: tuple[Kind, ...] = get_args(Kind)

# Below this gap between two cosines, the given label fits nearly as well. A typical image's cosine is 0.5.
CLOSE_CALL = 0.1


@dataclass(frozen=True)
class Finding:
    """Something that is probably wrong with an image.

    Attributes:
        score: Higher is more suspect. Scores are comparable only within one kind.
        other: The name of the file to keep instead, or the likelier label.
        beside: Images to show beside it, each with a caption such as "original".
    """

    record: Record
    kind: Kind
    score: float
    other: str = ""
    note: str = ""
    beside: Sequence[tuple[str, Record]] = ()

    @property
    def is_close_call(self) -> bool:
        return self.kind == "label" and self.score < CLOSE_CALL


@dataclass(frozen=True)
class Audit:
    """An archive's findings, by kind and the most suspect first.

    Attributes:
        unchecked: For each kind that could not be checked, the reason.
        grid: A sample of the images, in rows, laid out so that similar images lie near each other.
    """

    images: int
    findings: Sequence[Finding]
    unchecked: Mapping[Kind, str]
    grid: Sequence[Sequence[Record | None]] = ()

    def of(self, kind: Kind) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind == kind]
