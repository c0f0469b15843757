"""The ``Method`` base class, with its input ``TrainingTask`` and its result ``Fitted``."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from irmanet.core.fingerprints import derive_seed, fingerprint
from irmanet.core.plugins.registry import Choice
from irmanet.core.seeding import seed_generators
from irmanet.core.settings import Settings
from irmanet.core.tensor_files import Tensors
from irmanet.data.dataset import DataSet
from irmanet.data.records import Record
from irmanet.irma import Scheme
from irmanet.irma.error import image_error
from irmanet.irma.schemes import lineages
from irmanet.methods.network import Network
from irmanet.models.annotator import Annotator
from irmanet.models.flags import Novelty
from irmanet.models.heads import Head
from irmanet.models.inputs.cache import InputCache
from irmanet.models.inputs.prepare import Prepare
from irmanet.models.losses import build_label_loss, build_loss, log_odds
from irmanet.models.retrieval import NO_CLASS, Ranking
from irmanet.models.targets import with_targets
from irmanet.training.datamodule import RadiographDataModule
from irmanet.training.datamodule import check_sampling as check_sampling
from irmanet.training.loaders import Sampling as Sampling
from irmanet.training.range_test import RangeTest
from irmanet.training.settings import Length
from irmanet.training.stages import StageRunner

# For grades and numbers, the weight of the mean loss on "is it above this class?", beside the cross-entropy.
_ORDER_WEIGHT = 4.0


@dataclass(frozen=True)
class Fitted:
    """A method's result.

    Attributes:
        embeddings: Every record's embedding, if a stage has computed them already.
        spare: Trained weights that the Annotator does not need, but further training does.
        pictures: Grey pictures to show, by the name of their row.
        prior_power: The exponent of the training class prior in the head's probabilities:
            1 after plain training, and 0 after balanced training.
        novelty: A novelty detector that overrides the default, which is fitted to the training embeddings.
        range_test: The test that chose the learning rate, if one did.
        metrics: What the method has to report besides the scores.
    """

    annotator: Annotator
    embeddings: Tensor | None = None
    spare: Tensors = field(default_factory=dict)
    pictures: dict[str, Tensor] = field(default_factory=dict)
    prior_power: float = 1.0
    novelty: Novelty | None = None
    range_test: RangeTest | None = None
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class TrainingTask:
    """All that a method needs to train on one fold. It holds no test labels, so none can leak.

    Attributes:
        targets: Each record's number in ``classes``, or ``NO_CLASS``. For several labels, each record has
            a row with 1, 0 or ``NO_CLASS`` (unknown) for each label.
        mirror_targets: The class number of each mirror image; all ``NO_CLASS`` unless the method ``mirrors``.
        mirrorable: Positions of the training and validation records whose mirror image has a label.
        train: Positions of the training records, with or without a class.
        val: Positions of the validation records, likewise.
        uniform: Whether validation weighs all classes equally.
        start: A finished model to train further.
        scored: Positions of the held-out records that this model will be scored on.
        patients: Each record's patient, or its picture's digest if it has none.
        unlabelled: Images to adapt to. None is related to a test or validation image.
    """

    cache: InputCache
    scheme: Scheme
    classes: Sequence[str]
    ranking: Ranking
    targets: np.ndarray
    mirror_targets: np.ndarray
    mirrorable: np.ndarray
    train: np.ndarray
    val: np.ndarray
    uniform: bool
    length: Length
    seed: int
    scored: np.ndarray
    start: Fitted | None = None
    patients: Sequence[str] = ()
    unlabelled: Sequence[Record] = ()

    @property
    def split_key(self) -> str:
        return fingerprint(self.train.tolist(), self.val.tolist())

    @property
    def labels_key(self) -> str:
        return fingerprint(
            self.split_key, self.classes, self.targets.tolist(), self.mirror_targets.tolist(), self.uniform
        )

    def annotator(self, prepare: Prepare, embed: nn.Module, head: nn.Module) -> Annotator:
        return Annotator(prepare, embed, head, self.scheme, self.classes, self.ranking)

    def labelled(self, positions: np.ndarray) -> np.ndarray:
        """Return those ``positions`` whose records have a class, or any known label."""
        return with_targets(self.targets, positions)

    def start_at_prevalence(self, head: Head, prior_power: float = 1.0) -> None:
        """With several labels, initialise the head's bias to the log odds of each label's prevalence.

        Starting from even odds, a short training would be spent on learning that most labels are rare.
        """
        if self.scheme.is_multilabel and not self.start:
            head.set_bias(prior_power * log_odds(torch.from_numpy(self.targets[self.train])))

    def val_weights(self) -> Tensor:
        """Return the weight of a validation image of each class. The weights average 1 over the images."""
        if self.scheme.is_multilabel:
            return torch.ones(len(self.classes))
        counts = torch.from_numpy(self.targets[self.labelled(self.val)]).bincount(minlength=len(self.classes))
        equal_classes = counts.sum() / (counts.count_nonzero() * counts).clamp(min=1)
        return equal_classes if self.uniform else torch.ones(len(counts))

    def loss(
        self,
        smoothing: float,
        to_relatives: bool = False,
        balance: float = 0.0,
        hierarchy: float = 0.0,
        choice: Choice = "cross_entropy",
    ) -> nn.Module:
        """Build the loss for the training images' labels. ``ClassLoss`` explains the settings."""
        train = self.labelled(self.train)
        targets, twins = torch.from_numpy(self.targets[train]), torch.from_numpy(self.mirror_targets[train])
        if self.scheme.is_multilabel:
            return build_label_loss(choice, targets, smoothing)
        # An image with a mirrored class is drawn as that class half of the time.
        counts = torch.cat([targets, targets.where(twins == NO_CLASS, twins)]).bincount() / 2
        scheme, classes, errors = self.scheme, self.classes, None
        if to_relatives and scheme.axes:
            errors = torch.tensor([[image_error(scheme, a, b) for b in classes] for a in classes])
        if scheme.is_ordered:
            places = torch.from_numpy(scheme.places(classes))
            distances = (places[:, None] - places).abs()
            errors, hierarchy = (distances / distances.max()).float(), _ORDER_WEIGHT
        recipe = {"smoothing": smoothing, "balance": balance, "hierarchy": hierarchy}
        nodes = torch.from_numpy(lineages(scheme, classes))
        return build_loss(choice, counts, errors=errors, lineages=nodes, **recipe)

    def batches(
        self,
        rows: np.ndarray,
        batch_size: int,
        stage: str,
        augment: nn.Module | None = None,
        labelled: bool = True,
        sampling: Sampling = "shuffled",
        mixup: float = 0.0,
        cutmix: float = 0.0,
    ) -> RadiographDataModule:
        """Build the DataModule for ``rows``. If they hold several copies of the data set, train on all."""
        train, val = (self.labelled(part) if labelled else part for part in (self.train, self.val))
        mirrors = rows.ndim == 4 and len(self.mirrorable)
        copies = len(rows) // len(self.targets)
        return RadiographDataModule.for_stage(
            rows,
            np.concatenate([self.targets] * copies),
            np.concatenate([train + copy * len(self.targets) for copy in range(copies)]),
            val,
            batch_size=batch_size,
            seed=derive_seed(self.seed, stage, self.start is not None),
            augment=augment,
            mixup=mixup,
            cutmix=cutmix,
            limit=self.length.most_batches,
            accumulate=self.length.accumulate_grad_batches,
            overfit=bool(self.length.overfit_batches),
            sampling=sampling,
            classes=self.classes,
            scheme=self.scheme,
            mirror_targets=self.mirror_targets if mirrors else None,
        )

    def seed_weights(self, part: str) -> None:
        """Seed a part's initial weights, so that they are the same whether earlier stages ran or loaded."""
        seed_generators(derive_seed(self.seed, part))


