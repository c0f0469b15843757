"""The DataModule that ``irmanet train`` and a user's own Trainer share, and a Dataset of one split."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader, Dataset, default_collate

from irmanet.core import environment
from irmanet.core.fingerprints import derive_seed
from irmanet.core.seeding import seed_generators
from irmanet.data.dataset import read_source, ready_to_train
from irmanet.data.sources import Source, matched
from irmanet.data.splits import SplitSettings
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.models.inputs.augmentation import AugmentSettings
from irmanet.models.inputs.cache import InputCache
from irmanet.models.inputs.features import FeatureSettings, FeatureVectors, GivenVectors, PrecomputedFeatures
from irmanet.models.inputs.prepare import InputSettings, Prepare, SquareImages
from irmanet.models.targets import (
    class_numbers,
    log_unlearnable,
    mirror_labels,
    targets_of,
    training_classes,
    with_targets,
)
from irmanet.ops import to_unit
from irmanet.training.batches import Draw, Rows, count_batches, evaluation_draws, restoring_generators, send

Batch = tuple[Tensor, Tensor]
Sampling = Literal["shuffled", "balanced"]
Subset = Literal["train", "val", "test", "predict"]

IGNORED = -100  # The target of an image that has none of the classes. torch's losses ignore this number.


class RadiographDataModule(LightningDataModule):
    """Batches of ``(inputs, targets)`` from any data set that irmanet reads, for any Trainer and module.

    The constructor reads and checks the data, splits it by patient and fills the cache, as ``irmanet train``
    does. Batches then come from the cache without worker processes, and are augmented on the Trainer's
    device. ``from_overrides`` is the short way to build one.

    ``inputs`` are float32: images of ``(B, 1 or 3, size, size)`` in [0, 1], or feature vectors of
    ``(B, width)``. ``targets`` are int64: ``(B,)`` positions in ``classes`` or, with several labels,
    ``(B, len(classes))`` of 1, 0 and -1 for unknown.

    Training and validation leave out images that have no label, or a class that no training image has.
    Testing keeps the images of such a class, with the target -100: ``cross_entropy`` ignores it, and no
    prediction equals it, so they count as wrong. Predicting covers all test images, unlabelled ones too.

    Under DDP, the processes divide each batch among them. No validation or test image is repeated, so
    metrics that are logged with ``sync_dist=True`` or by torchmetrics count each image once.

    Args:
        data: Where the images and labels are: a ``TableSource``, ``FolderSource``, ``IrmaSource`` or
            ``DemoSource`` from ``irmanet.data.sources``.
        scheme: Which labels to learn.
        inputs: The layers, padding and size of the images, or the features to compute from them.
        split: The shares of validation and test images, and the split's seed.
        augment: How to change training images, or a module that changes a batch of training inputs.
        batch_size: The size of a batch over all processes together. An epoch's batches are near equal in
            size, so that no image is dropped.
        sampling: ``shuffled`` draws each image once an epoch, and ``balanced`` each class equally often.
        mirror: Whether to mirror half of the training images whose IRMA code says what their mirror image
            shows, and to change their targets to match.
        unlabelled: Whether training and validation include unlabelled images, with the target -100.
        fold: Which fold to serve, from 1 to ``split.folds``.
        seed: The seed of the order and the augmentation. None takes that of ``seed_everything``, or else 0.
            The global random number generators are left as they are.
        keep_on_gpu: Whether to keep all inputs on the GPU, if they need under 40% of its free memory.
        cache_root: The folder of the cache, which runs of ``irmanet train`` can share.
        device: Where to compute the inputs that the cache lacks.
        read_reduced: Whether to decode large JPEG and JPEG 2000 images at a reduced size, which is faster.

    Attributes:
        classes: The names of the classes, or of the labels.
        scheme: Which labels are learnt.
        dataset: The ``records`` of all images, each with its ``id``, ``path`` and ``patient``.
        split: The positions of the ``train``, ``val`` and ``test`` images among the records.
        prepare: The module that turns radiographs into inputs.
        targets: Each record's target.

    Raises:
        IrmanetError: If the data cannot be trained on as it is. The message says what to change.
    """

    def __init__(
        self,
        data: Source,
        scheme: Scheme,
        inputs: InputSettings | FeatureSettings,
        split: SplitSettings,
        *,
        augment: AugmentSettings | nn.Module | None = None,
        batch_size: int = 32,
        sampling: Sampling = "shuffled",
        mirror: bool = False,
        unlabelled: bool = False,
        fold: int = 1,
        seed: int | None = None,
        keep_on_gpu: bool = False,
        cache_root: str | Path = "outputs/cache",
        device: str | torch.device = "cpu",
        read_reduced: bool = True,
    ) -> None:
        check_sampling(sampling, scheme)
        if batch_size < 2:
            raise IrmanetError(
                f"batch_size={batch_size} is too small for batch normalisation. Use 2 or more."
            )
        if mirror and not isinstance(inputs, InputSettings):
            raise IrmanetError("mirror=True needs images, not feature vectors. Leave it out.")
        data, scheme = matched(data, scheme, split.balance_on)
        root = Path(cache_root).expanduser().resolve()
        table = inputs.file if isinstance(inputs, PrecomputedFeatures) else None
        self.inputs, self.prepare, self.read_reduced = inputs, _prepare(inputs), read_reduced
        dataset = read_source(data, root, not table, read_reduced)
        self.dataset = dataset = ready_to_train(dataset, data, table, "datamodule.dataset.left_out")
        splits = dataset.checked_splits(data, split, scheme)
        if not 1 <= fold <= len(splits):
            raise IrmanetError(f"fold={fold} is not between 1 and {len(splits)}, the number of split.folds.")
        self.split = chosen = splits[fold - 1]
        labels, mirrors = dataset.labels(scheme), mirror_labels(dataset, scheme, mirror)
        classes = training_classes(scheme, labels, mirrors, chosen.train)
        log_unlearnable(dataset, scheme, [chosen], classes)
        targets = targets_of(dataset, scheme, classes, hidden=chosen.test[:0]).astype(np.int64)
        train, val = (part if unlabelled else with_targets(targets, part) for part in chosen.parts[:2])
        self.cache = InputCache(root, dataset, torch.device(device))
        with restoring_generators():
            steps, extras = _augmentation(augment, inputs, any(mirrors))
            rows = Rows(self.cache.rows(self.prepare), keep_on_gpu)
        self._serve(
            rows,
            targets if scheme.is_multilabel else np.where(targets < 0, IGNORED, targets),
            train,
            val,
            batch_size=batch_size,
            seed=seed,
            augment=steps,
            sampling=sampling,
            mirror_targets=class_numbers(mirrors, classes, chosen.test) if any(mirrors) else None,
            classes=classes,
            scheme=scheme,
        )
        self.test = chosen.test[[labels[at] is not None for at in chosen.test]]
        self.predict, self._extras = chosen.test, extras

    @classmethod
    def from_overrides(cls, *overrides: str, config_dir: str | Path | None = None, **arguments: Any) -> Self:
        """Build the DataModule from overrides of ``irmanet train``, with that command's split and classes.

        Only the cache is written: there is no run and no MLflow store.

        Args:
            *overrides: Such as ``"data=table"``, ``"data.file=labels.csv"``, ``"input.size=128"`` and
                ``"recipe.batch_size=16"``. ``"model=autoencoder"`` gives feature vectors. Settings that only
                shape the network or its training have no effect here, except ``trainer.accelerator``, which
                says where missing inputs are computed.
            config_dir: A folder of your own config files.
            **arguments: Arguments of the constructor, which override the config.

        Raises:
            IrmanetError: If the overrides are wrong, or the data cannot be trained on as it is.
        """
        with environment.restored():  # Libraries set variables as they load.
            from irmanet.launch.hydra.composing import datamodule_arguments  # Only this needs Hydra.

            with datamodule_arguments(overrides, Path(config_dir) if config_dir else None) as composed:
                return cls(**composed | arguments)

    @classmethod
    def for_stage(
        cls, rows: np.ndarray, targets: np.ndarray, train: np.ndarray, val: np.ndarray, **options: Any
    ) -> Self:
        """Build the DataModule of one stage of ``irmanet train``, from inputs that are prepared already.

        A step's number fixes its batch and seeds the global generators, so that dropout repeats too and
        resuming is exact. Every process validates on all images, so that all agree on when to stop. There
        are no test images, and no ``dataset``, ``split`` or ``prepare``.
        """
        datamodule = cls.__new__(cls)
        datamodule._serve(Rows(rows, keep_on_gpu=True), targets, train, val, **options)
        datamodule._is_stage = True
        return datamodule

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
        self._limit, self.accumulate, self._overfit = limit, accumulate, overfit
        self._is_stage, self._extras, self._passes = False, nn.Module(), 0
        self._agreed_seed: int | None = None

    @property
    def rows(self) -> np.ndarray:
        """Each record's input as it is cached: bytes for an image, and otherwise floats."""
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
        """Send a batch to the device and scale it. In training, seed the generators and augment it."""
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


