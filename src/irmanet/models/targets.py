"""From a data set's labels to a model's classes, and to each record's target."""

from collections.abc import Sequence

import numpy as np

from irmanet.core.terminal import log
from irmanet.data.dataset import DataSet
from irmanet.data.splits import Split
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import CODE_COLUMN, Scheme
from irmanet.irma.code import mirrored
from irmanet.irma.numbers import as_label, bin_centres, nearest
from irmanet.irma.schemes import LABEL_SEPARATOR
from irmanet.models.retrieval import NO_CLASS

Labels = Sequence[str | None]


def mirror_labels(dataset: DataSet, scheme: Scheme, mirrors: bool) -> list[str | None]:
    """Return the label of each record's mirror image. Only an IRMA code has one, and only if ``mirrors``."""
    if not (mirrors and scheme.axes):
        return [None] * len(dataset.records)
    twins = {code: code and mirrored(code) for code in {record.code for record in dataset.records}}
    return [scheme.label({CODE_COLUMN: twins[r.code] or ""}) or None for r in dataset.records]


def training_classes(scheme: Scheme, labels: Labels, mirrors: Labels, split: Split) -> list[str]:
    """Return the sorted classes of the training images and of their mirror images.

    A regression's classes are the centres of its bins that hold a training image.
    """
    train = split.train
    found = [label for at in train if (label := labels[at])]
    if scheme.is_regression and found:
        # With the validation images, so that all folds have the same bins.
        numbers = scheme.places(label for at in np.union1d(train, split.val) if (label := labels[at]))
        centres = bin_centres(numbers, scheme.bins)
        found = list(map(as_label, centres[np.unique(nearest(centres, scheme.places(found)))]))
    if scheme.is_multilabel:
        if classes := {label for joined in found for label in joined.split(LABEL_SEPARATOR) if label}:
            return sorted(classes)
        raise IrmanetError("scheme=multilabel finds no positive label among the training images.")
    if (count := len(set(found))) < 2:
        raise IrmanetError(f"scheme={scheme.name} gives the training images {count} class, and needs two.")
    return scheme.in_order({*found, *(label for at in train if (label := mirrors[at]))})


def targets_of(dataset: DataSet, scheme: Scheme, classes: Sequence[str], hidden: np.ndarray) -> np.ndarray:
    """Return class numbers or, for several labels, a row for each record: 1, 0 or ``NO_CLASS`` (unknown)."""
    if scheme.is_regression:
        values = numbers_of(dataset, scheme, hidden)
        return np.where(np.isnan(values), NO_CLASS, nearest(scheme.places(classes), values))
    if not scheme.is_multilabel:
        return class_numbers(dataset.labels(scheme), classes, hidden)
    numbers = {label: number for number, label in enumerate(classes)}
    targets = np.full((len(dataset.records), len(classes)), NO_CLASS, dtype=np.int8)
    for row, labels in zip(targets, dataset.label_sets(scheme), strict=True):
        if labels is not None:
            row[:] = 0
            for value, names in ((1, labels.positive), (NO_CLASS, labels.unknown)):
                row[[numbers[label] for label in names if label in numbers]] = value
    targets[hidden] = NO_CLASS
    return targets


def numbers_of(dataset: DataSet, scheme: Scheme, hidden: np.ndarray) -> np.ndarray:
    """Return each record's number, or NaN if it has none or is ``hidden``."""
    numbers = scheme.places(label or "" for label in dataset.labels(scheme))
    numbers[hidden] = np.nan
    return numbers


def class_numbers(labels: Labels, classes: Sequence[str], hidden: np.ndarray) -> np.ndarray:
    """Each label's position in ``classes``, or ``NO_CLASS`` if it has none or is ``hidden``."""
    numbers = {label: number for number, label in enumerate(classes)}
    targets = np.array([numbers.get(label or "", NO_CLASS) for label in labels])
    targets[hidden] = NO_CLASS
    return targets


def with_targets(targets: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return those ``positions`` whose records have a class, or any known label."""
    known = targets[positions] >= 0
    return positions[known.any(1) if known.ndim == 2 else known]


def log_unlearnable(dataset: DataSet, scheme: Scheme, splits: Sequence[Split], classes: list[str]) -> None:
    """Warn of untrained test classes, and of labels with no positive or no negative training image.

    For labels, the first fold's validation images count too, since a refit and most folds learn from them.
    """
    split = splits[0]
    if scheme.is_regression:
        return
    if not scheme.is_multilabel:
        known, truths = {None, *classes}, dataset.labels(scheme)
        if unseen := sum(truths[at] not in known for at in split.test):
            log(f"scheme={scheme.name}: {unseen} test images have an untrained class, and count as wrong.")
        return
    label_sets, train = dataset.label_sets(scheme), np.union1d(split.train, splits[-1].train)
    named = {*scheme.columns}.union(*(labels.positive for labels in label_sets if labels))
    learnt = sorted({*classes}.union(*(labels.positive for at in train if (labels := label_sets[at]))))
    if missing := sorted(named - {*learnt}):
        log(f"No training image has these labels, so the model will never give them: {first_few(missing)}.")
    has_negatives = (targets_of(dataset, scheme, learnt, split.test)[train] == 0).any(0)
    if constant := [label for label, varies in zip(learnt, has_negatives, strict=True) if not varies]:
        log(
            f"No training image is known to lack these labels, so the model will always give them: "
            f"{first_few(constant)}. If an empty cell means no, add scheme.empty=negative."
        )
