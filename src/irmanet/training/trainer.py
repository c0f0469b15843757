"""Building the Lightning Trainer for one stage, and calling ``fit``."""

import math
import sys
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ProgressBar, WeightAveraging
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch.multiprocessing import ProcessExitedException

from irmanet.core.signals import stop_request
from irmanet.training.callbacks import EpochLines, KeepBest, RestoreUnaveraged, StageProgressBar
from irmanet.training.datamodule import RowsDataModule
from irmanet.training.ddp import SpawnedDDP, WholeBatchNorm, stop_processes
from irmanet.training.extensions import build_callbacks, build_flags, build_loggers, restoring_determinism
from irmanet.training.lightning_messages import silence_known_messages
from irmanet.training.modules import TrainingModule
from irmanet.training.settings import TrainerSettings
from irmanet.training.stage_checkpoint import StageCheckpoint


@restoring_determinism()
def train(
    module: TrainingModule,
    batches: RowsDataModule,
    settings: TrainerSettings,
    checkpoint: StageCheckpoint,
    logs: Path,
) -> None:
    """Train from the stage's newest checkpoint, or from the start.

    Args:
        logs: Where the user's loggers and callbacks write, unless they are told otherwise.
    """
    silence_known_messages()
    flags = {
        "default_root_dir": logs,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        **build_flags(settings),
        **_batch_flags(settings, batches),
    }
    configured = build_callbacks(settings)
    checkpoint.users_callbacks = configured
    has_bar = any(isinstance(callback, ProgressBar) for callback in configured.values())
    wants_bar = flags.pop("enable_progress_bar", sys.stderr.isatty())
    callbacks: list[Callback] = [*configured.values(), checkpoint]
    if not has_bar:
        callbacks.insert(0, (StageProgressBar if wants_bar else EpochLines)(checkpoint.name))
    callbacks += [
        RestoreUnaveraged(found) for found in configured.values() if isinstance(found, WeightAveraging)
    ]
    if module.patience or module.keep == "best":
        callbacks.append(KeepBest(module.patience, restore=module.keep == "best"))
    distributed = settings.processes > 1
    norms = [WholeBatchNorm()] if distributed and settings.on_gpu else []  # torch has it for GPUs only.
    trainer = Trainer(
        accelerator=settings.device.type,
        devices=settings.processes,
        strategy=SpawnedDDP() if distributed else "auto",
        precision=settings.chosen_precision,
        gradient_clip_val=settings.gradient_clip_val,
        max_epochs=-1,
        max_steps=module.optimisation.steps,
        use_distributed_sampler=False,
        callbacks=callbacks,
        # Without LightningEnvironment, Lightning would take a Slurm allocation's ranks and requeue jobs.
        plugins=[checkpoint.checkpoints, LightningEnvironment(), *norms],
        logger=build_loggers(settings, logs, checkpoint.name) or False,
        enable_progress_bar=has_bar or wants_bar,
        **flags,
    )
    if distributed:
        module.cpu()  # An earlier stage may have left it on a GPU, whose memory the processes would share.
    module.compile_mode = settings.compile
    start = checkpoint.checkpoints.newest()
    with stop_request.deferred(stop_processes), checkpoint.errors.receiving():
        try:
            trainer.fit(module.train(), datamodule=batches, ckpt_path=start)
        except ProcessExitedException:
            stop_request.raise_if_stopped()
            raise


def _batch_flags(settings: TrainerSettings, batches: RowsDataModule) -> dict[str, Any]:
    """The flags that depend on how many batches there are."""
    flags: dict[str, Any] = {"accumulate_grad_batches": batches.accumulate}
    if settings.overfit_batches and len(batches.val):  # The DataModule repeats the training batches itself.
        flags["overfit_batches"] = batches.batches_per_epoch
    if isinstance(interval := settings.flags.get("val_check_interval"), int):
        # Unlabelled images shorten an epoch, perhaps to less than the interval.
        flags["val_check_interval"] = min(interval, batches.batches_per_epoch)
    if not (count := len(batches.val_dataloader())):
        flags["limit_val_batches"] = 0
    elif isinstance(share := settings.flags.get("limit_val_batches"), float):
        flags["limit_val_batches"] = math.ceil(share * count)  # Lightning refuses what rounds to no batch.
    return flags
