"""The user's callbacks, loggers and profiler: building them, and refusing those that cannot work."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning import callbacks as lightning
from pytorch_lightning.loggers import Logger
from pytorch_lightning.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler
from pytorch_lightning.utilities import is_picklable

from irmanet.core.plugins.registry import Choice, Registry, arguments_of, option, require_plain_state
from irmanet.core.terminal import log
from irmanet.errors import NO_USE_RESUMING, IrmanetError
from irmanet.irma import Scheme
from irmanet.training.curves import BUILT_IN
from irmanet.training.monitor import built_in_names, monitored, never_logged
from irmanet.training.settings import TrainerSettings

_PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}
PROFILER: Registry[Any] = Registry(
    "trainer.profiler", Profiler, {name: option(kind) for name, kind in _PROFILERS.items()}
)
_STAGES = "_stages_"
_FIRST_STAGES = ("head", "autoencoder")  # They do not go by trainer.monitor.
# Refused with their subclasses.
_REFUSED: dict[type, str] = {
    lightning.BaseFinetuning: (
        "adds parameter groups in mid-training, which neither the schedule nor DDP would follow. Fine-tuning "
        "already begins with a frozen backbone, for recipe.head.epochs"
    ),
    lightning.BasePredictionWriter: (
        "would never be called, since Lightning does not predict here. A run writes predictions.csv, and "
        "`irmanet predict` annotates other images"
    ),
    lightning.BatchSizeFinder: (
        "would change the batch size after the stage's steps were counted, and by the machine's free memory. "
        "Set recipe.batch_size, or the autoencoder's model.batch_size"
    ),
    lightning.GradientAccumulationScheduler: (
        "would change an epoch's number of steps, from which the schedule and each batch follow. "
        "Set trainer.accumulate_grad_batches"
    ),
    lightning.LearningRateFinder: (
        "rewinds the Trainer and sets a rate that the run's config would not show. Set recipe.lr=auto, or "
        "tune the rate with -m hydra/sweeper=optuna 'recipe.lr=tag(log,interval(1e-5,1e-2))'"
    ),
    lightning.ModelPruning: (
        "keeps its masks out of checkpoints, so a stopped run could not resume. Prune under your own "
        "Trainer, with irmanet.training.Classifier"
    ),
    lightning.OnExceptionCheckpoint: (
        "would write all jobs' checkpoints to one file, and can hang DDP. Leave it out: a stopped or failed "
        "run keeps checkpoints/last.ckpt, and trainer.checkpoint_seconds says how often that is written"
    ),
    lightning.SpikeDetection: (
        "cannot load its state, so a stopped run could not resume. Against spikes, set "
        "trainer.gradient_clip_val or trainer.keep=best"
    ),
    lightning.StochasticWeightAveraging: (
        "would never average, since it waits for the last epoch and a stage's length is in steps. "
        "Use recipe.ema or pytorch_lightning.callbacks.WeightAveraging"
    ),
}
# Refused, though their subclasses work.
_NEEDS_SUBCLASS: dict[type, str] = {
    lightning.LambdaCallback: "takes functions, which a config cannot name. Write a subclass of Callback",
    lightning.ProgressBar: "is a base class that shows nothing. Use TQDMProgressBar or RichProgressBar",
    lightning.ThroughputMonitor: (
        "takes a function, which a config cannot name. Write a subclass whose constructor passes "
        "batch_size_fn=lambda batch: len(batch[0])"
    ),
}
_NEEDS_LOGGER = lightning.LearningRateMonitor | lightning.DeviceStatsMonitor | lightning.ThroughputMonitor


def for_stage(settings: TrainerSettings, stage: str) -> TrainerSettings:
    """Return the settings as if the user had named only this stage's callbacks, without ``_stages_``."""
    callbacks = {
        name: _without_stages(choice)
        for name, choice in settings.callbacks.items()
        if (stages := _stages_of(choice)) is None or stage in stages
    }
    return settings.model_copy(update={"callbacks": callbacks})


def _stages_of(choice: Choice | None) -> list[Any] | None:
    stages = arguments_of(choice or {}).get(_STAGES)
    return stages if stages is None or isinstance(stages, list) else [stages]


def _without_stages(choice: Any) -> Any:
    return {k: v for k, v in choice.items() if k != _STAGES} if isinstance(choice, dict) else choice


def users_callbacks(settings: TrainerSettings, folder: Path) -> dict[str, Callback]:
    """Instantiate the user's callbacks, and return them by config key.

    Args:
        folder: The stage's folder, in which each ``ModelCheckpoint`` gets a subfolder.
    """
    callbacks = {}
    for registry, choice in _plugins(settings, "callbacks", Callback):
        arguments = registry, choice, folder / registry.key.rpartition(".")[2]
        callbacks[registry.key] = callback = _build_callback(*arguments)
        if settings.world_size > 1 and not is_picklable(callback):
            # DDP's processes get a callback by pickle, and EMAWeightAveraging holds a local function.
            vars(callback)["__reduce_ex__"] = partial(_as_call_to_build, arguments)
    return callbacks


