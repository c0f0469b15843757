"""Writing an audit's table and page, and the page of images that ``suggest`` asks the user to label."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import Image

from irmanet.archive.curation.findings import KINDS, Audit
from irmanet.archive.curation.suggest import Round
from irmanet.archive.searching import distinct_endings
from irmanet.core.files import write_csv
from irmanet.core.pages import image_uri, write_page
from irmanet.core.terminal import print_table
from irmanet.data.drawing import thumbnail
from irmanet.data.records import Record
from irmanet.irma import Scheme

COLUMNS = ("image", "kind", "other", "score", "note")
_SHOWN = 48  # Of each kind.
_MAP_SIDE, _LABELLING_SIDE = 64, 384
_HEADINGS = {
    "duplicate": (
        "Copies",
        "On the right is the file to keep. The score is how far their fine detail agrees.",
    ),
    "label": ("Likely wrong labels", "A model that never saw the patient finds another label nearer."),
    "inverted": ("Negatives", "Their grey scale runs the other way than in most similar images."),
    "turned": ("Turned images", "They are rotated relative to most similar images."),
    "outlier": ("Outliers", "They are like nothing else in the archive."),
    "unreadable": ("Unreadable files", "Training and annotating cannot use them."),
}


def write_audit(
    folder: Path, audit: Audit, scheme: Scheme | None, jpeg_of: Callable[[Record], bytes]
) -> None:
    rows = ((one.record.id, one.kind, one.other, round(one.score, 4), one.note) for one in audit.findings)
    write_csv(folder / "findings.csv", COLUMNS, rows)

    def small(record: Record) -> str:
        picture, buffer = Image.open(io.BytesIO(jpeg_of(record))), io.BytesIO()
        picture.thumbnail((_MAP_SIDE, _MAP_SIDE))
        picture.save(buffer, "JPEG")
        return image_uri(buffer.getvalue(), "jpeg")

    write_page(
        folder / "audit.html",
        "audit.html",
        audit=audit,
        sections=[(kind, *_HEADINGS[kind], audit.of(kind)) for kind in KINDS],
        shown=_SHOWN,
        suspects={finding.record.id for finding in audit.findings},
        label_of=lambda record: (scheme and scheme.label(record.labels)) or "",
        picture=lambda record: image_uri(jpeg_of(record), "jpeg"),
        small=small,
    )


def print_audit(audit: Audit) -> None:
    rows = (
        [
            kind,
            str(len(audit.of(kind))) if audit.of(kind) or kind not in audit.unchecked else "-",
            audit.unchecked.get(kind, ""),
        ]
        for kind in KINDS
    )
    print_table(["kind", "findings", ""], rows, title=f"{audit.images} images")


def write_round(path: Path, table: Path, suggested: Round, files: Sequence[Path], first_line: int) -> None:
    """Write the page of the ``files`` to label, which are listed in ``table`` from ``first_line`` on."""
    images = zip(files, distinct_endings(files), suggested.guesses, strict=True)
    write_page(
        path,
        "suggest.html",
        round=suggested,
        table=table.name,
        images=list(enumerate(images, start=first_line)),
        picture=lambda file: thumbnail(file, _LABELLING_SIDE),
    )
