"""``irmanet suggest``: choosing the images to label next, and estimating the accuracy so far.

The images are chosen by uncertainty herding (Bae, Oliveira and Sutherland, 2025): each represents many images
that the model is unsure of. Without labels, the model is equally unsure of all images.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from irmanet.archive.curation.embeddings import folds_of, in_batches, reduced, sample
from irmanet.archive.curation.labels import Classes, Prototypes
from irmanet.irma import LabelSet

_MOST_COMPARED = 4096  # Images that are compared pairwise: this many, or four for each suggestion.
_CANDIDATES = 0.7  # The share of the compared images that the seed draws as candidates.
_SHARPNESS = 2.0
_COSINE_TO_LOGIT = 20.0
_LEAST_DOUBT = 0.05

LEAST_LABELS = 40
_MOST_IMAGES, _FOLDS, _RESAMPLES = 2048, 10, 100


def doubts(cosines: Tensor) -> Tensor:
    """Return each image's margin uncertainty, from 0 to 1, given its cosines with the known classes."""
    first, second = (_COSINE_TO_LOGIT * cosines).softmax(1).topk(2).values.unbind(1)
    return (1 - (first - second)).clamp(min=_LEAST_DOUBT)


def choose(overviews: Tensor, listed: np.ndarray, doubt: Tensor, count: int, seed: int) -> list[int]:
    """Positions of up to ``count`` images that are not ``listed``, the most useful first."""
    free = np.setdiff1d(np.arange(len(overviews)), listed)
    if len(free) <= count:
        return free.tolist()
    embeddings = reduced(overviews)
    others = _unsure_sample(free, doubt, max(_MOST_COMPARED, 4 * count), seed)
    candidates = sample(others, max(count, round(_CANDIDATES * len(others))), seed)
    others = sample(others, _MOST_COMPARED, seed)

    def likeness(rows: Tensor) -> Tensor:
        return (_SHARPNESS * (rows @ embeddings[others].T - 1)).exp()

    covered = torch.zeros(len(others))
    if len(listed):
        covered = in_batches(lambda rows: likeness(rows).amax(0, keepdim=True), embeddings[listed]).amax(0)
    likenesses, weights = likeness(embeddings[candidates]), doubt[others]
    gains = (likenesses - covered).clamp(min=0) @ weights
    chosen: list[int] = []
    while len(chosen) < count:
        # Lazy greedy selection: gains only fall, so a gain that is still highest once updated is the best.
        best = int(gains.argmax())
        gains[best] = (likenesses[best] - covered).clamp(min=0) @ weights
        if gains[best] >= gains.max():
            chosen.append(int(candidates[best]))
            covered, gains[best] = covered.maximum(likenesses[best]), -1
    return chosen


def _unsure_sample(free: np.ndarray, doubt: Tensor, most: int, seed: int) -> np.ndarray:
    """Sample by uncertainty. A uniform sample of a large archive would hold little but common classes."""
    draws = np.random.default_rng(seed).exponential(size=len(free)) / doubt[free].numpy()
    return np.sort(free[draws.argsort()[:most]])


class Outlook(NamedTuple):
    """An accuracy estimate, with a 90% bootstrap interval."""

    accuracy: float
    low: float
    high: float


