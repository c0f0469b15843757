"""Stages: named steps whose results are stored, for resuming, folds and sharing between jobs."""

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from irmanet.core.files import duplicate, exclusive
from irmanet.core.fingerprints import fingerprint
from irmanet.core.plugins.sources import source_digests
from irmanet.core.signals import stop_request
from irmanet.core.tensor_files import Tensors, read_tensors, write_tensors
from irmanet.core.terminal import log
from irmanet.errors import out_of_memory
from irmanet.models.annotator import Annotator
from irmanet.training.base import TrainingModule
from irmanet.training.checkpoints import Checkpoints, StageCheckpoint
from irmanet.training.curves import Point, extend_curves, read_curves
from irmanet.training.datamodule import RadiographDataModule
from irmanet.training.divergence import require_not_diverged
from irmanet.training.extensions import for_stage
from irmanet.training.pruning import Pruning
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
    batch_picture: Path

    def trained(self, stage: str) -> Path:
        """Return a stage's weights file, named without a fingerprint: a run's settings and data are fixed."""
        return self.stages / f"{stage}-trained.safetensors"


@dataclass(frozen=True)
class StageRunner:
    """Runs the stages that have no stored result yet. A shared stage's result is also kept in the cache.

    Attributes:
        on_curves: Called whenever new points of the curves are on disk.
        prefix: The fold's name, under which its stages and curves are filed.
        pruning: Stops one stage of a tuning's trial, if that is hopeless.
    """

    paths: StagePaths
    cache_root: Path
    settings: TrainerSettings
    on_curves: Callable[[], None] = lambda: None
    prefix: str = ""
    pruning: Pruning | None = None

    @property
    def device(self) -> torch.device:
        return self.settings.device

    def within(self, fold: str) -> "StageRunner":
        """Return a runner for one fold."""
        return replace(self, prefix=f"{self.prefix}{fold}/")

    def keep(self, annotator: Annotator) -> None:
        """Store this fold's model."""
        annotator.save(self.paths.folds / self.prefix, in_run=True)

    def compute(self, stage: Stage, work: Callable[[], Tensors]) -> Tensors:
        """Return the stage's tensors, which ``work`` computes unless they are stored."""
        file = self.paths.stages / f"{self.prefix}{stage.name}-{stage.fingerprint}.safetensors"
        with self._unless_stored(stage, file, stage.fingerprint) as target:
            if target:
                self._write(stage, target, work())
        return self._read(stage, file)

    def train_stage(self, stage: Stage, module: TrainingModule, batches: RadiographDataModule) -> str:
        """Train the module or load its stored weights, and return the key that identifies them."""
        settings, paths = for_stage(self.settings, stage.name), self.paths
        module.stage = name = self.prefix + stage.name
        key = fingerprint(stage.fingerprint, module.optimisation.steps, batches.steps_per_epoch)
        hardware = (
            settings.chosen_precision,
            settings.world_size,
            settings.gradient_clip_val,
            settings.compile,
        )
        changed = settings.model_dump(include={*settings.flags, *_SHAPING}, exclude_defaults=True)
        extensions = [changed, source_digests(changed)] if changed else []
        shared_key = fingerprint(key, _TRAINING_VERSION, *hardware, *extensions)
        if stage.shared and not paths.trained(name).exists():
            # A checkpoint may come from other hardware than the key names, so its result stays in this run.
            stage = replace(stage, shared=not Checkpoints(paths.checkpoints, name).newest())

        def train(module: TrainingModule) -> None:
            checkpoints = Checkpoints(paths.checkpoints, name)
            saver = StageCheckpoint(
                checkpoints, settings.checkpoint_seconds, paths.curves, self.on_curves, paths.batch_picture
            )
            pruning = self.pruning if self.pruning and self.pruning.stage == name else None
            run_trainer(module, batches, settings, saver, paths.logs, pruning)

        with self._unless_stored(stage, paths.trained(name), shared_key) as target:
            if target:
                self._write(stage, target, _with_fallback(train, module, batches, settings).state_dict())
        module.load_state_dict(self._read(stage, paths.trained(name)))
        # A result that was stored earlier is checked too.
        require_not_diverged(module, list(batches.sample(_DIVERGENCE_IMAGES, self.device)))
        return key

    @contextmanager
    def _unless_stored(self, stage: Stage, file: Path, shared_key: str) -> Iterator[Path | None]:
        """Yield the path to write the stage's result to, or None if it is stored. Then ``file`` has it."""
        stop_request.raise_if_stopped()
        if file.exists():
            yield None
        elif stage.shared:
            # A run keeps its stages on any hardware, but shares them only with runs on the same device type.
            cache = self.cache_root / f"stages-v{_VERSION}-{self.device.type}"
            shared = cache / f"{stage.name}-{shared_key}.safetensors"
            with exclusive(shared):
                yield None if shared.exists() else shared
            duplicate(shared, file)  # So that clearing the cache cannot change a run that is under way.
        else:
            yield file
        stop_request.raise_if_stopped()

    def _write(self, stage: Stage, path: Path, tensors: Tensors) -> None:
        """Store a stage's tensors with its curves, so that a job which reuses the stage shows them too."""
        prefix = f"{self.prefix}{stage.name}/"
        points = [point for point in read_curves(self.paths.curves) if point.name.startswith(prefix)]
        write_tensors(path, tensors, [(name.removeprefix(prefix), *rest) for name, *rest in points])

    def _read(self, stage: Stage, file: Path) -> Tensors:
        """Return a stage's tensors, and add its curves to the run's."""
        tensors, points = read_tensors(file)
        prefix = f"{self.prefix}{stage.name}/"
        extend_curves(self.paths.curves, [Point(prefix + name, *rest) for name, *rest in points])
        return tensors


def _with_fallback(
    train: Callable[[TrainingModule], None],
    module: TrainingModule,
    batches: RadiographDataModule,
    settings: TrainerSettings,
) -> TrainingModule:
    """Train the module. If the GPU's memory runs out while it holds the inputs, go on without them there.

    Args:
        train: Trains a module from the stage's newest checkpoint, or from the start.

    Returns:
        The trained module. A second attempt trains a copy, since the first has changed ``module``.
    """
    rows, untrained = batches.storage, None
    if settings.on_gpu and rows.fit_into(settings.memory):
        with suppress(TypeError, RuntimeError):  # A plugin that cannot be copied gets one attempt.
            untrained = copy.deepcopy((module.cpu(), batches.augment))
    try:
        train(module)
        return module
    except Exception as error:
        in_other_processes = batches.trainer is None or batches.trainer.world_size > 1
        if not (untrained and out_of_memory(error) == "gpu" and (rows.were_on_gpu or in_other_processes)):
            raise
    # Outside the handler, since the error's traceback holds the failed step's activations.
    log(
        f"{module.stage}: the GPU's memory ran out. The stage goes on, to the same result, with its "
        f"{rows.array.nbytes / 2**20:,.1f} MiB of inputs sent batch by batch instead of kept on the GPU."
    )
    rows.keep_on_gpu, batches.trainer = False, None
    module.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
    module, batches.augment = untrained
    train(module)
    return module
