"""Detecting label errors: how well each image fits each class, by out-of-fold prototypes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from irmanet.archive.curation.embeddings import in_batches, sample
from irmanet.irma import LabelSet
from irmanet.models.discriminant.prototypes import Whitening, commonest_sets, set_prototypes

_RANK, _SHRINKAGE = 256, 0.3
_MOST_TO_FIT = 8192  # The whitening converges with far fewer images. The class means use all images.
_ROWS_AT_ONCE = 2048
_UNOPPOSED = 0.5  # About the cosine of a typical image with its class.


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


@dataclass(frozen=True)
class Prototypes:
    """A whitening, and each class's direction in the whitened space: zero if nothing is known of the class.

    Attributes:
        answers: The classes that an image can be given.
    """

    metric: Whitening
    directions: Tensor
    answers: Tensor

    @classmethod
    def of(cls, overviews: Tensor, classes: Classes, rows: np.ndarray) -> "Prototypes":
        """Fit the whitening and the prototypes to these rows."""
        few = sample(rows, _MOST_TO_FIT)
        _, numbers = classes.numbers[few].unique(return_inverse=True)
        metric, _ = Whitening.of(overviews[few].float(), numbers, _RANK, _SHRINKAGE)
        counts = classes.numbers[rows].bincount(minlength=len(classes.names))
        sums = torch.zeros(len(counts), overviews.shape[1])
        for batch in torch.from_numpy(rows).split(_ROWS_AT_ONCE):
            sums.index_add_(0, classes.numbers[batch], overviews[batch].float())
        means = metric.whiten(metric.scale(sums / counts.clamp(min=1)[:, None])) * (counts > 0)[:, None]
        if classes.sets is None:
            return cls(metric, F.normalize(means), counts.nonzero()[:, 0])
        answers = commonest_sets(classes.sets, counts)
        return cls(metric, set_prototypes(means, counts, classes.sets), answers[counts[answers] > 0])

    def cosines(self, overviews: Tensor) -> Tensor:
        """``(images, answers)``."""
        return in_batches(lambda rows: self.metric(rows) @ self.directions[self.answers].T, overviews)


@dataclass(frozen=True)
class Fits:
    """Out of fold: each image's cosine with its given class, its nearest class, and the cosine with that."""

    own: Tensor
    nearest: Tensor
    best: Tensor

    @classmethod
    def of(cls, overviews: Tensor, classes: Classes, folds: np.ndarray) -> "Fits":
        given, nearest, best = torch.zeros(len(folds)), classes.numbers.clone(), torch.zeros(len(folds))
        for fold in np.unique(folds):
            if len(known := classes.numbers[folds != fold].unique()) < 2:
                if len(known):  # A lone class has no direction, but all other images belong to it.
                    nearest[folds == fold], best[folds == fold] = known, _UNOPPOSED
                continue
            prototypes = Prototypes.of(overviews, classes, np.flatnonzero(folds != fold))
            for batch in torch.from_numpy(np.flatnonzero(folds == fold)).split(_ROWS_AT_ONCE):
                embeddings = prototypes.metric(overviews[batch].float())
                given[batch] = (embeddings * prototypes.directions[classes.numbers[batch]]).sum(1)
                best[batch], places = (embeddings @ prototypes.directions[prototypes.answers].T).max(1)
                nearest[batch] = prototypes.answers[places]
        return cls(given, nearest, best)

    def contradicted(self, classes: Classes) -> Tensor:
        """Whether the nearest class fits better than the given class, and differs in a label both know."""
        differs = self.nearest != classes.numbers
        if classes.sets is not None:
            differs = (classes.sets[self.nearest] + classes.sets[classes.numbers] == 1).any(1)
        return differs & (self.best > self.own)