def outlook(labelled: Tensor, classes: Classes, folds: np.ndarray, cosines: Tensor) -> Outlook | None:
    """Estimate the accuracy on the unlabelled images.

    Returns None if too few images have labels, or too few of them share a class with another.
    The labelled images were chosen for being hard, so their accuracy says little. Instead, a logistic
    regression on their out-of-fold margins predicts whether an answer is right, averaged over the archive.

    Args:
        labelled: The labelled images' field features.
        cosines: The unlabelled images' cosines with the prototypes fitted to all labelled images.
    """
    leads, rights = [], []
    for fold in np.unique(folds % _FOLDS):
        in_fold, others = folds % _FOLDS == fold, np.flatnonzero(folds % _FOLDS != fold)
        if len(classes.numbers[others].unique()) > 1:
            prototypes = Prototypes.of(labelled, classes, others)
            # New classes are sought out, and so are far commoner among the labelled images than in the rest.
            in_fold &= torch.isin(classes.numbers, prototypes.answers).numpy()
            held_out = prototypes.cosines(labelled[in_fold])
            leads.append(_leads(held_out))
            rights.append(prototypes.answers[held_out.argmax(1)] == classes.numbers[in_fold])
    if len(labelled) < LEAST_LABELS or sum(map(len, rights)) < LEAST_LABELS / 2:
        return None
    lead, right = torch.cat(leads).numpy(), torch.cat(rights).numpy()
    rest = _leads(cosines[sample(np.arange(len(cosines)), _MOST_IMAGES)]).numpy() if len(cosines) else lead

    def accuracy(rows: np.ndarray) -> float:
        # Add a half-right image of median margin, so that a few answers, all right, do not promise 100%.
        inputs = np.concatenate([lead[rows], np.median(lead, axis=0, keepdims=True).repeat(2, axis=0)])
        weights = np.append(np.ones(len(rows)), [0.5, 0.5])
        curve = LogisticRegression().fit(inputs, np.append(right[rows], [True, False]), weights)
        return float(curve.predict_proba(rest)[:, 1].mean())

    random = np.random.default_rng(0)
    resampled = [accuracy(random.integers(len(lead), size=len(lead))) for _ in range(_RESAMPLES)]
    return Outlook(accuracy(np.arange(len(lead))), *np.quantile(resampled, [0.05, 0.95]).tolist())


def _leads(cosines: Tensor) -> Tensor:
    first, second = cosines.topk(2).values.unbind(1)
    return 20 * (first - second)[:, None]  # At this scale the regression's penalty is mild.


@dataclass(frozen=True)
class Round:
    """The images to label next.

    Attributes:
        guesses: Each image's nearest class so far; None until there are two classes.
        counts: The number of labelled images of each class.
    """

    positions: Sequence[int]
    guesses: Sequence[str | None]
    counts: Mapping[str, int]
    outlook: Outlook | None

    @property
    def verdict(self) -> str:
        images, classes = sum(self.counts.values()), len(self.counts)
        labels = f"{images} label{'s' * (images != 1)} of {classes} class{'es' * (classes != 1)}"
        if self.outlook is None:
            return (
                f"With {labels}, irmanet cannot tell yet how accurate a model would be. "
                f"Label at least {LEAST_LABELS} images, with several for most classes, to get an estimate."
            )
        accuracy, low, high = self.outlook
        return (
            f"With {labels}, a cautious estimate is that a model annotates {accuracy:.0%} of the other "
            f"images rightly ({low:.0%} to {high:.0%})."
        )


@torch.no_grad()
def suggest(overviews: Tensor, listed: Mapping[int, str | None], count: int, seed: int) -> Round:
    """Choose the next images to label. ``listed`` maps the table's images to their labels, if filled in."""
    labelled = sorted(at for at, label in listed.items() if label)
    labels = [listed[at] or "" for at in labelled]
    classes = Classes.of([LabelSet(frozenset([label])) for label in labels], multilabel=False)
    counts = dict(zip(classes.names, classes.numbers.bincount().tolist(), strict=True))
    taken = np.array(sorted(listed), dtype=np.int64)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if len(counts) < 2:
            chosen = choose(overviews, taken, torch.ones(len(overviews)), count, seed)
            return Round(chosen, [None] * len(chosen), counts, None)
        cosines = Prototypes.of(overviews[labelled], classes, np.arange(len(labelled))).cosines(overviews)
        chosen = choose(overviews, taken, doubts(cosines), count, seed)
        folds = folds_of(([at] for at in range(len(labels))), labels, len(labels))
        rest = cosines[np.setdiff1d(np.arange(len(overviews)), labelled)]
        guesses = [classes.names[int(cosines[at].argmax())] for at in chosen]
        return Round(chosen, guesses, counts, outlook(overviews[labelled], classes, folds, rest))
