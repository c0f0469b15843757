"""An audit's findings, each about one image, and their table and page."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from PIL import Image

from irmanet.archive.curation.archive import jpeg
from irmanet.core.files import write_csv
from irmanet.core.pages import image_uri, write_page
from irmanet.core.terminal import print_table
from irmanet.data.records import Record
from irmanet.irma import Scheme

Kind = Literal["duplicate", "label", "inverted", "turned", "outlier", "unreadable"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_COLUMNS = ("image", "kind", "other", "score", "note")
_SHOWN = 48  # Of each kind.
_MAP_SIDE = 64
_HEADINGS = {
    "duplicate": ("Copies", "The file to keep is on the right. The score is how far their details agree."),
    "label": ("Likely wrong labels", "A model that never saw the patient finds another label likelier."),
    "inverted": ("Inverted images", "Black and white are swapped, relative to most similar images."),
    "turned": ("Rotated images", "They are rotated relative to most similar images."),
    "outlier": ("Outliers", "They are like nothing else in the archive."),
    "unreadable": ("Unreadable files", "Training and annotating cannot use them."),
}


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


def write_audit(
    folder: Path, audit: Audit, scheme: Scheme | None, jpeg_of: Callable[[Record], bytes]
) -> None:
    rows = ((one.record.id, one.kind, one.other, round(one.score, 4), one.note) for one in audit.findings)
    write_csv(folder / "findings.csv", _COLUMNS, rows)
    write_page(
        folder / "audit.html",
        "audit.html",
        audit=audit,
        sections=[(kind, *_HEADINGS[kind], audit.of(kind)) for kind in KINDS],
        shown=_SHOWN,
        suspects={finding.record.id for finding in audit.findings},
        label_of=lambda record: (scheme and scheme.label(record.labels)) or "",
        picture=lambda record: image_uri(jpeg_of(record), "jpeg"),
        small=lambda record: image_uri(jpeg(Image.open(io.BytesIO(jpeg_of(record))), _MAP_SIDE), "jpeg"),
    )


def print_audit(audit: Audit) -> None:
    rows = []
    for kind in KINDS:
        count, reason = len(audit.of(kind)), audit.unchecked.get(kind, "")
        rows.append([kind, "-" if reason and not count else str(count), reason])
    print_table(["kind", "findings", ""], rows, title=f"{audit.images} images")
