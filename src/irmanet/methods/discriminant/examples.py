"""What a discriminant learns from, and how the means of its classes become a head."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from irmanet.irma.relatives import lineages
from irmanet.methods.method import TrainingTask
from irmanet.models.discriminant.label_sets import LabelSetHead, commonest_sets, set_prototypes
from irmanet.models.discriminant.metric import prototypes
from irmanet.models.heads import Head, LinearHead

# From a cosine to a logit, near what calibration then makes of it.
_COSINE_TO_LOGIT, _COSINE_TO_SET_LOGIT = 40.0, 20.0


@dataclass(frozen=True)
class Examples:
    """A fold's labelled training images, and then the mirror images of those that have one.

    With several labels, each set of labels is a class. ``hierarchy`` and ``doubt`` are ``prototypes``'.
    """

    task: TrainingTask
    hierarchy: float
    doubt: float

    @cached_property
    def train(self) -> np.ndarray:
        return self.task.labelled(self.task.train)

    @cached_property
    def positions(self) -> np.ndarray:
        """The record that each example comes from."""
        return np.concatenate([self.train, self.task.mirrorable[self._mirrored]])

    @cached_property
    def classes(self) -> Tensor:
        if self.task.scheme.is_multilabel:
            return self._sets[1]
        twins = self.task.mirror_targets[self.positions[len(self.train) :]]
        return torch.tensor([*self.task.targets[self.train], *twins])

    def among(self, of_all: Tensor, of_mirrorable: Tensor) -> Tensor:
        """The examples' features, given those of all records and of all of the task's mirror images."""
        return torch.cat([of_all[self.train], of_mirrorable[self._mirrored]])

    def prototypes(self, means: Tensor) -> Tensor:
        """A direction of length one for each row of the head, from each class's mean."""
        counts = self.classes.bincount()
        if self.task.scheme.is_multilabel:
            return set_prototypes(means, counts, self._sets[0])[self._kept_sets]
        nodes = torch.from_numpy(lineages(self.task.scheme, self.task.classes))
        return prototypes(means, counts, nodes, self.hierarchy, self.doubt)

    def head(self, directions: Tensor) -> Head:
        if self.task.scheme.is_multilabel:
            return LabelSetHead.of(_COSINE_TO_SET_LOGIT * directions, self._sets[0][self._kept_sets])
        return LinearHead.of(_COSINE_TO_LOGIT * directions)

    @cached_property
    def _mirrored(self) -> np.ndarray:
        return np.flatnonzero(np.isin(self.task.mirrorable, self.task.train))

    @cached_property
    def _sets(self) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self.task.targets[self.train]).unique(dim=0, return_inverse=True)

    @cached_property
    def _kept_sets(self) -> Tensor:
        return commonest_sets(self._sets[0], self.classes.bincount())
