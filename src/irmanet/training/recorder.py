"""Collects a stage's curves: loss, learning rate, gradient norm, speed, and what ``self.log`` gets."""

import math
import time
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from torch import Tensor
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer

from irmanet.training.curves import (
    GRAD_NORM,
    KEPT_STEP,
    LOGGED,
    RENAMED,
    SCORES,
    SYSTEM,
    Point,
    extend_curves,
    logged_metrics,
)
from irmanet.training.lightning_internals import logged_on_epoch, logged_on_step, unscaled
from irmanet.training.scores import ValidationScores
from irmanet.training.system_metrics import Speedometer, peak_memory

_STEPS_PER_POINT = 10
_SECONDS_PER_SYSTEM_POINT = 5


class Recorder:
    """Notes points, and adds them to the file ``curves`` on request.

    Tensors stay on their device until they are written, so that a step never waits for a GPU. Of a value
    that is logged on steps, the latest becomes a point at every tenth step, validation and epoch's end.
    """

    def __init__(self, curves: Path, stage: str) -> None:
        self._curves, self._stage = curves, stage
        self._points: list[Point] = []
        self._seen: dict[str, Tensor] = {}
        self._latest: dict[str, tuple[int, Any]] = {}
        self.speedometer = Speedometer()

    def note_gradients(self, trainer: Trainer, optimiser: Optimizer) -> None:
        """Call this before each optimiser step, and before the gradients are clipped."""
        if (step := trainer.global_step + 1) % _STEPS_PER_POINT and step != trainer.max_steps:
            return
        gradients = (weight.grad for group in optimiser.param_groups for weight in group["params"])
        if dense := [gradient.to_dense() for gradient in gradients if gradient is not None]:
            self._note(GRAD_NORM, step, unscaled(trainer, optimiser, get_total_norm(dense)))

    def note_system(self, trainer: Trainer) -> None:
        """Note the speed since the last such point, and the peak memory."""
        if self.speedometer.seconds:
            megabytes = peak_memory(trainer.strategy.root_device) / 1e6
            self._note("images_per_second", trainer.global_step, self.speedometer.read(), SYSTEM)
            self._note("peak_memory_megabytes", trainer.global_step, megabytes, SYSTEM)

    def note_step(self, trainer: Trainer, loss: Tensor | None, lr: float) -> None:
        """Call this after each optimiser step."""
        self._look_at_step(trainer)
        if (step := trainer.global_step) % _STEPS_PER_POINT == 0:
            if loss is not None:  # A training step may skip its batch.
                shares = trainer.accumulate_grad_batches
                self._note("batch_loss", step, loss if shares == 1 else loss * shares)
            self._note("lr", step, lr)
            self._note_latest()
        if self.speedometer.seconds >= _SECONDS_PER_SYSTEM_POINT:
            self.note_system(trainer)

    def note_epoch(self, trainer: Trainer) -> None:
        """Call this after each epoch and each validation."""
        self._look_at_step(trainer)
        values = logged_on_epoch(trainer)
        for name in values.keys() & SCORES:
            if not _is_irmanets(trainer, name):  # The second curve marks the value as the user's.
                values[LOGGED + name] = values[name]
        self._latest |= {name: (trainer.global_step, value) for name, value in values.items()}
        self._note_latest()

    def write(self, trainer: Trainer, kept_step: int | None = None) -> None:
        """Write the new points. ``kept_step`` is that of the best weights, if the stage ends on them now."""
        points, self._points = self._points, []
        if not trainer.is_global_zero:
            return
        points = [point._replace(value=float(point.value)) for point in points]
        # float16's gradients overflow now and then by design, and that step is skipped.
        norm = f"{self._stage}/{GRAD_NORM}"
        extend_curves(self._curves, [one for one in points if one.name != norm or math.isfinite(one.value)])
        if kept_step is not None and logged_metrics(self._curves, [self._stage]):
            self._note(KEPT_STEP, trainer.global_step, float(kept_step))
            self.write(trainer)

    def state_dict(self) -> dict[str, tuple[int, Any]]:
        return dict(self._latest)

    def load_state_dict(self, state: dict[str, tuple[int, Any]]) -> None:
        self._latest = dict(state)

    def _look_at_step(self, trainer: Trainer) -> None:
        for name, value in logged_on_step(trainer).items():
            if value is not self._seen.get(name):
                self._seen[name], self._latest[name] = value, (trainer.global_step, value.detach())

    def _note_latest(self) -> None:
        for name, (step, value) in self._latest.items():
            if value.numel() == 1:
                self._note(RENAMED.get(name, name), step, value)
            else:  # A torchmetrics Metric with a value for each class.
                for number, item in enumerate(value.flatten()):
                    self._note(f"{name}/{number}", step, item)
        self._latest = {}

    def _note(self, name: str, step: int, value: Any, prefix: str = "") -> None:
        self._points.append(Point(f"{prefix}{self._stage}/{name}", step, value, time.time_ns() // 1_000_000))


def _is_irmanets(trainer: Trainer, score: str) -> bool:
    callbacks = trainer.callbacks if trainer.validating else []  # type: ignore[attr-defined]
    return any(isinstance(one, ValidationScores) and score in one.logged for one in callbacks)
