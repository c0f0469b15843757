"""Filters for those of Lightning's warnings and log lines that are of no use to irmanet's users."""

import logging
import re
import warnings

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
    for message in _WARNINGS:
        warnings.filterwarnings("ignore", message, module="pytorch_lightning|lightning_fabric")
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_is_unknown)


def _is_unknown(record: logging.LogRecord) -> bool:
    return not any(re.match(line, record.getMessage()) for line in _LOG_LINES)