class Method(Settings):
    """A way to train. Its fields are the top-level config keys that it reads."""

    # The stages that last as long as `Length` says; none in a method that trains no network.
    main_stages: ClassVar[tuple[str, ...]] = ()
    adapts: ClassVar[bool] = False  # Whether it learns from `data.unlabelled`.

    @property
    def feature_file(self) -> Path | None:
        """The table that stands in for the image files, if any."""
        return None

    def trained_stages(self, length: Length) -> dict[str, bool]:
        """Return the stages that Lightning can train, in order, and whether these settings use each."""
        return {}

    def mirrors(self, length: Length) -> bool:
        """Whether the method also trains on mirror images, labelled with their mirrored IRMA codes."""
        return False

    @property
    def network(self) -> Network | None:
        """The network that the method starts from, if any."""
        return None

    def batches(self, images: int, length: Length) -> int:
        """Return the number of batches in an epoch of a main stage, given this many training images."""
        return 0

    def unused_keys(self, length: Length) -> Sequence[str]:
        """Return the config keys that are unused, given the other settings."""
        return ()

    def check(self, dataset: DataSet, length: Length, memory: int | None) -> None:
        """Refuse settings that would fail later, before any job starts. ``memory`` is in bytes, if known."""

    def check_network(self) -> None:
        """Check the network and its initial weights. A model that is trained further has both already."""

    def check_labels(self, scheme: Scheme, classes: int) -> None:
        """Check the settings that depend on the kind and number of labels, such as the loss."""

    def check_module(self, dataset: DataSet, scheme: Scheme, classes: int, length: Length) -> None:
        """Try the subclass that ``model.module`` names, and refuse one that no stage would use."""

    def check_mirroring(self, scheme: Scheme, length: Length) -> None:
        """Refuse settings that contradict training on mirror images."""

    def check_augmentation(self, scheme: Scheme, length: Length) -> None:
        """Refuse augmentations after which a label would be wrong."""

    def fit(self, task: TrainingTask, runner: StageRunner) -> Fitted:
        """Train on one fold, by handing stages to ``runner``."""
        raise NotImplementedError
