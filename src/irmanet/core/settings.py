"""Typed settings, and the dotted keys that name them. Their defaults stand in ``conf/``."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

Fraction = Annotated[float, Field(ge=0, lt=1)]
# Absolute, so that a stored config means the same from any working folder.
Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]

LENGTH_KEYS = ("trainer.max_epochs", "trainer.max_steps")
HARDWARE_KEYS = (
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.precision",
    "trainer.compile",
)
LOCATION_KEYS = ("data.root", "data.file", "data.unlabelled", "features.file", "model.init")
READ_REDUCED = "read_reduced"
# Where and how a job runs, as opposed to what it computes.
CIRCUMSTANCES = (
    "output_root",
    "code_table",
    "trainer.checkpoint_seconds",
    "tracking.upload_pictures",
    "tracking.upload_names",
)
# Keys that may follow `trainer.` without a `+`. Listed here, since asking Lightning would load torch.
TRAINER_FLAGS = (
    *("accelerator", "accumulate_grad_batches", "barebones", "benchmark", "callbacks"),
    *("check_val_every_n_epoch", "default_root_dir", "detect_anomaly", "deterministic", "devices"),
    *("enable_autolog_hparams", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"),
    *("fast_dev_run", "gradient_clip_algorithm", "gradient_clip_val", "inference_mode"),
    *("limit_predict_batches", "limit_test_batches", "limit_train_batches", "limit_val_batches"),
    *("log_every_n_steps", "logger", "loggers", "max_epochs", "max_steps", "max_time", "min_epochs"),
    *("min_steps", "model_registry", "num_nodes", "num_sanity_val_steps", "overfit_batches", "plugins"),
    *("precision", "profiler", "reload_dataloaders_every_n_epochs", "strategy", "sync_batchnorm"),
    *("use_distributed_sampler", "val_check_interval"),
)


class Settings(BaseModel):
    """The base class of settings: immutable, and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def within(key: str, group: str) -> bool:
    """Whether ``key`` is ``group``, or lies below it."""
    return key == group or key.startswith(f"{group}.")


def sets_key(overrides: Iterable[str], key: str) -> bool:
    return any(line.lstrip("+").startswith(f"{key}=") for line in overrides)


def is_set(key: str, flat: Mapping[str, Any]) -> bool:
    """Whether ``key`` names a value in ``flat``, a group of values, or an item of a list."""
    return any(
        within(name, key) or (isinstance(value, list) and within(key, name)) for name, value in flat.items()
    )
