"""Serving cached inputs: in a Trainer's batches, and one by one as a Dataset."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, Literal, get_args

import numpy as np
import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader, Dataset, default_collate

from irmanet.core.fingerprints import derive_seed
from irmanet.core.seeding import seed_generators
from irmanet.core.terminal import log
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.models.inputs.mixing import Mixing
from irmanet.ops import to_unit
from irmanet.training.batches import Draw, Rows, count_batches, evaluation_draws, restoring_generators, send

Batch = tuple[Tensor, Tensor]
Sampling = Literal["shuffled", "balanced"]
Subset = Literal["train", "val", "test", "predict"]


class CachedDataModule(LightningDataModule):
    """The base of ``RadiographDataModule``, which orders, loads and augments inputs that are cached."""

    def _serve(
        self,
        rows: Rows,
        targets: np.ndarray,
        train: np.ndarray,
        val: np.ndarray,
        *,
        batch_size: int,
        seed: int | None,
        augment: nn.Module | None = None,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        sampling: Sampling = "shuffled",
        mirror_targets: np.ndarray | None = None,
        classes: Sequence[str] = (),
        scheme: Scheme | None = None,
        limit: int | float | None = None,
        accumulate: int = 1,
        overfit: bool = False,
    ) -> None:
        """Set what every batch is made from.

        Args:
            mirror_targets: Each record's class when mirrored, or a negative number for none.
            limit: The most batches in an epoch: a count, or a fraction if it is a float.
            accumulate: How many batches make one step. An epoch's last step takes the remaining batches.
            overfit: Whether every epoch repeats the first epoch's batches.
        """
        super().__init__()
        self.storage, self.targets, self.mirror_targets = rows, targets, mirror_targets
        self.train, self.val, self.test, self.predict = train, val, val[:0], val[:0]
        self.classes, self.scheme = list(classes), scheme
        self.batch_size, self.seed, self.sampling, self.augment = batch_size, seed, sampling, augment
        self.mixing = Mixing(mixup, cutmix) if mixup or cutmix else None
        self._limit, self.accumulate, self._overfit = limit, accumulate, overfit
        self.is_stage, self.extras, self._passes = False, nn.Module(), 0
        self._agreed_seed: int | None = None

    @property
    def rows(self) -> np.ndarray:
        """Each record's input as it is cached: uint8 or uint16 for an image, and otherwise floats."""
        return self.storage.array

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input: ``(channels, size, size)``, or ``(width,)``."""
        return self.rows.shape[1:]

    @property
    def batches_per_epoch(self) -> int:
        """The number of training batches in an epoch."""
        return count_batches(len(self.train), self.batch_size, self._limit)

    @property
    def steps_per_epoch(self) -> int:
        """The optimiser's steps in an epoch, before a limit or accumulation set in your own Trainer."""
        return math.ceil(self.batches_per_epoch / self.accumulate)

    def train_dataloader(self) -> "_Loader":
        """Return augmented batches of the training images, in a new order with each epoch."""
        return _TrainingLoader(self)

    def val_dataloader(self) -> "_Loader":
        """Return batches of the validation images, in order."""
        return _Loader(self, "val")

    def test_dataloader(self) -> "_Loader":
        """Return batches of the labelled test images, in order."""
        return _Loader(self, "test")

    def predict_dataloader(self) -> DataLoader[Batch]:
        """Return batches of all test images, in the order of ``split.test``.

        A module without a ``predict_step`` of its own gets no targets, since Lightning would pass them
        to ``forward``. Under DDP, a ``BasePredictionWriter`` gets each image's index in ``split.test``.
        """
        trainer = self._running_trainer
        bare = trainer and type(trainer.lightning_module).predict_step is LightningModule.predict_step
        dataset = RadiographDataset(self, "predict")
        return DataLoader(dataset, batch_size=self.batch_size, collate_fn=_without_targets if bare else None)

    def setup(self, stage: str) -> None:
        if (
            self.rows.dtype == np.uint16
            and self.trainer
            and not self.is_stage
            and "bf16" in self.trainer.precision
        ):
            log("bfloat16 rounds these 16-bit inputs to 8 bits. Give the Trainer precision='32-true'.")
        if self.seed is None and self.trainer and stage == "fit":
            # A script may seed each process differently, and all must shuffle alike.
            self._agreed_seed = self.trainer.strategy.broadcast(self._seed)

    def teardown(self, stage: str) -> None:
        self.storage.release()
        self._agreed_seed = None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")  # Lightning leaves it out after an error.

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed} if self.seed is None else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._agreed_seed = state_dict["seed"]

    @property
    def _seed(self) -> int:
        seed = self._agreed_seed if self.seed is None else self.seed
        return int(os.environ.get("PL_GLOBAL_SEED", "0")) if seed is None else seed

    @property
    def _running_trainer(self) -> Trainer | None:
        """The Trainer while it runs. ``trainer`` stays set afterwards."""
        return self.trainer if self.trainer and self.trainer.state.status == "running" else None

    def draws(self, epoch: int, start: int = 0, rank: int = 0, ranks: int = 1) -> Iterator[Draw]:
        """Yield one process's share of an epoch's batches, from batch ``start`` on."""
        rng = np.random.default_rng(derive_seed(self._seed, 0 if self._overfit else epoch))
        if self.sampling == "balanced":
            _, classes, counts = np.unique(self.targets[self.train], return_inverse=True, return_counts=True)
            chances = 1 / counts[classes]
            order = rng.choice(self.train, len(self.train), p=chances / chances.sum())
        else:
            order = rng.permutation(self.train)
        batches = np.array_split(order, count_batches(len(order), self.batch_size))
        for step, batch in enumerate(batches[start : self.batches_per_epoch], start):
            share = np.resize(batch, max(len(batch), 2 * ranks))[rank::ranks]
            yield Draw(share, derive_seed(self._seed, epoch, step, rank))

    def load(self, draw: Draw, device: torch.device) -> Batch:
        """Send a batch to the device and scale it. In training, seed the generators, augment and mix it."""
        inputs, targets = self.storage.take(draw.positions, device), self.targets[draw.positions]
        if self.mirror_targets is not None and draw.seed is not None:
            twins = self.mirror_targets[draw.positions]
            flips = (twins >= 0) & (np.random.default_rng(draw.seed).random(len(twins)) < 0.5)
            mirrored = send(np.flatnonzero(flips), device)
            inputs[mirrored] = inputs.index_select(0, mirrored).flip(-1)
            targets = np.where(flips, twins, targets)
        inputs = to_unit(inputs)
        if draw.seed is not None:
            seed_generators(draw.seed)
            if self.augment is not None:
                inputs = self.augment(inputs)
            if self.mixing:
                return self.mixing(inputs, targets, partial(send, device=device))
        return inputs, send(targets, device)

    def sample(self, images: int, device: torch.device) -> Iterator[Batch]:
        """Yield the first batches of training, up to about this many images, without augmentation."""
        for draw in islice(self.draws(0), math.ceil(images / self.batch_size)):
            inputs, targets = self.rows[draw.positions], self.targets[draw.positions]
            yield to_unit(send(inputs, device)), send(targets, device)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}: {len(self.train)} training, {len(self.val)} validation and "
            f"{len(self.test)} test inputs of shape {self.input_shape}, {len(self.classes)} classes, "
            f"{self.batches_per_epoch} batches of up to {self.batch_size} in an epoch"
        )

    __str__ = __repr__


