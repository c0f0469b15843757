"""The Lightning modules. Each trains plain modules that it is handed, and owns none of the result."""

from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet.models.auxiliary import AuxiliaryHead
from irmanet.models.losses import ClassLoss
from irmanet.models.optimisation import Optimisation
from irmanet.tensor_files import Tensors

Batch = tuple[Tensor, Tensor]


class TrainingModule(LightningModule):
    """Logs ``train_loss`` and ``val_loss`` for each epoch, and the same of any other figure.

    Args:
        patience: Stop after this many epochs without a lower validation loss, and keep the best weights.
    """

    def __init__(self, optimisation: Optimisation, patience: int | None = None) -> None:
        super().__init__()
        self.optimisation, self.patience = optimisation, patience
        # Lightning's own epoch means would forget the steps before a kill.
        self._sums: dict[str, Any] = {}
        self.compile_mode: str | None = None
        self._step: Callable[..., Tensors]

    def figures(self, inputs: Tensor, targets: Tensor) -> Tensors:
        """The batch's mean ``loss``, and whatever else is worth a curve."""
        raise NotImplementedError

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Lightning cannot clip the gradients of a fused optimiser under mixed precision.
        return self.optimisation.build(self.parameters(), fused=not self.trainer.gradient_clip_val)

    def configure_callbacks(self) -> list[Callback]:
        return [KeepBest("val_loss", patience=self.patience, check_finite=False)] if self.patience else []

    def on_train_start(self) -> None:
        # Only the step is compiled, so the modules stay plain. Batches come in at most two sizes.
        self._step = self.figures
        if self.compile_mode:
            self._step = torch.compile(self.figures, mode=self.compile_mode, dynamic=False)

    def on_train_end(self) -> None:
        # Lightning's objects refer to each other, so these would stay in memory through later stages.
        self.zero_grad()
        self.trainer.optimizers[0].state.clear()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.optimisation.rate(self.global_step)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        figures, count = self._step(*batch), len(batch[0])
        for name, value in figures.items():
            self._sums[name] = self._sums.get(name, 0.0) + value.detach() * count
        self._sums["images"] = self._sums.get("images", 0) + count
        return figures["loss"]

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        figures = {f"val_{name}": value for name, value in self.figures(*batch).items()}
        self.log_dict(figures, prog_bar=True, batch_size=len(batch[0]), sync_dist=True)

    def on_train_epoch_end(self) -> None:
        sums, self._sums = self._sums, {}
        if images := sums.pop("images", 0):
            self.log_dict({f"train_{name}": total / images for name, total in sums.items()}, sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["epoch_sums"] = {name: float(total) for name, total in self._sums.items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._sums = checkpoint["epoch_sums"]


class Classifier(TrainingModule):
    """Trains ``head`` on what ``body`` makes of the inputs, and with it ``body`` unless that is frozen.

    Args:
        val_weights: What an image of each class counts for in validation.
    """

    val_weights: Tensor

    def __init__(
        self,
        body: nn.Module,
        head: nn.Module,
        loss: ClassLoss,
        optimisation: Optimisation,
        val_weights: Tensor,
        *,
        frozen: bool = False,
        auxiliary: AuxiliaryHead | None = None,
        patience: int | None = None,
    ) -> None:
        super().__init__(optimisation, patience)
        self.body, self.head, self.auxiliary = body.requires_grad_(not frozen), head, auxiliary
        self.loss = loss
        self.register_buffer("val_weights", val_weights, persistent=False)

    def figures(self, inputs: Tensor, targets: Tensor) -> Tensors:
        if self.auxiliary is not None and self.training:
            vectors, early_logits = self.auxiliary.tap(self.body, inputs)
            extra = self.auxiliary.weight * self.loss(early_logits, targets)
        else:
            vectors, extra = self.body(inputs), inputs.new_zeros(())
        logits = self.head(vectors)
        figures = {"loss": self.loss(logits, targets) + extra, "accuracy": logits.argmax(-1) == targets}
        weights = 1.0 if self.training else self.val_weights[targets]
        return {name: (values * weights).mean() for name, values in figures.items()}


class Reconstructor(TrainingModule):
    """Trains an encoder and a decoder to give back the scaled inputs."""

    def __init__(
        self,
        scale: nn.Module,
        encoder: nn.Module,
        decoder: nn.Module,
        optimisation: Optimisation,
        patience: int | None = None,
    ) -> None:
        super().__init__(optimisation, patience)
        self.scale, self.encoder, self.decoder = scale, encoder, decoder

    def figures(self, inputs: Tensor, targets: Tensor) -> Tensors:
        scaled = self.scale(inputs)
        return {"loss": F.mse_loss(self.decoder(self.encoder(scaled)), scaled)}


class KeepBest(EarlyStopping):
    """Early stopping that ends on the best epoch's weights, also when a kill came in between."""

    _best: Tensors | None = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if "val_loss" in trainer.callback_metrics:
            super().on_train_epoch_end(trainer, pl_module)
            if self.wait_count == 0:
                self._best = {
                    name: value.to("cpu", copy=True) for name, value in pl_module.state_dict().items()
                }

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._best is not None:
            pl_module.load_state_dict(self._best)
            self._best = None

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "best_weights": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._best = state_dict["best_weights"]
