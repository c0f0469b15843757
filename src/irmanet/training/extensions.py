"""The user's callbacks, loggers and profiler: building them, and refusing those that cannot work."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.callbacks import (
    DeviceStatsMonitor,
    LearningRateMonitor,
    StochasticWeightAveraging,
)
from pytorch_lightning.loggers import Logger
from pytorch_lightning.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler
from pytorch_lightning.utilities import is_picklable

from irmanet.core.plugins.registry import Choice, Registry, option, require_plain_state
from irmanet.errors import IrmanetError
from irmanet.training.settings import TrainerSettings

_PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}
PROFILER: Registry[Any] = Registry(
    "trainer.profiler", Profiler, {name: option(kind) for name, kind in _PROFILERS.items()}
)
_LOGGED_METRICS = ("val_loss", "val_accuracy", "train_loss", "train_accuracy", "step", "epoch")


def users_callbacks(settings: TrainerSettings) -> dict[str, Callback]:
    """Instantiate the user's callbacks, and return them by config key."""
    callbacks = {}
    for registry, choice in _plugins(settings, "callbacks", Callback):
        callbacks[registry.key] = callback = registry.build(choice)
        if settings.processes > 1 and not is_picklable(callback):
            # DDP's processes get a callback by pickle, and EMAWeightAveraging holds a local function.
            vars(callback)["__reduce_ex__"] = partial(_as_call_to_build, registry, choice)
    return callbacks


def users_loggers(settings: TrainerSettings, logs: Path, stage: str) -> list[Logger]:
    plugins = _plugins(settings, "loggers", Logger)
    return [registry.build(choice, save_dir=str(logs), name=stage) for registry, choice in plugins]


def _as_call_to_build(registry: Registry[Callback], choice: Choice, protocol: int) -> tuple[Any, ...]:
    return registry.build, (choice,)


def _plugins(settings: TrainerSettings, group: str, base: type) -> Iterator[tuple[Registry[Any], Choice]]:
    for name, choice in getattr(settings, group).items():
        if choice is not None:
            yield Registry(f"trainer.{group}.{name}", base), choice


def check_extensions(settings: TrainerSettings) -> None:
    """Check the user's callbacks, loggers and profiler. No logger is built, as it may open a remote run."""
    for registry, choice in _plugins(settings, "loggers", Logger):
        registry.check(choice, save_dir=None, name=None)
    if profiler := settings.flags.get("profiler"):
        PROFILER.check(profiler)
    stateful: dict[str, str] = {}
    callbacks = users_callbacks(settings)
    # A user's callback may log further metrics.
    only_lightnings = all(type(one).__module__.startswith("pytorch_lightning.") for one in callbacks.values())
    for key, callback in callbacks.items():
        _require_able_to_work(key, callback, settings)
        if only_lightnings and (monitor := getattr(callback, "monitor", None)) not in (
            None,
            *_LOGGED_METRICS,
        ):
            raise IrmanetError(f"{key}.monitor={monitor} is none of {', '.join(_LOGGED_METRICS)}.")
        require_plain_state(key, callback.state_dict())
        has_state = type(callback).state_dict is not Callback.state_dict
        if has_state and (twin := stateful.setdefault(callback.state_key, key)) != key:
            raise IrmanetError(
                f"{twin} and {key} would share one place in a checkpoint. Give them different state_keys."
            )


def _require_able_to_work(key: str, callback: Callback, settings: TrainerSettings) -> None:
    if isinstance(callback, LearningRateMonitor | DeviceStatsMonitor) and not any(settings.loggers.values()):
        raise IrmanetError(
            f"{key} needs a logger. Add trainer.loggers.csv._target_=pytorch_lightning.loggers.CSVLogger. "
            "The learning rate is among MLflow's curves without it."
        )
    if isinstance(callback, StochasticWeightAveraging):
        raise IrmanetError(
            f"{key} would never average, since it waits for the last epoch and a stage's length is in steps. "
            "Use pytorch_lightning.callbacks.WeightAveraging."
        )
