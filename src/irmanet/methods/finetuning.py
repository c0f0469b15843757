"""Fine-tuning a pretrained network in two phases: the new head, then everything."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from irmanet.annotator import Annotator
from irmanet.data.augmentation import AugmentSettings
from irmanet.data.datamodule import RowsDataModule
from irmanet.data.dataset import DataSet
from irmanet.data.images import WORKING_SIDE
from irmanet.data.inputs import InputSettings, SquareImages
from irmanet.errors import IrmanetError
from irmanet.methods.method import Fitted, Length, Method, Task
from irmanet.methods.stages import Runner, Stage
from irmanet.models.auxiliary import LEAST_SIZE, TAPS, AuxiliaryHead
from irmanet.models.heads import LinearHead
from irmanet.models.inference import infer
from irmanet.models.learners import Classifier
from irmanet.models.optimisation import Optimisation, OptimiserName, ScheduleName
from irmanet.models.trunk import Trunk, native_size
from irmanet.settings import Fraction, Settings
from irmanet.tensor_files import tensors_digest

_EPOCHS_PER_DECAY = 2


class NetworkSettings(Settings):
    method: Literal["finetuning"]
    name: str
    pretrained: bool


class HeadPhase(Settings):
    """The first phase, which lasts ``epochs`` or ``steps``, whichever is longer."""

    cached: bool
    epochs: NonNegativeInt
    steps: NonNegativeInt
    lr: PositiveFloat
    schedule: ScheduleName


class Recipe(Settings):
    """How the network is trained; conf/recipe explains each setting."""

    name: str
    head: HeadPhase
    head_only: bool
    optimiser: OptimiserName
    lr: PositiveFloat
    schedule: ScheduleName
    weight_decay: NonNegativeFloat
    batch_size: int = Field(ge=2)
    label_smoothing: Fraction
    balance: float = Field(ge=0, le=1)
    auxiliary_loss: NonNegativeFloat
    grid: int = Field(ge=1, le=8)
    batch_norm: bool
    dropout: Fraction
    centre: float = Field(gt=0, le=1)


class FineTuning(Method):
    main_stages = ("finetune",)
    model: NetworkSettings
    input: InputSettings
    recipe: Recipe
    augment: AugmentSettings

    def idle_keys(self, length: Length) -> Sequence[str]:
        idle = self.input.idle_keys()
        if self.recipe.head_only:
            idle += ["trainer.max_epochs", "trainer.max_steps"]
        if not self._fine_tunes(length):
            idle += ["recipe.lr", "recipe.schedule"]
            idle += ["augment"] if self.recipe.head.cached else []
        return idle

    def check(self, dataset: DataSet, length: Length, memory: int | None) -> None:
        if len(self.input.layers) == 2:
            raise IrmanetError("input.layers: a network takes one layer or three.")
        if not (self._fine_tunes(length) or self.recipe.head.epochs or self.recipe.head.steps):
            raise IrmanetError(
                "Neither phase has a step, so nothing would be trained. Raise recipe.head.epochs."
            )
        _try_network(self.model, self._size)
        if self.recipe.auxiliary_loss and (_architecture(self.model) not in TAPS or self._size < LEAST_SIZE):
            raise IrmanetError(
                f"The auxiliary head needs {' or '.join(TAPS)} at {LEAST_SIZE} pixels or more. "
                "Go without it by recipe.auxiliary_loss=0."
            )

    def fit(self, task: Task, runner: Runner) -> Fitted:
        recipe = self.recipe
        annotator = task.start.annotator if task.start else self._untrained(task)
        trunk, head = annotator.embed, annotator.head.get_submodule("layers")
        auxiliary = self._auxiliary_head(task)
        images = task.cache.rows(annotator.prepare)
        augment = self.augment.build(self._size, len(self.input.layers))
        loss = task.loss(recipe.label_smoothing, to_relatives=True, balance=recipe.balance)
        trunk_key = [task.cache.key(annotator.prepare), trunk.arguments, tensors_digest(trunk.state_dict())]

        def train(name: str, learner: Classifier, batches: RowsDataModule) -> None:
            if learner.optimisation.steps:
                shaped_by = [trunk_key, task.labels_key, task.seed, recipe, self.augment]
                runner.train(Stage(name, shaped_by), learner, batches)

        features: Tensor | None = None
        if recipe.head.cached and not task.start:
            features = runner.compute(
                Stage("features", trunk_key, shared=True),
                lambda: {"vectors": infer(trunk, images, runner.device, "frozen features")},
            )["vectors"]
            batches = task.batches(features.numpy(), recipe.batch_size, "head")
            train("head", Classifier(nn.Identity(), head, loss, self.first_phase(batches)), batches)
        elif not task.start:
            batches = task.batches(images, recipe.batch_size, "head", augment)
            plan = self.first_phase(batches)
            train("head", Classifier(trunk, head, loss, plan, frozen=True, auxiliary=auxiliary), batches)

        if self._fine_tunes(task.length):
            batches = task.batches(images, recipe.batch_size, "finetune", augment)
            plan = self.second_phase(batches, task.length)
            train("finetune", Classifier(trunk, head, loss, plan, auxiliary=auxiliary), batches)
            features = None
        return Fitted(annotator, features, spare=auxiliary.state_dict() if auxiliary else {})

    def first_phase(self, batches: RowsDataModule) -> Optimisation:
        head = self.recipe.head
        return self._optimisation(head, max(head.steps, head.epochs * batches.steps_per_epoch), batches)

    def second_phase(self, batches: RowsDataModule, length: Length) -> Optimisation:
        return self._optimisation(self.recipe, length.steps(batches), batches)

    def _optimisation(self, phase: HeadPhase | Recipe, steps: int, batches: RowsDataModule) -> Optimisation:
        return Optimisation(
            lr=phase.lr,
            steps=steps,
            weight_decay=self.recipe.weight_decay,
            optimiser=self.recipe.optimiser,
            schedule=phase.schedule,
            decay_every=max(1, _EPOCHS_PER_DECAY * len(batches.train) // self.recipe.batch_size),
        )

    def _fine_tunes(self, length: Length) -> bool:
        return not self.recipe.head_only and bool(length.max_steps or length.max_epochs)

    @property
    def _size(self) -> int:
        return self.input.size or native_size(self.model.name)

    def _untrained(self, task: Task) -> Annotator:
        recipe, size = self.recipe, self._size
        # Crops are cut from a larger picture, so that they keep their detail.
        cached_size = (
            max(size, min(2 * size, WORKING_SIDE)) if recipe.centre < 1 or self.augment.crop else size
        )
        prepare = SquareImages(self.input.channels(), self.input.padding, cached_size)
        task.seed_weights("trunk")
        trunk = _trunk(self.model, size, recipe.grid, recipe.centre)
        head = LinearHead(trunk.width, len(task.classes), recipe.dropout, recipe.batch_norm)
        return task.annotator(prepare, trunk, head)

    def _auxiliary_head(self, task: Task) -> AuxiliaryHead | None:
        if not self.recipe.auxiliary_loss:
            return None
        task.seed_weights("auxiliary")
        auxiliary = AuxiliaryHead(_architecture(self.model), len(task.classes), self.recipe.auxiliary_loss)
        if task.start:
            auxiliary.load_state_dict(task.start.spare)
        return auxiliary


def _architecture(network: NetworkSettings) -> str:
    return network.name.partition(".")[0]


def _trunk(network: NetworkSettings, size: int, grid: int = 1, centre: float = 1.0) -> Trunk:
    return Trunk(
        _architecture(network), size, grid, centre, weights=network.name if network.pretrained else None
    )


@lru_cache
def _try_network(network: NetworkSettings, size: int) -> None:
    """Fetch the weights, and see that the network takes images of this size."""
    native_size(network.name)
    try:
        with torch.no_grad():
            _trunk(network, size).eval()(torch.zeros(1, 1, size, size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise IrmanetError(f"{network.name} does not work on input.size={size}: {error}") from error
