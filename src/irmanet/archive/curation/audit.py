"""``irmanet audit``: finding inverted, rotated, outlying and mislabelled images, and mapping an archive."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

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

from irmanet.archive.curation.archive import Archive, Recipe, labelled_images
from irmanet.archive.curation.duplicates import Version, with_duplicates
from irmanet.archive.curation.features import (
    Classes,
    Fits,
    folds_of,
    in_batches,
    principal_components,
    sample,
)
from irmanet.archive.curation.findings import KINDS, Audit, Finding, Kind
from irmanet.archive.curation.reporting import PICTURE_SIDE, print_audit, write_audit
from irmanet.core.outputs import output_folder
from irmanet.core.terminal import log
from irmanet.data.copies import Link, find_copies
from irmanet.data.patients import lack_patients, with_dicom_patients
from irmanet.data.records import Record
from irmanet.data.sources import UserSource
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
LEAST_ROTATED = 1.3  # How many times better a rotation must fit than no rotation.

# Similar outliers would hide each other, so only this share of the images, the most central, defines normal.
_CENTRAL = 0.9
LEAST_OUTLYING = 1.5

_MOST_IMAGES, _ASPECT = 486, 1.5  # 27 by 18.

LEAST_GROUPS = 16
_LEAST_TO_COMPARE = 4  # Too few groups for findings, but enough to see which of two copies was altered.
_FOLDS = 10


def audit_dataset(
    dataset: Path,
    source: UserSource,
    scheme: Scheme | None,
    recipe: Recipe,
    *,
    with_labels: bool,
    out: Path,
    force: bool,
) -> None:
    """Audit the data set that ``source`` lists, write the results to the folder ``out``, and print counts."""
    listed, scheme = labelled_images(source, scheme, with_labels)
    if scheme:
        log(f"The labels are those in {', '.join(map(repr, scheme.table_columns))}.")
    with output_folder(out, "audit", force, [dataset]) as folder:
        archive = Archive(listed, recipe, [recipe.field_size, recipe.upright_size])
        if source.finds_patients and lack_patients(listed):
            archive.records = with_dicom_patients(archive.records, unless_all_alike=True)
        result = audit(archive, scheme)
        write_audit(
            folder, result, source, scheme, lambda record: archive.thumbnails([record], PICTURE_SIDE)[0]
        )
    print_audit(result)
    print(f"Results: {out / 'audit.html'} and {out / 'findings.csv'}")


@torch.no_grad()
@torch.random.fork_rng(devices=[])
def audit(archive: Archive, scheme: Scheme | None) -> Audit:
    """Run every check on an archive."""
    torch.manual_seed(0)
    records = archive.records
    labels = [scheme.label(record.labels) if scheme else None for record in records]
    links = find_copies([record.signature for record in records])
    groups = linked_groups(records, links)
    folds = folds_of(groups, labels, _FOLDS)
    unchecked: dict[Kind, str] = {}
    scores, grid = None, []
    if len(groups) < LEAST_GROUPS:
        reason = f"This check needs at least {LEAST_GROUPS} unrelated patients or pictures."
        unchecked = dict.fromkeys(("label", "inverted", "turned", "outlier"), reason)
        findings = [_blank(record, 1.0) for record in records if record.perceptual_hash is None]
        if len(groups) >= _LEAST_TO_COMPARE and not all(link.in_place for link in links):
            scores = _alteration_scores(archive, folds)
    else:
        scores = _alteration_scores(archive, folds)
        features, altered = _corrected(archive, scores)
        outliers = dict(_outliers(records, features[:, -archive.final_width :], folds))
        # An outlier has no usual orientation, and a blank image has no grey scale or label to judge.
        blanks = {at for at in outliers if records[at].perceptual_hash is None}
        findings = [one for at, one in altered if at not in (outliers if one.kind == "turned" else blanks)]
        findings += outliers.values()
        judged = [at for at, label in enumerate(labels) if label is not None and at not in blanks]
        if not scheme or not judged:
            unchecked["label"] = "No image has a label. To name a column, add scheme.column=NAME."
        elif scheme.is_regression:
            unchecked["label"] = "The labels are numbers, and this check compares classes."
        elif len({labels[at] for at in judged}) < 2:
            unchecked["label"] = "All labelled images have the same label, so no other label can be likelier."
        else:
            findings += _label_errors([records[at] for at in judged], scheme, features[judged], folds[judged])
        grid = [[records[at] if at >= 0 else None for at in row] for row in _grid_of(features)]
    findings = list(with_duplicates(findings, links, _versions(archive, links, findings, scores), labels))
    findings += [Finding(item.record, "unreadable", 1.0, note=item.reason) for item in archive.unreadable]
    findings.sort(key=lambda one: (KINDS.index(one.kind), -one.score, one.record.id))
    return Audit(len(records) + len(archive.unreadable), findings, unchecked, grid)


class _AlterationScores(NamedTuple):
    """Out of fold: each image's inversion score, likeliest number of 90° rotations left, and their margin."""

    inversion: Tensor
    rotations: Tensor
    margin: Tensor


