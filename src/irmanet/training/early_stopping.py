"""Stopping when the validation loss no longer falls, and ending on the best weights."""

import sys
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping

from irmanet.tensor_files import Tensors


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
