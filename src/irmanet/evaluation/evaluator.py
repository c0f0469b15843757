"""Calibrating a trained model on a split's validation images, and scoring it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, mode
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from irmanet.data.dataset import DataSet
from irmanet.data.splits import Split
from irmanet.evaluation.scores import Scores, score
from irmanet.models.annotator import Annotator, Outputs
from irmanet.models.annotator.thresholds import Thresholds
from irmanet.models.flags import Limits
from irmanet.models.heads import LabelCalibration
from irmanet.models.inference import Traits, infer
from irmanet.models.losses import log_odds
from irmanet.models.retrieval import NO_CLASS, Entry, Index
from irmanet.models.retrieval.index import likeliest_labels
from irmanet.models.targets import targets_of

Prior = Literal["training", "uniform"]
_MIRROR_ONLY = 0.5  # The image count assumed for a class that has only mirror images.


class HeldOut(NamedTuple):
    """A model's uncalibrated outputs for records that it was not trained on."""

    positions: Tensor
    probabilities: Tensor
    novelties: Tensor


@dataclass(frozen=True)
class SplitScores:
    """A model's scores on the training, validation and test images of its split.

    Attributes:
        index: The retrieval index of the training and validation images.
        metrics: The metrics of all three sets, under names such as ``val/accuracy``.
        folds: Every fold's metrics, if there were several.
    """

    split: Split
    index: Index
    val: Scores | None
    test: Scores | None
    metrics: dict[str, float]
    folds: Sequence[dict[str, float]] = ()


@dataclass(frozen=True)
class Evaluator:
    """A model with every record's embedding, and the classes of the mirror images that it learnt from."""

    annotator: Annotator
    dataset: DataSet
    split: Split
    embeddings: Tensor
    device: torch.device
    mirror_targets: np.ndarray | None = None

    def held_out(self) -> HeldOut:
        val = torch.from_numpy(self.split.val)
        return HeldOut(val, self._uncalibrated[val], self._novelties[val])

    def calibrate(self, held_out: HeldOut, prior: Prior | None = None, prior_power: float = 1.0) -> None:
        """Fit the model's calibration, its limits for flags and, for several labels, its thresholds.

        Args:
            prior: The class prior to adjust the logits to. None keeps the prior that the model learnt.
            prior_power: The exponent of the training class prior in the head's probabilities.
        """
        calibration = self.annotator.calibration.cpu()
        targets = self._targets[held_out.positions.numpy()]
        if isinstance(calibration, LabelCalibration):
            self._calibrate_labels(calibration, held_out, targets, prior_power)
            return
        known = targets != NO_CLASS
        if prior is None:
            calibration.fit_temperature(held_out.probabilities[known], targets[known])
        else:
            trained = self._targets[self.split.train]
            if prior == "uniform" and self.mirror_targets is not None:
                # Otherwise a class with only mirror images would be lifted above the class they came from.
                trained = np.concatenate([trained, self.mirror_targets[self.split.train]])
            counts = np.bincount(trained[trained != NO_CLASS], minlength=len(calibration.bias))
            counts, power = counts.clip(min=_MIRROR_ONLY), float(prior == "training")
            calibration.fit_to_prior(
                held_out.probabilities[known], targets[known], counts, counts**power, power - prior_power
            )
        if len(targets):
            top = calibration(held_out.probabilities).amax(1)
            self._set_limits(top.numpy(), held_out)

    def _calibrate_labels(
        self, calibration: LabelCalibration, held_out: HeldOut, targets: np.ndarray, prior_power: float
    ) -> None:
        annotator, trained = self.annotator, self._targets[self.split.train]
        head = Traits.of(annotator.head)
        if head.sets_thresholds:
            probabilities = calibration(held_out.probabilities).numpy()
        else:
            unlearnt = 0.0 if head.calibrated else 1 - prior_power
            bias = unlearnt * log_odds(torch.from_numpy(trained)).numpy()
            calibration.fit(held_out.probabilities, targets, bias, head.tied_labels)
            probabilities = calibration(held_out.probabilities).numpy()
            at_least_one = bool((trained[(trained != NO_CLASS).any(1)] == 1).any(1).all())
            annotator.thresholds = Thresholds.of(probabilities, targets, at_least_one)
        if annotator.thresholds and len(targets):
            self._set_limits(annotator.thresholds.confidences(probabilities), held_out)

    def _set_limits(self, confidences: np.ndarray, held_out: HeldOut) -> None:
        model = self.annotator
        model.limits = Limits.of(
            confidences, held_out.novelties.numpy(), model.answers, model.novelty.headroom
        )

    def scores(self, pooled: HeldOut | None = None) -> SplitScores:
        """Score each set that has images. For a refitted model, ``pooled`` is its folds' validation."""
        split, model = self.split, self.annotator.fingerprint()
        parts = {"train": self._score(split.train, by_class=False)}
        if pooled:
            parts["val"] = self._score_held_out(pooled)
        elif len(split.val):
            parts["val"] = self._score(split.val, self._index(split.train, model))
        index = self._index(np.union1d(split.train, split.val), model)
        if len(split.test):
            parts["test"] = self._score(split.test, index)
        metrics = {
            f"{key}/{name}": value for key, part in parts.items() for name, value in part.metrics.items()
        }
        if "test" in parts and parts["test"].labelled:
            commonest = mode(truth for truth, _ in parts["train"].labelled)
            metrics["test/majority_accuracy"] = fmean(
                not image.mistakes(self.annotator.scheme, commonest) for _, image in parts["test"].labelled
            )
        return SplitScores(split, index, parts.get("val"), parts.get("test"), metrics)

    def _score(self, positions: np.ndarray, index: Index | None = None, by_class: bool = True) -> Scores:
        embeddings = self.embeddings[positions] if index else torch.empty(len(positions), 0)
        probabilities = self.annotator.calibration.cpu()(self._uncalibrated[positions])
        outputs = Outputs(embeddings, probabilities, self._novelties[positions])
        records = [self.dataset.records[at] for at in positions]
        return score(self.annotator, records, [outputs], index, by_class=by_class)

    def _score_held_out(self, held_out: HeldOut) -> Scores:
        positions, probabilities, novelties = held_out
        calibrated = self.annotator.calibration.cpu()(probabilities)
        outputs = Outputs(torch.empty(len(positions), 0), calibrated, novelties)
        return score(self.annotator, [self.dataset.records[at] for at in positions], [outputs], None)

    def _index(self, positions: np.ndarray, model: str) -> Index:
        records = ((self.dataset.records[at], self._labels[at]) for at in positions)
        entries = [Entry(r.id, str(r.path), label, r.code, r.content, r.file) for r, label in records]
        classes = torch.from_numpy(self._targets[positions])
        if multilabel := self.annotator.scheme.is_multilabel:
            classes = likeliest_labels(
                classes, self.annotator.calibration.cpu()(self._uncalibrated[positions])
            )
        return Index(entries, self.embeddings[positions], classes, self.annotator.ranking, model, multilabel)

    @cached_property
    def _labels(self) -> list[str | None]:
        return self.dataset.labels(self.annotator.scheme)

    @cached_property
    def _targets(self) -> np.ndarray:
        return targets_of(self.dataset, self.annotator.scheme, self.annotator.classes, hidden=self.split.test)

    @cached_property
    def _uncalibrated(self) -> Tensor:
        return infer(self.annotator.head, self.embeddings.numpy(), self.device, "classifying")

    @cached_property
    def _novelties(self) -> Tensor:
        return infer(self.annotator.novelty, self.embeddings.numpy(), self.device, "measuring novelty")
