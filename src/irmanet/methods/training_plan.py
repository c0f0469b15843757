"""Running one method on one data set: train each fold, choose the best fold or refit, and test."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev

import numpy as np
import torch

from irmanet.core.tensor_files import Tensors
from irmanet.data.dataset import DataSet
from irmanet.data.records import Record
from irmanet.data.splits import Split
from irmanet.evaluation.answers import OUT_OF_FOLD
from irmanet.evaluation.evaluator import Evaluator, HeldOut, Prior, SplitScores
from irmanet.evaluation.metrics import as_macro_means, require_positive_class
from irmanet.evaluation.out_of_fold import out_of_fold
from irmanet.irma import Scheme
from irmanet.irma.error import Decoding
from irmanet.irma.numbers import rebinning
from irmanet.irma.schemes import positive_class
from irmanet.methods.method import Fitted, Method, TrainingTask
from irmanet.models.annotator import Annotator
from irmanet.models.annotator.calibration import fit_novelty
from irmanet.models.annotator.precision import choose_precision, embed_as_predicted
from irmanet.models.inference import infer
from irmanet.models.inputs.cache import InputCache
from irmanet.models.retrieval import Ranking
from irmanet.models.targets import class_numbers, mirror_labels, targets_of, training_classes
from irmanet.training.curves import LOGGED, logged_metrics
from irmanet.training.settings import Length
from irmanet.training.stages import Stage, StageRunner

_FOLD_VERSION = 2  # Raise it when a fold's held-out outputs change, and a resumed run scores its folds again.
_NO_IMAGES = np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class TrainingPlan:
    """A method, with the data set and the settings that it is run with.

    Attributes:
        refit: Whether the folds serve only to calibrate a final model, trained on all their images.
        unlabelled: Images to adapt to.
    """

    method: Method
    dataset: DataSet
    scheme: Scheme
    ranking: Ranking
    decode: Decoding
    prior: Prior | None
    refit: bool
    length: Length
    seed: int
    read_reduced: bool
    unlabelled: Sequence[Record] = ()

    def classes(self, split: Split) -> list[str]:
        """The classes of a split's training images, and of their mirror images if those are trained on."""
        classes = training_classes(self.scheme, self._labels, self._mirror_labels, split)
        require_positive_class(self.scheme, classes)
        return classes

    def run_folds(
        self, splits: Sequence[Split], cache: InputCache, runner: StageRunner
    ) -> tuple[Fitted, SplitScores]:
        """Train on each split. The result is the model that validates best, or the refitted one."""
        if len(splits) == 1:
            return self.run_fold(splits[0], cache, runner)
        runners = [runner.within(f"fold{number + 1}") for number in range(len(splits))]
        results = [self._fold(split, cache, fold) for split, fold in zip(splits, runners, strict=True)]
        folds = [metrics for metrics, _ in results]
        if len({positive_class(self.scheme, self.classes(split)) for split in splits}) > 1:
            folds = list(map(as_macro_means, folds))  # A fold that lacks a rare third class is binary.
        folds = [metrics | self._logged(fold) for metrics, fold in zip(folds, runners, strict=True)]
        summary = {**_across(folds), "cv/folds": len(folds)}
        everything = Split(np.unique(np.concatenate([s.train for s in splits])), _NO_IMAGES, splits[0].test)
        classes = self.classes(everything)
        held_out = [
            self._widened(split, rows, classes) for split, (_, rows) in zip(splits, results, strict=True)
        ]
        if self.refit:
            pooled = HeldOut(*map(torch.cat, zip(*held_out, strict=True)))
            fitted, scores = self.run_fold(everything, cache, runner, pooled=pooled)
        else:
            best = max(range(len(splits)), key=lambda fold: self._merit(folds[fold]))
            fitted, scores = self.run_fold(splits[best], cache, runners[best])
            summary["cv/chosen_fold"] = best + 1

        def calibrate(annotator: Annotator, rows: HeldOut) -> None:
            mirrors = class_numbers(self._mirror_labels, classes, hidden=everything.test)
            evaluator = Evaluator(annotator, self.dataset, everything, torch.empty(0), runner.device, mirrors)
            evaluator.calibrate(rows, self.prior, fitted.prior_power)

        together = out_of_fold(fitted.annotator, classes, self.dataset, held_out, calibrate)
        summary |= {f"{OUT_OF_FOLD}/{name}": value for name, value in together.scores.metrics.items()}
        return fitted, replace(scores, metrics=scores.metrics | summary, folds=folds, out_of_fold=together)

    def _merit(self, metrics: dict[str, float]) -> float:
        """Return what the best fold is chosen by. Higher is better."""
        if self.scheme.is_regression:
            return -metrics.get("val/mae", np.inf)
        measure = "val/balanced_accuracy" if self.prior == "uniform" else "val/accuracy"
        return metrics.get(
            {"multilabel": "val/sample_f1", "ordinal": "val/kappa"}.get(self.scheme.name, measure), 0.0
        )

    def run_fold(
        self,
        split: Split,
        cache: InputCache,
        runner: StageRunner,
        start: Fitted | None = None,
        pooled: HeldOut | None = None,
    ) -> tuple[Fitted, SplitScores]:
        """Train, calibrate and test on one split."""
        fitted, evaluator = self._fit_method(split, cache, runner, start)
        held_out = pooled or evaluator.held_out()
        evaluator.calibrate(held_out, self.prior, fitted.prior_power)
        scores = _ready_to_test(fitted, evaluator, held_out, cache, runner).scores(pooled)
        return fitted, replace(scores, metrics=scores.metrics | fitted.metrics | self._logged(runner))

    def _logged(self, runner: StageRunner) -> dict[str, float]:
        return logged_metrics(runner.paths.curves, self.method.trained_stages(self.length), runner.prefix)

    def _fit_method(
        self,
        split: Split,
        cache: InputCache,
        runner: StageRunner,
        start: Fitted | None = None,
        tested: bool = True,
    ) -> tuple[Fitted, Evaluator]:
        classes = self.classes(split)
        task = TrainingTask(
            cache=cache,
            scheme=self.scheme,
            classes=classes,
            ranking=self.ranking,
            targets=targets_of(self.dataset, self.scheme, classes, hidden=split.test),
            mirror_targets=class_numbers(self._mirror_labels, classes, hidden=split.test),
            mirrorable=np.setdiff1d(np.flatnonzero(list(map(bool, self._mirror_labels))), split.test),
            train=split.train,
            val=split.val,
            uniform=self.prior == "uniform",
            length=self.length,
            seed=self.seed,
            start=start,
            scored=np.union1d(split.val, split.test) if tested else split.val,
            patients=[record.patient or str(record.content) for record in self.dataset.records],
            unlabelled=self.unlabelled,
        )
        fitted = self.method.fit(task, runner)
        annotator, embeddings = fitted.annotator, fitted.embeddings
        if embeddings is None:
            rows, known = cache.rows(annotator.prepare), np.union1d(split.train, split.val)
            embeddings = infer(annotator.embed, rows, runner.device, "embedding", known)
        if fitted.novelty:
            annotator.novelty = fitted.novelty
        else:
            fit_novelty(annotator, embeddings, split.train, task.targets)
        annotator.decode, annotator.readings = self.decode, (self.read_reduced,)
        evaluator = Evaluator(annotator, self.dataset, split, embeddings, runner.device, task.mirror_targets)
        return fitted, evaluator

    def _fold(self, split: Split, cache: InputCache, runner: StageRunner) -> tuple[dict[str, float], HeldOut]:
        """Return a fold's metrics and held-out outputs. They are a stage, so a resumed run skips the fold."""

        def work() -> Tensors:
            fitted, evaluator = self._fit_method(split, cache, runner, tested=not self.refit)
            held_out = evaluator.held_out()
            evaluator.calibrate(held_out, self.prior, fitted.prior_power)
            if self.refit:  # Only the last model is scored on the test images.
                evaluator = replace(evaluator, split=replace(split, test=_NO_IMAGES))
            else:
                evaluator = _ready_to_test(fitted, evaluator, held_out, cache, runner)
                runner.keep(fitted.annotator)
            metrics = evaluator.scores().metrics.items()
            return {name: torch.from_numpy(np.array(value)) for name, value in metrics} | held_out._asdict()

        shaped_by = [split.val.tolist(), self.length, self.seed, _FOLD_VERSION]
        if positive := positive_class(self.scheme, self.classes(split)):
            shaped_by.append(positive)  # A fold whose stored metrics are macro means is scored again.
        if self.unlabelled:
            shaped_by.append([record.content for record in self.unlabelled])
        stored = runner.compute(Stage("metrics", shaped_by), work)
        if self.method.main_stages:
            gc.collect()  # Lightning's reference cycles still hold the fold's networks.
        held_out = HeldOut(*map(stored.pop, HeldOut._fields))
        return {name: value.item() for name, value in sorted(stored.items())}, held_out

    def _widened(self, split: Split, fold: HeldOut, classes: list[str]) -> HeldOut:
        """Give a fold's outputs a probability for each of ``classes``: 0 if it was not trained on one."""
        if self.scheme.is_regression:  # With split.train_fraction, each fold has other bins.
            shares = rebinning(self.scheme.places(self.classes(split)), self.scheme.places(classes))
            return fold._replace(probabilities=fold.probabilities @ torch.from_numpy(shares).float())
        probabilities = torch.zeros(len(fold.positions), len(classes))
        known = class_numbers(self.classes(split), classes, hidden=_NO_IMAGES)
        probabilities[:, known.tolist()] = fold.probabilities
        return fold._replace(probabilities=probabilities)

    @cached_property
    def _labels(self) -> list[str | None]:
        return self.dataset.labels(self.scheme)

    @cached_property
    def _mirror_labels(self) -> list[str | None]:
        return mirror_labels(self.dataset, self.scheme, self.method.mirrors(self.length))


