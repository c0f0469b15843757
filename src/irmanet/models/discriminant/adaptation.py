"""Adapting a classifier to unlabelled images by self-training, with a check that needs no labels."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from irmanet.models.discriminant.embedding import Prototypes
from irmanet.models.discriminant.prototypes import COSINE_TO_LOGIT

# Names of metrics.
IMAGES, CHANGED, KEPT = "adaptation/images", "adaptation/changed", "adaptation/kept"

_SHARES = (0.3, 0.5, 0.7)  # Of each predicted class, the most confident share that each round learns from.
_MOST_OF_A_CLASS = 25  # So that a class that fills the archive does not take over the whitening.
# Self-training assumes that most first answers are right. Where it overturns many, it follows its own errors.
MOST_CHANGED = 1 / 6


class Labelled(NamedTuple):
    """Rows of features, and each row's class number."""

    features: Tensor
    classes: Tensor


class Adaptation(NamedTuple):
    """A self-trained classifier, and the share of the archive that it puts in another group than before."""

    classifier: Prototypes
    changed: float

    @property
    def is_sound(self) -> bool:
        return self.changed <= MOST_CHANGED


def self_train(
    start: Prototypes,
    fit: Callable[[Labelled], Prototypes],
    examples: Labelled,
    archive: Tensor,
    classes: Tensor,
    groups: Tensor,
) -> Adaptation:
    """Label the archive's most confident images, add them to the examples, fit again, and repeat.

    Args:
        start: The result of ``fit`` on the examples alone.
        classes: The class number of each of a classifier's prototypes.
        groups: Each prototype's group of related classes. Probabilities are summed by group first, since
            an image can plainly show a leg although no single code fits it well.
    """
    classifier = start
    answers, confidences = _answers(start, archive, groups)
    first = answers
    for share in _SHARES:
        chosen = most_confident(answers, confidences, share)
        added = archive[chosen], classes[answers[chosen]]
        classifier = fit(Labelled(*map(torch.cat, zip(examples, added, strict=True))))
        answers, confidences = _answers(classifier, archive, groups)
    return Adaptation(classifier, float((groups[answers] != groups[first]).float().mean()))


def _answers(classifier: Prototypes, archive: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's likeliest prototype within its likeliest group, and that group's probability."""
    probabilities = (COSINE_TO_LOGIT * classifier.cosines(archive)).double().softmax(1)
    confidences, likeliest = (probabilities @ F.one_hot(groups).double()).max(1)
    return (probabilities * (groups == likeliest[:, None])).argmax(1), confidences


def most_confident(answers: Tensor, confidences: Tensor, share: float) -> Tensor:
    """Choose the most confident ``share`` of each answer's images, so that rare answers count too."""
    order, chosen = confidences.argsort(descending=True, stable=True), []
    for answer in answers.unique():
        positions = order[answers[order] == answer]
        chosen.append(positions[: min(_MOST_OF_A_CLASS, math.ceil(share * len(positions)))])
    return torch.cat(chosen)
