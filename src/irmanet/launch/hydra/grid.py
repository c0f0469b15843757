"""A command line to each job's values, and the mistakes that can be found without loading torch."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from irmanet.core.settings import TRAINER_FLAGS, flatten
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composer import Composed, Composer, copied, resolved, value_at, values_of
from irmanet.launch.hydra.overrides import config_dir_entries, parse_overrides, with_quoted_paths
from irmanet.launch.hydra.search_space import Dimension, Space, is_tuning
from irmanet.launch.hydra.settings import describe_job, refuse_idle
from irmanet.launch.hydra.state import CONF, as_current
from irmanet.launch.like import Like

_HYDRAS_READERS = (
    *("launcher", "callbacks", "job_logging", "hydra_logging", "verbose", "output_subdir"),
    *("job.name", "job.chdir", "job.env_set"),
)


@dataclass(frozen=True)
class Grid:
    """The overrides of a launch, each as the values that it takes in turn.

    Attributes:
        space: Set for a search, whose cells are only the extremes that are checked before its first trial.
    """

    composer: Composer
    typed: Sequence[Override]
    axes: Sequence[Sequence[Override]]
    multirun: bool
    space: Space | None

    @classmethod
    def of(
        cls,
        loader: ConfigLoader,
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
            refuse_idle(sample.config, self.typed, self.multirun)
        _refuse_unknown(self.typed, samples)
        self._require_numbers()
        if self.space and not self.space.dimensions:
            raise IrmanetError("A search needs something to vary, such as 'recipe.lr=interval(1e-4,1e-3)'.")

    def _require_numbers(self) -> None:
        """The commonest wrong type. The schemas find the others."""
        for override in (override for axis in self.axes for override in axis):
            key, value = override.key_or_group, override.value()
            is_word = isinstance(value, str) and value.isalpha() and key != "trainer.devices"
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


def own_keys(config: DictConfig) -> list[str]:
    """The top-level keys that are the user's, and that irmanet reads only through interpolations."""
    return [str(key) for key in config if key not in _packaged_keys()]


def is_read(config: DictConfig, key: str) -> bool:
    """Whether any setting depends on one of the user's own keys."""
    before, without = _all_read(config), copied(config)
    OmegaConf.copy_cache(config, without)
    with open_dict(without):
        OmegaConf.update(without, key, "${irmanet_removed_this}", merge=False, force_add=True)
    try:
        return _all_read(without) != before
    except OmegaConfBaseException:
        return True


def unused(key: str, known: Collection[str]) -> IrmanetError:
    last = key.rpartition(".")[2]
    ending = [name for name in sorted(known) if name != key and name.rpartition(".")[2] == last]
    close = ending or difflib.get_close_matches(key, set(known) - {key}, n=1, cutoff=0.7)
    hint = f"Did you mean {close[0]}?" if close else "`irmanet train --help` lists the settings."
    return IrmanetError(f"No job of this launch uses {key}, so it would have no effect. {hint}")


def _all_read(config: DictConfig) -> list[Any]:
    with as_current(config):
        folders = "run" if OmegaConf.is_missing(config.hydra.job, "num") else "sweep"
        hydras = [resolved(config, f"hydra.{key}") for key in (folders, *_HYDRAS_READERS)]
        return [values_of(config, resolve=True, without=own_keys(config)), *hydras]


def _refuse_unknown(typed: Sequence[Override], samples: Sequence[Composed]) -> None:
    configs = [sample.config for sample in samples]
    known = {f"trainer.{flag}" for flag in TRAINER_FLAGS} | _packaged_keys()
    known |= {key for config in configs for key, _ in flatten(values_of(config))}
    for override in typed:
        key = override.key_or_group
        if any(key in sample.applied for sample in samples):
            continue
        if override.is_delete():
            raise IrmanetError(f"{override.input_line}: no job of this launch has that to delete.")
        if any(
            isinstance(dict(flatten(values_of(c))).get(key.rpartition(".")[0], 0), str | None)
            for c in configs
        ):
            raise IrmanetError(f"No job of this launch uses {key}. To add it, write +{override.input_line}.")
        raise unused(key, known)
    for key in sorted({key for config in configs for key in own_keys(config)}):
        if not any(key in own_keys(config) and is_read(config, key) for config in configs):
            close = difflib.get_close_matches(key, _packaged_keys(), n=1, cutoff=0.7)
            hint = f"Did you mean {close[0]}?" if close else "`irmanet train --help` lists them."
            raise IrmanetError(f"{key} is not a setting, and no setting refers to it. {hint}")
    _all_read(configs[0])  # Raises for an interpolation that leads nowhere.


@cache
def _packaged_keys() -> frozenset[str]:
    primary = yaml.safe_load((CONF / "config.yaml").read_text(encoding="utf-8"))
    return frozenset({*primary, *(path.name for path in CONF.iterdir() if path.is_dir())})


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


def _choices(override: Override, multirun: bool, search: bool) -> list[Override]:
    if not override.is_sweep_override():
        return [override]
    if not multirun:
        raise IrmanetError(f"{override.input_line} names several values. Add -m to sweep over them.")
    if search:
        return Dimension.of(override).extremes()
    if override.is_interval_sweep() and not override.is_hydra_override():
        raise IrmanetError(
            f"{override.input_line} cannot be swept. List values, or add hydra/sweeper=optuna."
        )
    if not override.is_discrete_sweep() or override.is_hydra_override():
        raise IrmanetError(f"{override.input_line} cannot be swept. List the values of a job's own setting.")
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
