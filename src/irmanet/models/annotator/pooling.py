"""Pooling the outputs for a group's images, such as a study's, into one row of outputs for the group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from irmanet.irma import Scheme
from irmanet.models.inference import Outputs


@dataclass
class Pool:
    """The running totals of a group's images. The group is as novel and as disputed as its worst image."""

    images: int
    total: np.ndarray
    highest: np.ndarray
    novelty: float
    agreement: float

    @classmethod
    def empty(cls, classes: int) -> Self:
        return cls(0, np.zeros(classes), np.zeros(classes, np.float32), 0.0, 1.0)

    def add(self, outputs: Outputs, row: int = 0) -> None:
        probabilities = outputs.probabilities[row].numpy()
        self.images += 1
        self.total += probabilities
        np.maximum(self.highest, probabilities, out=self.highest)
        self.novelty = max(self.novelty, float(outputs.novelties[row]))
        if outputs.agreements is not None:
            self.agreement = min(self.agreement, float(outputs.agreements[row]))

    def outputs(self, scheme: Scheme, classes: Sequence[str], positive: str | None) -> Outputs:
        """Give a finding its highest probability, since one view may show it. Average other classes."""
        if scheme.is_multilabel:
            probabilities = self.highest
        elif positive is None:
            probabilities = self.total / self.images
        else:
            highest = self.highest[classes.index(positive)]
            probabilities = np.array([highest if label == positive else 1 - highest for label in classes])
        return Outputs(
            torch.empty(1, 0),
            torch.from_numpy(probabilities)[None].float(),
            torch.tensor([self.novelty]),
            agreements=torch.tensor([self.agreement]),
        )
