"""``irmanet audit``: finding inverted, rotated, outlying and mislabelled images, and mapping an archive."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.stats import rankdata
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.manifold import TSNE
from torch import Tensor
from torch.nn import functional as F

from irmanet.archive.curation.archive import LARGE, SMALL, Archive
from irmanet.archive.curation.duplicates import Version, with_duplicates
from irmanet.archive.curation.embeddings import folds_of, in_batches, reduced, sample
from irmanet.archive.curation.findings import KINDS, Audit, Finding, Kind
from irmanet.archive.curation.labels import Classes, Fits
from irmanet.data.copies import Link, find_copies
from irmanet.data.records import Record
from irmanet.data.splits import linked_groups
from irmanet.irma import Scheme
from irmanet.models.discriminant.prototypes import Whitening
from irmanet.models.discriminant.upright import ALTERATIONS, Upright
from irmanet.models.flags import Novelty

_MOST_ALTERED = 384  # Images to learn from. Each costs seven more forward passes.
_IMAGES_A_CLUSTER = 12
_ALTERATION_FOLDS = 5
_RANK, _SHRINKAGE = 512, 1.0
LEAST_INVERTED = 0.1  # The mean inverted image scores 1, and the mean normal image -1.
LEAST_TURNED = 1.3  # How many times better a rotation must fit than no rotation.

# Similar outliers would hide each other, so only this share of the images, the most central, defines normal.
_CENTRAL = 0.9
LEAST_OUTLYING = 1.5

_MOST_IMAGES, _ASPECT = 486, 1.5  # 27 by 18.

LEAST_GROUPS = 16
_LEAST_TO_COMPARE = 4  # Too few groups for findings, but enough to see which of two copies was altered.
_FOLDS = 10


def alterations(archive: Archive, folds: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """Return, out of fold, each image's inversion score, likeliest quarter turns left, and their margin."""
    # Sample by content digest, so that most of the sample and its cached features stay as the archive grows.
    chosen = np.sort(np.argsort([str(record.content) for record in archive.records])[:_MOST_ALTERED])
    examples = archive.altered(SMALL, chosen.tolist(), len(ALTERATIONS)).float()
    # The mean over all alterations ignores orientation, so an altered image clusters with its kind.
    kinds = KMeans(max(1, len(chosen) // _IMAGES_A_CLUSTER), n_init=3, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Caused by many copies.
        clusters = torch.from_numpy(kinds.fit_predict(reduced(examples.mean(1)).numpy())).long()
    cosines, inverted = torch.ones(len(folds), len(ALTERATIONS)), -torch.ones(len(folds))
    for fold in np.unique(folds % _ALTERATION_FOLDS):
        in_fold, others = (
            np.flatnonzero(folds % _ALTERATION_FOLDS == fold),
            np.flatnonzero(folds[chosen] % _ALTERATION_FOLDS != fold),
        )
        if len(others):
            overviews = archive.overviews(SMALL, in_fold.tolist())
            cosines[in_fold] = in_batches(
                Upright.fitted(examples[others], clusters[others]).cosines, overviews
            )
            inverted[in_fold] = _as_negatives(examples[others], overviews)
    positive, negative = cosines.chunk(2, dim=1)
    by_turn = torch.where(inverted[:, None] > LEAST_INVERTED, negative, positive)
    best, turns = by_turn.max(1)
    return inverted, turns, best / by_turn[:, 0]


def _as_negatives(examples: Tensor, overviews: Tensor) -> Tensor:
    """Score inversion with one linear discriminant for all body parts, so that rare parts work too."""
    is_negative = (torch.arange(len(ALTERATIONS)) // 4).repeat(len(examples))
    metric, (_, mean) = Whitening.of(examples.flatten(0, 1), is_negative, _RANK, _SHRINKAGE)
    direction = mean / mean.square().sum().clamp(min=1e-12)
    return in_batches(lambda rows: metric.whiten(metric.scale(rows)) @ direction, overviews)


def outlyingness(finals: Tensor, folds: np.ndarray) -> Tensor:
    """Return each image's out-of-fold novelty, as a multiple of the 90th percentile."""
    directions = in_batches(F.normalize, finals)
    closeness = directions @ directions.mean(0)
    central = (closeness >= closeness.quantile(1 - _CENTRAL)).numpy()
    novelties = torch.zeros(len(folds))
    for fold in np.unique(folds):
        if len(others := np.flatnonzero(central & (folds != fold))):
            novelty = Novelty.of(directions, torch.from_numpy(others))
            novelties[folds == fold] = in_batches(novelty, directions[folds == fold])
    return novelties / novelties.quantile(_CENTRAL).clamp(min=1e-6)


def grid_of(overviews: Tensor) -> np.ndarray:
    """Lay a sample of the images out on a grid by t-SNE. Return rows of positions, with -1 in empty cells."""
    chosen = sample(np.arange(len(overviews)), _MOST_IMAGES)
    columns = math.ceil(math.sqrt(_ASPECT * len(chosen)))
    grid = np.full((math.ceil(len(chosen) / columns), columns), -1)
    layout = TSNE(perplexity=min(30, len(chosen) / 4), init="random", max_iter=500, random_state=0)
    places = rankdata(layout.fit_transform(reduced(overviews[chosen]).numpy()), axis=0) / len(chosen)
    cells = np.indices(grid.shape).reshape(2, -1).T + 0.5
    images, taken = linear_sum_assignment(cdist(places * grid.shape, cells, "sqeuclidean"))
    grid.flat[taken] = chosen[images]
    return grid


def audit(archive: Archive, records: Sequence[Record], scheme: Scheme | None) -> Audit:
    """Run every check on an archive. ``records`` are the archive's records, with their patients."""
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
            # An outlier has no usual orientation, and a blank image has no grey scale or label to judge.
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
    """Return a function that builds a duplicate file's ``Version``. ``scores`` come from ``alterations``."""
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
    """Return field features with inversion and rotation corrected, and a finding for each correction.

    Uncorrected, these images would be reported again as outliers or wrong labels.
    """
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


def _most_typical_per_class(classes: Sequence[int], fits: Tensor, suspects: Tensor) -> dict[int, int]:
    """Return the position of the image that fits each class best, preferring images that are not suspect."""
    ranks = list(zip((~suspects).tolist(), fits.tolist(), strict=True))
    best: dict[int, int] = {}
    for position, number in enumerate(classes):
        if number not in best or ranks[position] >= ranks[best[number]]:
            best[number] = position
    return best


def _wrong_labels(
    records: Sequence[Record], scheme: Scheme, overviews: Tensor, folds: np.ndarray
) -> Iterator[Finding]:
    classes = Classes.of(
        [labels for r in records if (labels := scheme.label_set(r.labels))], scheme.is_multilabel
    )
    fits, numbers = Fits.of(overviews, classes, folds), classes.numbers.tolist()
    suspects = fits.contradicted(classes)
    typical = _most_typical_per_class(numbers, fits.own, suspects)
    counts = classes.numbers.bincount().tolist()
    for at in np.flatnonzero(suspects).tolist():
        given, likelier = numbers[at], int(fits.nearest[at])
        beside = [
            (f"typical of {classes.names[number] or 'no label'}", records[typical[number]])
            for number in (given, likelier)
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
