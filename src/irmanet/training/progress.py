"""How a stage's training shows its progress: as a bar on a terminal, and as plain lines in a file."""

import math
from contextlib import suppress
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint, TQDMProgressBar
from tqdm import tqdm

from irmanet.terminal import progress, tell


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
