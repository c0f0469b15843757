"""Fitting an Annotator's calibration, its limits for flags and its thresholds on held-out images."""

from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from irmanet.models.annotator.annotator import Annotator
from irmanet.models.annotator.prediction_interval import PredictionInterval
from irmanet.models.annotator.thresholds import Thresholds, operating_point
from irmanet.models.flags import Limits
from irmanet.models.heads import LabelCalibration
from irmanet.models.inference import Outputs, Traits, infer
from irmanet.models.losses import log_odds
from irmanet.models.novelty import Neighbours
from irmanet.models.retrieval import NO_CLASS

Prior = Literal["training", "uniform"]
_MIRROR_ONLY = 0.5  # The image count assumed for a class that has only mirror images.


class HeldOut(NamedTuple):
    """A model's uncalibrated outputs for records that it was not trained on."""

    positions: Tensor
    probabilities: Tensor
    novelties: Tensor
    agreements: Tensor

    @classmethod
    def of(
        cls, annotator: Annotator, embeddings: Tensor, positions: np.ndarray, device: torch.device
    ) -> Self:
        """Compute the outputs from the embeddings of the records at ``positions``."""
        rows = infer(_Uncalibrated(annotator), embeddings.numpy(), device, "classifying")
        rows = rows.view(len(positions), 2 + len(annotator.classes))
        return cls(torch.from_numpy(positions), *(rows[:, at].contiguous() for at in (slice(2, None), 0, 1)))


class _Uncalibrated(nn.Module):
    """From embeddings to rows of the novelty, the agreement and the head's probabilities."""

    def __init__(self, annotator: Annotator) -> None:
        super().__init__()
        self.head, self.novelty = annotator.head, annotator.novelty

    def forward(self, embeddings: Tensor) -> Tensor:
        probabilities = self.head(embeddings)
        agreements = self.novelty.agreement(embeddings, probabilities)
        return torch.column_stack([self.novelty(embeddings), agreements, probabilities])


def calibrated_outputs(annotator: Annotator, rows: HeldOut, embeddings: Tensor | None = None) -> Outputs:
    """Return what the model gives for these rows, without embeddings unless they are passed."""
    embeddings = torch.empty(len(rows.positions), 0) if embeddings is None else embeddings
    probabilities = annotator.calibration.cpu()(rows.probabilities)
    return Outputs(embeddings, probabilities, rows.novelties, agreements=rows.agreements)


def fit_novelty(annotator: Annotator, embeddings: Tensor, train: np.ndarray, targets: np.ndarray) -> None:
    """Fit the model's ``novelty`` to the rows at ``train``, compared as a search compares them."""
    last = embeddings.shape[1] if annotator.ranking.distance == "cosine" else None
    annotator.novelty = Neighbours.fitted(
        embeddings, train, targets, annotator.scheme, annotator.classes, last
    )


def calibrate(
    annotator: Annotator,
    held_out: HeldOut,
    targets: np.ndarray,
    train: np.ndarray,
    prior: Prior | None = None,
    prior_power: float = 1.0,
    mirrored: np.ndarray | None = None,
    numbers: np.ndarray | None = None,
) -> None:
    """Fit the model's calibration, its limits for flags, and any thresholds or prediction interval.

    Args:
        targets: Each record's class number, or its row of labels.
        train: The positions of the training records.
        prior: The class prior to adjust the logits to. None keeps the prior that the model learnt.
        prior_power: The exponent of the training class prior in the head's probabilities.
        mirrored: The classes of the mirror images that the model learnt from.
        numbers: For a regression, each record's number.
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
    elif numbers is not None:
        centres, known = annotator.scheme.places(annotator.classes), targets != NO_CLASS
        rows, truths = probabilities[known], numbers[held_out.positions.numpy()][known]
        calibration.fit_to_numbers(rows, centres, truths)
        interval = PredictionInterval.uncalibrated(centres)
        annotator.interval = interval.calibrated(calibration(rows).numpy(), centres, truths)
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
    _choose_operating_points(annotator, calibration(probabilities).numpy(), targets)
    if len(targets):
        calibrated, thresholds = calibration(probabilities).numpy(), annotator.thresholds
        confidences = thresholds.confidences(calibrated) if thresholds else calibrated.max(1)
        novelty = annotator.novelty
        agreements = held_out.agreements.numpy() if novelty.has_neighbours else None
        annotator.limits = Limits.of(
            confidences, held_out.novelties.numpy(), annotator.answers, novelty.headroom, agreements
        )


def _choose_operating_points(annotator: Annotator, probabilities: np.ndarray, targets: np.ndarray) -> None:
    if (rule := annotator.scheme.threshold) is None or Traits.of(annotator.head).sets_thresholds:
        return
    if annotator.thresholds:
        annotator.thresholds = annotator.thresholds.at_operating_points(rule, probabilities, targets)
    elif annotator.positive is not None:
        finding, known = annotator.classes.index(annotator.positive), targets != NO_CLASS
        annotator.threshold = operating_point(rule, probabilities[known, finding], targets[known] == finding)
