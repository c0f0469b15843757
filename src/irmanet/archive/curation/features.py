"""What ``audit`` and ``suggest`` compute from field features, all in linear time and memory.

That is a PCA, folds, prototypes of the labels, and each image's out-of-fold fit to its label.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from irmanet.irma import LabelSet
from irmanet.models.discriminant.prototypes import NearestPrototype, commonest_sets, set_prototypes
from irmanet.models.heads import Standardise

_ROWS_AT_ONCE = 2048
_MOST_FOR_PCA, _COMPONENTS = 4096, 128
_RANK, _SHRINKAGE = 256, 0.3
_MOST_FOR_WHITENING = 8192  # The whitening converges with far fewer images. The class means use all images.
_UNOPPOSED = 0.5  # About the cosine of a typical image with its class.


def in_batches(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    return torch.cat([function(batch.float()) for batch in rows.split(_ROWS_AT_ONCE)])


def sample(positions: np.ndarray, most: int, seed: int = 0) -> np.ndarray:
    """Return a seeded random sample of at most ``most`` positions, sorted."""
    return np.sort(np.random.default_rng(seed).permutation(positions)[:most])


def principal_components(features: Tensor) -> Tensor:
    """Project standardised features onto their principal components, and scale them to unit length."""
    fitted, scale = features[sample(np.arange(len(features)), _MOST_FOR_PCA)].float(), Standardise(1)
    scale.fit(fitted)
    basis = torch.svd_lowrank(scale(fitted), min(_COMPONENTS, *fitted.shape))[2]
    return in_batches(lambda rows: F.normalize(scale(rows) @ basis), features)


def folds_of(groups: Iterable[Sequence[int]], labels: Sequence[str | None], count: int) -> np.ndarray:
    """Assign each image a fold, stratified by label. A group of images is never split."""
    folds = np.zeros(len(labels), dtype=np.int64)
    for number, group in enumerate(sorted(groups, key=lambda group: (labels[group[0]] or "", group[0]))):
        folds[list(group)] = number % count
    return folds


@dataclass(frozen=True)
class Classes:
    """The distinct labels of some images. With several labels an image, each set of labels is a class.

    Attributes:
        numbers: Each image's class.
        sets: ``(classes, labels)``, each 1, 0 or -1 for unknown; None if an image has one label.
    """

    names: Sequence[str]
    numbers: Tensor
    sets: Tensor | None = None

    @classmethod
    def of(cls, labels: Sequence[LabelSet], multilabel: bool) -> "Classes":
        distinct = sorted(
            set(labels), key=lambda label_set: (sorted(label_set.positive), sorted(label_set.unknown))
        )
        places = {label_set: number for number, label_set in enumerate(distinct)}
        names = ["|".join(sorted(label_set.positive)) for label_set in distinct]
        numbers = torch.tensor([places[label_set] for label_set in labels], dtype=torch.long)
        if not multilabel:
            return cls(names, numbers)
        known = sorted({label for label_set in distinct for label in label_set.positive})
        sets = [
            [(label in label_set.positive) - (label in label_set.unknown) for label in known]
            for label_set in distinct
        ]
        return cls(names, numbers, torch.tensor(sets))

    def classifier(self, features: Tensor, rows: np.ndarray) -> tuple[NearestPrototype, Tensor]:
        """Fit prototypes to these rows. Return them, and the classes that an image can then be given."""
        counts = self.numbers[rows].bincount(minlength=len(self.names))
        subsets = torch.from_numpy(sample(rows, _MOST_FOR_WHITENING)), torch.from_numpy(rows)
        fit = partial(NearestPrototype.fit, features, self.numbers, _RANK, _SHRINKAGE, rows=subsets)
        if self.sets is None:
            return fit(), counts.nonzero()[:, 0]
        answers = commonest_sets(self.sets, counts)
        return fit(partial(set_prototypes, counts=counts, sets=self.sets)), answers[counts[answers] > 0]


@dataclass(frozen=True)
class Fits:
    """Out of fold: each image's cosine with its given class, its nearest class, and the cosine with that."""

    given: Tensor
    nearest: Tensor
    best: Tensor

    @classmethod
    def of(cls, features: Tensor, classes: Classes, folds: np.ndarray) -> "Fits":
        given, nearest, best = torch.zeros(len(folds)), classes.numbers.clone(), torch.zeros(len(folds))
        for fold in np.unique(folds):
            if len(known := classes.numbers[folds != fold].unique()) < 2:
                if len(known):  # A lone class has no direction, but all other images belong to it.
                    nearest[folds == fold], best[folds == fold] = known, _UNOPPOSED
                continue
            classifier, answers = classes.classifier(features, np.flatnonzero(folds != fold))
            of_answers = classifier.prototypes[answers]
            for batch in torch.from_numpy(np.flatnonzero(folds == fold)).split(_ROWS_AT_ONCE):
                # Not ``cosines``, as the label sets that are no answers can be as many as the images.
                whitened = classifier.metric(features[batch].float())
                given[batch] = (whitened * classifier.prototypes[classes.numbers[batch]]).sum(1)
                best[batch], places = (whitened @ of_answers.T).max(1)
                nearest[batch] = answers[places]
        return cls(given, nearest, best)

    def contradicted(self, classes: Classes) -> Tensor:
        """Whether the nearest class fits better than the given class, and differs in a label both know."""
        differs = self.nearest != classes.numbers
        if classes.sets is not None:
            differs = (classes.sets[self.nearest] + classes.sets[classes.numbers] == 1).any(1)
        return differs & (self.best > self.given)
