"""Out-of-fold scores: each image of a cross-validation, predicted by the fold that held it out."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch

from irmanet.data.dataset import DataSet
from irmanet.evaluation.scores import Scorer, Scores
from irmanet.models.annotator import Annotator
from irmanet.models.annotator.calibration import HeldOut, calibrated_outputs


@dataclass(frozen=True)
class OutOfFold:
    """The pooled scores, and the fold of each of their images, from 1."""

    scores: Scores
    folds: Sequence[int]


def out_of_fold(
    model: Annotator,
    classes: Sequence[str],
    dataset: DataSet,
    folds: Sequence[HeldOut],
    calibrate: Callable[[Annotator, HeldOut], None],
) -> OutOfFold:
    """Score all folds' held-out outputs together.

    Each fold is calibrated on the other folds. On its own images, a threshold for 90% sensitivity or a 90%
    interval would reach that figure by construction.

    Args:
        model: Any fold's model, for its scheme and its rules.
        folds: Each fold's outputs, with a probability for each of ``classes``.
    """
    positions = torch.cat([fold.positions for fold in folds]).tolist()
    judge = Annotator(model.prepare, torch.nn.Identity(), model.head, model.scheme, classes, model.ranking)
    judge.decode, judge.novelty = model.decode, model.novelty
    scorer = Scorer(judge, [dataset.records[at] for at in positions])
    shared = {id(part): part for part in (model.prepare, model.head, model.novelty)}
    for fold in folds:
        others = HeldOut(*map(torch.cat, zip(*(one for one in folds if one is not fold), strict=True)))
        calibrate(calibrated := deepcopy(judge, dict(shared)), others)
        scorer.add(calibrated_outputs(calibrated, fold), calibrated)
    numbers = np.repeat(np.arange(1, len(folds) + 1), [len(fold.positions) for fold in folds])
    return OutOfFold(scorer.scores(), numbers.tolist())
