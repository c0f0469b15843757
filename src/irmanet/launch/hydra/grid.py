"""Expands a command line into each job's overrides, and refuses the mistakes that show without torch."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from irmanet.core.settings import TRAINER_FLAGS, flatten, within
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composer import Composed, Composer, copied, resolved, value_at, values_of
from irmanet.launch.hydra.internals import CONF, Loader, Override, as_current, parse_overrides
from irmanet.launch.hydra.job import describe_job, require_hydras_keys
from irmanet.launch.hydra.overrides import config_dir_entries, with_quoted_paths
from irmanet.launch.hydra.search_space import Dimension, Space, is_tuning
from irmanet.launch.like import Like

_HYDRAS_READERS = (
    *("launcher", "callbacks", "job_logging", "hydra_logging", "verbose", "output_subdir"),
    *("job.name", "job.chdir", "job.env_set"),
)
_FILLED_IN = ("runtime", "overrides", "job.id", "job.num", "job.override_dirname", "job.config_name")
_REFUSED = {
    **dict.fromkeys(_FILLED_IN, "Hydra fills it in"),
    **dict.fromkeys(("help", "hydra_help"), "it only shapes --help"),
}
# The settings that no packaged file has. Listed here, since asking the schemas would load torch.
_UNLISTED_KEYS = (
    "data.code_column",
    "data.columns",
    "model.args",
    "split.balance_on",
    *(f"trainer.{flag}" for flag in TRAINER_FLAGS),
)


@dataclass(frozen=True)
class Grid:
    """The overrides of a launch, each as the values that it takes in turn.

    Attributes:
        space: Set for tuning, whose cells are only the extremes that are checked before its first trial.
    """

    composer: Composer
    typed: Sequence[Override]
    axes: Sequence[Sequence[Override]]
    multirun: bool
    space: Space | None

    @classmethod
    def of(
        cls,
        loader: Loader,
        arguments: Sequence[str],
        multirun: bool,
        config_dir: Path | None = None,
        like: Like | None = None,
        checked: bool = True,
    ) -> "Grid":
        typed = parse_overrides(with_quoted_paths(arguments, multirun), loader)
        composer = Composer(loader, _search_path(config_dir, typed), like)
        hydra = composer.compose([o for o in typed if not o.is_sweep_override()]).config.hydra
        multirun = multirun or hydra.mode == RunMode.MULTIRUN
        params = hydra.sweeper.get("params") or {}
        preset = parse_overrides([f"{key}={values}" for key, values in params.items() if multirun], loader)
        overrides = _last_of_each([*preset, *typed])
        space = Space.of(hydra.sweeper, overrides) if multirun and is_tuning(hydra) else None
        grid = cls(composer, typed, [_choices(o, multirun, bool(space)) for o in overrides], multirun, space)
        if checked:
            grid._check(params)
        return grid

    def _check(self, params: object) -> None:
        # Each value once instead of every combination, so that a typo in a large grid is found soon.
        samples = [self.compose(cell, 0) for cell in _every_value(self.axes)]
        for sample in samples:
            if (sample.config.hydra.sweeper.get("params") or {}) != params:
                raise IrmanetError("An experiment that is a grid cannot be swept over. Launch it by itself.")
            _refuse_unused_by_hydra(sample.config, self.typed, self.multirun)
        _refuse_unknown(self.typed, samples)
        self._require_numbers()
        if self.space and not self.space.dimensions:
            raise IrmanetError("Tuning needs something to vary, such as 'recipe.lr=interval(1e-4,1e-3)'.")

    def _require_numbers(self) -> None:
        """Refuse a word where the default is a number. The schemas find every other wrong type."""
        for override in (override for axis in self.axes for override in axis):
            key, value = override.key_or_group, override.value()
            is_word = (
                isinstance(value, str) and value.isalpha() and key not in ("trainer.devices", "recipe.lr")
            )
            if not is_word or self.composer.is_group(override):
                continue
            if type(value_at(values_of(self.composer.compose([]).config), key.split("."))) in (int, float):
                raise IrmanetError(f"{key}={value} is not a number.")

    @property
    def swept(self) -> list[str]:
        return [axis[0].key_or_group for axis in self.axes if len(axis) > 1]

    def cells(self) -> list[Sequence[Override]]:
        if not self.space:
            return list(product(*self.axes))
        # From both ends, so that a key that only one option reads meets that option with both its bounds.
        cells = [*_one_at_a_time(self.axes), *_one_at_a_time([axis[::-1] for axis in self.axes])]
        return list({tuple(o.input_line for o in cell): cell for cell in cells}.values())

    def compose(self, cell: Sequence[Override], number: int) -> Composed:
        composed = self.composer.compose(cell)
        composed = replace(composed, config=copied(composed.config))
        describe_job(composed.config.hydra, cell, number if self.multirun else None)
        return composed


def user_keys(config: DictConfig) -> list[str]:
    """The top-level keys that are the user's, and that irmanet reads only through interpolations."""
    return [str(key) for key in config if key not in _packaged_keys()]


