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
from irmanet.core.terminal import progress, tell


class RestoreUnaveraged(Callback):
    """Puts tensors back after ``averaging``, an earlier callback, has replaced them by its own.

    - Before the average's first update, all tensors: it still holds the untrained weights.
    - Buffers of integers. torch averages them and truncates, so one of Swin's indices can go from 5 to 4.
    - Buffers that a saved model does not store, and so has unchanged.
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
        self._averaging.on_save_checkpoint(trainer, module, saved)  # Its only public way to the count.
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
    """Early stopping that can end on the best weights, also when a kill came in between."""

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
        # A callback that averages weights has swapped its average in now, and swaps it out before the end.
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
        # Before format 3, the best weights were not the average that had been validated, which is lost.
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
            # Short enough for the validation figures to fit in 80 columns.
            bar_format="{desc} |{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}",
        )

    def init_validation_tqdm(self) -> Any:
        return tqdm(disable=True)

    def on_train_epoch_start(self, *_: Any) -> None:
        """Lightning would start the bar afresh."""

    def on_train_batch_end(self, *_: Any) -> None:
        self.train_progress_bar.update(self.trainer.global_step - self.train_progress_bar.n)

    def on_exception(self, *_: Any) -> None:
        with suppress(TypeError):  # Lightning's answer while there is no bar yet.
            self.train_progress_bar.close()


class EpochLines(Checkpoint):
    """One line with each epoch's figures, and now and then one with the steps that are done.

    It saves nothing, but Lightning calls only a ``Checkpoint`` after the module has logged the epoch.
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
        figures = trainer.callback_metrics
        if trainer.is_global_zero and "train_loss" in figures:
            steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            epoch, epochs = (
                math.ceil(steps / steps_per_epoch) for steps in (trainer.global_step, trainer.max_steps)
            )
            shown = ", ".join(f"{name}={float(figures[name]):.4g}" for name in sorted(figures))
            tell(f"{self._stage}: epoch {epoch}/{epochs}, {shown}")
