"""The settings of Hydra's launchers, which may refer to those of a job, as in ``${model.name}``."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf, open_dict

from irmanet.config.hydra_settings import HydraJob
from irmanet.config.hydra_state import as_current
from irmanet.errors import IrmanetError
from irmanet.targets import literal

# A sweep can move, its launcher can change, and its jobs differ. Hydra's other keys are fixed at the launch.
_FIXED = re.compile(r"\$\{hydra[.:](?!sweep\.dir|launcher\.|runtime\.choices\.)([\w.]+)\}")


def uses_submitit(launcher: Mapping[str, Any]) -> bool:
    return launcher["_target_"].startswith("hydra_plugins.hydra_submitit_launcher.")


def to_store(config: DictConfig) -> dict[str, Any]:
    """A launch's launcher, with the values that no run's folder would know later."""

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
    """The launcher's resolved settings for each job, given as its config, its choices and its record."""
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
    differing = [key for key in launcher if any(own[key] != resolved[0][key] for own in resolved)]
    if differing and not uses_submitit(launcher):
        raise IrmanetError(f"hydra.launcher.{differing[0]} differs between the jobs. Give it one value.")
    return resolved
