"""From a command line to every job's checked config, before any job starts."""

import copy
import difflib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, cast

from hydra import initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from irmanet.config.keys import flatten, is_set
from irmanet.config.launcher_settings import for_each_job, to_store
from irmanet.config.migration import missing_keys
from irmanet.config.overrides import CONF, parse_overrides, quoted, with_quoted_paths
from irmanet.config.run_config import RunConfig, unread_groups
from irmanet.errors import IrmanetError

_NAMING_GROUPS = ("model", "input", "features", "scheme")


@dataclass(frozen=True)
class Job:
    """A config, with the option that it has of each group and its value of each swept key."""

    config: RunConfig
    choices: dict[str, str]
    swept: dict[str, str]

    @property
    def name(self) -> str:
        named = self.swept or {
            group: self.choices[group] for group in _NAMING_GROUPS if group in self.choices
        }
        return ",".join(f"{key}={value}" for key, value in named.items())


@dataclass(frozen=True)
class Launch:
    """What a command line asks for.

    Attributes:
        folder: The one that the user named, if any.
        launcher: The config of Hydra's launcher, for a sweep.
    """

    jobs: Sequence[Job]
    multirun: bool
    folder: Path | None
    launcher: dict[str, Any]


@contextmanager
def hydra_loader() -> Iterator[ConfigLoader]:
    """Hydra on irmanet's configs, with its errors cut down to what a user needs."""
    try:
        with initialize_config_dir(str(CONF), job_name="irmanet", version_base="1.3"):
            yield GlobalHydra.instance().config_loader()
    except (HydraException, OmegaConfBaseException) as error:
        message = str(error).partition("Config search path:")[0].partition("\n    full_key")[0]
        raise IrmanetError(" ".join(message.split())) from error


def load(loader: ConfigLoader, overrides: Sequence[str]) -> DictConfig:
    return loader.load_configuration("config", list(overrides), RunMode.RUN)


def compose_launch(arguments: Sequence[str], multirun: bool, config_dir: Path | None = None) -> Launch:
    """Expand a sweep and check all its jobs. Jobs that would compute the same are run once."""
    with hydra_loader() as loader:
        composer = _Composer(loader, _search_path(config_dir))
        typed = parse_overrides(with_quoted_paths(arguments, multirun), loader)
        hydra = composer.compose([o for o in typed if not o.is_sweep_override()]).hydra
        multirun = multirun or hydra.mode == RunMode.MULTIRUN
        if not hydra.sweeper._target_.endswith(".BasicSweeper"):
            raise IrmanetError(
                "irmanet checks a whole grid before it starts, so it needs hydra/sweeper=basic."
            )
        preset = [f"{key}={values}" for key, values in (hydra.sweeper.params or {}).items() if multirun]
        overrides = list({o.key_or_group: o for o in [*parse_overrides(preset, loader), *typed]}.values())
        axes = [_choices(override, multirun) for override in overrides]
        swept = [o.key_or_group for o, choices in zip(overrides, axes, strict=True) if len(choices) > 1]
        cells = [(cell, composer.compose(cell)) for cell in product(*axes)]
        if any(config.hydra.sweeper.params != hydra.sweeper.params for _, config in cells):
            raise IrmanetError("An experiment that is a grid cannot be swept over. Launch it by itself.")
        jobs = [_job(cell, config, swept) for cell, config in cells]
        _require_all_used(typed, jobs)
        hydra = cells[0][1].hydra
        folder = _named_folder(hydra, multirun)
        launcher = to_store(cells[0][1])
        for_each_job(launcher, cells[0][1], [(job.config.as_dict(), job.choices) for job in jobs])
    if not multirun and not launcher["_target_"].endswith(".BasicLauncher"):
        raise IrmanetError("hydra/launcher takes effect only in a sweep. Add -m.")
    unique: dict[str, Job] = {}
    for job in jobs:
        unique.setdefault(job.config.fingerprint(), job)
    return Launch(list(unique.values()), multirun, folder, launcher)


class _Composer:
    """Hydra chooses the files. Values are set here, where a key that only some jobs have is no error."""

    def __init__(self, loader: ConfigLoader, search_path: list[str]) -> None:
        self._loader, self._search_path = loader, search_path
        self._composed: dict[tuple[str, ...], DictConfig] = {}

    def compose(self, overrides: Sequence[Override]) -> DictConfig:
        config = copy.deepcopy(self._files(overrides))
        with open_dict(config):
            for key, value in missing_keys(_values(config)).items():  # A user's own files may be older.
                OmegaConf.update(config, key, value, force_add=True)
        known = dict(flatten(_values(config)))
        for override in overrides:
            key = override.key_or_group
            if not _is_hydras(override) and (
                is_set(key, known) or override.is_add() or override.is_force_add()
            ):
                with open_dict(config):
                    OmegaConf.update(config, key, override.value(), force_add=True)
        return config

    def _files(self, overrides: Sequence[Override]) -> DictConfig:
        lines = tuple(line for override in overrides if _is_hydras(override) and (line := _line(override)))
        if lines not in self._composed:
            self._composed[lines] = load(self._loader, [*self._search_path, *lines])
        others = [override for override in overrides if override.key_or_group != "features"]
        # Two presets of features also set the autoencoder's depth, which other models have no place for.
        if len(others) < len(overrides) and "features" in unread_groups(_values(self._composed[lines])):
            return self._files(others)
        return self._composed[lines]


