"""Callbacks for early stopping, the best epoch, weight averaging and progress."""

import math
import sys
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping, TQDMProgressBar, WeightAveraging
from tqdm import tqdm

from irmanet.core.tensor_files import Tensors
from irmanet.core.terminal import log, progress


class RestoreUnaveraged(Callback):
    """Restores the tensors that ``averaging``, an earlier callback, should not have replaced.

    - All tensors before the average's first update, when it still holds the untrained weights.
    - Integer buffers. torch averages and truncates them, so one of Swin's indices can go from 5 to 4.
    - Non-persistent buffers, which a saved model does not store and so has unaveraged.
    """

    def __init__(self, averaging: WeightAveraging) -> None:
        self._averaging = averaging
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._copy(trainer, pl_module)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._copy(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore()

    def _copy(self, trainer: Trainer, module: LightningModule) -> None:
        saved: dict[str, Any] = {"state_dict": {}}
        self._averaging.on_save_checkpoint(trainer, module, saved)  # The only public way to n_averaged.
        averaged = module.state_dict().keys() if saved["averaging_state"]["n_averaged"] else ()
        self._copies = [
            (tensor.detach(), tensor.detach().clone())
            for name, tensor in chain(module.named_parameters(), module.named_buffers())
            if name not in averaged or not tensor.is_floating_point()
        ]

    def _restore(self) -> None:
        for tensor, copy in self._copies:
            tensor.copy_(copy)
        self._copies = []


class KeepBest(EarlyStopping):
    """Early stopping that can restore the best weights, also in a run that was killed and resumed."""

    _best: Tensors | None = None
    _validated: Tensors | None = None

    def __init__(self, patience: int | None, restore: bool) -> None:
        super().__init__(
            "val_loss", patience=patience or sys.maxsize, check_finite=False, check_on_train_epoch_end=False
        )
        self._restore = restore

    @property
    def has_weights(self) -> bool:
        return self._best is not None

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        # A weight-averaging callback has its average swapped in now, but no longer in on_validation_end.
        if self._restore and self._validated is None and not trainer.sanity_checking:
            weights = pl_module.state_dict()
            self._validated = {name: value.to("cpu", copy=True) for name, value in weights.items()}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if self._validated is not None and self.wait_count == 0:
            self._best = self._validated
        self._validated = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._best is not None:
            pl_module.load_state_dict(self._best)
            self._best = None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Before format 3, checkpoints held unaveraged best weights. The validated average is lost.
        if self._restore and checkpoint["irmanet"]["format"] < 3 and "averaging_state" in checkpoint:
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "best_weights": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._best = state_dict["best_weights"]


class StageProgressBar(TQDMProgressBar):
    """Lightning's bar, over the whole stage instead of one epoch, and on standard error."""

    def __init__(self, stage: str) -> None:
        super().__init__()
        self._stage = stage

    def init_train_tqdm(self) -> Any:
        return tqdm(
            desc=self._stage,
            total=self.trainer.max_steps,
            initial=self.trainer.global_step,
            disable=self.is_disabled,
            leave=False,
            dynamic_ncols=True,
            # Short enough for the validation metrics to fit in 80 columns.
            bar_format="{desc} |{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}",
        )

    def init_validation_tqdm(self) -> Any:
        return tqdm(disable=True)

    def on_train_epoch_start(self, *_: Any) -> None:
        """Do nothing, since Lightning would reset the bar."""

    def on_train_batch_end(self, *_: Any) -> None:
        self.train_progress_bar.update(self.trainer.global_step - self.train_progress_bar.n)

    def on_exception(self, *_: Any) -> None:
        with suppress(TypeError):  # Lightning raises this while there is no bar yet.
            self.train_progress_bar.close()


class EpochLines(Checkpoint):
    """Logs a line with each epoch's metrics, and now and then a line with the number of steps done.

    It saves nothing. It is a ``Checkpoint`` because only these are called after the module logs the epoch.
    """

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
