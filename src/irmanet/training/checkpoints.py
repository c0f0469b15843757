"""A run's two newest checkpoints, and the callback that decides when they and the curves are written."""

import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins import CheckpointIO

from irmanet.core.files import replacing, require_format
from irmanet.core.plugins.registry import require_plain_state
from irmanet.core.signals import Interrupted, stop_request
from irmanet.core.tensor_files import Tensors
from irmanet.core.terminal import log
from irmanet.errors import NO_USE_RESUMING, IrmanetError
from irmanet.training.base import TrainingModule
from irmanet.training.batch_picture import BatchPicture
from irmanet.training.batches import count_batches
from irmanet.training.callbacks import KeepBest
from irmanet.training.divergence import DivergedError
from irmanet.training.extensions import check_modules_callbacks
from irmanet.training.lightning_internals import LateCallback, after_module, has_finished, validates_after
from irmanet.training.recorder import Recorder

FORMAT = 3


class Checkpoints(CheckpointIO):
    """Writes checkpoints atomically and in place, and reads the newest that is not damaged.

    Lightning's default writer goes through the temporary folder and swallows a refused write.

    Args:
        stage: The name of the stage that new checkpoints belong to, prefixed with its fold's name.
    """

    def __init__(self, folder: Path, stage: str = "finished") -> None:
        super().__init__()
        self.last, self._previous, self.stage = folder / "last.ckpt", folder / "previous.ckpt", stage

    def whole(self) -> Iterator[Path]:
        """The checkpoints that are not damaged, newest first."""
        for path in filter(Path.exists, (self.last, self._previous)):
            if _is_damaged(path):
                log(f"{path} is damaged, so training goes on from what was saved before it.")
                # Moved aside, or the next save would rotate it over the good checkpoint.
                path.replace(path.with_suffix(".damaged"))
            else:
                yield path

    def is_newest(self, path: Path) -> bool:
        """Whether resuming would take this file. Unlike ``whole``, this moves nothing."""
        usable = (file for file in (self.last, self._previous) if file.exists() and not _is_damaged(file))
        return path == next(usable, None)

    def newest(self) -> Path | None:
        """Return the newest undamaged checkpoint, if it belongs to this stage."""
        for path in self.whole():
            label = self.load_checkpoint(path).get("irmanet", {})
            require_format(path, label, FORMAT)
            return path if label["stage"] == self.stage else None
        return None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # DDP also hands its final weights back through this method, under another name.
        self.write(checkpoint, Path(path), rotate=Path(path) == self.last)

    def write(self, checkpoint: dict[str, Any], path: Path, rotate: bool = False) -> None:
        """Write a checkpoint. With ``rotate``, the file that it replaces becomes ``previous.ckpt``."""
        if path in (self.last, self._previous):
            checkpoint = {**checkpoint, "irmanet": {"format": FORMAT, "stage": self.stage}}
        with replacing(path) as unfinished:
            with unfinished.open("wb") as file:
                try:
                    torch.save(checkpoint, file)
                except RuntimeError as error:
                    # torch's error on closing the archive hides the failed write.
                    raise error.__context__ or error from None
            if rotate and path.exists():
                path.replace(self._previous)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> Any:
        return torch.load(path, map_location="cpu", weights_only=True)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)

    def keep_only(self, spare: Mapping[str, torch.Tensor]) -> None:
        """Store only the weights that the saved model leaves out, which is all that extending needs."""
        self.save_checkpoint({"state_dict": {name: value.cpu() for name, value in spare.items()}}, self.last)

    def spare(self) -> Tensors:
        return self.load_checkpoint(self.last)["state_dict"]


def _is_damaged(path: Path) -> bool:
    """Test the zip's checksums, which torch never does. A file that cannot be read raises instead."""
    with path.open("rb") as file:
        try:
            return zipfile.ZipFile(file).testzip() is not None
        except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError):
            return True


