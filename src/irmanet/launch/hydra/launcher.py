"""The settings of Hydra's launcher: storing them with a sweep, and resolving them for each job."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any, cast

from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from omegaconf import DictConfig, OmegaConf, open_dict

from irmanet.core.plugins.instantiate import TARGET, literal
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composer import resolved
from irmanet.launch.hydra.internals import Override, as_current, hydra_loader, quoted
from irmanet.launch.hydra.job import HydraJob, map_strings, read_record
from irmanet.launch.hydra.overrides import config_dir_entries
from irmanet.runs.folder import Run

# A sweep can move, its launcher can change, and its jobs differ. Hydra's other keys are fixed at the launch.
_FIXED = re.compile(r"\$\{hydra[.:](?!sweep\.dir|launcher\.|runtime\.choices\.)([\w.]+)\}")


def is_for_launcher(override: Override) -> bool:
    return bool(re.match(r"hydra[./]launcher(\.|$)", override.key_or_group))


def uses_submitit(launcher: Mapping[str, Any]) -> bool:
    return launcher["_target_"].startswith("hydra_plugins.hydra_submitit_launcher.")


def lacks_gpu_request(settings: Mapping[str, Any]) -> bool:
    """Whether a job goes to Slurm without asking for a GPU, in any of the ways that sbatch takes."""
    if not settings["_target_"].endswith(".SlurmLauncher"):
        return False
    options = {**settings, **(settings.get("additional_parameters") or {})}
    options |= {name: value for name, value in os.environ.items() if name.startswith("SBATCH_")}
    request = re.compile(r"(sbatch_)?(gpus|(gres|tres.per.task)=.*(gpu|shard|mps))", re.IGNORECASE)
    return not any(value and request.match(f"{name}={value}") for name, value in options.items())


def to_store(config: DictConfig) -> dict[str, Any]:
    """Return the launcher's config to store, with the Hydra values filled in that are fixed at launch."""

    def fixed(found: re.Match[str]) -> str:
        return str(OmegaConf.select(config.hydra, found[1], default=found[0]))

    with as_current(config):
        return map_strings(OmegaConf.to_container(config.hydra.launcher), partial(_FIXED.sub, fixed))


def for_each_job(
    launcher: Mapping[str, Any],
    launch: DictConfig,
    jobs: Sequence[tuple[Mapping[str, Any], Mapping[str, str], HydraJob]],
) -> list[dict[str, Any]]:
    """Resolve the launcher's settings for each job. A job is given as (config, choices, record)."""
    # One config for all, since it remembers the value of ${now:...}.
    config = OmegaConf.masked_copy(launch, ["hydra"])
    settings = []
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
            settings.append(resolved(config, "hydra.launcher"))
    differing = [key for key in launcher if any(job[key] != settings[0][key] for job in settings)]
    if differing and not uses_submitit(launcher):
        raise IrmanetError(f"hydra.launcher.{differing[0]} differs between the jobs. Give it one value.")
    return settings


def for_each_run(launcher: Mapping[str, Any], home: Path, runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Resolve a sweep's stored launcher for each of these runs."""
    with hydra_loader() as loader:
        config = loader.load([f"hydra.sweep.dir={quoted(str(home))}"])
        return for_each_job(
            launcher, config, [(run.stored_config, run.state.choices, read_record(run)) for run in runs]
        )


def changed_launcher(launcher: Mapping[str, Any], overrides: Sequence[Override]) -> dict[str, Any]:
    """Return a stored launcher after overrides that choose another launcher or change its settings."""
    with hydra_loader() as loader:
        chosen = [str(o.input_line) for o in overrides if o.key_or_group == "hydra/launcher"]
        config = loader.load(chosen).hydra.launcher if chosen else OmegaConf.create(dict(launcher))
        OmegaConf.set_struct(config, True)
        for override in overrides:
            if key := override.key_or_group.partition("hydra.launcher.")[2]:
                OmegaConf.update(config, key, override.value(), force_add=override.is_add())
    settings = cast(dict[str, Any], OmegaConf.to_container(config))
    if not isinstance(n_jobs := settings.get("n_jobs", 1), int) and "${" not in str(n_jobs):
        raise IrmanetError(f"hydra.launcher.n_jobs={n_jobs} is not a whole number.")
    return settings


def chosen_launcher(overrides: Sequence[str], config_dir: Path | None, home: Path) -> dict[str, Any]:
    """Return the resolved settings of the launcher that the overrides choose, for jobs below ``home``."""
    with hydra_loader() as loader:
        config = loader.load(overrides, config_dir_entries(config_dir))
        config.hydra.sweep.dir = literal(str(home))
        with as_current(config):
            return resolved(config, "hydra.launcher")


def submitit_parameters(settings: Mapping[str, Any], cluster: str) -> dict[str, Any]:
    """Return a launcher's settings under the names that submitit gives them."""
    # submitit knows some settings by one name for all clusters, and insists on their types.
    general = {field.name: settings[field.name] for field in fields(BaseQueueConf)}
    typed = asdict(cast(BaseQueueConf, OmegaConf.to_object(OmegaConf.merge(BaseQueueConf, general))))
    return typed | {f"{cluster}_{key}": settings[key] for key in settings.keys() - {*general, TARGET}}