def _alteration_scores(archive: Archive, folds: np.ndarray) -> _AlterationScores:
    size, count, folds = archive.recipe.upright_size, len(ALTERATIONS), folds % _ALTERATION_FOLDS
    # Sample by content digest, so that most of the sample and its cached features stay as the archive grows.
    chosen = np.sort(np.argsort([str(record.content) for record in archive.records])[:_MOST_ALTERED])
    examples = archive.features(size, chosen.repeat(count).tolist(), [*range(count)] * len(chosen))
    examples = examples.unflatten(0, (-1, count)).float()
    # The mean over all alterations ignores orientation, so an altered image clusters with its kind.
    kinds = KMeans(max(1, len(chosen) // _IMAGES_A_CLUSTER), n_init=3, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Caused by many copies.
        clusters = torch.from_numpy(kinds.fit_predict(principal_components(examples.mean(1)).numpy())).long()
    cosines, inversion = torch.ones(len(folds), count), -torch.ones(len(folds))
    for fold in np.unique(folds):
        in_fold, others = np.flatnonzero(folds == fold), np.flatnonzero(folds[chosen] != fold)
        if len(others):
            features = archive.features(size, in_fold.tolist())
            upright = Upright.fitted(examples[others], clusters[others])
            cosines[in_fold] = in_batches(upright.best_cosines, features)
            inversion[in_fold] = _inversion_scores(examples[others], features)
    as_given, inverted = cosines.chunk(2, dim=1)
    by_rotation = torch.where(inversion[:, None] > LEAST_INVERTED, inverted, as_given)
    best, rotations = by_rotation.max(1)
    return _AlterationScores(inversion, rotations, best / by_rotation[:, 0])


def _inversion_scores(examples: Tensor, features: Tensor) -> Tensor:
    """Score inversion with one linear discriminant for all body parts, so that rare parts work too."""
    is_inverted = (torch.arange(len(ALTERATIONS)) // 4).repeat(len(examples))
    whitening, (_, mean) = Whitening.of(examples.flatten(0, 1), is_inverted, _RANK, _SHRINKAGE)
    direction = mean / mean.square().sum().clamp(min=1e-12)
    return in_batches(lambda rows: whitening.whiten(whitening.scale(rows)) @ direction, features)


def _corrected(archive: Archive, scores: _AlterationScores) -> tuple[Tensor, list[tuple[int, Finding]]]:
    """Return field features with inversion and rotation corrected, and a finding for each correction.

    Uncorrected, these images would be reported again as outliers or wrong labels.
    """
    records, findings = archive.records, []
    is_inverted = scores.inversion > LEAST_INVERTED
    rotations = scores.rotations * (scores.margin > LEAST_ROTATED)
    for at in np.flatnonzero(is_inverted).tolist():
        findings.append((at, Finding(records[at], "inverted", float(scores.inversion[at]))))
    for at in np.flatnonzero(rotations).tolist():
        note = str(ALTERATIONS[rotations[at]])
        findings.append((at, Finding(records[at], "turned", float(scores.margin[at]), note=note)))
    corrections = (4 * is_inverted + -rotations % 4).tolist()
    return archive.features(archive.recipe.field_size, range(len(records)), corrections), findings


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


def _label_errors(
    records: Sequence[Record], scheme: Scheme, features: Tensor, folds: np.ndarray
) -> Iterator[Finding]:
    classes = Classes.of(
        [labels for r in records if (labels := scheme.label_set(r.labels))], scheme.is_multilabel
    )
    fits, numbers = Fits.of(features, classes, folds), classes.numbers.tolist()
    suspects = fits.contradicted(classes)
    typical = _most_typical_per_class(numbers, fits.given, suspects)
    counts = classes.numbers.bincount().tolist()
    for at in np.flatnonzero(suspects).tolist():
        given, likelier = numbers[at], int(fits.nearest[at])
        beside = [
            (f"typical of {classes.names[number] or 'no label'}", records[typical[number]])
            for number in (given, likelier)
            if typical[number] != at
        ]
        note = f"labelled {classes.names[given] or 'with nothing'}"
        note += ", as no other image is" if counts[given] == 1 else ""
        score = float(fits.best[at] - fits.given[at])
        yield Finding(records[at], "label", score, classes.names[likelier], note, beside)


def _versions(
    archive: Archive, links: Sequence[Link], findings: Sequence[Finding], scores: _AlterationScores | None
) -> Callable[[int], Version]:
    """Return a function that builds a duplicate file's ``Version``, which is too large to keep."""
    copies = {at: archive.records[at] for link in links for at in (link.one, link.other)}
    records = list(copies.values())
    files = dict(
        zip(copies, zip(archive.thumbnails(records), archive.file_sizes(records), strict=True), strict=True)
    )
    mislabelled = {finding.record.id for finding in findings if finding.kind == "label"}

    def version(at: int) -> Version:
        inversion, _, margin = (float(score[at]) for score in scores) if scores else (0.0, 0.0, 1.0)
        thumbnail, sizes = files[at]
        return Version(copies[at], thumbnail, *sizes, inversion, margin, copies[at].id in mislabelled)

    return version


def _grid_of(features: Tensor) -> np.ndarray:
    """Lay a sample of the images out on a grid by t-SNE. Return rows of positions, with -1 in empty cells."""
    chosen = sample(np.arange(len(features)), _MOST_IMAGES)
    columns = math.ceil(math.sqrt(_ASPECT * len(chosen)))
    grid = np.full((math.ceil(len(chosen) / columns), columns), -1)
    layout = TSNE(perplexity=min(30, len(chosen) / 4), init="random", max_iter=500, random_state=0)
    places = rankdata(layout.fit_transform(principal_components(features[chosen]).numpy()), axis=0) / len(
        chosen
    )
    cells = np.indices(grid.shape).reshape(2, -1).T + 0.5
    images, taken = linear_sum_assignment(cdist(places * grid.shape, cells, "sqeuclidean"))
    grid.flat[taken] = chosen[images]
    return grid
