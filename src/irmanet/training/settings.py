"""The config keys below ``trainer``: irmanet's settings, and the flags passed to Lightning's Trainer."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from irmanet.core.hardware import Hardware
from irmanet.core.plugins.registry import Choice
from irmanet.core.settings import Settings
from irmanet.errors import IrmanetError
from irmanet.training.batches import count_batches
from irmanet.training.optimisation import Keep

if TYPE_CHECKING:
    from irmanet.training.datamodule import RadiographDataModule

_Count = Annotated[int, Field(gt=0, strict=True)]
_Share = Annotated[float, Field(gt=0, le=1)]
_PASSED_ON: dict[str, Any] = {
    "benchmark": bool,
    "check_val_every_n_epoch": PositiveInt,
    "default_root_dir": str,
    "detect_anomaly": bool,
    "deterministic": bool | Literal["warn"],
    "enable_autolog_hparams": bool,
    "enable_model_summary": bool,
    "enable_progress_bar": bool,
    "gradient_clip_algorithm": Literal["norm", "value"],
    "inference_mode": bool,
    "limit_val_batches": _Count | _Share,
    "log_every_n_steps": PositiveInt,
    "min_epochs": NonNegativeInt,
    "min_steps": NonNegativeInt,
    "num_sanity_val_steps": Annotated[int, Field(ge=-1)],
    "profiler": Choice,
    "val_check_interval": _Count | _Share,
}
_REFUSED = {
    "barebones": "it turns off the checkpoints that resuming needs",
    "enable_checkpointing": "resuming needs the checkpoints. trainer.checkpoint_seconds says how often",
    "fast_dev_run": "it would finish a run that has learnt nothing. Use trainer.max_steps=1",
    "limit_predict_batches": "Lightning does not predict here",
    "limit_test_batches": "every test image is scored, so that runs can be compared",
    "logger": "MLflow is written from the run's folder. Add further loggers as trainer.loggers.NAME",
    "max_time": "the result would depend on the machine's speed. Stop the run by a signal, and resume it",
    "model_registry": "models are stored in the run's folder and in MLflow",
    "plugins": "checkpoints, precision and processes are set up so that resuming is exact",
    "reload_dataloaders_every_n_epochs": "every batch follows from the number of its step",
    "strategy": "trainer.devices chooses between one device and DDP",
    "sync_batchnorm": "it is on whenever there are several GPUs",
    "use_distributed_sampler": "each batch is divided, so that other hardware takes the same steps",
}


class Length(Settings):
    """How long the main stages train. ``max_steps``, if set, overrides ``max_epochs``."""

    max_epochs: NonNegativeInt
    max_steps: PositiveInt | None = None
    limit_train_batches: PositiveInt | float | None = Field(default=None, gt=0)
    overfit_batches: NonNegativeInt | NonNegativeFloat = 0
    accumulate_grad_batches: PositiveInt = 1
    patience: PositiveInt | None = None
    keep: Keep = "last"
    monitor: str = Field(default="val_loss", min_length=1)
    monitor_mode: Literal["min", "max"] | None = None

    @property
    def most_batches(self) -> int | float | None:
        """The most batches in an epoch: a count, or a fraction if it is a float."""
        return self.overfit_batches or self.limit_train_batches

    def batches(self, images: int, batch_size: int) -> int:
        return count_batches(images, batch_size, self.most_batches)

    def steps(self, batches: "RadiographDataModule") -> int:
        return self.max_steps or self.max_epochs * batches.steps_per_epoch


class TrainerSettings(Length, Hardware):
    model_config = ConfigDict(extra="allow")

    num_nodes: PositiveInt = 1
    gradient_clip_val: float | None = Field(gt=0)
    checkpoint_seconds: float = Field(ge=0)
    callbacks: dict[str, Choice | None] = Field(default_factory=dict)
    loggers: dict[str, Choice | None] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _check_flags(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value if name in cls.model_fields else _flag(name, value)
            for name, value in values.items()
            if value is not None or name not in _PASSED_ON
        }

    @property
    def world_size(self) -> int:
        """The number of processes that train, on all nodes together."""
        return self.num_nodes * self.processes

    @property
    def flags(self) -> dict[str, Any]:
        """The Lightning flags that the user set and that are passed on to the Trainer."""
        return dict(self.model_extra or {})


def _flag(name: str, value: object) -> object:
    if name in _REFUSED:
        raise IrmanetError(f"trainer.{name} cannot be set: {_REFUSED[name]}.")
    if name not in _PASSED_ON:
        raise IrmanetError(f"trainer.{name} is not a setting. `irmanet train --help` lists them.")
    try:
        return TypeAdapter(_PASSED_ON[name]).validate_python(value)
    except ValidationError as error:
        raise IrmanetError(f"trainer.{name}={value}: {error.errors()[0]['msg']}.") from error
