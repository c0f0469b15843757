"""Images that are like no others in the archive, such as photographs."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from irmanet.curation.embeddings import in_batches
from irmanet.models.novelty import Novelty

# Outliers of one kind would vouch for each other, so only this share nearest the middle says what is normal.
_CENTRAL = 0.9
LEAST_OUTLYING = 1.5


def outlyingness(finals: Tensor, folds: np.ndarray) -> Tensor:
    """Each image's novelty out of fold, as a multiple of what nine in ten stay below."""
    directions = in_batches(F.normalize, finals)
    closeness = directions @ directions.mean(0)
    central = (closeness >= closeness.quantile(1 - _CENTRAL)).numpy()
    novelties = torch.zeros(len(folds))
    for fold in np.unique(folds):
        if len(others := np.flatnonzero(central & (folds != fold))):
            novelty = Novelty.of(directions, torch.from_numpy(others))
            novelties[folds == fold] = in_batches(novelty, directions[folds == fold])
    return novelties / novelties.quantile(_CENTRAL).clamp(min=1e-6)
