"""One split of a ``RadiographDataModule``: as a Dataset of single inputs, and as an iterable of batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor, distributed
from torch.utils.data import Dataset

from irmanet.errors import IrmanetError
from irmanet.ops import to_unit
from irmanet.training.batches import Draw, Rows, evaluation_draws, restoring_generators

if TYPE_CHECKING:
    from irmanet.training.datamodule import Batch, RadiographDataModule

Subset = Literal["train", "val", "test", "predict"]


class RadiographDataset(Dataset[tuple[Tensor, Tensor]]):
    """One split of a ``RadiographDataModule`` as a map-style Dataset, for your own DataLoader.

    An item is ``(input, target)`` as in the DataModule's batches, but not augmented. Worker processes map
    the cache's file instead of receiving a copy of it.

    Args:
        datamodule: The DataModule that has read, split and cached the data.
        split: Which of its images to serve: ``train``, ``val``, ``test``, or ``predict`` for all test
            images, unlabelled ones too.
        transform: A function to apply to each input.

    Attributes:
        classes: The names of the classes, or of the labels.
        targets: Each item's target, as a sampler may need them.
        positions: Each item's position in ``datamodule.dataset.records``, which has its id and path.
    """

    def __init__(
        self,
        datamodule: RadiographDataModule,
        split: Subset = "train",
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        if split not in get_args(Subset):
            raise IrmanetError(f"split={split!r} is none of train, val, test and predict.")
        self.positions: np.ndarray = getattr(datamodule, split)
        self.classes, self.targets = datamodule.classes, datamodule.targets[self.positions]
        self.transform, self._rows = transform, Rows(datamodule.rows, keep_on_gpu=False)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Batch:
        item = to_unit(torch.tensor(self._rows.array[self.positions[index]]))
        return item if self.transform is None else self.transform(item), torch.tensor(self.targets[index])


class Loader:
    """An iterable of one split's batches, which are on the device of a running Trainer.

    It is no DataLoader, so that Lightning puts in no DistributedSampler, which would repeat images.
    """

    def __init__(self, datamodule: RadiographDataModule, split: Subset) -> None:
        self.datamodule, self.dataset = datamodule, RadiographDataset(datamodule, split)

    @property
    def batch_size(self) -> int:
        return self.datamodule.batch_size

    def __len__(self) -> int:
        return len(self._draws())

    def __iter__(self) -> Iterator[Batch]:
        for draw in self._draws():
            yield self.datamodule.load(draw, self._device)

    def _draws(self) -> list[Draw]:
        share = (0, 1) if self.datamodule.is_stage else self._share
        return evaluation_draws(self.dataset.positions, self.batch_size, *share)

    @property
    def _device(self) -> torch.device:
        trainer = running_trainer(self.datamodule)
        return trainer.strategy.root_device if trainer else torch.device("cpu")

    @property
    def _share(self) -> tuple[int, int]:
        """This process's rank, and the number of processes that divide each batch."""
        if trainer := running_trainer(self.datamodule):
            return trainer.global_rank, trainer.world_size
        if not self.datamodule.trainer and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return 0, 1


class TrainingLoader(Loader):
    """The training batches. After resuming it yields the epoch's rest, but has the full length."""

    def __init__(self, datamodule: RadiographDataModule) -> None:
        super().__init__(datamodule, "train")
        self._epoch: int | None = None

    def __len__(self) -> int:
        return self.datamodule.batches_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        # A generator, since Lightning asks for the iterator before it has settled its counters.
        data, device, trainer = self.datamodule, self._device, running_trainer(self.datamodule)
        if trainer and trainer.train_dataloader is not self:
            trainer = None  # A callback is looking at the batches.
        data.extras.to(device)
        for draw in data.draws(*self._place(trainer), *self._share):
            with nullcontext() if trainer and data.is_stage else restoring_generators():
                batch = data.load(draw, device)
            yield batch

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch = state.get("epoch")

    def _place(self, trainer: Trainer | None) -> tuple[int, int]:
        """Return the epoch to draw and its next batch, for the Trainer that this loader feeds, if any."""
        data = self.datamodule
        if not trainer:
            data.passes += 1
            return data.passes - 1, 0
        if data.is_stage:
            epoch, step = divmod(trainer.global_step, data.steps_per_epoch)
            return epoch, step * data.accumulate
        start = (trainer.fit_loop.epoch_loop.batch_idx + 1) % int(trainer.num_training_batches)
        # Lightning counts an epoch that max_steps cut short as done, and still resumes with its rest.
        if not start or self._epoch is None:
            overfits = trainer.overfit_batches  # type: ignore[attr-defined]
            self._epoch = 0 if overfits else trainer.current_epoch
        return self._epoch, start


def running_trainer(datamodule: RadiographDataModule) -> Trainer | None:
    """Return the DataModule's Trainer while it runs. The attribute ``trainer`` stays set afterwards."""
    trainer = datamodule.trainer
    return trainer if trainer and trainer.state.status == "running" else None
