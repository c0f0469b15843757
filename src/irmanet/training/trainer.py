"""One stage's training under Lightning, with its progress bar, curves and checkpoints."""

import logging
import multiprocessing
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from irmanet.config.run_config import TrainerSettings
from irmanet.errors import IrmanetError
from irmanet.inputs.datamodule import RowsDataModule
from irmanet.models.lightning_modules import TrainingModule
from irmanet.runs.curves import Point, extend_curves
from irmanet.terminal import progress
from irmanet.training.batch_norm import WholeBatchNorm
from irmanet.training.checkpoints import Checkpoints
from irmanet.training.signals import Interrupted, stop_request

_STEPS_PER_POINT = 10

# At import, so that it holds in DDP's processes too. Lightning's advice is for those who wire it themselves.
for _library in ("pytorch_lightning", "lightning_fabric"):
    logging.getLogger(_library).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=_library)


def train(
    module: TrainingModule, batches: RowsDataModule, settings: TrainerSettings, keeper: "Keeper"
) -> None:
    """Train from the stage's newest checkpoint, or from the start."""
    distributed = settings.processes > 1
    norms = [WholeBatchNorm()] if distributed and settings.on_gpu else []  # torch has it for GPUs only.
    trainer = Trainer(
        accelerator=settings.device.type,
        devices=settings.processes,
        # Spawned for this stage alone, so no other process repeats the sweep, the test or the logging.
        strategy=DDPStrategy(start_method="spawn", find_unused_parameters=True) if distributed else "auto",
        precision=settings.chosen_precision,
        gradient_clip_val=settings.gradient_clip_val,
        max_epochs=-1,
        max_steps=module.optimisation.steps,
        limit_val_batches=1.0 if len(batches.val) else 0,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        callbacks=[ProgressBar(keeper.name), keeper],
        # Without this, Lightning would take a Slurm allocation's ranks and requeue jobs on its own.
        plugins=[keeper.checkpoints, LightningEnvironment(), *norms],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if distributed:
        module.cpu()  # An earlier stage may have left it on a GPU, whose memory the processes would share.
    module.compile_mode = settings.compile
    start = keeper.checkpoints.newest()
    with stop_request.deferred(_stop_workers):
        try:
            trainer.fit(module.train(), datamodule=batches, ckpt_path=start)
        except ProcessExitedException:
            stop_request.honour()
            raise
        except ProcessRaisedException as error:  # It carries a process's traceback as text.
            kind, _, message = str(error).strip().rpartition("\n")[2].partition(": ")
            if kind.endswith(IrmanetError.__name__):
                raise IrmanetError(message) from error
            raise


def _stop_workers() -> None:
    for worker in multiprocessing.active_children():
        worker.terminate()


class Keeper(Checkpoint):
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
                self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note_logged(trainer, "val_")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note_logged(trainer, "train_")
        if trainer.should_stop or trainer.global_step >= trainer.max_steps:
            self._write_curves(trainer)  # The stage's result is stored next, and is all that resuming needs.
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


class ProgressBar(Callback):
    """One bar for the whole stage, with the newest validation figures."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._bar: Any = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._bar = progress(self._name, trainer.max_steps, "step", done=trainer.global_step)

    def on_train_batch_end(self, *args: Any) -> None:
        if self._bar is not None:
            self._bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            figures = {
                k: float(value) for k, value in trainer.callback_metrics.items() if k.startswith("val_")
            }
            self._bar.set_postfix(figures, refresh=False)

    def on_train_end(self, *args: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_exception(self, *args: Any) -> None:
        self.on_train_end()
