"""An audit's results for the user: the table of all findings, the page of the worst, and their counts."""

import io
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from PIL import Image

from irmanet.archive.curation.findings import CLOSE_CALL, KINDS, Audit, Finding
from irmanet.core.files import write_csv
from irmanet.core.pages import image_uri, write_page
from irmanet.core.terminal import print_table
from irmanet.data.folders import FOLDER_COLUMN
from irmanet.data.records import Record
from irmanet.data.sources import FolderSource, UserSource
from irmanet.irma import CODE_COLUMN, Scheme

PICTURE_SIDE = 512
_COLUMNS = ("image", "kind", "other", "score", "note")
_SHOWN = 48  # Of each kind.
_MAP_SIDE = 96
# A page holds its pictures as text, a third longer. With these limits it stays under 5 MB.
_BYTES_OF_FINDINGS, _BYTES_OF_A_TILE = 2_400_000, 1000
_BYTES_FOR_FINE_DETAIL = 40_000
_SUSPECT_SHARES = 2  # An image whose label is in doubt needs the closest look.


def write_audit(
    folder: Path, audit: Audit, source: UserSource, scheme: Scheme | None, jpeg_of: Callable[[Record], bytes]
) -> None:
    """Write ``findings.csv`` and ``audit.html``."""
    in_table = not isinstance(source, FolderSource)

    def row_of(record: Record) -> str:
        """The table's name and the line, without the table's folder."""
        return Path(record.place).name if in_table else ""

    def note(finding: Finding) -> str:
        place = row_of(finding.record) if finding.kind == "label" else ""
        return "; ".join(filter(None, [finding.note, place, "a close call" * finding.is_close_call]))

    rows = ((one.record.id, one.kind, one.other, round(one.score, 4), note(one)) for one in audit.findings)
    write_csv(folder / "findings.csv", _COLUMNS, rows)

    shown = {kind: audit.of(kind)[:_SHOWN] for kind in KINDS}
    share = _bytes_of_a_picture([finding for findings in shown.values() for finding in findings])
    webp = cache(_webp)  # A typical image is shown beside many findings.
    write_page(
        folder / "audit.html",
        "audit.html",
        script="enlarge.js",
        audit=audit,
        shown=shown,
        counts=Counter(finding.kind for finding in audit.findings),
        close_calls=sum(finding.is_close_call for finding in audit.findings),
        close_call=CLOSE_CALL,
        suspects={finding.record.id for finding in audit.findings},
        in_table=in_table,
        columns=_label_columns(source, scheme),
        row_of=row_of,
        label_of=lambda record: (scheme and scheme.label(record.labels)) or "",
        picture=lambda record: webp(jpeg_of(record), PICTURE_SIDE, share),
        suspect_picture=lambda record: webp(jpeg_of(record), PICTURE_SIDE, _SUSPECT_SHARES * share),
        tile=lambda record: webp(jpeg_of(record), _MAP_SIDE, _BYTES_OF_A_TILE),
    )


def _label_columns(source: UserSource, scheme: Scheme | None) -> list[str]:
    """The table's columns or the DICOM keywords that hold the labels. None do if folders are the labels."""
    columns = list(scheme.table_columns) if scheme else []
    if isinstance(source, FolderSource):
        return [column for column in columns if column not in (FOLDER_COLUMN, CODE_COLUMN)]
    code_column = getattr(source, "code_column", None)
    return [code_column] if code_column else columns


def _bytes_of_a_picture(shown: Sequence[Finding]) -> int:
    shares = sum(
        (_SUSPECT_SHARES if finding.kind == "label" else 1) + len(finding.beside)
        for finding in shown
        if finding.kind != "unreadable"
    )
    return _BYTES_OF_FINDINGS // max(1, shares)


def _webp(jpeg: bytes, side: int, most_bytes: int) -> str:
    """Return a picture's data URI, at ``side`` pixels or as much smaller as ``most_bytes`` demands."""
    picture = Image.open(io.BytesIO(jpeg))
    quality = 90 if most_bytes >= _BYTES_FOR_FINE_DETAIL else 70
    while True:
        picture.thumbnail((side, side))
        picture.save(buffer := io.BytesIO(), "WEBP", quality=quality, method=2)
        if buffer.tell() <= most_bytes:
            return image_uri(buffer.getvalue(), "webp")
        side = int(0.95 * max(picture.size) * (most_bytes / buffer.tell()) ** 0.5)


def print_audit(audit: Audit) -> None:
    rows = []
    for kind in KINDS:
        findings, reason = audit.of(kind), audit.unchecked.get(kind, "")
        close_calls = sum(finding.is_close_call for finding in findings)
        remark = f"close calls among them: {close_calls}" if close_calls else reason
        rows.append([kind, "-" if reason and not findings else str(len(findings)), remark])
    print_table(["kind", "findings", ""], rows, title=f"{audit.images} images")
