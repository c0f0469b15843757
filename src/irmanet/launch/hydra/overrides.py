"""Hydra's override syntax, with paths taken as they are typed."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf

from irmanet.core.settings import LOCATION_KEYS
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.state import hydra_loader, load

_ONE_VALUE = (
    *("output_root", "code_table", "hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir"),
    *("tracking.experiment", "data.patient", "data.image", "data.split", "scheme.separator"),
    "data.patient_pattern",
)


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def with_quoted_paths(arguments: Sequence[str], multirun: bool) -> list[str]:
    """Quote paths, in which Hydra's grammar would trip over ``=``, brackets, commas and accents.

    In a sweep, commas separate data sets, unless the whole value is an existing path.
    """
    result = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        name = key.lstrip("+")
        if name in (*LOCATION_KEYS, *_ONE_VALUE) and value != "null" and not re.match(r"['\"]|$", value):
            several = multirun and name in LOCATION_KEYS and "${" not in value
            several = several and not Path(value).expanduser().exists()
            value = ",".join(map(quoted, value.split(",") if several else [value]))
        result.append(key + equals + value)
    return result


def parse_overrides(arguments: Sequence[str], loader: ConfigLoader | None = None) -> list[Override]:
    parser = OverridesParser.create(loader)
    overrides = []
    for argument in arguments:
        try:
            overrides += parser.parse_overrides([argument])
        except HydraException as error:
            raise IrmanetError(
                f"{argument!r} is not an override such as key=value. A value with special characters needs "
                "inner quotes: \"key='a (b)'\"."
            ) from error
    return overrides


def is_for_launcher(override: Override) -> bool:
    return bool(re.match(r"hydra[./]launcher(\.|$)", override.key_or_group))


def config_dir_entries(config_dir: Path | None) -> list[str]:
    """What ``--config-dir`` adds to Hydra's search path."""
    if config_dir and not config_dir.is_dir():
        raise IrmanetError(f"--config-dir {config_dir} is not a folder.")
    return [f"file://{config_dir.resolve()}"] if config_dir else []


def packaged(group: str, option: str | None = None) -> dict[str, Any]:
    """Return the packaged values of a top-level key, by default or for ``option``, without missing ones."""
    with hydra_loader() as loader:
        values = load(loader, [f"{group}={option}"] if option else [])[group]
        return {key: values[key] for key in values if not OmegaConf.is_missing(values, key)}
