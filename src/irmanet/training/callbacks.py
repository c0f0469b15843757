"""Callbacks for early stopping, the best epoch and progress."""

import math
import sys
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping, TQDMProgressBar
from tqdm import tqdm

from irmanet.core.tensor_files import Tensors
from irmanet.core.terminal import log, progress
from irmanet.errors import NO_USE_RESUMING, IrmanetError
from irmanet.training.averaging import MovingAverage
from irmanet.training.lightning_internals import LateCallback, holds_average, logged_names
from irmanet.training.monitor import Monitor, never_logged


class KeepBest(EarlyStopping):
    """Early stopping that can restore the best weights, also in a run that was killed and resumed.

    The monitored value is read wherever it was logged: after each validation, or else after each epoch.

    Attributes:
        best_step: The step of the weights that will be restored.
    """

    best_step: int | None = None
    _best: Tensors | None = None
    _validated: Tensors | None = None
    _has_validated = _is_of_validation = False

    def __init__(
        self, monitor: Monitor, patience: int | None, restore: bool, average: MovingAverage | None
    ) -> None:
        mode = "max" if monitor.higher_is_better else "min"
        super().__init__(
            monitor.name,
            patience=patience or sys.maxsize,
            mode=mode,
            check_finite=False,
            check_on_train_epoch_end=False,
        )
        self._restore, self._average = restore, average

    @property
    def has_weights(self) -> bool:
        return self._best is not None

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # A weight-averaging callback has its average swapped in now, but no longer in on_validation_end.
        if self._restore and self._validated is None and not trainer.sanity_checking:
            self._validated = self._copy(trainer.lightning_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._has_validated = True
            if self.monitor in logged_names(trainer):
                self._is_of_validation = True
                self._judge(trainer, pl_module)
        self._validated = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = trainer.callback_metrics
        if self.monitor in logged:
            if self.monitor in logged_names(trainer) and not self._is_of_validation:
                self._judge(trainer, pl_module)
        elif self._has_validated or not (trainer.enable_validation or self.monitor.startswith("val_")):
            raise IrmanetError(f"{never_logged(self.monitor, logged)} {NO_USE_RESUMING}")

    def _judge(self, trainer: Trainer, module: LightningModule) -> None:
        if (count := trainer.callback_metrics[self.monitor].numel()) != 1:
            raise IrmanetError(
                f"trainer.monitor={self.monitor} has {count} values. Log their mean too, and monitor that. "
                f"{NO_USE_RESUMING}"
            )
        super().on_validation_end(trainer, module)  # Lightning's comparison, which works in any hook.
        if self._restore and self.wait_count == 0:
            self._best, self.best_step = self._validated or self._copy(module), trainer.global_step

    def _copy(self, module: LightningModule) -> Tensors:
        weights = self._average.weights(module) if self._average else module.state_dict()
        return {name: value.to("cpu", copy=True) for name, value in weights.items()}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._best is not None:
            pl_module.load_state_dict(self._best)
            self._best = None

    def on_load_checkpoint(self, trainer: Trainer, _: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Before format 3, checkpoints held unaveraged best weights. The validated average is lost.
        if self._restore and checkpoint["irmanet"]["format"] < 3 and holds_average(checkpoint):
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "best_weights": self._best, "best_step": self.best_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._best, self.best_step = state_dict["best_weights"], state_dict.get("best_step")


class StageProgressBar(TQDMProgressBar):
    """Lightning's bar, over the whole stage instead of one epoch, and on standard error."""

    _bar: tqdm | None = None

    def __init__(self, stage: str) -> None:
        super().__init__()
        self._stage = stage

    def init_train_tqdm(self) -> Any:
        self._bar = tqdm(
            desc=self._stage,
            total=self.trainer.max_steps,
            initial=self.trainer.global_step,
            disable=self.is_disabled,
            leave=False,
            dynamic_ncols=True,
            # Short enough for the validation metrics to fit in 80 columns.
            bar_format="{desc} |{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}",
        )
        return self._bar

    def init_validation_tqdm(self) -> Any:
        return tqdm(disable=True)

    def on_train_epoch_start(self, *_: Any) -> None:
        """Do nothing, since Lightning would reset the bar."""

    def on_train_batch_end(self, *_: Any) -> None:
        self.train_progress_bar.update(self.trainer.global_step - self.train_progress_bar.n)

    def on_exception(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()


class EpochLines(LateCallback):
    """Logs a line with each epoch's metrics, and now and then a line with the number of steps done."""

    def __init__(self, stage: str) -> None:
        self._stage = stage

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._done = trainer.global_step
        if trainer.is_global_zero:
            self._steps = progress(self._stage, trainer.max_steps, "step", done=trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_global_zero and trainer.global_step > self._done:
            self._done = trainer.global_step
            self._steps.update()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = trainer.callback_metrics
        if trainer.is_global_zero and "train_loss" in metrics:
            steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            epoch, epochs = (
                math.ceil(steps / steps_per_epoch) for steps in (trainer.global_step, trainer.max_steps)
            )
            shown = ", ".join(f"{name}={float(metrics[name]):.4g}" for name in sorted(metrics))
            log(f"{self._stage}: epoch {epoch}/{epochs}, {shown}")
