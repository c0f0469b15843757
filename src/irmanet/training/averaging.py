"""The exponential moving average of a stage's weights, for ``recipe.ema``."""

from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import WeightAveraging
from timm.utils import ModelEmaV3
from torch import Tensor, nn

from irmanet.core.tensor_files import Tensors
from irmanet.errors import NO_USE_RESUMING, IrmanetError

_STATISTICS = ("running_mean", "running_var")


class MovingAverage(Callback):
    """Averages the weights with timm's ``ModelEmaV3``. Validation sees the average, and the stage ends on it.

    The decay warms up as ``1 - step ** (-2 / 3)``, so a short stage leaves its initial weights behind.
    Batch normalisation's statistics are averaged with the weights. Frozen weights cost no time or memory.

    Lightning's ``WeightAveraging`` does not serve: it copies the whole module before that is on the GPU,
    and so waits for the GPU in every step. As there, a checkpoint's ``state_dict`` holds the average.
    """

    def __init__(self, decay: float) -> None:
        self._decay, self._step = decay, 0
        self._current = nn.Module()  # The module's tensors that are averaged, as buffers.
        self._average: ModelEmaV3 | None = None
        self._unaveraged: list[Tensor] = []  # Their values, while the module holds the average.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for other in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(other, WeightAveraging):  # A module's configure_callbacks shows in no config.
                raise IrmanetError(
                    f"recipe.ema and the callback {type(other).__name__} would both replace the weights with "
                    f"their average. Keep one. {NO_USE_RESUMING}"
                )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trained = {id(weight) for group in trainer.optimizers[0].param_groups for weight in group["params"]}
        tensors: list[Tensor] = [weight for weight in pl_module.parameters() if id(weight) in trained]
        tensors += [buffer for name, buffer in pl_module.named_buffers() if name.endswith(_STATISTICS)]
        for number, tensor in enumerate(tensors):
            self._current.register_buffer(str(number), tensor)
        self._average = ModelEmaV3(self._current, self._decay, use_warmup=True)
        self._step = trainer.global_step
        self._swap_out()  # A resumed module has loaded the average.

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._average and trainer.global_step > self._step:  # Not while gradients accumulate.
            self._step = trainer.global_step
            self._average.update(self._current, self._step)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._average:  # A sanity check comes before it.
            self._unaveraged = [tensor.detach().clone() for tensor in self._current.buffers()]
            self._assign(list(self._average.buffers()))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._average:
            self._swap_out()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._average:
            self._assign(list(self._average.buffers()))
        self._average = None

    def weights(self, module: nn.Module) -> Tensors:
        """Return the module's ``state_dict`` with the averages in it."""
        assert self._average
        averages = dict(zip(map(id, self._current.buffers()), self._average.buffers(), strict=True))
        weights = module.state_dict(keep_vars=True)
        return {name: averages.get(id(tensor), tensor).detach() for name, tensor in weights.items()}

    def on_save_checkpoint(self, _: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._average:
            checkpoint["unaveraged"] = self._unaveraged or [one.detach() for one in self._current.buffers()]
            checkpoint["state_dict"].update(self.weights(module))

    def on_load_checkpoint(self, trainer: Trainer, _: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._unaveraged = checkpoint["unaveraged"]

    def _swap_out(self) -> None:
        if self._unaveraged:
            self._assign(self._unaveraged)
            self._unaveraged = []

    @torch.no_grad()
    def _assign(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self._current.buffers(), values, strict=True):
            tensor.copy_(value)
