"""The config's ``hydra`` node: refusing unsupported settings, storing it, and resolving the launcher."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

from hydra.conf import HydraConf, JobConf, RunDir, SweepDir
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from pydantic import Field

from irmanet.core.plugins.instantiate import literal
from irmanet.core.settings import Settings, within
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.search_space import is_tuning
from irmanet.launch.hydra.state import as_current

# Placeholders for the folders of a job and its sweep, which depend on the config and so are known later.
OUTPUT_DIR, SWEEP_DIR = "/irmanet-output-dir", "/irmanet-sweep-dir"
# The settings that can start a program or write a file, apart from callbacks, which name their package.
POWERFUL = ("job.env_set", "job_logging.root", "hydra_logging.root", "output_subdir")

_FILLED_IN = ("runtime", "overrides", "job.id", "job.num", "job.override_dirname", "job.config_name")
_REFUSED = {
    **dict.fromkeys(_FILLED_IN, "Hydra fills it in"),
    **dict.fromkeys(("help", "hydra_help"), "it only shapes --help"),
}
_SCHEMAS = {"hydra": HydraConf, "hydra.job": JobConf, "hydra.run": RunDir, "hydra.sweep": SweepDir}
_WITHOUT_A_RECORD = {
    "job": {"name": "irmanet"},
    "job_logging": {"root": None},
    "hydra_logging": {"root": None},
    "output_subdir": None,
}

# A sweep can move, its launcher can change, and its jobs differ. Hydra's other keys are fixed at the launch.
_FIXED = re.compile(r"\$\{hydra[.:](?!sweep\.dir|launcher\.|runtime\.choices\.)([\w.]+)\}")


class HydraJob(Settings):
    """``hydra.json``: a job's Hydra settings, stored so that they also apply when it is resumed.

    Attributes:
        hydra: Hydra's part of the config. It is unresolved, so it holds no value of ``${oc.env:...}``.
        context: The user's own top-level keys, which the ``hydra`` node may refer to.
        in_folder: The job's values that name its folder, by key.
        import_folders: Where a ``_target_``'s module is looked for, after the installed ones.
    """

    format: int = 1
    hydra: dict[str, Any] = Field(default_factory=dict)
    context: dict[str, Any] = Field(default_factory=dict)
    in_folder: dict[str, Any] = Field(default_factory=dict)
    import_folders: tuple[str, ...] = ()

    def config(self, values: Mapping[str, Any], folder: Path) -> DictConfig:
        """The whole config as Hydra would give it to the job with these values, in this folder."""
        here = {"runtime": {"output_dir": literal(str(folder))}}
        stored = placed(self.hydra, folder) or {
            **_WITHOUT_A_RECORD,
            "runtime": {"cwd": literal(str(Path.cwd()))},
        }
        config = OmegaConf.create({**self.context, **literal(values), "hydra": HydraConf})
        config.hydra.merge_with(stored, here)
        return config


def placed(value: Any, folder: Path) -> Any:
    """Replace the placeholders in a value with the folders of the job and its sweep."""
    if isinstance(value, Mapping):
        return {key: placed(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [placed(item, folder) for item in value]
    if isinstance(value, str):
        return value.replace(OUTPUT_DIR, str(folder)).replace(SWEEP_DIR, str(folder.parent))
    return value


def to_keep(hydra: DictConfig) -> dict[str, Any]:
    kept = cast(dict[str, Any], OmegaConf.to_container(hydra, enum_to_str=True))
    for name in hydra.job.env_copy:  # It may be a password, and every job inherits it anyway.
        kept["job"]["env_set"].pop(name, None)
    return {key: value for key, value in kept.items() if key not in ("help", "hydra_help", "env")}


def describe_job(hydra: DictConfig, overrides: Sequence[Override], number: int | None) -> None:
    """Fill in what Hydra would, had it seen every override and launched the job itself."""
    task = [override for override in overrides if not override.is_hydra_override()]
    style = hydra.job.config.override_dirname
    lines = sorted(str(o.input_line) for o in task if o.key_or_group not in style.exclude_keys)
    hydra.overrides.task = [literal(override.input_line) for override in task]
    hydra.job.override_dirname = literal(style.item_sep.join(lines).replace("=", style.kv_sep))
    hydra.runtime.output_dir = OUTPUT_DIR
    if number is not None:
        hydra.job.num, hydra.job.id = number, str(number)


def refuse_idle(config: DictConfig, typed: Sequence[Override], multirun: bool) -> None:
    """Refuse each of Hydra's settings that would have no effect, with the reason."""
    hydra = config.hydra
    reasons = _REFUSED | ({} if multirun else dict.fromkeys(("sweep.subdir", "sweeper"), "it needs -m"))
    for key in (override.key_or_group for override in typed):
        for refused, reason in reasons.items():
            if within(key.replace("/", "."), f"hydra.{refused}"):
                raise IrmanetError(f"{key} would have no effect: {reason}.")
    for group, schema in _SCHEMAS.items():
        known = {"env", *(field.name for field in fields(schema))}  # Hydra adds an empty group hydra/env.
        if unknown := set(OmegaConf.select(config, group)) - known:
            raise IrmanetError(f"{group}.{min(unknown)} is not one of Hydra's settings.")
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
    used, unused = ("sweep", "run") if multirun else ("run", "sweep")
    named = {
        kind: OmegaConf.is_interpolation(hydra[kind], "dir") or hydra[kind].dir for kind in (used, unused)
    }
    if named[unused] and not named[used]:
        raise IrmanetError(f"hydra.{unused}.dir has no effect on a {used}. Use hydra.{used}.dir.")


def uses_submitit(launcher: Mapping[str, Any]) -> bool:
    return launcher["_target_"].startswith("hydra_plugins.hydra_submitit_launcher.")


def to_store(config: DictConfig) -> dict[str, Any]:
    """Return the launcher's config to store, with the Hydra values filled in that are fixed at launch."""

    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: filled(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        if isinstance(value, str):
            return _FIXED.sub(
                lambda found: str(OmegaConf.select(config.hydra, found[1], default=found[0])), value
            )
        return value

    with as_current(config):
        return filled(OmegaConf.to_container(config.hydra.launcher))


def for_each_job(
    launcher: Mapping[str, Any],
    launch: DictConfig,
    jobs: Sequence[tuple[Mapping[str, Any], Mapping[str, str], HydraJob]],
) -> list[dict[str, Any]]:
    """Resolve the launcher's settings for each job. A job is given as (config, choices, record)."""
    # One config for all, since it remembers the value of ${now:...}.
    config = OmegaConf.masked_copy(launch, ["hydra"])
    resolved = []
    for values, choices, record in jobs:
        with open_dict(config):
            for key in set(config) - {"hydra"}:
                del config[key]
            config.update({**record.context, **literal(values)})
            config.hydra.launcher = dict(launcher)
            config.hydra.runtime.choices.update(
                record.hydra.get("runtime", {}).get("choices", {}) | dict(choices)
            )
        with as_current(config):
            resolved.append(cast(dict[str, Any], OmegaConf.to_container(config.hydra.launcher, resolve=True)))
    differing = [key for key in launcher if any(job[key] != resolved[0][key] for job in resolved)]
    if differing and not uses_submitit(launcher):
        raise IrmanetError(f"hydra.launcher.{differing[0]} differs between the jobs. Give it one value.")
    return resolved
