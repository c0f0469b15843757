"""``irmanet audit``: every check of an archive, each of which builds on those before it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from irmanet.curation.alterations import LEAST_INVERTED, LEAST_TURNED, alterations
from irmanet.curation.archive import LARGE, Archive
from irmanet.curation.duplicates import with_duplicates
from irmanet.curation.embeddings import folds_of
from irmanet.curation.findings import KINDS, Audit, Finding, Kind
from irmanet.curation.grid import grid_of
from irmanet.curation.labels import Classes, Fits
from irmanet.curation.originals import Version
from irmanet.curation.outliers import LEAST_OUTLYING, outlyingness
from irmanet.data.copies import Link, find_copies
from irmanet.data.records import Record
from irmanet.data.splits import linked_groups
from irmanet.irma import Scheme
from irmanet.models.discriminant.upright import ALTERATIONS

LEAST_GROUPS = 16
_LEAST_TO_COMPARE = 4  # So few groups give no findings, but tell which of two copies is the altered one.
_FOLDS = 10


def audit(archive: Archive, records: Sequence[Record], scheme: Scheme | None) -> Audit:
    """``records`` are the archive's, with their patients."""
    labels = [scheme.label(record.labels) if scheme else None for record in records]
    links = find_copies([record.signature for record in records])
    groups = linked_groups(records, links)
    unchecked: dict[Kind, str] = {}
    scores, grid = None, []
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if len(groups) < LEAST_GROUPS:
            reason = f"It takes {LEAST_GROUPS} unrelated patients or pictures to tell what is usual."
            unchecked = dict.fromkeys(("label", "inverted", "turned", "outlier"), reason)
            findings = [_blank(record, 1.0) for record in records if record.perceptual_hash is None]
            if len(groups) >= _LEAST_TO_COMPARE and not all(link.in_place for link in links):
                scores = alterations(archive, folds_of(groups, labels, _FOLDS))
        else:
            folds = folds_of(groups, labels, _FOLDS)
            scores = alterations(archive, folds)
            overviews, altered = _set_right(archive, records, *scores)
            outliers = dict(_outliers(records, overviews[:, -archive.final_width :], folds))
            # What is like nothing else has no usual way up, and a blank has no grey scale or label to judge.
            blanks = {at for at in outliers if records[at].perceptual_hash is None}
            findings = [
                one for at, one in altered if at not in (outliers if one.kind == "turned" else blanks)
            ]
            findings += outliers.values()
            judged = np.array(
                [at for at, label in enumerate(labels) if label is not None and at not in blanks]
            )
            if not scheme or not len(judged):
                unchecked["label"] = "No image has a label. To name a column, add scheme.column=NAME."
            elif len({labels[at] for at in judged}) < 2:
                unchecked["label"] = "All labelled images have the same label, so none can be likelier."
            else:
                findings += _wrong_labels(
                    [records[at] for at in judged], scheme, overviews[judged], folds[judged]
                )
            grid = [[records[at] if at >= 0 else None for at in row] for row in grid_of(overviews)]
    findings = list(
        with_duplicates(findings, links, _versions(archive, records, links, findings, scores), labels)
    )
    findings += [Finding(item.record, "unreadable", 1.0, note=item.reason) for item in archive.unreadable]
    return Audit(len(records) + len(archive.unreadable), _in_order(findings), unchecked, grid)


def _versions(
    archive: Archive,
    records: Sequence[Record],
    links: Sequence[Link],
    findings: Sequence[Finding],
    scores: tuple[Tensor, Tensor, Tensor] | None,
) -> Callable[[int], Version]:
    """Describes a linked file by all that helps to choose the original. ``scores`` are ``alterations``'."""
    sizes = archive.sizes(sorted({at for link in links for at in (link.one, link.other)}))
    mislabelled = {finding.record.id for finding in findings if finding.kind == "label"}

    def version(at: int) -> Version:
        record = records[at]
        inverted, _, turned = (float(score[at]) for score in scores) if scores else (0.0, 0.0, 1.0)
        return Version(
            record, archive.thumbnail(record), *sizes[at], inverted, turned, record.id in mislabelled
        )

    return version


def _set_right(
    archive: Archive, records: Sequence[Record], inverted: Tensor, turns: Tensor, turned: Tensor
) -> tuple[Tensor, list[tuple[int, Finding]]]:
    """The overviews with negatives and turns undone, so that those are not found again as something else."""
    is_inverted, turns = inverted > LEAST_INVERTED, turns * (turned > LEAST_TURNED)
    findings = [
        (at, Finding(records[at], "inverted", float(inverted[at])))
        for at in np.flatnonzero(is_inverted).tolist()
    ]
    for at in np.flatnonzero(turns).tolist():
        findings.append(
            (at, Finding(records[at], "turned", float(turned[at]), note=str(ALTERATIONS[turns[at]])))
        )
    return archive.overviews(LARGE, range(len(records)), (4 * is_inverted + -turns % 4).tolist()), findings


def _outliers(records: Sequence[Record], finals: Tensor, folds: np.ndarray) -> Iterator[tuple[int, Finding]]:
    for at, (record, score) in enumerate(zip(records, outlyingness(finals, folds).tolist(), strict=True)):
        if record.perceptual_hash is None:
            yield at, _blank(record, max(score, LEAST_OUTLYING))
        elif score > LEAST_OUTLYING:
            yield at, Finding(record, "outlier", score)


def _blank(record: Record, score: float) -> Finding:
    return Finding(record, "outlier", score, note="no detail")


def _wrong_labels(
    records: Sequence[Record], scheme: Scheme, overviews: Tensor, folds: np.ndarray
) -> Iterator[Finding]:
    classes = Classes.of([own for r in records if (own := scheme.label_set(r.labels))], scheme.is_multilabel)
    fits, numbers = Fits.of(overviews, classes, folds), classes.numbers.tolist()
    suspects = fits.contradicted(classes)
    typical = {numbers[at]: records[at] for at in fits.own.where(~suspects, fits.own - 2).argsort().tolist()}
    counts = classes.numbers.bincount().tolist()
    for at in np.flatnonzero(suspects).tolist():
        given, likelier = numbers[at], int(fits.nearest[at])
        beside = [
            (f"typical of {classes.names[own] or 'no label'}", typical[own]) for own in (given, likelier)
        ]
        note = f"labelled {classes.names[given] or 'with nothing'}"
        finding = Finding(records[at], "label", float(fits.best[at] - fits.own[at]), classes.names[likelier])
        yield replace(
            finding,
            note=f"{note}, as no other image is" if counts[given] == 1 else note,
            beside=[pair for pair in beside if pair[1] is not records[at]],
        )


def _in_order(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda one: (KINDS.index(one.kind), -one.score, one.record.id))
