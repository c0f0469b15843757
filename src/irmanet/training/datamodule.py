"""The DataModule that ``irmanet train`` and a user's own Trainer share: reading, splitting and caching."""

from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import nn

from irmanet.core import environment
from irmanet.data.dataset import read_source, ready_to_train
from irmanet.data.sources import Source, matched
from irmanet.data.splits import SplitSettings
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.models.inputs.augmentation import AugmentSettings
from irmanet.models.inputs.cache import InputCache
from irmanet.models.inputs.features import FeatureSettings, FeatureVectors, GivenVectors, PrecomputedFeatures
from irmanet.models.inputs.field import square_input
from irmanet.models.inputs.prepare import InputSettings, Prepare
from irmanet.models.targets import (
    class_numbers,
    log_unlearnable,
    mirror_labels,
    targets_of,
    training_classes,
    with_targets,
)
from irmanet.training.batches import Rows, restoring_generators
from irmanet.training.loaders import Batch as Batch
from irmanet.training.loaders import CachedDataModule, Sampling

IGNORED = -100  # The target of an image that has none of the classes. torch's losses ignore this number.


class RadiographDataModule(CachedDataModule):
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
        mixup: The alpha of mixup, or 0 for none. A mixed image has the target of one of its two sources,
            drawn by their shares, so any loss is right on average. A ``Classifier`` weighs both targets.
        cutmix: The alpha of CutMix, likewise. With both, each batch gets one of them.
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
        mixup: float = 0.0,
        cutmix: float = 0.0,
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
        for name, value in {"mirror": mirror, "mixup": mixup, "cutmix": cutmix}.items():
            if value and not isinstance(inputs, InputSettings):
                raise IrmanetError(f"{name}={value} needs images, not feature vectors. Leave it out.")
        data, scheme = matched(data, scheme, split.balance_on)
        root = Path(cache_root).expanduser().resolve()
        table = inputs.file if isinstance(inputs, PrecomputedFeatures) else None
        self.inputs, self.prepare, self.read_reduced = inputs, _prepare(inputs), read_reduced
        dataset = read_source(data, root, not table, read_reduced, resolution=self.prepare.resolution)
        self.dataset = dataset = ready_to_train(dataset, data, table, "datamodule.dataset.left_out")
        if isinstance(inputs, InputSettings):
            inputs.log_lost_detail(dataset.records)
        splits = dataset.checked_splits(data, split, scheme)
        if not 1 <= fold <= len(splits):
            raise IrmanetError(f"fold={fold} is not between 1 and {len(splits)}, the number of split.folds.")
        self.split = chosen = splits[fold - 1]
        labels, mirrors = dataset.labels(scheme), mirror_labels(dataset, scheme, mirror)
        classes = training_classes(scheme, labels, mirrors, chosen)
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
            mixup=mixup,
            cutmix=cutmix,
            sampling=sampling,
            mirror_targets=class_numbers(mirrors, classes, chosen.test) if any(mirrors) else None,
            classes=classes,
            scheme=scheme,
        )
        self.test = chosen.test[[labels[at] is not None for at in chosen.test]]
        self.predict, self.extras = chosen.test, extras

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
        datamodule.is_stage = True
        return datamodule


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
    return square_input(inputs, inputs.size)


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
