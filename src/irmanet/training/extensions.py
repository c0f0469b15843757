"""The user's callbacks, loggers and profiler, and Lightning's flags."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import DeviceStatsMonitor, LearningRateMonitor, StochasticWeightAveraging
from pytorch_lightning.loggers import Logger
from pytorch_lightning.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler
from pytorch_lightning.utilities import is_picklable

from irmanet.core.plugins.registry import Choice, Registry, option, require_plain_state
from irmanet.errors import IrmanetError
from irmanet.training.settings import TrainerSettings

_PROFILER: Registry[Any] = Registry(
    "trainer.profiler",
    Profiler,
    {
        "simple": option(SimpleProfiler),
        "advanced": option(AdvancedProfiler),
        "pytorch": option(PyTorchProfiler),
    },
)
_FIGURES = ("val_loss", "val_accuracy", "train_loss", "train_accuracy", "step", "epoch")
_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"


def build_callbacks(settings: TrainerSettings) -> dict[str, Callback]:
    """Instantiate the user's callbacks, and return them by config key."""
    callbacks = {}
    for slot, choice in _slots("callbacks", Callback, settings.callbacks):
        callbacks[slot.key] = callback = slot.build(choice)
        if settings.processes > 1 and not is_picklable(callback):
            # DDP's processes get a callback by pickle, and EMAWeightAveraging holds a local function.
            vars(callback)["__reduce_ex__"] = partial(_as_call_to_build, slot, choice)
    return callbacks


def _as_call_to_build(slot: Registry[Callback], choice: Choice, protocol: int) -> tuple[Any, ...]:
    return slot.build, (choice,)


def build_loggers(settings: TrainerSettings, folder: Path, stage: str) -> list[Logger]:
    slots = _slots("loggers", Logger, settings.loggers)
    return [slot.build(choice, save_dir=str(folder), name=stage) for slot, choice in slots]


def build_flags(settings: TrainerSettings) -> dict[str, Any]:
    flags = settings.flags
    return flags | ({"profiler": _PROFILER.build(flags["profiler"])} if "profiler" in flags else {})


def check_extensions(settings: TrainerSettings) -> None:
    """Check the user's callbacks, loggers and profiler. No logger is built, as it may open a remote run."""
    for slot, choice in _slots("loggers", Logger, settings.loggers):
        slot.check(choice, save_dir=None, name=None)
    if profiler := settings.flags.get("profiler"):
        _PROFILER.check(profiler)
    stateful: dict[str, str] = {}
    callbacks = build_callbacks(settings)
    # A user's callback may log further metrics.
    only_lightnings = all(
        type(callback).__module__.startswith("pytorch_lightning.") for callback in callbacks.values()
    )
    for key, callback in callbacks.items():
        _require_able_to_work(key, callback, settings)
        if only_lightnings and (monitor := getattr(callback, "monitor", None)) not in (None, *_FIGURES):
            raise IrmanetError(f"{key}.monitor={monitor} is none of {', '.join(_FIGURES)}.")
        require_plain_state(key, callback.state_dict())
        has_state = type(callback).state_dict is not Callback.state_dict
        if has_state and (twin := stateful.setdefault(callback.state_key, key)) != key:
            raise IrmanetError(
                f"{twin} and {key} would share one place in a checkpoint. Give each a state_key of its own."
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


@contextmanager
def restoring_determinism() -> Iterator[None]:
    """Restore the process-wide state that ``deterministic`` and ``benchmark`` set, for a sweep's next job."""
    strict, warn = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    benchmark, had_workspace = torch.backends.cudnn.benchmark, _CUBLAS in os.environ
    try:
        yield
    finally:
        if strict != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(strict, warn_only=warn)
        torch.backends.cudnn.benchmark = benchmark
        if not had_workspace:
            os.environ.pop(_CUBLAS, None)


def _slots(
    group: str, base: type, choices: Mapping[str, Choice | None]
) -> list[tuple[Registry[Any], Choice]]:
    return [
        (Registry(f"trainer.{group}.{name}", base), choice)
        for name, choice in choices.items()
        if choice is not None
    ]
