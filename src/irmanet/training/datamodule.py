"""The DataModule of all methods. A step's number fixes its batch and randomness, so resuming is exact."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule, Trainer
from torch import Tensor, nn

from irmanet.core.fingerprints import derive_seed
from irmanet.core.seeding import seed_generators
from irmanet.ops import to_unit

_RESIDENT_SHARE = 0.4  # Of a GPU's free memory; the network needs the rest.


@dataclass(frozen=True)
class Draw:
    """Which rows make a batch and, in training, the seed of its augmentation and dropout."""

    positions: np.ndarray
    seed: int | None = None


class _Loader:
    """A data loader that yields only the remaining steps, but has the full length that Lightning expects."""

    def __init__(self, length: int, draws: Callable[[], Iterator[Draw]]) -> None:
        self._length, self._draws = length, draws

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Draw]:
        return self._draws()


class RowsDataModule(LightningDataModule):
    """Batches of ``(inputs, targets)`` from cached rows: bytes for images, and otherwise floats.

    Rows reach the device as they are stored, and stay there if they fit. Scaling and augmentation
    happen on the device. No worker process is needed, since nothing is decoded.

    Args:
        rows: One input for each record.
        targets: For each record, a class number or a row of labels.
        train: Positions to train on.
        val: Positions to validate on; may be empty.
        batch_size: Over all devices together, so that other hardware takes the same steps.
        limit: The most batches in an epoch: a count, or a fraction if it is a float.
        accumulate: How many batches make one step. An epoch's last step takes the remaining batches.
        overfit: Whether every epoch repeats the first epoch's batches.
        balanced: Draw every class equally often, instead of every image once an epoch.
        mirror_targets: Each record's class when mirrored, or a negative number for none. An image with
            such a class is mirrored in half of its draws.
    """

    def __init__(
        self,
        rows: np.ndarray,
        targets: np.ndarray,
        train: np.ndarray,
        val: np.ndarray,
        *,
        batch_size: int,
        seed: int,
        augment: nn.Module | None = None,
        limit: int | float | None = None,
        accumulate: int = 1,
        overfit: bool = False,
        balanced: bool = False,
        mirror_targets: np.ndarray | None = None,
    ) -> None:
        super().__init__()
        self.rows, self.train, self.val = rows, train, val
        self._targets, self._mirror_targets, self._balanced = targets, mirror_targets, balanced
        self._batch_size, self._seed, self._augment = batch_size, seed, augment
        self.accumulate, self._overfit = accumulate, overfit
        self._parts = count_batches(len(train), batch_size)
        self.batches_per_epoch = count_batches(len(train), batch_size, limit)
        self.steps_per_epoch = math.ceil(self.batches_per_epoch / accumulate)
        self._resident: Tensor | None = None

    def draws(self, epoch: int, start: int = 0, rank: int = 0, ranks: int = 1) -> Iterator[Draw]:
        """One process's share of an epoch's batches, from batch ``start`` on."""
        rng = np.random.default_rng(derive_seed(self._seed, 0 if self._overfit else epoch))
        if self._balanced:
            classes = self._targets[self.train]
            chances = 1 / np.bincount(classes)[classes]
            order = rng.choice(self.train, len(self.train), p=chances / chances.sum())
        else:
            order = rng.permutation(self.train)
        batches = np.array_split(order, self._parts)[start : self.batches_per_epoch]
        for step, batch in enumerate(batches, start):
            share = np.resize(batch, max(len(batch), 2 * ranks))[rank::ranks]
            yield Draw(share, derive_seed(self._seed, epoch, step, rank))

    def sample(self, images: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """The first batches of training, up to about this many images, without augmentation."""
        for draw in islice(self.draws(0), math.ceil(images / self._batch_size)):
            inputs, targets = self.rows[draw.positions], self._targets[draw.positions]
            yield to_unit(_send(inputs, device)), _send(targets, device)

    def train_dataloader(self) -> _Loader:
        return _Loader(self.batches_per_epoch, self._remaining_draws)

    def val_dataloader(self) -> _Loader:
        # Every process validates on all images, so that all agree on when to stop.
        size = self._batch_size
        draws = [Draw(self.val[start : start + size]) for start in range(0, len(self.val), size)]
        return _Loader(len(draws), draws.__iter__)

    def transfer_batch_to_device(self, batch: Draw, device: torch.device, dataloader_idx: int) -> Any:
        if self._resident is None and self._fits_on_gpu(device):
            self._resident = torch.tensor(self.rows, device=device)
        if self._resident is None:
            inputs = _send(self.rows[batch.positions], device)
        else:
            inputs = self._resident[_send(batch.positions, device)]
        targets = self._targets[batch.positions]
        if self._mirror_targets is not None and batch.seed is not None:
            twins = self._mirror_targets[batch.positions]
            flips = (twins >= 0) & (np.random.default_rng(batch.seed).random(len(twins)) < 0.5)
            mirrored = _send(np.flatnonzero(flips), device)
            inputs[mirrored] = inputs.index_select(0, mirrored).flip(-1)
            targets = np.where(flips, twins, targets)
        return inputs, _send(targets, device), batch.seed

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> tuple[Tensor, Tensor]:
        inputs, targets, seed = batch
        inputs = to_unit(inputs)
        if seed is not None:
            seed_generators(seed)
            if self._augment is not None:
                inputs = self._augment(inputs)
        return inputs, targets

    def teardown(self, stage: str) -> None:
        self._resident = None

    def _fits_on_gpu(self, device: torch.device) -> bool:
        return (
            device.type == "cuda" and self.rows.nbytes < _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]
        )

    def _remaining_draws(self) -> Iterator[Draw]:
        trainer = self.trainer
        assert isinstance(trainer, Trainer)
        epoch, step = divmod(trainer.global_step, self.steps_per_epoch)
        yield from self.draws(epoch, step * self.accumulate, trainer.global_rank, trainer.world_size)

    def __getstate__(self) -> dict[str, Any]:
        # DDP's processes map the cache file themselves instead of receiving a copy of it.
        return {**self.__dict__, "rows": getattr(self.rows, "filename", None) or self.rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if not isinstance(self.rows, np.ndarray):
            self.rows = np.load(self.rows, mmap_mode="r")


def count_batches(images: int, batch_size: int, limit: int | float | None = None) -> int:
    """Count an epoch's batches. They are near equal in size, so none is dropped or too small to normalise."""
    parts = max(1, min(math.ceil(images / batch_size), images // 2))
    return min(parts, (math.ceil(limit * parts) if isinstance(limit, float) else limit) or parts)


def _send(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device. Only a copy from pinned memory is sure not to wait for the GPU."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
