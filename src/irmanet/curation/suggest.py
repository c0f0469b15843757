"""``irmanet suggest``: one round of choosing images to label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from irmanet.curation.choosing import choose, doubts
from irmanet.curation.embeddings import folds_of
from irmanet.curation.labels import Classes, Prototypes
from irmanet.curation.outlook import LEAST_LABELS, Outlook, outlook
from irmanet.irma import LabelSet


@dataclass(frozen=True)
class Round:
    """The images to label next.

    Attributes:
        guesses: For each, the nearest of the labels so far, if there are two.
        counts: The labelled images of each class.
    """

    positions: Sequence[int]
    guesses: Sequence[str | None]
    counts: Mapping[str, int]
    outlook: Outlook | None

    @property
    def verdict(self) -> str:
        images, classes = sum(self.counts.values()), len(self.counts)
        labels = f"{images} label{'s' * (images != 1)} of {classes} class{'es' * (classes != 1)}"
        if self.outlook is None:
            return (
                f"With {labels}, irmanet cannot tell yet how accurate a model would be. "
                f"That takes {LEAST_LABELS} labels, most of them of classes with several."
            )
        accuracy, low, high = self.outlook
        return (
            f"With {labels}, a cautious estimate is that a model annotates {accuracy:.0%} of the other "
            f"images rightly ({low:.0%} to {high:.0%})."
        )


@torch.no_grad()
def suggest(overviews: Tensor, listed: Mapping[int, str | None], count: int, seed: int) -> Round:
    """``listed`` has the images that are in the table already, with their labels if those are filled in."""
    labelled = sorted(at for at, label in listed.items() if label)
    labels = [listed[at] or "" for at in labelled]
    classes = Classes.of([LabelSet(frozenset([label])) for label in labels], multilabel=False)
    counts = dict(zip(classes.names, classes.numbers.bincount().tolist(), strict=True))
    taken = np.array(sorted(listed), dtype=np.int64)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if len(counts) < 2:
            chosen = choose(overviews, taken, torch.ones(len(overviews)), count, seed)
            return Round(chosen, [None] * len(chosen), counts, None)
        cosines = Prototypes.of(overviews[labelled], classes, np.arange(len(labelled))).cosines(overviews)
        chosen = choose(overviews, taken, doubts(cosines), count, seed)
        folds = folds_of(([at] for at in range(len(labels))), labels, len(labels))
        rest = cosines[np.setdiff1d(np.arange(len(overviews)), labelled)]
        guesses = [classes.names[int(cosines[at].argmax())] for at in chosen]
        return Round(chosen, guesses, counts, outlook(overviews[labelled], classes, folds, rest))