def _is_hydras(override: Override) -> bool:
    return override.is_hydra_override() or override.is_delete() or _is_group(override)


def _is_group(override: Override) -> bool:
    return (CONF / override.key_or_group).is_dir() and not isinstance(override.value(), dict)


def _line(override: Override) -> str | None:
    line = str(override.input_line)
    if not _is_group(override):
        return line
    if override.value() is None and override.key_or_group == "experiment":
        return None
    if not isinstance(override.value(), str):
        raise IrmanetError(f"{line} names no option. `irmanet train --help` lists them.")
    return line.lstrip("+")  # Elsewhere an experiment is added with a plus, so that habit works here too.


def _values(config: DictConfig, resolve: bool = False, without: Sequence[str] = ()) -> dict[str, Any]:
    keys = [str(key) for key in config if key not in ("hydra", *without)]
    return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.masked_copy(config, keys), resolve=resolve))


def _choices(override: Override, multirun: bool) -> list[Override]:
    if not override.is_sweep_override():
        return [override]
    if not multirun:
        raise IrmanetError(f"{override.input_line} names several values. Add -m to sweep over them.")
    if not override.is_discrete_sweep() or override.is_hydra_override():
        raise IrmanetError(f"{override.input_line} cannot be swept. List the values of a job's own setting.")
    return parse_overrides(
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
    )


def _job(overrides: Sequence[Override], composed: DictConfig, swept: Sequence[str]) -> Job:
    values = _values(composed, resolve=True, without=list(unread_groups(_values(composed))))
    for key, value in flatten(values):
        if value == "???":
            raise IrmanetError(f"{key} is required here. Add {key}=... to the command.")
    config = RunConfig.parse(values)
    choices = {
        group: option
        for group, option in composed.hydra.runtime.choices.items()
        if option and group != "trainer" and (group in values or group == "experiment")
    }
    if "name" in values["model"]:
        choices["model"] = values["model"]["name"].partition(".")[0]
    if config.scheme.name == "column":
        choices["scheme"] = config.scheme.column
    shown = {o.key_or_group: "null" if o.value() is None else str(o.value()) for o in overrides}
    return Job(config, choices, {key: shown[key] for key in swept if key == "experiment" or config.uses(key)})


def _require_all_used(typed: Sequence[Override], jobs: Sequence[Job]) -> None:
    for override in typed:
        key = override.key_or_group
        if override.is_hydra_override() or override.is_delete() or key == "experiment":
            continue
        if not any(job.config.uses(key) for job in jobs):
            known = {name for job in jobs for name in job.config.effective()}
            ending = [name for name in sorted(known) if name.rpartition(".")[2] == key.rpartition(".")[2]]
            close = ending or difflib.get_close_matches(key, known, n=1, cutoff=0.7)
            hint = f"Did you mean {close[0]}?" if close else "`irmanet train --help` lists the settings."
            raise IrmanetError(f"No job of this launch uses {key}, so it would have no effect. {hint}")


def _named_folder(hydra: DictConfig, multirun: bool) -> Path | None:
    used, unused = ("sweep", "run") if multirun else ("run", "sweep")
    if hydra[unused].dir and not hydra[used].dir:
        raise IrmanetError(f"hydra.{unused}.dir has no effect on a {used}. Use hydra.{used}.dir.")
    if multirun and OmegaConf.to_container(hydra.sweep)["subdir"]:  # type: ignore[index,call-overload]
        raise IrmanetError("hydra.sweep.subdir has no effect: a job's folder is named after what was swept.")
    return Path(hydra[used].dir).expanduser().resolve() if hydra[used].dir else None


def _search_path(config_dir: Path | None) -> list[str]:
    if config_dir is None:
        return []
    if not config_dir.is_dir():
        raise IrmanetError(f"--config-dir {config_dir} is not a folder.")
    for file in (config_dir / own.relative_to(CONF) for own in CONF.rglob("*.yaml")):
        if config_dir.resolve() != CONF and file.exists():
            raise IrmanetError(
                f"{file} has the name of a packaged config, so Hydra would ignore it. Rename it."
            )
    return [f"hydra.searchpath=[{quoted(f'file://{config_dir.resolve()}')}]"]
