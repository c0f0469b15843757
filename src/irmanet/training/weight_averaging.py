"""Keeps Lightning's weight averaging from changing what it has no average of."""

from itertools import chain
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import WeightAveraging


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