class _Loader:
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
        share = (0, 1) if self.datamodule._is_stage else self._share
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

    def __init__(self, datamodule: RadiographDataModule) -> None:
        super().__init__(datamodule, "train")
        self._epoch: int | None = None

    def __len__(self) -> int:
        return self.datamodule.batches_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        # A generator, since Lightning asks for the iterator before it has settled its counters.
        data, device, trainer = self.datamodule, self._device, self.datamodule._running_trainer
        if trainer and trainer.train_dataloader is not self:
            trainer = None  # A callback is looking at the batches.
        data._extras.to(device)
        for draw in data.draws(*self._place(trainer), *self._share):
            with nullcontext() if trainer and data._is_stage else restoring_generators():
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
        if data._is_stage:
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


def check_sampling(sampling: Sampling, scheme: Scheme) -> None:
    if sampling not in get_args(Sampling):
        raise IrmanetError(f"sampling={sampling} is neither shuffled nor balanced.")
    if sampling == "balanced" and scheme.is_multilabel:
        raise IrmanetError(
            "sampling=balanced needs one class an image, so leave it out with scheme=multilabel. "
            "In fine-tuning, recipe.loss=weighted favours rare labels."
        )


def _prepare(inputs: InputSettings | FeatureSettings) -> Prepare:
    if not isinstance(inputs, InputSettings):
        is_given = isinstance(inputs, PrecomputedFeatures)
        return GivenVectors() if is_given else FeatureVectors(inputs.model_dump())
    if inputs.size is None:
        raise IrmanetError("input.size is not set, and there is no network to take it from. Give a number.")
    inputs.require_one_picture()
    return SquareImages(inputs.channels(), inputs.paddings, inputs.size)


def _augmentation(
    augment: AugmentSettings | nn.Module | None, inputs: InputSettings | FeatureSettings, mirrors: bool
) -> tuple[nn.Module | None, nn.Module]:
    """Return the augmentation, and the user's part of it, which has to move to the Trainer's device."""
    if not isinstance(augment, AugmentSettings):
        return augment, augment if isinstance(augment, nn.Module) else nn.Module()
    if not (isinstance(inputs, InputSettings) and inputs.size):
        raise IrmanetError("augment changes images, not feature vectors. Leave it out, or give a module.")
    if mirrors and augment.flip:
        raise IrmanetError(
            "augment.flip mirrors an image but keeps its IRMA code, which contradicts recipe.mirror. "
            "Set one of them to false."
        )
    augment.check(inputs.size, len(inputs.layers))
    augment.require_true_labels(inputs.size, len(inputs.layers), mirrors)
    extras = augment.extras()
    return augment.build(inputs.size, len(inputs.layers), extras), extras
