"""Calibrating a trained model on a split's validation images, and scoring it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, mode

import numpy as np
import torch
from torch import Tensor

from irmanet.data.dataset import DataSet
from irmanet.data.splits import Split
from irmanet.evaluation.out_of_fold import OutOfFold
from irmanet.evaluation.scores import Scores, score
from irmanet.irma import Scheme
from irmanet.models.annotator import Annotator
from irmanet.models.annotator.calibration import HeldOut, Prior, calibrate, calibrated_outputs
from irmanet.models.retrieval import Entry, Index
from irmanet.models.retrieval.index import likeliest_labels
from irmanet.models.targets import numbers_of, targets_of


@dataclass(frozen=True)
class SplitScores:
    """A model's scores on the training, validation and test images of its split.

    Attributes:
        index: The retrieval index of the training and validation images.
        metrics: The metrics of all three sets, under names such as ``val/accuracy``.
        folds: Every fold's metrics, if there were several.
        out_of_fold: The scores of all those folds' held-out images together.
    """

    split: Split
    index: Index
    val: Scores | None
    test: Scores | None
    metrics: dict[str, float]
    folds: Sequence[dict[str, float]] = ()
    out_of_fold: OutOfFold | None = None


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
        return self._at(self.split.val)

    def calibrate(self, held_out: HeldOut, prior: Prior | None = None, prior_power: float = 1.0) -> None:
        """Calibrate the model on ``held_out``. The function ``calibrate`` explains the arguments."""
        train, mirrored, scheme = self.split.train, self.mirror_targets, self.annotator.scheme
        calibrate(
            self.annotator,
            held_out,
            self._targets,
            train,
            prior,
            prior_power,
            None if mirrored is None else mirrored[train],
            numbers_of(self.dataset, scheme, self.split.test) if scheme.is_regression else None,
        )

    def scores(self, pooled: HeldOut | None = None) -> SplitScores:
        """Score each set that has images. For a refitted model, ``pooled`` is its folds' validation."""
        split, model = self.split, self.annotator.fingerprint()
        parts = {"train": self._score(self._at(split.train), by_class=False)}
        if pooled:
            parts["val"] = self._score(pooled)
        elif len(split.val):
            parts["val"] = self._score(self.held_out(), self._index(split.train, model))
        index = self._index(np.union1d(split.train, split.val), model)
        if len(split.test):
            parts["test"] = self._score(self._at(split.test), index)
        metrics = {
            f"{key}/{name}": value for key, part in parts.items() for name, value in part.metrics.items()
        }
        if "test" in parts and parts["test"].labelled:
            metrics |= _baseline(self.annotator.scheme, parts["train"], parts["test"])
        if self.annotator.threshold is not None:
            metrics["threshold"] = self.annotator.threshold
        return SplitScores(split, index, parts.get("val"), parts.get("test"), metrics)

    def _score(self, rows: HeldOut, index: Index | None = None, by_class: bool = True) -> Scores:
        outputs = calibrated_outputs(self.annotator, rows, self.embeddings[rows.positions] if index else None)
        records = [self.dataset.records[at] for at in rows.positions.tolist()]
        return score(self.annotator, records, [outputs], index, by_class=by_class)

    def _at(self, positions: np.ndarray) -> HeldOut:
        return HeldOut(*(tensor[positions] for tensor in self._uncalibrated))

    def _index(self, positions: np.ndarray, model: str) -> Index:
        records = ((self.dataset.records[at], self._labels[at]) for at in positions)
        entries = [Entry(r.id, str(r.path), label, r.code, r.content, r.file) for r, label in records]
        classes = torch.from_numpy(self._targets[positions])
        if multilabel := self.annotator.scheme.is_multilabel:
            classes = likeliest_labels(
                classes, self.annotator.calibration.cpu()(self._uncalibrated.probabilities[positions])
            )
        return Index(entries, self.embeddings[positions], classes, self.annotator.ranking, model, multilabel)

    @cached_property
    def _labels(self) -> list[str | None]:
        return self.dataset.labels(self.annotator.scheme)

    @cached_property
    def _targets(self) -> np.ndarray:
        return targets_of(self.dataset, self.annotator.scheme, self.annotator.classes, hidden=self.split.test)

    @cached_property
    def _uncalibrated(self) -> HeldOut:
        """Every record's outputs, held out or not."""
        return HeldOut.of(self.annotator, self.embeddings, np.arange(len(self.embeddings)), self.device)


def _baseline(scheme: Scheme, train: Scores, test: Scores) -> dict[str, float]:
    """Score a model that ignores the image: it gives the commonest training label, or the median number."""
    trained = [truth for truth, _ in train.labelled]
    if scheme.is_regression:
        errors = scheme.places(truth for truth, _ in test.labelled) - np.median(scheme.places(trained))
        return {"test/median_mae": float(abs(errors).mean())}
    commonest = mode(trained)
    return {"test/majority_accuracy": fmean(not i.mistakes(scheme, commonest) for _, i in test.labelled)}
