"""The LightningModules, which train the plain ``nn.Module`` objects that they are given.

Whether a module has diverged is judged by its final weights alone, so a passing loss spike is harmless.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet.core.tensor_files import Tensors
from irmanet.core.terminal import log
from irmanet.errors import NO_USE_RESUMING, IrmanetError
from irmanet.models.losses import ClassLoss
from irmanet.models.pretrained import AuxiliaryHead
from irmanet.ops import true_float32
from irmanet.training.optimisation import Constant, Optimisation

Batch = tuple[Tensor, Tensor]

# As multiples of the loss of guessing. A network that has learnt nothing has about 1.
_DIVERGED, _SOUND = 5, 2
# Before this step, batch normalisation's running statistics still hold much of their initial values.
_STEPS_TO_SETTLE = 30
_BATCH_NORMS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


class TrainingModule(LightningModule):
    """The base LightningModule. Logs each epoch's loss and other metrics as ``train_*`` and ``val_*``.

    Attributes:
        stage: The name of the stage, for a user's callbacks.
    """

    def __init__(self, optimisation: Optimisation) -> None:
        super().__init__()
        self.optimisation, self.stage = optimisation, ""
        # Lightning's epoch means would forget the steps before a kill.
        self._sums: dict[str, Any] = {}
        self.compile_mode: str | None = None
        self._step: Callable[..., Tensors]

    def shared_step(self, inputs: Tensor, targets: Tensor) -> Tensors:
        """Return the batch's mean ``loss`` and any other metrics to log."""
        raise NotImplementedError

    def loss_and_guess(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the batch's mean loss and that of guessing, by a standard loss: a user's has any scale."""
        raise NotImplementedError

    def configure_optimizers(self) -> Any:
        # Lightning cannot clip the gradients of a fused optimiser under mixed precision.
        optimiser = self.optimisation.build(self.parameters(), fused=not self.trainer.gradient_clip_val)
        schedule = {"scheduler": self.optimisation.scheduler(optimiser), "interval": "step"}
        return {"optimizer": optimiser, "lr_scheduler": schedule}

    def on_fit_start(self) -> None:
        # Only the step is compiled, so the modules stay plain. Batches come in at most two sizes.
        self._step = self.shared_step
        if self.compile_mode:
            self._step = torch.compile(self.shared_step, mode=self.compile_mode, dynamic=False)

    def on_train_start(self) -> None:
        if isinstance(schedule := self.lr_schedulers(), Constant):
            schedule.go_to(self.global_step)

    def on_train_end(self) -> None:
        # Lightning's reference cycles would keep gradients and optimiser state alive through later stages.
        self.zero_grad()
        self.trainer.optimizers[0].state.clear()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        metrics, count = self._step(*batch), len(batch[0])
        for name, value in metrics.items():
            self._sums[name] = self._sums.get(name, 0.0) + value.detach() * count
        self._sums["images"] = self._sums.get("images", 0) + count
        return metrics["loss"]

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        # In float32, like the saved model. bfloat16's rounding adds up over the layers, and changes answers.
        with true_float32():
            metrics = {f"val_{name}": value for name, value in self.shared_step(*batch).items()}
        self.log_dict(metrics, prog_bar=True, batch_size=len(batch[0]), sync_dist=True)

    def on_train_epoch_end(self) -> None:
        sums, self._sums = self._sums, {}
        if images := sums.pop("images", 0):
            self.log_dict({f"train_{name}": total / images for name, total in sums.items()}, sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["epoch_sums"] = {name: float(total) for name, total in self._sums.items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._sums = checkpoint["epoch_sums"]


class Classifier(TrainingModule):
    """Trains ``head`` on the embeddings from ``body``, and ``body`` too unless it is frozen.

    Args:
        loss: Maps logits and targets to a scalar, or to one value per image.
        augmentation: The steps whose state is stored and moved with the weights. The DataModule runs them.
        val_weights: Each class's weight for its images in validation.
    """

    val_weights: Tensor

    def __init__(
        self,
        body: nn.Module,
        head: nn.Module,
        loss: nn.Module,
        optimisation: Optimisation,
        val_weights: Tensor,
        *,
        frozen: bool = False,
        auxiliary: AuxiliaryHead | None = None,
        augmentation: nn.Module | None = None,
    ) -> None:
        super().__init__(optimisation)
        self.body, self.head, self.auxiliary = body.requires_grad_(not frozen), head, auxiliary
        self.loss, self.augmentation = loss, augmentation
        self.register_buffer("val_weights", val_weights, persistent=False)

    def shared_step(self, inputs: Tensor, targets: Tensor) -> Tensors:
        if self.auxiliary is not None and self.training:
            embeddings, early_logits = self.auxiliary.tap(self.body, inputs)
            extra = self.auxiliary.weight * self.loss(early_logits.float(), targets)
        else:
            embeddings, extra = self.body(inputs), inputs.new_zeros(())
        logits = self.head(embeddings)
        weights: Tensor | float
        if targets.ndim == 2:  # Several labels, of which all the known ones must be right.
            right, weights = (((logits > 0) == (targets > 0)) | (targets < 0)).all(1), 1.0
        else:
            right, weights = logits.argmax(-1) == targets, 1.0 if self.training else self.val_weights[targets]
        metrics = {"loss": self.loss(logits.float(), targets) + extra, "accuracy": right}
        return {name: (values * weights).mean() for name, values in metrics.items()}

    def loss_and_guess(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.head(self.body(inputs))
        if targets.ndim == 2:
            known = targets >= 0
            logits, targets = logits[known], targets[known].float()
            cross_entropy: Callable[..., Tensor] = F.binary_cross_entropy_with_logits
        else:
            logits = logits + self.loss.prior if isinstance(self.loss, ClassLoss) else logits
            cross_entropy = F.cross_entropy
        return cross_entropy(logits, targets), cross_entropy(torch.zeros_like(logits), targets)


class Reconstructor(TrainingModule):
    """Trains an autoencoder to reconstruct the scaled inputs."""

    def __init__(
        self, scale: nn.Module, encoder: nn.Module, decoder: nn.Module, optimisation: Optimisation
    ) -> None:
        super().__init__(optimisation)
        self.scale, self.encoder, self.decoder = scale, encoder, decoder

    def shared_step(self, inputs: Tensor, targets: Tensor) -> Tensors:
        scaled = self.scale(inputs)
        return {"loss": F.mse_loss(self.decoder(self.encoder(scaled)), scaled)}

    def loss_and_guess(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        # The guess is 0. However small the features are, an untrained decoder's outputs can reach 1.
        guess = self.scale(inputs).square().mean().clamp(min=1)
        # Square roots grow in proportion to the outputs, as a cross-entropy does.
        return self.shared_step(inputs, targets)["loss"].sqrt(), guess.sqrt()


class DivergedError(IrmanetError):
    """Training made a network worse than guessing."""

    def __init__(self, module: TrainingModule, symptom: str = "the loss is not finite") -> None:
        optimisation = module.optimisation
        super().__init__(
            f"Training diverged in the stage {module.stage}: {symptom}. "
            f"Train a new run with {optimisation.lr_key} far below {optimisation.lr:g}. {NO_USE_RESUMING}"
        )


def require_not_diverged(module: TrainingModule, sample: Sequence[Batch]) -> None:
    """Raise if the trained module, in eval mode, does far worse on some training batches than guessing.

    The training loss cannot show this, since batch normalisation hides how large the activations are.
    After a short stage, unsettled batch normalisation statistics are measured again first.
    """
    loss, guessing = _loss_and_guess(module.eval(), sample)
    if loss <= _DIVERGED * guessing:
        return
    if not loss.isfinite():
        raise DivergedError(module)
    symptom = f"the loss on training images is {loss:.3g}, where guessing gives {guessing:.3g}"
    if module.optimisation.steps >= _STEPS_TO_SETTLE:
        raise DivergedError(module, symptom)
    _measure_batch_norms(module, sample)
    if not _loss_and_guess(module, sample)[0] <= _SOUND * guessing:
        raise DivergedError(module, symptom)
    log(
        f"{module.stage} was too short for batch normalisation to settle: {symptom}. Its statistics "
        "were measured anew on training images."
    )


@torch.no_grad()
@true_float32()
def _loss_and_guess(module: TrainingModule, sample: Sequence[Batch]) -> Tensor:
    module.to(sample[0][0].device)
    losses = [torch.stack(module.loss_and_guess(*batch)) for batch in sample]
    module.cpu()
    return torch.stack(losses).mean(0)


def _measure_batch_norms(module: TrainingModule, sample: Sequence[Batch]) -> None:
    """Recompute batch normalisation's running statistics. torch's ``update_bn`` would turn dropout on."""
    momenta = {part: part.momentum for part in module.modules() if isinstance(part, _BATCH_NORMS)}
    for norm in momenta:
        norm.reset_running_stats()
        norm.train().momentum = None  # A plain mean over the batches.
    _loss_and_guess(module, sample)
    for norm, momentum in momenta.items():
        norm.eval().momentum = momentum
