"""Building the Lightning Trainer for one stage, with the user's callbacks, loggers and flags."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import (
    ProgressBar,
    WeightAveraging,
)
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy

from irmanet.core.signals import stop_request
from irmanet.training.averaging import MovingAverage
from irmanet.training.base import TrainingModule
from irmanet.training.callbacks import EpochLines, KeepBest, StageProgressBar
from irmanet.training.checkpoints import StageCheckpoint
from irmanet.training.datamodule import RadiographDataModule
from irmanet.training.ddp import CUBLAS_WORKSPACE, WholeBatchNorm, fit_in_processes
from irmanet.training.extensions import PROFILER, users_callbacks, users_loggers
from irmanet.training.labeller import Labeller
from irmanet.training.lightning_internals import ExactResuming, RestoreUnaveraged, silence_known_messages
from irmanet.training.monitor import monitored
from irmanet.training.pruning import Pruning
from irmanet.training.scores import ValidationScores
from irmanet.training.settings import TrainerSettings


@contextmanager
def restoring_determinism() -> Iterator[None]:
    """Restore the process-wide state that ``deterministic`` and ``benchmark`` set, for a sweep's next job."""
    strict = torch.are_deterministic_algorithms_enabled()
    warn = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark, had_workspace = torch.backends.cudnn.benchmark, CUBLAS_WORKSPACE in os.environ
    try:
        yield
    finally:
        if strict != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(strict, warn_only=warn)
        torch.backends.cudnn.benchmark = benchmark
        if not had_workspace:
            os.environ.pop(CUBLAS_WORKSPACE, None)


@restoring_determinism()
def run_trainer(
    module: TrainingModule,
    batches: RadiographDataModule,
    settings: TrainerSettings,
    checkpoint: StageCheckpoint,
    logs: Path,
    pruning: Pruning | None = None,
) -> None:
    """Train from the stage's newest checkpoint, or from the start.

    Args:
        logs: Where the user's loggers and callbacks write, unless they are told otherwise.

    Raises:
        TrialPruned: If ``pruning`` has stopped the stage.
    """
    silence_known_messages()
    flags = {"default_root_dir": logs, **_flags(settings, batches)}
    checkpoint.users_callbacks = users_callbacks(settings, Path(flags["default_root_dir"], module.stage))
    wants_bar = flags.pop("enable_progress_bar", sys.stderr.isatty())
    callbacks = _callbacks(module, batches, settings, checkpoint, wants_bar)
    if pruning:  # Before the checkpoint, which a stage that stops does not need.
        callbacks.insert(callbacks.index(checkpoint), pruning)
    loggers = users_loggers(settings, logs, module.stage)
    distributed = settings.world_size > 1
    norms = [WholeBatchNorm()] if distributed and settings.on_gpu else []  # torch has it for GPUs only.
    trainer = Trainer(
        accelerator=settings.device.type,
        devices=settings.processes,
        num_nodes=settings.num_nodes,
        strategy=DDPStrategy(find_unused_parameters=True) if distributed else "auto",
        precision=settings.chosen_precision,
        gradient_clip_val=settings.gradient_clip_val,
        max_epochs=-1,
        max_steps=module.optimisation.steps,
        use_distributed_sampler=False,
        callbacks=callbacks,
        # Without LightningEnvironment, Lightning would take a Slurm allocation's ranks and requeue jobs.
        plugins=[checkpoint.checkpoints, LightningEnvironment(), *norms],
        logger=loggers or False,
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        **flags,
    )
    module.compile_mode = settings.compile
    start = checkpoint.checkpoints.newest()
    module.train()
    if distributed:
        fit_in_processes(trainer, module, batches, start, checkpoint.checkpoints.last.parent)
    else:
        with stop_request.deferred():
            trainer.fit(module, datamodule=batches, ckpt_path=start)
    if pruning:
        pruning.raise_if_pruned()


def _flags(settings: TrainerSettings, batches: RadiographDataModule) -> dict[str, Any]:
    """Return the user's flags, over irmanet's defaults and fitted to the number of batches."""
    flags = {"enable_model_summary": False, "num_sanity_val_steps": 0, **settings.flags}
    flags["accumulate_grad_batches"] = batches.accumulate
    if "profiler" in flags:
        flags["profiler"] = PROFILER.build(flags["profiler"])
    if settings.overfit_batches and len(batches.val):  # The DataModule repeats the training batches itself.
        flags["overfit_batches"] = batches.batches_per_epoch
    if isinstance(interval := flags.get("val_check_interval"), int):
        # Unlabelled images shorten an epoch, perhaps to less than the interval.
        flags["val_check_interval"] = min(interval, batches.batches_per_epoch)
    if not (count := len(batches.val_dataloader())):
        flags["limit_val_batches"] = 0
    elif isinstance(share := flags.get("limit_val_batches"), float):
        flags["limit_val_batches"] = math.ceil(share * count)  # Lightning refuses what rounds to no batch.
    return flags


def _callbacks(
    module: TrainingModule,
    batches: RadiographDataModule,
    settings: TrainerSettings,
    checkpoint: StageCheckpoint,
    wants_bar: bool,
) -> list[Callback]:
    users = checkpoint.users_callbacks.values()
    callbacks: list[Callback] = [ExactResuming()]
    if not any(isinstance(callback, ProgressBar) for callback in users):
        callbacks.append((StageProgressBar if wants_bar else EpochLines)(module.stage))
    average = MovingAverage(module.optimisation.ema) if module.optimisation.ema else None
    callbacks += [*filter(None, [average]), *users, checkpoint]
    if isinstance(module, Labeller):
        callbacks.append(ValidationScores(batches.scheme, batches.classes))
    callbacks += [RestoreUnaveraged(callback) for callback in users if isinstance(callback, WeightAveraging)]
    patience, restore = module.optimisation.patience, module.optimisation.keep == "best"
    if patience or restore:
        callbacks.append(KeepBest(monitored(settings, module), patience, restore, average))
    return callbacks
