"""Each class's figures and their means, with each patient left out in turn, in about the time of a sort."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import rankdata

from irmanet.evaluation.one_vs_rest import Answers, OneClass
from irmanet.evaluation.statistics import ImageMean, Jackknife, Statistic, renumbered

_ByPatient = Callable[[np.ndarray], np.ndarray]


def statistics_of(
    answers: Answers,
    groups: np.ndarray | None,
    for_each_class: Callable[[OneClass, dict[str, Jackknife]], None] | None = None,
    positive: str | None = None,
) -> dict[str, Statistic]:
    """Accuracy, sample F1 and the means over classes, under their names in ``metrics.json``.

    Args:
        groups: A number for each image, equal for those of one patient.
        for_each_class: Is given each class's own figures, which are not kept.
        positive: The finding, whose figures then take the place of the means.
    """
    labelled = np.flatnonzero([truth is not None for truth in answers.truths])
    if not len(labelled):
        return {}
    answers, groups = answers.among(labelled), renumbered(None if groups is None else groups[labelled])
    patients = np.arange(len(labelled)) if groups is None else groups
    means: dict[str, _MacroMean] = defaultdict(_MacroMean)
    for one in answers.each_class():
        figures = class_statistics(one, patients)
        if for_each_class:
            for_each_class(one, figures)
        if one.has_both:
            # Without the one patient who has it, or who lacks it, a class drops out of every mean.
            kinds = (patients[one.positions[kind]] for kind in (one.true, ~one.true))
            indispensable = [own[0] for own in kinds if not np.ptp(own)]
            for name, figure in figures.items():
                means[name].add(figure, indispensable)
    if positive is None:
        figures = {name: mean.result() for name, mean in means.items()}
    else:
        figures = class_statistics(answers.of_class(positive), patients)
    sample_f1 = answers.sample_f1()
    return {
        "accuracy": ImageMean((sample_f1 == 1).astype(float), groups, is_share=True),
        "sample_f1": ImageMean(sample_f1, groups, is_share=False),
        **figures,
    }


def class_statistics(one: OneClass, patients: np.ndarray) -> dict[str, Jackknife]:
    """Those figures that the class has. ``patients`` numbers all images, also where it is unknown."""
    own, count = patients[one.positions], patients.max() + 1

    def by_patient(values: np.ndarray) -> np.ndarray:
        return np.bincount(own, values, count)

    positives, negatives, found = map(by_patient, (one.true, ~one.true, one.true & one.predicted))
    figures = {}
    if one.has_both and one.probabilities is not None:
        figures["auroc"] = _auroc(one.true, one.probabilities, by_patient)
        figures["average_precision"] = _average_precision(one.true, one.probabilities, by_patient)
    if one.true.any():
        figures["f1"] = Jackknife.of_ratio(2 * found, positives + by_patient(one.predicted))
        figures["sensitivity"] = Jackknife.of_ratio(found, positives, is_share=True)
    if not one.true.all():
        rejected = by_patient(~one.true & ~one.predicted)
        figures["specificity"] = Jackknife.of_ratio(rejected, negatives, is_share=True)
    return figures


def _auroc(true: np.ndarray, probabilities: np.ndarray, by_patient: _ByPatient) -> Jackknife:
    """AUROC is the mean share of negatives below a positive, and also of positives above a negative."""
    below = rankdata(probabilities).astype(float)  # Less the rank among its own kind, it counts the others.
    for kind in (true, ~true):
        below[kind] -= rankdata(probabilities[kind])
    first = Jackknife.of_ratio(by_patient(true * below / (~true).sum()), by_patient(true))
    second = Jackknife.of_ratio(by_patient(~true * (1 - below / true.sum())), by_patient(~true))
    without = first.without + second.without - first.value
    return Jackknife(first.value, without, min(first.patients, second.patients), is_area=True)


def _average_precision(true: np.ndarray, probabilities: np.ndarray, by_patient: _ByPatient) -> Jackknife:
    """A positive adds its own precision, and every image moves that of the positives at or below it."""
    _, level = np.unique(-probabilities, return_inverse=True)
    hits, ranked = np.bincount(level, true), np.bincount(level).cumsum()
    precision = hits.cumsum() / ranked
    # A positive's effect on its own precision is no loss once it is gone.
    others = np.maximum(ranked - 1, 1)
    gains, losses = ((hits * own / others)[::-1].cumsum()[::-1] for own in (1 - precision, precision))
    moves = np.where(true, (gains - (1 - precision) / others)[level], -losses[level])
    sums, positives = by_patient(true * precision[level]), by_patient(true)
    own = Jackknife.of_ratio(sums, positives)
    without = own.without - by_patient(moves) / (true.sum() - positives).clip(min=1)
    return replace(own, without=without, is_area=True)


@dataclass
class _MacroMean:
    classes: int = 0
    total: float = 0.0
    totals_without: np.ndarray | float = 0.0
    classes_without: np.ndarray | int = 0
    inverse_patients: float = 0.0
    inverse_most: float = 0.0
    is_area: bool = False

    def add(self, figure: Jackknife, indispensable: list[int]) -> None:
        counts = np.isfinite(figure.without)
        counts[indispensable] = False
        self.is_area = figure.is_area
        self.classes += 1
        self.total += figure.value
        self.totals_without += np.where(counts, figure.without, 0)
        self.classes_without += counts.astype(int)
        self.inverse_patients += 1 / figure.patients
        self.inverse_most += 1 / figure.most

    def result(self) -> Jackknife:
        """Kish's effective sample sizes: a mean of classes is as uncertain as its smallest ones make it."""
        with np.errstate(divide="ignore", invalid="ignore"):
            without = np.divide(self.totals_without, self.classes_without)
            patients, most = np.divide(self.classes**2, [self.inverse_patients, self.inverse_most])
        return Jackknife(self.total / self.classes, without, min(patients, len(without)), most, self.is_area)
