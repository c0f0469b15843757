"""The space that tuning explores, in the syntax of Hydra's Optuna plugin, and the sweeper's settings."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self, cast

from omegaconf import DictConfig, OmegaConf
from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError

from irmanet.core.settings import Settings
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.internals import IntervalSweep, Override, RangeSweep, parse_overrides
from irmanet.training.curves import stage_and_name

VALIDATION_PREFIXES = ("val/", "cv_mean/val/")
_NO_PRUNER = "optuna.pruners.NopPruner"


class Sampler(Settings):
    name: Literal["tpe", "random"]
    seed: NonNegativeInt
    n_startup_trials: NonNegativeInt = 0


class Sweeper(Settings):
    """``hydra.sweeper``, without the space."""

    n_trials: PositiveInt
    metric: str | None
    direction: Literal["minimize", "maximize"] | None
    n_jobs: PositiveInt | None
    sampler: Sampler
    pruner: dict[str, Any] = Field(default_factory=lambda: {"_target_": _NO_PRUNER})

    @property
    def prunes(self) -> bool:
        return self.pruner.get("_target_") != _NO_PRUNER

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        try:
            sweeper = cls(**{key: values[key] for key in values.keys() - {"_target_", "params"}})
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            raise IrmanetError(f"hydra.sweeper.{key}={problem['input']}: {problem['msg']}.") from error
        if stage_and_name(sweeper.metric or ""):
            if not sweeper.direction:
                raise IrmanetError(
                    f"hydra.sweeper.metric={sweeper.metric} is logged by your code, so only you know which "
                    "way is better. Add hydra.sweeper.direction=minimize or maximize."
                )
        elif sweeper.metric is not None and not sweeper.metric.startswith(VALIDATION_PREFIXES):
            raise IrmanetError(
                f"hydra.sweeper.metric={sweeper.metric}: only validation images may choose a trial. "
                "Name a metric that begins with val/ or cv_mean/val/, or what your code logs as "
                "logged/STAGE/NAME."
            )
        return sweeper


class Dimension(Settings):
    """A tuned key, with either its choices or its inclusive bounds.

    Attributes:
        element: The text before the ``=``, with any ``+``.
        choices: Maps each value as a run's ``swept`` shows it to the value as it is typed.
    """

    key: str
    element: str
    choices: dict[str, str] = Field(default_factory=dict)
    low: int | float = 0
    high: int | float = 0
    step: int | float | None = None
    log: bool = False

    @classmethod
    def of(cls, override: Override) -> Self:
        line, sweep = override.input_line, override.value()
        if override.is_hydra_override():
            raise IrmanetError(f"{line} cannot be tuned, since it is a setting of Hydra and not of a job.")
        names: dict[str, Any] = {"key": override.key_or_group, "element": override.get_key_element()}
        tags: set[str] = getattr(sweep, "tags", set())
        if tags - ({"log"} if isinstance(sweep, IntervalSweep) else set()):
            raise IrmanetError(f"{line}: the only tag is log, and it takes an interval.")
        if isinstance(sweep, IntervalSweep):
            low, high = cast(tuple[float, float], (sweep.start, sweep.end))
            if not low < high or math.isinf(high - low):
                raise IrmanetError(f"{line}: an interval goes from a number to a larger one.")
            if tags and low <= 0:
                raise IrmanetError(f"{line}: a logarithmic interval must begin above 0.")
            return cls(**names, low=low, high=high, step=1 if isinstance(low, int) else None, log=bool(tags))
        if isinstance(sweep, RangeSweep):
            start, stop, step = cast(tuple[float, float, float], (sweep.start, sweep.stop, sweep.step))
            if not step or (count := math.ceil(round((stop - start) / step, 9))) < 1:
                raise IrmanetError(f"{line} holds no value.")
            low, high = sorted(_tidy(start + step * at) for at in (0, count - 1))
            return cls(**names, low=low, high=high, step=abs(step))
        typed = list(override.sweep_string_iterator())
        if not typed:
            raise IrmanetError(f"{line} holds no value.")
        parsed = parse_overrides([f"{names['element']}={value}" for value in typed])
        return cls(**names, choices=dict(zip(map(shown, parsed), typed, strict=True)))

    @property
    def size(self) -> float:
        """How many values there are."""
        return len(self.choices) or (round((self.high - self.low) / self.step) + 1 if self.step else math.inf)

    def values(self) -> list[str]:
        """All values, of a dimension whose size is finite."""
        steps = range(int(self.size))
        return list(self.choices) or [self.text(self.low + at * (self.step or 0)) for at in steps]

    def text(self, value: str | float) -> str:
        """Format a sampled value for ``swept``. A float keeps about three digits relative to its interval."""
        if isinstance(value, str):
            return value
        if self.step:
            return str(_tidy(value))
        digits = 3 + round(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low)))
        return str(min(max(float(f"{value:.{digits}g}"), self.low), self.high))

    def argument(self, text: str) -> str:
        return f"{self.element}={self.choices.get(text, text)}"

    def extremes(self) -> list[Override]:
        """The values that are checked before the first trial: every choice, or both bounds."""
        return parse_overrides([self.argument(str(value)) for value in self.choices or (self.low, self.high)])


class Space(Settings):
    """A tuning's sweeper, its dimensions, and the overrides that all its trials share."""

    sweeper: Sweeper
    dimensions: Sequence[Dimension]
    fixed: Sequence[str]

    @classmethod
    def of(cls, sweeper: DictConfig, overrides: Sequence[Override]) -> Self:
        settings = OmegaConf.masked_copy(sweeper, [str(key) for key in sweeper if key != "params"])
        return cls(
            sweeper=Sweeper.parse(cast(dict[str, Any], OmegaConf.to_container(settings, resolve=True))),
            dimensions=[Dimension.of(override) for override in overrides if override.is_sweep_override()],
            fixed=[str(override.input_line) for override in overrides if not override.is_sweep_override()],
        )


def is_tuning(hydra: DictConfig) -> bool:
    return hydra.sweeper._target_ == "optuna"


def shown(override: Override) -> str:
    """Format an override's value for a run's name."""
    if isinstance(override.value(), dict):
        return override.get_value_element_as_str()
    return "null" if override.value() is None else str(override.value())


def _tidy(number: float) -> float:
    """Round off the floating-point error that comes from adding steps."""
    return number if isinstance(number, int) else float(f"{number:.12g}")
