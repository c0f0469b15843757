"""The learning-rate range test (Smith, 2017): train a copy at a rising rate until the loss turns upwards.

Lightning's ``Tuner.lr_find`` does not serve. It looks for the steepest fall of the training batches' loss,
which with a trained head hardly falls and differs more from batch to batch than from rate to rate.
Here the loss is always measured on the same images, and the rate follows from where it rises.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.plugins.environments import LightningEnvironment

from irmanet.core.seeding import seed_generators
from irmanet.core.signals import stop_request
from irmanet.core.tensor_files import Tensors
from irmanet.core.terminal import progress
from irmanet.errors import NO_USE_RESUMING, IrmanetError
from irmanet.training.base import TrainingModule
from irmanet.training.batches import Draw, Rows, count_batches, restoring_generators
from irmanet.training.datamodule import RadiographDataModule
from irmanet.training.labeller import Labeller
from irmanet.training.lightning_internals import silence_known_messages
from irmanet.training.settings import TrainerSettings
from irmanet.training.trainer import restoring_determinism

FIRST_RATE = 2e-6
STEPS_PER_DOUBLING = 3
SAFE_RATE = 1e-4  # Pretrained transformers bear it too.
_DOUBLINGS = 22  # Up to 8, since SGD's rates are far higher than Adam's.
_IMAGES = 64
_NOISE = 0.05  # A change by less than this share of the loss of guessing says nothing.
_MARGIN = 7  # The chosen rate is this many times below the turn.
_FLAGS = ("benchmark", "deterministic", "gradient_clip_algorithm")


@dataclass(frozen=True)
class RangeTest:
    """A range test's curve, and the rate that follows from it.

    Attributes:
        rates: The rates at which the loss was measured.
        losses: The recipe's loss on training images that the test does not train on.
        guess: The loss of giving every image the same answer, as a ruined network does.
        lr: The chosen rate.
    """

    rates: list[float]
    losses: list[float]
    guess: float
    lr: float

    @classmethod
    def of(cls, rates: Sequence[float], losses: Sequence[float], guess: float) -> Self:
        """Choose the rate for a curve. It has two digits, so that it can be typed as it is printed."""
        test = cls(list(rates), list(losses), guess, SAFE_RATE)
        lr = (test.turn or math.inf) / _MARGIN
        return replace(test, lr=float(f"{min(lr, SAFE_RATE) if test.problem else lr:.1e}"))

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        values: dict[str, Any] = {name: tensor.tolist() for name, tensor in tensors.items()}
        return cls(**values)

    def tensors(self) -> Tensors:
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in vars(self).items()}

    @property
    def _lowest(self) -> float:
        return min(filter(math.isfinite, self.losses), default=math.nan)

    @property
    def turn(self) -> float | None:
        """The rate at which the loss has risen halfway from its lowest to that of guessing.

        None unless the loss stays higher for two measurements, or is no longer finite.
        """
        ceiling = self._lowest + max((self.guess - self._lowest) / 2, _NOISE * abs(self.guess))
        below = [at for at, loss in enumerate(self.losses) if loss <= ceiling]
        after = self.losses[below[-1] + 1 :] if below else []
        if len(after) < 2 and all(map(math.isfinite, after)):
            return None
        at = below[-1]
        share = (ceiling - self.losses[at]) / (after[0] - self.losses[at]) if math.isfinite(after[0]) else 0
        return self.rates[at] * (self.rates[at + 1] / self.rates[at]) ** share

    @property
    def problem(self) -> str | None:
        """Why the test is inconclusive, if it is."""
        if not math.isfinite(self.losses[0]):
            return "the loss is not finite"
        if self.turn is None:
            return f"the loss did not rise at any rate up to {self.rates[-1]:.2g}"
        if not self.guess - self._lowest > _NOISE * abs(self.guess):
            return "the network did little better than guessing, so the harm of a high rate might not show"
        return None


@restoring_determinism()
@restoring_generators()
def run_range_test(
    module: TrainingModule, batches: RadiographDataModule, settings: TrainerSettings, stage: str
) -> RangeTest:
    """Run the test on one device, on copies of the module and the batches, without the user's callbacks."""
    data = copy.copy(batches)
    try:
        module, data.augment = copy.deepcopy((module, batches.augment))
    except (TypeError, RuntimeError) as error:
        raise IrmanetError(
            f"recipe.lr=auto tests a copy of the network, but a part of your own cannot be copied ({error}). "
            f"Train a new run with a number as recipe.lr. {NO_USE_RESUMING}"
        ) from error
    steps = _DOUBLINGS * STEPS_PER_DOUBLING
    module.optimisation = replace(module.optimisation, lr=FIRST_RATE, steps=steps, schedule="constant")
    module.stage, module.configure_callbacks = stage, list  # type: ignore[method-assign]
    data.storage = Rows(batches.rows, keep_on_gpu=False)
    if settings.on_gpu:  # One GPU may hold only its share of a batch.
        data.batch_size = max(2, math.ceil(batches.batch_size / settings.world_size))
        data.accumulate *= round(batches.batch_size / data.batch_size)
    rising = _RisingRate(_hold_out(data), stage)
    silence_known_messages()
    trainer = Trainer(
        accelerator=settings.device.type,
        devices=1,
        precision=settings.chosen_precision,
        gradient_clip_val=settings.gradient_clip_val,
        accumulate_grad_batches=data.accumulate,
        max_epochs=-1,
        max_steps=steps,
        limit_val_batches=0,
        callbacks=[rising],
        plugins=[LightningEnvironment()],
        logger=DummyLogger(),  # For a subclass that uses self.logger.
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **{name: value for name, value in settings.flags.items() if name in _FLAGS},
    )
    seed_generators(data.seed or 0)
    with stop_request.deferred():
        trainer.fit(module.train(), datamodule=data)
    return rising.test


