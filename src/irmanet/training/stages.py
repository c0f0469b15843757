"""Stages: named steps whose results are stored, for resuming, folds and sharing between jobs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from irmanet.core.files import duplicate, exclusive
from irmanet.core.fingerprints import fingerprint
from irmanet.core.plugins.sources import source_digests
from irmanet.core.signals import stop_request
from irmanet.core.tensor_files import Tensors, read_tensors, write_tensors
from irmanet.models.annotator import Annotator
from irmanet.training.checkpoints import Checkpoints, StageCheckpoint
from irmanet.training.curves import Point, extend_curves, read_curves
from irmanet.training.datamodule import RowsDataModule
from irmanet.training.modules import TrainingModule, require_not_diverged
from irmanet.training.settings import TrainerSettings
from irmanet.training.trainer import run_trainer

# Part of the cache's path: raise it when a shared stage would come out differently.
_VERSION = 2
_TRAINING_VERSION = 2  # Like _VERSION, but for trained stages only, so frozen features stay cached.
_SHAPING = ("accumulate_grad_batches", "overfit_batches", "callbacks")
_DIVERGENCE_IMAGES = 64


@dataclass(frozen=True)
class Stage:
    """One step of a method.

    Attributes:
        shaped_by: Everything that the result depends on, as JSON-like values or settings, apart from
            the length of training and the hardware, which the runner adds.
        shared: Whether other jobs may reuse the result.
    """

    name: str
    shaped_by: object
    shared: bool = False

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.name, self.shaped_by)


@dataclass(frozen=True)
class StagePaths:
    """Where a run keeps what its stages write."""

    stages: Path
    checkpoints: Path
    folds: Path
    curves: Path
    logs: Path

    def trained(self, stage: str) -> Path:
        """Return a stage's weights file, named without a fingerprint: a run's settings and data are fixed."""
        return self.stages / f"{stage}-trained.safetensors"


@dataclass(frozen=True)
class StageRunner:
    """Runs the stages that have no stored result yet. A shared stage's result is also kept in the cache.

    Attributes:
        on_curves: Called whenever new points of the curves are on disk.
        prefix: The fold's name, under which its stages and curves are filed.
    """

    paths: StagePaths
    cache_root: Path
    settings: TrainerSettings
    on_curves: Callable[[], None] = lambda: None
    prefix: str = ""

    @property
    def device(self) -> torch.device:
        return self.settings.device

    def within(self, fold: str) -> "StageRunner":
        """Return a runner for one fold."""
        return replace(self, prefix=f"{self.prefix}{fold}/")

    def keep(self, annotator: Annotator) -> None:
        """Store this fold's model."""
        annotator.save(self.paths.folds / self.prefix)

    def compute(self, stage: Stage, work: Callable[[], Tensors]) -> Tensors:
        """Return the stage's tensors, which ``work`` computes unless they are stored."""
        file = self.paths.stages / f"{self.prefix}{stage.name}-{stage.fingerprint}.safetensors"
        return self._result(stage, file, stage.fingerprint, work)

    def train_stage(self, stage: Stage, module: TrainingModule, batches: RowsDataModule) -> str:
        """Train the module or load its stored weights, and return the key that identifies them."""
        settings, paths = self.settings, self.paths
        module.stage = name = self.prefix + stage.name
        key = fingerprint(stage.fingerprint, module.optimisation.steps, batches.steps_per_epoch)

        def work() -> Tensors:
            checkpoints = Checkpoints(paths.checkpoints, name)
            saver = StageCheckpoint(checkpoints, settings.checkpoint_seconds, paths.curves, self.on_curves)
            run_trainer(module, batches, settings, saver, paths.logs)
            return module.state_dict()

        hardware = settings.chosen_precision, settings.processes, settings.gradient_clip_val, settings.compile
        changed = settings.model_dump(include={*settings.flags, *_SHAPING}, exclude_defaults=True)
        extensions = [changed, source_digests(changed)] if changed else []
        shared_key = fingerprint(key, _TRAINING_VERSION, *hardware, *extensions)
        module.load_state_dict(self._result(stage, paths.trained(name), shared_key, work))
        # A result that was stored earlier is checked too.
        require_not_diverged(module, list(batches.sample(_DIVERGENCE_IMAGES, self.device)))
        return key

    def _result(self, stage: Stage, file: Path, shared_key: str, work: Callable[[], Tensors]) -> Tensors:
        stop_request.raise_if_stopped()
        curves, curve_prefix = self.paths.curves, f"{self.prefix}{stage.name}/"

        def store(path: Path) -> None:
            tensors = work()
            points = [point for point in read_curves(curves) if point.name.startswith(curve_prefix)]
            write_tensors(path, tensors, [(name.removeprefix(curve_prefix), *rest) for name, *rest in points])

        if not file.exists() and stage.shared:
            # A run keeps its stages on any hardware, but shares them only with runs on the same device type.
            cache = self.cache_root / f"stages-v{_VERSION}-{self.device.type}"
            shared = cache / f"{stage.name}-{shared_key}.safetensors"
            with exclusive(shared):
                if not shared.exists():
                    store(shared)
            duplicate(shared, file)  # So that clearing the cache cannot change a run that is under way.
        elif not file.exists():
            store(file)
        stop_request.raise_if_stopped()
        tensors, points = read_tensors(file)
        extend_curves(curves, [Point(curve_prefix + name, *rest) for name, *rest in points])
        return tensors
