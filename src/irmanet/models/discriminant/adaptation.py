"""Adapting a classifier to unlabelled images by self-training, with a check that needs no labels."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from irmanet.models.discriminant.prototypes import COSINE_TO_LOGIT, NearestPrototype

# Names of metrics.
IMAGES, CHANGED, KEPT = "adaptation/images", "adaptation/changed", "adaptation/kept"

_SHARES = (0.3, 0.5, 0.7)  # Of each predicted class, the most confident share that each round learns from.
_MOST_OF_A_CLASS = 25  # So that a class that fills the archive does not take over the whitening.
_NEIGHBOURS = 10
# Self-training assumes that most first answers are right. Where it overturns many, it follows its own errors.
MOST_CHANGED = 1 / 6


class Labelled(NamedTuple):
    """Rows of features, each row's class number, and how much each row counts."""

    features: Tensor
    classes: Tensor
    weights: Tensor

    @classmethod
    def of(cls, features: Tensor, classes: Tensor, weight: float = 1.0) -> "Labelled":
        return cls(features, classes, torch.full((len(classes),), weight))

    @classmethod
    def cat(cls, *parts: "Labelled") -> "Labelled":
        return cls(*map(torch.cat, zip(*parts, strict=True)))


class Adaptation(NamedTuple):
    """A self-trained classifier, and the share of the archive that it puts in another group than before."""

    classifier: NearestPrototype
    changed: float

    @property
    def is_sound(self) -> bool:
        return self.changed <= MOST_CHANGED


def self_train(
    start: NearestPrototype,
    fit: Callable[[Labelled], NearestPrototype],
    examples: Labelled,
    archive: Tensor,
    classes: Tensor,
    groups: Tensor,
) -> Adaptation:
    """Label the archive's most confident images, add them to the examples, fit again, and repeat.

    An image's nearest neighbours in the archive decide half of its label, since they mostly share its class.

    Args:
        start: The result of ``fit`` on the examples alone.
        classes: The class number of each of a classifier's prototypes.
        groups: Each prototype's group of related classes. Probabilities are summed by group first, since
            an image can plainly show a leg although no single code fits it well.
    """
    classifier, embeddings = start, start.metric(archive)
    similarities = (embeddings @ embeddings.T).fill_diagonal_(-torch.inf)
    neighbours = similarities.topk(min(_NEIGHBOURS, len(archive) - 1)).indices
    for share in _SHARES:
        probabilities = _probabilities(classifier, archive)
        answers, confidences = _answers((probabilities + probabilities[neighbours].mean(1)) / 2, groups)
        chosen = most_confident(answers, confidences, share)
        classifier = fit(Labelled.cat(examples, Labelled.of(archive[chosen], classes[answers[chosen]])))
    first, last = (_answers(_probabilities(one, archive), groups)[0] for one in (start, classifier))
    return Adaptation(classifier, float((groups[last] != groups[first]).float().mean()))


def _probabilities(classifier: NearestPrototype, archive: Tensor) -> Tensor:
    return (COSINE_TO_LOGIT * classifier.cosines(archive)).double().softmax(1)


def _answers(probabilities: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's likeliest prototype within its likeliest group, and that group's probability."""
    confidences, likeliest = (probabilities @ F.one_hot(groups).double()).max(1)
    return (probabilities * (groups == likeliest[:, None])).argmax(1), confidences


def most_confident(answers: Tensor, confidences: Tensor, share: float) -> Tensor:
    """Choose the most confident ``share`` of each answer's images, so that rare answers count too."""
    order, chosen = confidences.argsort(descending=True, stable=True), []
    for answer in answers.unique():
        positions = order[answers[order] == answer]
        chosen.append(positions[: min(_MOST_OF_A_CLASS, math.ceil(share * len(positions)))])
    return torch.cat(chosen)
