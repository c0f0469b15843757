"""The callback that decides when a stage's checkpoints and curves are written."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint

from irmanet.core.plugins.registry import require_plain_state
from irmanet.core.signals import Interrupted, stop_request
from irmanet.core.terminal import log
from irmanet.errors import NO_USE_RESUMING, IrmanetError
from irmanet.training.callbacks import KeepBest
from irmanet.training.checkpoints import Checkpoints
from irmanet.training.curves import Point, extend_curves
from irmanet.training.ddp import ErrorPipe
from irmanet.training.divergence import DivergedError
from irmanet.training.modules import TrainingModule

_STEPS_PER_POINT = 10


class StageCheckpoint(Checkpoint):
    """Saves curves and a checkpoint after each epoch, every so often within one, and when asked to stop.

    Args:
        name: The stage's name, which prefixes the names of its curves.
        on_curves: Called when there are new points in the file ``curves``.
    """

    def __init__(
        self, name: str, checkpoints: Checkpoints, seconds: float, curves: Path, on_curves: Callable[[], None]
    ) -> None:
        self.name, self.checkpoints = name, checkpoints
        self._seconds, self._curves, self._on_curves = seconds, curves, on_curves
        self.errors = ErrorPipe()
        self.users_callbacks: dict[str, Callback] = {}
        self._save_after_validation = False
        self._pending: list[tuple[str, int, Any, int]] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning has just installed a handler that stops without saving.
        if trainer.world_size > 1:
            stop_request.defer_for_good()
        else:
            stop_request.listen()
        self._saved_at = time.monotonic()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        # By the batch's end, the schedule has moved on.
        self._step, self._lr = trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step == self._step:
            return  # A checkpoint holds no gradients, so wait until the accumulated gradients are applied.
        if trainer.global_step % _STEPS_PER_POINT == 0:
            loss, shares = outputs["loss"], trainer.accumulate_grad_batches
            self._note(trainer, {"batch_loss": loss if shares == 1 else loss * shares, "lr": self._lr})
        if batch_idx + 1 < trainer.num_training_batches and trainer.global_step < trainer.max_steps:
            # Resumed from here, Lightning would leave out a validation that comes next.
            self._save_after_validation = _validates_after(trainer, batch_idx)
            if not self._save_after_validation:
                self._save_if_due(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._note_logged(trainer, "val_")
        if self._save_after_validation:
            self._save_after_validation = False
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note_logged(trainer, "train_")
        with self.errors.sending():
            loss = trainer.callback_metrics.get("train_loss")
            if loss is not None and not loss.isfinite():
                _end_on_best_or_fail(trainer, pl_module)
            if trainer.fit_loop.done:
                # The stage's result is stored next, and is all that resuming needs.
                self._write_curves(trainer)
            else:
                self._save(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        for key, callback in self.users_callbacks.items():
            try:
                require_plain_state(key, checkpoint["callbacks"].get(callback.state_key))
            except IrmanetError as error:
                raise IrmanetError(f"{error} {NO_USE_RESUMING}") from error
        checkpoint["should_stop"] = trainer.should_stop  # A stop can be waiting for min_epochs.

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        trainer.should_stop = checkpoint.get("should_stop", False)
        _close_epoch(checkpoint["loops"]["fit_loop"])

    def _save_if_due(self, trainer: Trainer) -> None:
        due = bool(stop_request.received) or time.monotonic() - self._saved_at >= self._seconds
        if trainer.strategy.reduce_boolean_decision(due, all=False) and not trainer.should_stop:
            with self.errors.sending():
                self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        self._write_curves(trainer)
        trainer.save_checkpoint(self.checkpoints.last, weights_only=False)
        self._saved_at = time.monotonic()
        if trainer.strategy.reduce_boolean_decision(bool(stop_request.received), all=False):
            stop_request.raise_if_stopped()
            raise Interrupted(0)  # Another of DDP's processes got the signal.

    def _note_logged(self, trainer: Trainer, prefix: str) -> None:
        self._note(
            trainer, {k: value for k, value in trainer.callback_metrics.items() if k.startswith(prefix)}
        )

    def _note(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        # Tensors stay on their device until they are written, so that a step never waits for a GPU.
        now = time.time_ns() // 1_000_000
        self._pending += [
            (f"{self.name}/{k}", trainer.global_step, value, now) for k, value in metrics.items()
        ]

    def _write_curves(self, trainer: Trainer) -> None:
        pending, self._pending = self._pending, []
        if trainer.is_global_zero:
            extend_curves(
                self._curves, [Point(name, step, float(value), at) for name, step, value, at in pending]
            )
            self._on_curves()


def _end_on_best_or_fail(trainer: Trainer, module: LightningModule) -> None:
    """After a non-finite loss, which is beyond recovery, stop on the best weights if any, or else raise."""
    assert isinstance(module, TrainingModule)
    if not any(isinstance(kept, KeepBest) and kept.has_weights for kept in trainer.early_stopping_callbacks):
        raise DivergedError(module, "the loss is not finite")
    if trainer.is_global_zero and not trainer.should_stop:
        log(f"{module.stage}: the loss is no longer finite, so the stage ends on its best weights.")
    trainer.should_stop = True


def _validates_after(trainer: Trainer, batch_idx: int) -> bool:
    in_epoch = (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0
    return trainer.enable_validation and in_epoch and (batch_idx + 1) % (trainer.val_check_batch or 1) == 0


def _close_epoch(loop: dict[str, Any]) -> None:
    """Mark a finished epoch as completed, or a resumed Lightning would repeat ``on_train_epoch_end``."""
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if epochs["total"]["processed"] > epochs["total"]["completed"]:
        for count in epochs.values():
            count["completed"] = count["processed"]
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