def _build_callback(registry: Registry[Callback], choice: Choice, folder: Path) -> Callback:
    if not issubclass(registry.class_of(choice), lightning.ModelCheckpoint):
        return registry.build(choice)
    # A step that is repeated after a kill must replace its file, and not add a second version of it.
    names_step = "{step" in str(arguments_of(choice).get("filename") or "{step}")
    callback = registry.build(choice, enable_version_counter=not names_step)
    assert isinstance(callback, lightning.ModelCheckpoint)
    if callback.dirpath is None:  # By default, all stages and folds would share one folder.
        callback.dirpath = str(folder.resolve())
    return callback


def _as_call_to_build(arguments: tuple[Any, ...], protocol: int) -> tuple[Any, ...]:
    return _build_callback, arguments


def users_loggers(settings: TrainerSettings, logs: Path, stage: str) -> list[Logger]:
    plugins = _plugins(settings, "loggers", Logger)
    return [registry.build(choice, save_dir=str(logs), name=stage) for registry, choice in plugins]


def _plugins(settings: TrainerSettings, group: str, base: type) -> Iterator[tuple[Registry[Any], Choice]]:
    for name, choice in getattr(settings, group).items():
        if choice is not None:
            choice = _without_stages(choice) if base is Callback else choice
            yield Registry(f"trainer.{group}.{name}", base), choice


def check_extensions(
    settings: TrainerSettings, stages: Mapping[str, bool], is_new: bool, ema: bool = False
) -> None:
    """Check the user's callbacks, loggers and profiler. No logger is built, as it may open a remote run.

    Args:
        stages: The method's stages, and whether this job trains each.
        is_new: False for a run that has begun, which keeps the callbacks that its release accepted.
        ema: Whether ``recipe.ema`` averages the weights of the stage ``finetune``.
    """
    for registry, choice in _plugins(settings, "loggers", Logger):
        registry.check(choice, save_dir=None, name=None)
    if profiler := settings.flags.get("profiler"):
        PROFILER.check(profiler)
    for name, named in settings.callbacks.items():
        _check_stages(f"trainer.callbacks.{name}", _stages_of(named), stages)
    callbacks = {}
    for registry, choice in _plugins(settings, "callbacks", Callback):
        if is_new and (problem := _problem_of_class(registry.class_of(choice))):
            raise registry.error(choice, f"{problem}.")
        callbacks[registry.key] = callback = registry.build(choice)
        if is_new and (problem := _problem_of_instance(callback, arguments_of(choice), settings)):
            raise registry.error(choice, f"{problem}.")
        require_plain_state(registry.key, callback.state_dict())
    for stage in filter(stages.get, stages):
        together = _plugins(for_stage(settings, stage), "callbacks", Callback)
        _require_compatible(
            {registry.key: callbacks[registry.key] for registry, _ in together}, ema and stage == "finetune"
        )


def check_modules_callbacks(callbacks: Iterable[Callback]) -> None:
    """Refuse what a LightningModule's ``configure_callbacks`` returned, which no config shows beforehand."""
    for kind in map(type, callbacks):
        if problem := _problem_of_class(kind):
            raise IrmanetError(f"configure_callbacks: {kind.__name__} {problem}. {NO_USE_RESUMING}")


def _check_stages(key: str, named: list[Any] | None, stages: Mapping[str, bool]) -> None:
    if named is None:
        return
    if not named:
        raise IrmanetError(f"{key}.{_STAGES} names no stage. To turn the callback off, set {key}=null.")
    for stage in map(str, named):
        if stage not in stages:
            raise IrmanetError(
                f"{key}.{_STAGES}: this model has no stage {stage}. Its stages are {', '.join(stages)}."
            )
    if not any(map(stages.get, named)):
        log(f"{key} has no effect, since these settings leave out the stage {' and '.join(named)}.")


def _problem_of_class(kind: type) -> str | None:
    inherited = (problem for base, problem in _REFUSED.items() if issubclass(kind, base))
    return next(inherited, _NEEDS_SUBCLASS.get(kind))


def _problem_of_instance(
    callback: Callback, arguments: Mapping[str, Any], settings: TrainerSettings
) -> str | None:
    if isinstance(callback, _NEEDS_LOGGER) and not any(settings.loggers.values()):
        is_of_rate = isinstance(callback, lightning.LearningRateMonitor)
        aside = "The learning rate is among MLflow's curves without it. " if is_of_rate else ""
        return f"needs a logger. {aside}Add trainer.loggers.csv._target_=pytorch_lightning.loggers.CSVLogger"
    if isinstance(callback, lightning.DeviceStatsMonitor) and not find_spec("psutil"):
        wanted = arguments.get("cpu_stats")
        if wanted or (wanted is None and not settings.on_gpu):
            return "needs psutil to watch the CPU. Run `pip install psutil`"
    if isinstance(callback, lightning.Timer) and callback.time_remaining() is not None:
        return (
            "with a duration would make the result depend on the machine's speed. Set trainer.max_steps, "
            "or stop the run by a signal and resume it"
        )
    if isinstance(callback, lightning.ModelCheckpoint):
        name = PurePath(callback.filename or "")
        if callback.dirpath is not None or name.is_absolute() or ".." in name.parts:
            return (
                "would let stages, folds and jobs overwrite each other's files. Leave out dirpath and any "
                "path in filename: the files then go to logs/STAGE/NAME in the run's folder"
            )
        if arguments.get("train_time_interval") is not None:
            return "takes train_time_interval as an object that a config cannot name. Set every_n_train_steps"
        if callback.save_on_exception and settings.world_size > 1:
            return "would hang DDP when only one process fails. Leave out save_on_exception"
    return None


