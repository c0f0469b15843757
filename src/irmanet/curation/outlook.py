"""How accurate a model of the labels so far is likely to be on the rest of the archive."""

from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from irmanet.curation.embeddings import sample
from irmanet.curation.labels import Classes, Prototypes

LEAST_LABELS = 40
_MOST_IMAGES, _FOLDS, _RESAMPLES = 2048, 10, 100


class Outlook(NamedTuple):
    """A share of right answers, with a 90% bootstrap interval."""

    accuracy: float
    low: float
    high: float


def outlook(labelled: Tensor, classes: Classes, folds: np.ndarray, cosines: Tensor) -> Outlook | None:
    """None if too few images have labels, or too few of them share a class with another.

    The labelled images were chosen for being hard, so their own accuracy says little. Held out, they show
    how often an answer of a given lead is right. That is then averaged over the leads in the archive.

    Args:
        labelled: Their overviews.
        cosines: Of the other images, with the prototypes of all labelled ones.
    """
    leads, rights = [], []
    for fold in np.unique(folds % _FOLDS):
        own, others = folds % _FOLDS == fold, np.flatnonzero(folds % _FOLDS != fold)
        if len(classes.numbers[others].unique()) > 1:
            prototypes = Prototypes.of(labelled, classes, others)
            # New classes are sought out, and so are far commoner among the labelled images than in the rest.
            own &= torch.isin(classes.numbers, prototypes.answers).numpy()
            held_out = prototypes.cosines(labelled[own])
            leads.append(_leads(held_out))
            rights.append(prototypes.answers[held_out.argmax(1)] == classes.numbers[own])
    if len(labelled) < LEAST_LABELS or sum(map(len, rights)) < LEAST_LABELS / 2:
        return None
    lead, right = torch.cat(leads).numpy(), torch.cat(rights).numpy()
    rest = _leads(cosines[sample(np.arange(len(cosines)), _MOST_IMAGES)]).numpy() if len(cosines) else lead

    def accuracy(rows: np.ndarray) -> float:
        # One typical image that is half right keeps a few that all agree from promising everything.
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
