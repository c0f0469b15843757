"""Negatives and turned images: those that lie otherwise than most similar images of the archive do."""

import warnings

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from irmanet.curation.archive import SMALL, Archive
from irmanet.curation.embeddings import in_batches, reduced
from irmanet.models.discriminant.metric import Metric
from irmanet.models.discriminant.upright import ALTERATIONS, Upright

_MOST_ALTERED = 384  # Images to learn from. Each costs seven more overviews.
_IMAGES_A_CLUSTER = 12
_FOLDS = 5
_RANK, _SHRINKAGE = 512, 1.0
LEAST_INVERTED = 0.1  # The mean negative has 1, and the mean positive -1.
LEAST_TURNED = 1.3  # How many times better the turn must fit than none.


def alterations(archive: Archive, folds: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """Out of fold: how far each image is a negative, its likeliest left turns, and their lead."""
    # By content, so that most of the choice stays when the archive grows, and with it the cached overviews.
    chosen = np.sort(np.argsort([str(record.content) for record in archive.records])[:_MOST_ALTERED])
    examples = archive.altered(SMALL, chosen.tolist(), len(ALTERATIONS)).float()
    # The mean over all alterations is the same however an image lies, so altered ones join their kind.
    kinds = KMeans(max(1, len(chosen) // _IMAGES_A_CLUSTER), n_init=3, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Of too many copies.
        clusters = torch.from_numpy(kinds.fit_predict(reduced(examples.mean(1)).numpy())).long()
    cosines, inverted = torch.ones(len(folds), len(ALTERATIONS)), -torch.ones(len(folds))
    for fold in np.unique(folds % _FOLDS):
        own, others = np.flatnonzero(folds % _FOLDS == fold), np.flatnonzero(folds[chosen] % _FOLDS != fold)
        if len(others):
            overviews = archive.overviews(SMALL, own.tolist())
            cosines[own] = in_batches(Upright.fitted(examples[others], clusters[others]).cosines, overviews)
            inverted[own] = _as_negatives(examples[others], overviews)
    positive, negative = cosines.chunk(2, dim=1)
    by_turn = torch.where(inverted[:, None] > LEAST_INVERTED, negative, positive)
    best, turns = by_turn.max(1)
    return inverted, turns, best / by_turn[:, 0]


def _as_negatives(examples: Tensor, overviews: Tensor) -> Tensor:
    """By one linear discriminant for all body parts, which also holds for those that are rare."""
    is_negative = (torch.arange(len(ALTERATIONS)) // 4).repeat(len(examples))
    metric, (_, mean) = Metric.of(examples.flatten(0, 1), is_negative, _RANK, _SHRINKAGE)
    direction = mean / mean.square().sum().clamp(min=1e-12)
    return in_batches(lambda rows: metric.whiten(metric.scale(rows)) @ direction, overviews)