def _require_compatible(callbacks: Mapping[str, Callback], ema: bool) -> None:
    """Refuse callbacks of one stage that exclude each other."""
    taken = {"average": "recipe.ema"} if ema else {}
    for key, callback in callbacks.items():
        if isinstance(callback, lightning.ProgressBar):
            role, clash = "bar", "are both progress bars, and Lightning takes one. Keep one"
        elif isinstance(callback, lightning.WeightAveraging):
            role, clash = "average", "would both replace the weights with their average. Keep one"
        elif type(callback).state_dict is not Callback.state_dict:
            role = callback.state_key
            clash = "would share one place in a checkpoint. Give them different state_keys"
        else:
            continue
        if (twin := taken.setdefault(role, key)) != key:
            apart = "" if twin == "recipe.ema" else f", or give them different {_STAGES}"
            raise IrmanetError(f"{twin} and {key} {clash}{apart}.")


def check_monitors(
    settings: TrainerSettings,
    stages: Mapping[str, bool],
    validates: bool,
    has_users_module: bool,
    scheme: Scheme | None = None,
) -> None:
    """Refuse a ``trainer.monitor`` or a callback that would look for a metric which is not there by then.

    Args:
        stages: The method's stages, and whether this job trains each.
        validates: Whether each model of the job has validation images.
        has_users_module: Whether the LightningModule is the user's, and so may log further metrics.
    """
    built_in = built_in_names(scheme)
    for stage in filter(stages.get, stages):
        in_stage = for_stage(settings, stage)
        plugins = list(_plugins(in_stage, "callbacks", Callback))
        logs_more = has_users_module or has_users_callbacks(in_stage)
        if stage not in _FIRST_STAGES and settings.monitor not in built_in and not logs_more:
            raise IrmanetError(never_logged(settings.monitor, built_in))
        for registry, choice in plugins:
            kind, arguments = registry.class_of(choice), arguments_of(choice)
            monitor = arguments.get("monitor")
            if monitor is None or not issubclass(kind, lightning.EarlyStopping | lightning.ModelCheckpoint):
                continue
            known = [*built_in, *(("step", "epoch") if issubclass(kind, lightning.ModelCheckpoint) else ())]
            problem = None
            if monitor not in known:
                problem = None if logs_more else f"is none of {', '.join(known)}"
            elif monitor in (BUILT_IN if logs_more else built_in) and arguments.get("strict", True):
                problem = _why_missing(monitor, arguments, stage, validates, settings.flags)
            if problem:
                raise IrmanetError(f"{registry.key}.monitor={monitor} {problem}.")
    if not has_users_module:  # A module is asked for the direction when it is tried.
        monitored(settings)


def has_users_callbacks(settings: TrainerSettings) -> bool:
    """Whether any callback is not one of Lightning's, and so may call ``self.log``."""
    kinds = (registry.class_of(choice) for registry, choice in _plugins(settings, "callbacks", Callback))
    return not all(kind.__module__.startswith("pytorch_lightning.") for kind in kinds)


def _why_missing(
    monitor: str, arguments: Mapping[str, Any], stage: str, validates: bool, flags: Mapping[str, Any]
) -> str | None:
    if stage == "autoencoder" and not monitor.endswith("loss"):
        return f"is not logged in the stage autoencoder. Give the callback {_STAGES}=[mlp,joint]"
    if monitor.startswith("val_") and not validates:
        return (
            "needs validation images, and this model has none. Raise split.validation, or with folds set "
            "split.refit=false"
        )
    at_epoch_end = arguments.get("check_on_train_epoch_end", arguments.get("save_on_train_epoch_end"))
    if monitor.startswith("val_") and at_epoch_end and flags.get("check_val_every_n_epoch", 1) > 1:
        return "is not logged by the first epoch's end. Leave out trainer.check_val_every_n_epoch"
    if at_epoch_end is None:
        at_epoch_end = flags.get("val_check_interval", 1.0) == 1.0
    if monitor.startswith("train_") and not at_epoch_end and flags.get("check_val_every_n_epoch", 1) == 1:
        return (
            "is logged at an epoch's end, but would be read after a validation before that. Monitor "
            "val_loss, or set EarlyStopping's check_on_train_epoch_end or ModelCheckpoint's "
            "save_on_train_epoch_end to true"
        )
    return None
