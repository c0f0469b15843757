"""Fitting an Annotator's calibration, its limits for flags and its thresholds on held-out images."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from irmanet.models.annotator.annotator import Annotator
from irmanet.models.annotator.thresholds import Thresholds
from irmanet.models.flags import Limits
from irmanet.models.heads import LabelCalibration
from irmanet.models.inference import Traits
from irmanet.models.losses import log_odds
from irmanet.models.retrieval import NO_CLASS

Prior = Literal["training", "uniform"]
_MIRROR_ONLY = 0.5  # The image count assumed for a class that has only mirror images.


class HeldOut(NamedTuple):
    """A model's uncalibrated outputs for records that it was not trained on."""

    positions: Tensor
    probabilities: Tensor
    novelties: Tensor


def calibrate(
    annotator: Annotator,
    held_out: HeldOut,
    targets: np.ndarray,
    train: np.ndarray,
    prior: Prior | None = None,
    prior_power: float = 1.0,
    mirrored: np.ndarray | None = None,
) -> None:
    """Fit the model's calibration, its limits for flags and, for several labels, its thresholds.

    Args:
        targets: Each record's class number, or its row of labels.
        train: The positions of the training records.
        prior: The class prior to adjust the logits to. None keeps the prior that the model learnt.
        prior_power: The exponent of the training class prior in the head's probabilities.
        mirrored: The classes of the mirror images that the model learnt from.
    """
    calibration, probabilities = annotator.calibration.cpu(), held_out.probabilities
    trained, targets = targets[train], targets[held_out.positions.numpy()]
    if isinstance(calibration, LabelCalibration):
        head = Traits.of(annotator.head)
        if not head.sets_thresholds:
            unlearnt = 0.0 if head.calibrated else 1 - prior_power
            bias = unlearnt * log_odds(torch.from_numpy(trained)).numpy()
            calibration.fit(probabilities, targets, bias, head.tied_labels)
            at_least_one = bool((trained[(trained != NO_CLASS).any(1)] == 1).any(1).all())
            annotator.thresholds = Thresholds.of(calibration(probabilities).numpy(), targets, at_least_one)
    else:
        known = targets != NO_CLASS
        if prior is None:
            calibration.fit_temperature(probabilities[known], targets[known])
        else:
            if prior == "uniform" and mirrored is not None:
                # Otherwise a class with only mirror images would be lifted above the class they came from.
                trained = np.concatenate([trained, mirrored])
            counts = np.bincount(trained[trained != NO_CLASS], minlength=len(calibration.bias))
            counts, power = counts.clip(min=_MIRROR_ONLY), float(prior == "training")
            calibration.fit_to_prior(
                probabilities[known], targets[known], counts, counts**power, power - prior_power
            )
    if len(targets):
        calibrated, thresholds = calibration(probabilities).numpy(), annotator.thresholds
        confidences = thresholds.confidences(calibrated) if thresholds else calibrated.max(1)
        annotator.limits = Limits.of(
            confidences, held_out.novelties.numpy(), annotator.answers, annotator.novelty.headroom
        )