class StageCheckpoint(LateCallback):
    """Saves curves and a checkpoint after each epoch, every so often within one, and when asked to stop.

    Args:
        on_curves: Called when there are new points in the file ``curves``.
        picture: Where to draw the stage's first batch, which is written with the first points.

    Attributes:
        users_callbacks: The user's callbacks by config key. Their state is checked in each checkpoint.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        seconds: float,
        curves: Path,
        on_curves: Callable[[], None],
        picture: Path,
    ) -> None:
        self.checkpoints = checkpoints
        self._seconds, self._on_curves = seconds, on_curves
        self._recorder = Recorder(curves, checkpoints.stage)
        self._picture = BatchPicture(picture, checkpoints.stage)
        self.users_callbacks: dict[str, Callback] = {}
        self._save_after_validation = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        configured = {type(callback) for callback in self.users_callbacks.values()}
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        check_modules_callbacks(one for one in callbacks if type(one) not in configured)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at, data = time.monotonic(), trainer.datamodule  # type: ignore[attr-defined]
        self._classes = data.classes
        self._batch_size = len(data.train) / count_batches(len(data.train), data.batch_size)
        self._recorder.speedometer.go_on()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recorder.speedometer.go_on()

    def on_before_optimizer_step(self, trainer: Trainer, _: LightningModule, optimizer: Any) -> None:
        self._recorder.note_gradients(trainer, optimizer)

    def on_train_batch_start(self, trainer: Trainer, _: LightningModule, batch: Any, batch_idx: int) -> None:
        if trainer.global_step == batch_idx == trainer.global_rank == 0:
            self._picture.take(batch)
        # By the batch's end, the schedule has moved on.
        self._step, self._lr = trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._recorder.speedometer.count(self._batch_size)
        # A checkpoint holds no gradients, so wait until the accumulated gradients are applied.
        if trainer.global_step > self._step:
            end = partial(self._end_step, trainer, (outputs or {}).get("loss"), batch_idx)
            after_module(pl_module, "on_train_batch_end", end)

    def _end_step(self, trainer: Trainer, loss: torch.Tensor | None, batch_idx: int) -> None:
        self._recorder.note_step(trainer, loss, self._lr)
        if batch_idx + 1 < trainer.num_training_batches and trainer.global_step < trainer.max_steps:
            # Resumed from here, Lightning would leave out a validation that comes next.
            self._save_after_validation = validates_after(trainer, batch_idx)
            if not self._save_after_validation:
                self._save_if_due(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._recorder.note_epoch(trainer)
        self._recorder.speedometer.go_on()
        if self._save_after_validation:
            self._save_after_validation = False
            after_module(pl_module, "on_validation_end", partial(self._save_if_due, trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recorder.note_epoch(trainer)
        loss = trainer.callback_metrics.get("train_loss")
        if loss is not None and not loss.isfinite():
            _end_on_best_or_fail(trainer, pl_module)
        if has_finished(trainer):
            # The stage's result is stored next, and is all that resuming needs.
            best = _keeping_best(trainer)
            self._recorder.note_system(trainer)
            self._write_curves(trainer, best.best_step if best else None)
        else:
            self._save(trainer)

    def on_save_checkpoint(self, trainer: Trainer, _: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["recorder"] = self._recorder.state_dict()
        for key, callback in self.users_callbacks.items():
            try:
                require_plain_state(key, checkpoint["callbacks"].get(callback.state_key))
            except IrmanetError as error:
                raise IrmanetError(f"{error} {NO_USE_RESUMING}") from error

    def on_load_checkpoint(self, trainer: Trainer, _: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._recorder.load_state_dict(checkpoint.get("recorder", {}))

    def _save_if_due(self, trainer: Trainer) -> None:
        due = bool(stop_request.received) or time.monotonic() - self._saved_at >= self._seconds
        if trainer.strategy.reduce_boolean_decision(due, all=False) and not trainer.should_stop:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        self._write_curves(trainer)
        trainer.save_checkpoint(self.checkpoints.last, weights_only=False)
        self._saved_at = time.monotonic()
        self._recorder.speedometer.go_on()
        if trainer.strategy.reduce_boolean_decision(bool(stop_request.received), all=False):
            stop_request.raise_if_stopped()
            raise Interrupted(0)  # Another of DDP's processes got the signal.

    def _write_curves(self, trainer: Trainer, kept_step: int | None = None) -> None:
        self._recorder.write(trainer, kept_step)
        self._picture.draw(self._classes)
        if trainer.is_global_zero:
            self._on_curves()


def _keeping_best(trainer: Trainer) -> KeepBest | None:
    """Return the callback that holds the best weights so far, if any does."""
    stoppers = trainer.early_stopping_callbacks
    return next((one for one in stoppers if isinstance(one, KeepBest) and one.has_weights), None)


def _end_on_best_or_fail(trainer: Trainer, module: LightningModule) -> None:
    """After a non-finite loss, which is beyond recovery, stop on the best weights if any, or else raise."""
    assert isinstance(module, TrainingModule)
    if not _keeping_best(trainer):
        raise DivergedError(module)
    if trainer.is_global_zero and not trainer.should_stop:
        log(f"{module.stage}: the loss is no longer finite, so the stage ends on its best weights.")
    trainer.should_stop = True