def is_read(config: DictConfig, key: str) -> bool:
    """Whether any setting depends on one of the user's keys."""
    before, without = _all_read(config), copied(config)
    OmegaConf.copy_cache(config, without)
    with open_dict(without):
        OmegaConf.update(without, key, "${irmanet_removed_this}", merge=False, force_add=True)
    try:
        return _all_read(without) != before
    except OmegaConfBaseException:
        return True


def unused(key: str, known: Collection[str]) -> IrmanetError:
    return IrmanetError(f"No job of this launch uses {key}, so it would have no effect. {_hint(key, known)}")


def _hint(key: str, known: Collection[str]) -> str:
    if within(key, "model.module"):
        return "Only fine-tuning and model=autoencoder train a LightningModule."
    if key in ("trainer.monitor", "trainer.monitor_mode"):
        return "Add trainer.keep=best, trainer.patience (model.mlp.patience for an autoencoder) or a pruner."
    last = key.rpartition(".")[2]
    others = sorted(set(known) - {key})
    ending = [name for name in others if name.rpartition(".")[2] == last]
    close = difflib.get_close_matches(key, ending or others, n=1, cutoff=0 if ending else 0.7)
    return f"Did you mean {close[0]}?" if close else "`irmanet train --help` lists the settings."


def _all_read(config: DictConfig) -> list[Any]:
    with as_current(config):
        folders = "run" if OmegaConf.is_missing(config.hydra.job, "num") else "sweep"
        hydras = [resolved(config, f"hydra.{key}") for key in (folders, *_HYDRAS_READERS)]
        return [values_of(config, resolve=True, without=user_keys(config)), *hydras]


def _refuse_unknown(typed: Sequence[Override], samples: Sequence[Composed]) -> None:
    """Refuse an override that no job has a place for, and a user's key that nothing refers to."""
    configs = [sample.config for sample in samples]
    flat = [dict(flatten(values_of(config))) for config in configs]
    for override in typed:
        key, line = override.key_or_group, override.input_line
        if any(key in sample.applied for sample in samples):
            if override.is_add() or override.is_force_add():
                _require_settings(override, flat)
        elif override.is_delete():
            raise IrmanetError(f"{line}: no job of this launch has that to delete.")
        elif any(isinstance(values.get(key.rpartition(".")[0], 0), str | None) for values in flat):
            raise IrmanetError(f"No job of this launch uses {key}. To add it, write +{line}.")
        else:
            raise unused(key, _packaged_keys().union(_UNLISTED_KEYS, *flat))
    for key in sorted({key for config in configs for key in user_keys(config)}):
        if not any(key in user_keys(config) and is_read(config, key) for config in configs):
            hint = _hint(key, _packaged_keys())
            raise IrmanetError(f"{key} is not a setting, and no setting refers to it. {hint}")
    _all_read(configs[0])  # Raises for an interpolation that leads nowhere.


def _require_settings(added: Override, jobs: Sequence[Mapping[str, Any]]) -> None:
    """Refuse a ``+key`` that is neither a setting of any option nor below a setting that takes a plugin."""
    if added.is_hydra_override() or added.key_or_group.partition(".")[0] not in _packaged_keys():
        return
    known = packaged_settings()
    for key in (key for values in jobs for key in values if within(key, added.key_or_group)):
        if not any(within(name, key) or (within(key, name) and known[name]) for name in known):
            near = [name for name in known if name in _UNLISTED_KEYS or any(name in job for job in jobs)]
            raise IrmanetError(f"{key} is not a setting. {_hint(key, near)}")


@cache
def packaged_settings() -> dict[str, bool]:
    """Return the key of each setting of any packaged option, with whether keys may be added below it."""
    known = dict.fromkeys(_UNLISTED_KEYS, True)
    for file in [CONF / "config.yaml", *CONF.glob("*/*.yaml")]:
        text = file.read_text(encoding="utf-8")
        is_global = file.parent == CONF or "@package _global_" in text
        for key, value in flatten(yaml.safe_load(text), "" if is_global else f"{file.parent.name}."):
            known[key] = known.get(key, False) or not isinstance(value, int | float)
    return known


