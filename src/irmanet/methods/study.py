"""One method on one data set: train each fold, choose on validation, and test."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, mode, stdev

import numpy as np
import torch
from torch import Tensor

from irmanet.data.cache import InputCache
from irmanet.data.dataset import DataSet
from irmanet.data.splits import Split
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.methods.assessment import Assessment, assess
from irmanet.methods.method import Fitted, Length, Method, Task
from irmanet.methods.stages import Runner, Stage
from irmanet.models.inference import infer
from irmanet.retrieval import NO_CLASS, Entry, Index, Ranking


@dataclass(frozen=True)
class Outcome:
    """The chosen model and its figures.

    Attributes:
        fold: The position of its split.
        index: Its training and validation images.
        folds: Every fold's metrics, if there were several.
    """

    fitted: Fitted
    fold: int
    index: Index
    test: Assessment
    metrics: dict[str, float]
    folds: Sequence[dict[str, float]] = ()


@dataclass(frozen=True)
class Study:
    """A method with all that it is run on."""

    method: Method
    dataset: DataSet
    scheme: Scheme
    ranking: Ranking
    length: Length
    seed: int

    def classes(self, split: Split) -> list[str]:
        """The classes that a split's training images have."""
        labels = self.dataset.labels(self.scheme)
        classes = sorted({label for at in split.train if (label := labels[at]) is not None})
        if len(classes) < 2:
            raise IrmanetError(
                f"scheme={self.scheme.name} gives the training images {len(classes)} class, and needs two."
            )
        return classes

    def run(self, splits: Sequence[Split], cache: InputCache, runner: Runner) -> Outcome:
        """Train on each split. The model with the best validation accuracy is the result."""
        if len(splits) == 1:
            return self.run_fold(splits, 0, cache, runner)
        runners = [runner.within(f"fold{number + 1}") for number in range(len(splits))]
        folds = [self._fold_metrics(splits, fold, cache, runners[fold]) for fold in range(len(splits))]
        best = max(range(len(splits)), key=lambda fold: folds[fold].get("val/accuracy", 0.0))
        chosen = self.run_fold(splits, best, cache, runners[best])
        metrics = {**chosen.metrics, **_across(folds), "cv/folds": len(folds), "cv/chosen_fold": best + 1}
        return Outcome(chosen.fitted, best, chosen.index, chosen.test, metrics, folds)

    def run_fold(
        self,
        splits: Sequence[Split],
        fold: int,
        cache: InputCache,
        runner: Runner,
        start: Fitted | None = None,
    ) -> Outcome:
        """Train, validate and test on one of the splits."""
        split, records = splits[fold], self.dataset.records
        classes = self.classes(split)
        labels = self.dataset.labels(self.scheme)
        numbers = {label: number for number, label in enumerate(classes)}
        targets = np.array([numbers.get(label or "", NO_CLASS) for label in labels])
        targets[split.test] = NO_CLASS
        task = Task(
            cache,
            self.scheme,
            classes,
            self.ranking,
            targets,
            split.train,
            split.val,
            self.length,
            self.seed,
            start,
        )
        fitted = self.method.fit(task, runner)
        vectors, probabilities = _outputs(fitted, cache, runner.device)
        model = fitted.annotator.fingerprint()

        def index_of(positions: np.ndarray) -> Index:
            entries = [
                Entry(
                    records[at].id, str(records[at].path), labels[at], records[at].code, records[at].content
                )
                for at in positions
            ]
            return Index(
                entries, vectors[positions], torch.from_numpy(targets[positions]), self.ranking, model
            )

        def scored(positions: np.ndarray, index: Index | None) -> Assessment:
            chosen = [records[at] for at in positions]
            return assess(fitted.annotator, chosen, vectors[positions], probabilities[positions], index)

        parts = {"train": scored(split.train, None)}
        if len(split.val):
            parts["val"] = scored(split.val, index_of(split.train))
        index = index_of(np.union1d(split.train, split.val))
        parts["test"] = scored(split.test, index)
        metrics = {
            f"{side}/{name}": value for side, part in parts.items() for name, value in part.metrics.items()
        }
        if parts["test"].scored:
            commonest = mode(truth for truth, _ in parts["train"].scored)
            metrics["test/majority_accuracy"] = fmean(truth == commonest for truth, _ in parts["test"].scored)
        return Outcome(fitted, fold, index, parts["test"], metrics)

    def _fold_metrics(
        self, splits: Sequence[Split], fold: int, cache: InputCache, runner: Runner
    ) -> dict[str, float]:
        def work() -> dict[str, Tensor]:
            metrics = self.run_fold(splits, fold, cache, runner).metrics
            return {name: torch.from_numpy(np.array(value)) for name, value in metrics.items()}

        stage = Stage("metrics", [splits[fold].val.tolist(), self.length, self.seed])
        return {name: value.item() for name, value in sorted(runner.compute(stage, work).items())}


def _outputs(fitted: Fitted, cache: InputCache, device: torch.device) -> tuple[Tensor, Tensor]:
    annotator, vectors = fitted.annotator, fitted.vectors
    if vectors is None:
        vectors = infer(annotator.embed, cache.rows(annotator.prepare), device, "testing")
    return vectors, infer(annotator.head, vectors.numpy(), device, "classifying")


def _across(folds: Sequence[dict[str, float]]) -> dict[str, float]:
    """The mean and standard deviation of each metric that all folds have."""
    summary: dict[str, float] = {}
    for name in folds[0]:
        if all(name in fold for fold in folds) and not name.endswith("images"):
            values = [fold[name] for fold in folds]
            summary |= {f"cv_mean/{name}": fmean(values), f"cv_std/{name}": stdev(values)}
    return summary
