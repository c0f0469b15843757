"""One stage's training under Lightning."""

import sys

from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch.multiprocessing import ProcessExitedException

from irmanet.config.run_config import TrainerSettings
from irmanet.inputs.datamodule import RowsDataModule
from irmanet.models.lightning_modules import TrainingModule
from irmanet.training.batch_norm import WholeBatchNorm
from irmanet.training.ddp import SpawnedDDP, stop_processes
from irmanet.training.lightning_messages import silence_known_messages
from irmanet.training.progress import EpochLines, StageProgressBar
from irmanet.training.signals import stop_request
from irmanet.training.stage_checkpoint import StageCheckpoint


def train(
    module: TrainingModule, batches: RowsDataModule, settings: TrainerSettings, checkpoint: StageCheckpoint
) -> None:
    """Train from the stage's newest checkpoint, or from the start."""
    silence_known_messages()
    on_terminal = sys.stderr.isatty()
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
        limit_val_batches=1.0 if len(batches.val) else 0,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        callbacks=[(StageProgressBar if on_terminal else EpochLines)(checkpoint.name), checkpoint],
        # Without this, Lightning would take a Slurm allocation's ranks and requeue jobs on its own.
        plugins=[checkpoint.checkpoints, LightningEnvironment(), *norms],
        logger=False,
        enable_progress_bar=on_terminal,
        enable_model_summary=False,
    )
    if distributed:
        module.cpu()  # An earlier stage may have left it on a GPU, whose memory the processes would share.
    module.compile_mode = settings.compile
    start = checkpoint.checkpoints.newest()
    with stop_request.deferred(stop_processes), checkpoint.errors.receiving():
        try:
            trainer.fit(module.train(), datamodule=batches, ckpt_path=start)
        except ProcessExitedException:
            stop_request.honour()
            raise