@cache
def _packaged_keys() -> frozenset[str]:
    primary = yaml.safe_load((CONF / "config.yaml").read_text(encoding="utf-8"))
    return frozenset({*primary, *(path.name for path in CONF.iterdir() if path.is_dir())})


def _refuse_unused_by_hydra(config: DictConfig, typed: Sequence[Override], multirun: bool) -> None:
    """Refuse each of Hydra's settings that would have no effect, with the reason."""
    hydra = config.hydra
    reasons = _REFUSED | ({} if multirun else dict.fromkeys(("sweep.subdir", "sweeper"), "it needs -m"))
    for key in (override.key_or_group for override in typed):
        for refused, reason in reasons.items():
            if within(key.replace("/", "."), f"hydra.{refused}"):
                raise IrmanetError(f"{key} would have no effect: {reason}.")
    require_hydras_keys(config)
    if not hydra.sweeper._target_.endswith(".BasicSweeper") and not is_tuning(hydra):
        raise IrmanetError("irmanet checks every job itself, so it needs hydra/sweeper=basic or optuna.")
    if hydra.sweeper.get("max_batch_size") is not None:
        raise IrmanetError(
            "hydra.sweeper.max_batch_size would have no effect: a grid is launched whole. Limit the jobs "
            "at one time with hydra.launcher.n_jobs or hydra.launcher.array_parallelism."
        )
    if multirun and hydra.mode == RunMode.RUN:
        raise IrmanetError("hydra.mode=RUN contradicts -m. Leave one of them out.")
    if not multirun and not hydra.launcher._target_.endswith(".BasicLauncher"):
        raise IrmanetError("hydra/launcher takes effect only in a sweep. Add -m.")
    if not isinstance(hydra.verbose, bool | str) and not OmegaConf.is_list(hydra.verbose):
        raise IrmanetError(f"hydra.verbose={hydra.verbose} is not true, false or names of loggers.")
    used, other = ("sweep", "run") if multirun else ("run", "sweep")
    named = {
        kind: OmegaConf.is_interpolation(hydra[kind], "dir") or hydra[kind].dir for kind in (used, other)
    }
    if named[other] and not named[used]:
        raise IrmanetError(f"hydra.{other}.dir has no effect on a {used}. Use hydra.{used}.dir.")


def _last_of_each(overrides: Sequence[Override]) -> list[Override]:
    """A later value replaces an earlier one in its place, so a grid's axis can be narrowed."""
    last: dict[object, Override] = {}
    for number, override in enumerate(overrides):
        adds_up = override.is_delete() or (
            not override.is_sweep_override() and type(override.value()) is dict
        )
        last[number if adds_up else (override.key_or_group, override.package)] = override
    return list(last.values())


def _one_at_a_time(axes: Sequence[Sequence[Override]]) -> list[Sequence[Override]]:
    first = [axis[0] for axis in axes]
    return [
        first,
        *([*first[:at], value, *first[at + 1 :]] for at, axis in enumerate(axes) for value in axis[1:]),
    ]


def _every_value(axes: Sequence[Sequence[Override]]) -> list[Sequence[Override]]:
    """The fewest cells that hold every value of every axis."""
    return [[axis[at % len(axis)] for axis in axes] for at in range(max(map(len, axes), default=1))]


def _choices(override: Override, multirun: bool, tuning: bool) -> list[Override]:
    if not override.is_sweep_override():
        return [override]
    if not multirun:
        raise IrmanetError(f"{override.input_line} names several values. Add -m to sweep over them.")
    if tuning:
        return Dimension.of(override).extremes()
    if override.is_interval_sweep() and not override.is_hydra_override():
        raise IrmanetError(
            f"{override.input_line} cannot be swept. List values, or add hydra/sweeper=optuna."
        )
    if not override.is_discrete_sweep() or override.is_hydra_override():
        raise IrmanetError(
            f"{override.input_line} cannot be swept. List values, for a setting that is not Hydra's."
        )
    return parse_overrides(
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
    )


def _search_path(config_dir: Path | None, typed: Sequence[Override]) -> list[str]:
    entries = config_dir_entries(config_dir)
    for override in typed:
        if override.key_or_group == "hydra.searchpath":
            if not isinstance(listed := override.value(), list):
                raise IrmanetError("hydra.searchpath takes a list, such as hydra.searchpath=[file://DIR].")
            entries += map(str, listed)
    return entries
