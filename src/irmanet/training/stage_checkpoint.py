"""The callback that decides when a stage's checkpoints and curves are written."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint

from irmanet.errors import IrmanetError
from irmanet.runs.curves import Point, extend_curves
from irmanet.training.checkpoints import Checkpoints
from irmanet.training.ddp import ErrorPipe
from irmanet.training.signals import Interrupted, stop_request

_STEPS_PER_POINT = 10


class StageCheckpoint(Checkpoint):
    """Saves curves and a checkpoint after each epoch, every so often within one, and when asked to stop.

    Args:
        name: The stage's, which its curves start with.
        on_curves: Called when there are new points in the file ``curves``.
    """

    def __init__(
        self, name: str, checkpoints: Checkpoints, seconds: float, curves: Path, on_curves: Callable[[], None]
    ) -> None:
        self.name, self.checkpoints = name, checkpoints
        self._seconds, self._curves, self._on_curves = seconds, curves, on_curves
        self.errors = ErrorPipe()
        self._pending: list[tuple[str, int, Any, int]] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning has just installed a handler that stops without saving.
        if trainer.world_size > 1:
            stop_request.defer_for_good()
        else:
            stop_request.listen()
        self._saved_at = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step % _STEPS_PER_POINT == 0:
            self._note(
                trainer, {"batch_loss": outputs["loss"], "lr": trainer.optimizers[0].param_groups[0]["lr"]}
            )
        if batch_idx + 1 < trainer.num_training_batches and trainer.global_step < trainer.max_steps:
            due = bool(stop_request.received) or time.monotonic() - self._saved_at >= self._seconds
            if trainer.strategy.reduce_boolean_decision(due, all=False):
                with self.errors.sending():
                    self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note_logged(trainer, "val_")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note_logged(trainer, "train_")
        with self.errors.sending():
            loss = trainer.callback_metrics.get("train_loss")
            if loss is not None and not loss.isfinite():
                raise IrmanetError("Training diverged: the loss is not finite. Try a lower learning rate.")
            if trainer.should_stop or trainer.global_step >= trainer.max_steps:
                # The stage's result is stored next, and is all that resuming needs.
                self._write_curves(trainer)
            else:
                self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        self._write_curves(trainer)
        trainer.save_checkpoint(self.checkpoints.last, weights_only=False)
        self._saved_at = time.monotonic()
        if trainer.strategy.reduce_boolean_decision(bool(stop_request.received), all=False):
            stop_request.honour()
            raise Interrupted(0)  # Another of DDP's processes got the signal.

    def _note_logged(self, trainer: Trainer, prefix: str) -> None:
        self._note(
            trainer, {k: value for k, value in trainer.callback_metrics.items() if k.startswith(prefix)}
        )

    def _note(self, trainer: Trainer, figures: dict[str, Any]) -> None:
        # Tensors stay on their device until they are written, so that a step never waits for a GPU.
        now = time.time_ns() // 1_000_000
        self._pending += [
            (f"{self.name}/{k}", trainer.global_step, value, now) for k, value in figures.items()
        ]

    def _write_curves(self, trainer: Trainer) -> None:
        pending, self._pending = self._pending, []
        if trainer.is_global_zero:
            extend_curves(
                self._curves, [Point(name, step, float(value), at) for name, step, value, at in pending]
            )
            self._on_curves()