class RadiographDataset(Dataset[Batch]):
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
        datamodule: CachedDataModule,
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


class _Loader:
    """An iterable of one split's batches, which are on the device of a running Trainer.

    It is no DataLoader, so that Lightning puts in no DistributedSampler, which would repeat images.
    """

    def __init__(self, datamodule: CachedDataModule, split: Subset) -> None:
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
        trainer = self.datamodule._running_trainer
        return trainer.strategy.root_device if trainer else torch.device("cpu")

    @property
    def _share(self) -> tuple[int, int]:
        """This process's rank, and the number of processes that divide each batch."""
        if trainer := self.datamodule._running_trainer:
            return trainer.global_rank, trainer.world_size
        if not self.datamodule.trainer and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return 0, 1


class _TrainingLoader(_Loader):
    """The training batches. After resuming it yields the epoch's rest, but has the full length."""

    def __init__(self, datamodule: CachedDataModule) -> None:
        super().__init__(datamodule, "train")
        self._epoch: int | None = None

    def __len__(self) -> int:
        return self.datamodule.batches_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        # A generator, since Lightning asks for the iterator before it has settled its counters.
        data, device, trainer = self.datamodule, self._device, self.datamodule._running_trainer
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
            data._passes += 1
            return data._passes - 1, 0
        if data.is_stage:
            epoch, step = divmod(trainer.global_step, data.steps_per_epoch)
            return epoch, step * data.accumulate
        start = (trainer.fit_loop.epoch_loop.batch_idx + 1) % int(trainer.num_training_batches)
        # Lightning counts an epoch that max_steps cut short as done, and still resumes with its rest.
        if not start or self._epoch is None:
            overfits = trainer.overfit_batches  # type: ignore[attr-defined]
            self._epoch = 0 if overfits else trainer.current_epoch
        return self._epoch, start


def _without_targets(items: list[Batch]) -> Tensor:
    return default_collate(items)[0]