def _ready_to_test(
    fitted: Fitted, evaluator: Evaluator, held_out: HeldOut, cache: InputCache, runner: StageRunner
) -> Evaluator:
    """Choose the calibrated model's precision, and embed the test images in it, as ``predict`` will."""
    annotator, test, embeddings = fitted.annotator, evaluator.split.test, evaluator.embeddings
    annotator.allow_bfloat16 = False
    if runner.settings.precision != "32-true":
        choose_precision(annotator, held_out, cache, runner.device)
    if len(test) and annotator.allow_bfloat16:
        embeddings[test] = embed_as_predicted(annotator, cache, test, runner.device)
    elif len(test) and fitted.embeddings is None:
        rows = cache.rows(annotator.prepare)
        embeddings[test] = infer(annotator.embed, rows, runner.device, "embedding", test)[test]
    return replace(evaluator, embeddings=embeddings)  # A new Evaluator, which has cached no outputs.


def _across(folds: Sequence[dict[str, float]]) -> dict[str, float]:
    """The mean and standard deviation of each metric that all folds have."""
    summary: dict[str, float] = {}
    for name in folds[0]:
        if all(name in fold for fold in folds) and (
            name.startswith(LOGGED) or not name.endswith(("images", "groups"))
        ):
            values = [fold[name] for fold in folds]
            summary |= {f"cv_mean/{name}": fmean(values), f"cv_std/{name}": stdev(values)}
    return summary
