"""Runs a method's stages, and stores each result in the run's folder and, if shared, in the cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from irmanet.annotator import Annotator
from irmanet.config.trainer_settings import TrainerSettings
from irmanet.files import duplicate, exclusive
from irmanet.fingerprints import fingerprint
from irmanet.inputs.datamodule import RowsDataModule
from irmanet.methods.stages import Stage
from irmanet.models.lightning_modules import TrainingModule
from irmanet.runs.curves import Point, extend_curves, read_curves
from irmanet.runs.folder import RunFolder
from irmanet.tensor_files import Tensors, read_tensors, write_tensors
from irmanet.training.checkpoints import Checkpoints
from irmanet.training.divergence import require_not_diverged
from irmanet.training.signals import stop_request
from irmanet.training.stage_checkpoint import StageCheckpoint
from irmanet.training.trainer import train
from irmanet.user_code import source_digests

# Part of the cache's path: raise it when a shared stage would come out differently.
_VERSION = 2
_TRAINING_VERSION = 2  # The same for trained stages alone, which spares the frozen features.
_SHAPING = ("accumulate_grad_batches", "overfit_batches", "callbacks")


@dataclass(frozen=True)
class StageRunner:
    folder: RunFolder
    cache_root: Path
    settings: TrainerSettings
    on_curves: Callable[[], None] = lambda: None
    prefix: str = ""

    @property
    def device(self) -> torch.device:
        return self.settings.device

    def within(self, fold: str) -> "StageRunner":
        return replace(self, prefix=f"{self.prefix}{fold}/")

    def keep(self, annotator: Annotator) -> None:
        annotator.save(self.folder.folds / self.prefix)

    def compute(self, stage: Stage, work: Callable[[], Tensors]) -> Tensors:
        own = self.folder.stages / f"{self.prefix}{stage.name}-{stage.fingerprint}.safetensors"
        return self._result(stage, own, stage.fingerprint, work)

    def train(self, stage: Stage, module: TrainingModule, batches: RowsDataModule) -> str:
        settings, name = self.settings, self.prefix + stage.name
        key = fingerprint(stage.fingerprint, module.optimisation.steps, batches.steps_per_epoch)
        module.stage = name

        def work() -> Tensors:
            checkpoints = Checkpoints(self.folder.checkpoints, name)
            checkpoint = StageCheckpoint(
                name, checkpoints, settings.checkpoint_seconds, self.folder.curves, self.on_curves
            )
            train(module, batches, settings, checkpoint, self.folder.path / "logs")
            return module.state_dict()

        hardware = (
            settings.chosen_precision,
            settings.processes,
            settings.gradient_clip_val,
            settings.compile,
        )
        own = settings.model_dump(include={*settings.flags, *_SHAPING}, exclude_defaults=True)
        extensions = [own, source_digests(own)] if own else []
        shared_key = fingerprint(key, _TRAINING_VERSION, *hardware, *extensions)
        module.load_state_dict(self._result(stage, self.folder.trained_stage(name), shared_key, work))
        require_not_diverged(module, batches, self.device)  # Also a result that was stored earlier.
        return key

    def _result(self, stage: Stage, own: Path, shared_key: str, work: Callable[[], Tensors]) -> Tensors:
        stop_request.honour()
        curve_prefix = f"{self.prefix}{stage.name}/"

        def store(path: Path) -> None:
            tensors = work()
            points = [
                point for point in read_curves(self.folder.curves) if point.name.startswith(curve_prefix)
            ]
            write_tensors(path, tensors, [(name.removeprefix(curve_prefix), *rest) for name, *rest in points])

        if not own.exists() and stage.shared:
            # A run keeps its stages on other hardware, but takes from others only what it would compute.
            cache = self.cache_root / f"stages-v{_VERSION}-{self.device.type}"
            shared = cache / f"{stage.name}-{shared_key}.safetensors"
            with exclusive(shared):
                if not shared.exists():
                    store(shared)
            duplicate(shared, own)  # So that clearing the cache cannot change a run that is under way.
        elif not own.exists():
            store(own)
        stop_request.honour()
        tensors, points = read_tensors(own)
        extend_curves(self.folder.curves, [Point(curve_prefix + name, *rest) for name, *rest in points])
        return tensors