def _hold_out(data: RadiographDataModule) -> RadiographDataModule:
    """Take a few training images out of ``data``, and return a copy that serves them, without mixing."""
    order = np.random.default_rng(data.seed).permutation(data.train)
    count = max(2, min(_IMAGES, len(order) // 4))
    held_out = copy.copy(data)
    held_out.train, held_out.mixing = order[:count], None
    if len(order) >= 2 * count:
        data.train = order[count:]
    return held_out


class _RisingRate(Callback):
    """Raises the rate with each step, measures the loss at each doubling, and stops once that has turned."""

    test: RangeTest

    def __init__(self, held_out: RadiographDataModule, stage: str) -> None:
        self._held_out, self._stage = held_out, stage
        self._losses: list[float] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        groups = trainer.optimizers[0].param_groups
        self._scales = [group["lr"] / (groups[0]["lr"] or FIRST_RATE) for group in groups]
        data, device = self._held_out, pl_module.device
        parts = np.array_split(data.train, count_batches(len(data.train), data.batch_size))
        loaded = [data.load(Draw(positions, seed), device) for seed, positions in enumerate(parts)]
        self._batches = trainer.precision_plugin.convert_input(loaded)
        self._progress = progress(self._stage, None, "step")
        self._measure(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        # Not by a schedule, since a subclass's configure_optimizers may bring its own.
        for group, scale in zip(trainer.optimizers[0].param_groups, self._scales, strict=False):
            group["lr"] = scale * _rate(trainer.global_step + 1)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        stop_request.raise_if_stopped()
        if trainer.global_step == len(self._losses) * STEPS_PER_DOUBLING:
            self._progress.update(STEPS_PER_DOUBLING)
            self._measure(trainer)

    def on_train_end(self, *_: Any) -> None:
        self._progress.close()

    def _measure(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        assert isinstance(module, Labeller)
        # In training mode, since batch normalisation's running statistics lag behind the weights.
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            seed_generators(0)  # The same dropout every time.
            logits = torch.cat([module(inputs).float() for inputs, _ in self._batches])
            targets = torch.cat([targets for _, targets in self._batches])
            if not self._losses:
                self._guess = float(module.loss(logits.mean(0).repeat(len(logits), 1), targets).mean())
            loss = float(module.loss(logits, targets).mean())
        self._losses.append(loss)
        rates = [_rate(at * STEPS_PER_DOUBLING) for at in range(len(self._losses))]
        self.test = RangeTest.of(rates, self._losses, self._guess)
        trainer.should_stop = self.test.turn is not None or not math.isfinite(loss)


def _rate(step: int) -> float:
    return FIRST_RATE * 2 ** (step / STEPS_PER_DOUBLING)
