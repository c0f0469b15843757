"""The check that a stage has not diverged. Only its final weights count, so a loss spike is harmless."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from irmanet.core.terminal import log
from irmanet.errors import NO_USE_RESUMING, IrmanetError
from irmanet.ops import true_float32
from irmanet.training.base import TrainingModule
from irmanet.training.loaders import Batch

# As multiples of the loss of guessing. A network that has learnt nothing has about 1.
_DIVERGED, _SOUND = 5, 2
# Before this step, batch normalisation's running statistics still hold much of their initial values.
_STEPS_TO_SETTLE = 30
_BATCH_NORMS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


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
    norms = [part for part in module.train().modules() if isinstance(part, _BATCH_NORMS)]
    momenta = {norm: norm.momentum for norm in norms if norm.training}  # Frozen ones stay in evaluation.
    module.eval()
    for norm in momenta:
        norm.reset_running_stats()
        norm.train().momentum = None  # A plain mean over the batches.
    _loss_and_guess(module, sample)
    for norm, momentum in momenta.items():
        norm.eval().momentum = momentum
