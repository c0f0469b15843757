"""The check that a stage has not diverged. Only its final weights count, so a loss spike is harmless."""

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from irmanet.core.terminal import log
from irmanet.errors import NO_USE_RESUMING, IrmanetError
from irmanet.ops import true_float32
from irmanet.training.datamodule import RowsDataModule
from irmanet.training.modules import TrainingModule

_IMAGES = 64
# As multiples of the loss of guessing. A network that has learnt nothing has about 1.
_DIVERGED, _SOUND = 5, 2
# Before this step, batch normalisation's running statistics still hold much of their initial values.
_STEPS_TO_SETTLE = 30


class DivergedError(IrmanetError):
    """Training made a network worse than guessing."""

    def __init__(self, module: TrainingModule, sign: str) -> None:
        plan = module.optimisation
        super().__init__(
            f"Training diverged in the stage {module.stage}: {sign}. "
            f"Train a new run with {plan.lr_key} far below {plan.lr:g}. {NO_USE_RESUMING}"
        )


def require_not_diverged(module: TrainingModule, batches: RowsDataModule, device: torch.device) -> None:
    """Raise if the trained module, in eval mode, does far worse on training images than guessing.

    The training loss cannot show this, since batch normalisation hides how large the activations are.
    After a short stage, unsettled batch normalisation statistics are measured again first.
    """
    loss, guessing = _losses(module.eval(), batches, device)
    if loss <= _DIVERGED * guessing:
        return
    if not loss.isfinite():
        raise DivergedError(module, "the loss is not finite")
    sign = f"the loss on training images is {loss:.3g}, where guessing gives {guessing:.3g}"
    if module.optimisation.steps < _STEPS_TO_SETTLE:
        _measure_batch_norms(module, batches, device)
        if _losses(module, batches, device)[0] <= _SOUND * guessing:
            log(
                f"{module.stage} was too short for batch normalisation to settle: {sign}. Its statistics "
                "were measured anew on training images."
            )
            return
    raise DivergedError(module, sign)


@torch.no_grad()
@true_float32()
def _losses(module: TrainingModule, batches: RowsDataModule, device: torch.device) -> torch.Tensor:
    module.to(device)
    losses = [torch.stack(module.loss_and_guess(*batch)) for batch in batches.sample(_IMAGES, device)]
    module.cpu()
    return torch.stack(losses).mean(0)


def _measure_batch_norms(module: TrainingModule, batches: RowsDataModule, device: torch.device) -> None:
    """Recompute batch normalisation's running statistics on a sample of training images."""
    momenta = {part: part.momentum for part in module.modules() if isinstance(part, _BatchNorm)}
    for norm in momenta:
        norm.reset_running_stats()
        norm.train().momentum = None  # A plain mean over the batches.
    _losses(module, batches, device)
    for norm, momentum in momenta.items():
        norm.eval().momentum = momentum
