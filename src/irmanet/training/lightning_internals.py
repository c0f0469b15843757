"""All that depends on details which Lightning does not promise to keep. Read it after an upgrade.

These are the state of its loops, the order of its hooks, its signal handler, what ``WeightAveraging``
saves, and the wording of its messages. The other modules use only Lightning's public interface.
"""

import logging
import re
import warnings
from itertools import chain
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint, WeightAveraging

from irmanet.core.signals import stop_request

_AVERAGING_STATE = "averaging_state"
_WARNINGS = (
    # The data module goes on with the very next batch.
    r"You're resuming from a checkpoint that ended before the epoch ended",
    # The user chose trainer.accelerator=cpu.
    r"GPU available but not used",
    # Jobs get to Slurm through the launcher, and each starts its own processes.
    r"The `srun` command is available on your system but is not used",
    # Raised by how Lightning calls torch, which no user can change.
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
)
_LOG_LINES = (
    # Every stage would repeat the hardware and the precision, which are the run's settings.
    r"[GT]PU available: ",
    r"LOCAL_RANK: \d+ - CUDA_VISIBLE_DEVICES",
    r"Using \w+ Automatic Mixed Precision",
    r"Initializing distributed: ",
    r"-+\ndistributed_backend=",
    # Advice on arguments and calls that only irmanet controls.
    r"`Trainer\(\w+=1(\.0)?\)` was configured",
    r"You are using a CUDA device .* that has Tensor Cores",
    # Advertisements for Lightning's cloud.
    r".{0,2}Tip: For seamless cloud",
    # The progress shows where a stage starts and ends.
    r"Restoring states from the checkpoint path",
    r"Restored all states from the checkpoint",
    r"`Trainer\.fit` stopped: `max_steps=\d+` reached",
)
# A logger's filter does not see the records of its children, so each is named.
_LOGGERS = (
    "lightning_fabric.utilities.distributed",
    "lightning_fabric.utilities.rank_zero",
    "pytorch_lightning.accelerators.cuda",
    "pytorch_lightning.utilities.rank_zero",
)


def silence_known_messages() -> None:
    """Hide those of Lightning's warnings and log lines that are of no use to irmanet's users."""
    for message in _WARNINGS:
        warnings.filterwarnings("ignore", message, module="pytorch_lightning|lightning_fabric")
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_is_unknown)


def _is_unknown(record: logging.LogRecord) -> bool:
    return not any(re.match(line, record.getMessage()) for line in _LOG_LINES)


def has_finished(trainer: Trainer) -> bool:
    """Whether the epoch that has just ended was the last."""
    return trainer.fit_loop.done


def validates_after(trainer: Trainer, batch_idx: int) -> bool:
    """Whether Lightning validates after this training batch."""
    in_epoch = (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0
    return trainer.enable_validation and in_epoch and (batch_idx + 1) % (trainer.val_check_batch or 1) == 0


def holds_average(checkpoint: dict[str, Any]) -> bool:
    """Whether a ``WeightAveraging`` callback has written to the checkpoint."""
    return _AVERAGING_STATE in checkpoint


class LateCallback(Checkpoint):
    """A callback that sees an epoch's metrics. Lightning calls a plain one before the module logs them."""


class ExactResuming(Callback):
    """Keeps Lightning from stopping without a checkpoint, and from repeating or forgetting work on resume."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning has just installed a signal handler that stops without saving.
        if trainer.world_size > 1:
            stop_request.defer_for_good()
        else:
            stop_request.listen()

    def on_save_checkpoint(self, trainer: Trainer, _: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["should_stop"] = trainer.should_stop  # A stop can be waiting for min_epochs.

    def on_load_checkpoint(self, trainer: Trainer, _: LightningModule, checkpoint: dict[str, Any]) -> None:
        trainer.should_stop = checkpoint.get("should_stop", False)
        loop = checkpoint["loops"]["fit_loop"]
        epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
        # Unless a finished epoch is marked as completed, Lightning repeats its on_train_epoch_end.
        if epochs["total"]["processed"] > epochs["total"]["completed"]:
            for count in epochs.values():
                count["completed"] = count["processed"]
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)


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
        averaged = module.state_dict().keys() if saved[_AVERAGING_STATE]["n_averaged"] else ()
        self._copies = [
            (tensor.detach(), tensor.detach().clone())
            for name, tensor in chain(module.named_parameters(), module.named_buffers())
            if name not in averaged or not tensor.is_floating_point()
        ]

    def _restore(self) -> None:
        for tensor, copy in self._copies:
            tensor.copy_(copy)
        self._copies = []
