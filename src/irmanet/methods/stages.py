"""Stages: named steps whose results are stored. They give resuming, folds and sharing between jobs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from irmanet.annotator import Annotator
from irmanet.fingerprints import fingerprint
from irmanet.inputs.datamodule import RowsDataModule
from irmanet.models.lightning_modules import TrainingModule
from irmanet.tensor_files import Tensors


@dataclass(frozen=True)
class Stage:
    """One step of a method.

    Attributes:
        shaped_by: Everything that the result depends on, as JSON-like values or settings, apart from
            the length of training and the hardware, which the runner adds.
        shared: Whether other jobs may reuse the result.
    """

    name: str
    shaped_by: object
    shared: bool = False

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.name, self.shaped_by)


class Runner(Protocol):
    """Runs the stages that have no stored result yet."""

    @property
    def device(self) -> torch.device: ...

    def compute(self, stage: Stage, work: Callable[[], Tensors]) -> Tensors:
        """The stage's tensors."""

    def train(self, stage: Stage, module: TrainingModule, batches: RowsDataModule) -> str:
        """Give the module its trained weights, and return what identifies them to later stages."""

    def keep(self, annotator: Annotator) -> None:
        """Store this fold's model."""

    def within(self, fold: str) -> "Runner":
        """A runner whose stages and curves are filed under a fold's name."""
