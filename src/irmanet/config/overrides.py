"""Hydra's override syntax, with paths taken as they are typed."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

import irmanet
from irmanet.config.keys import LOCATION_KEYS
from irmanet.data.patient_column import NO_COLUMN
from irmanet.data.sources import IrmaSource, TableSource, UserSource
from irmanet.errors import IrmanetError

_PACKAGE = Path(irmanet.__file__).parent
# A wheel carries conf/ inside the package; a checkout has it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"

_ONE_VALUE = (
    *("output_root", "code_table", "hydra.run.dir", "hydra.sweep.dir"),
    *("tracking.experiment", "data.patient"),
)


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def with_quoted_paths(arguments: Sequence[str], multirun: bool) -> list[str]:
    """Quote paths, in which Hydra's grammar would trip over ``=``, brackets, commas and accents.

    In a sweep, commas part the data sets, unless there is one by that whole name.
    """
    result = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if key in (*LOCATION_KEYS, *_ONE_VALUE) and value != "null" and not re.match(r"['\"]|$", value):
            several = multirun and key in LOCATION_KEYS and not Path(value).expanduser().exists()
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


def source_at(path: Path, arguments: Sequence[str]) -> UserSource:
    """A folder is IRMA, and a file is a table. Overrides say how to read it, as they do in training."""
    patient = None
    for override in parse_overrides(with_quoted_paths(arguments, multirun=False)):
        if override.key_or_group != "data.patient" or override.is_delete():
            raise IrmanetError(f"{override.key_or_group} has no effect here. Only data.patient has.")
        patient = None if override.value() is None else str(override.value())
    if not path.is_dir():
        return TableSource(name="table", file=path, patient=patient)
    if patient and patient.casefold() != NO_COLUMN:
        raise IrmanetError(f"data.patient={patient}: IRMA's label files name no patients.")
    return IrmaSource(name="irma", root=path)


def packaged(group: str, option: str | None = None) -> dict[str, Any]:
    """The values that a job gets for a top-level key, by default or with this option."""
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return dict(compose("config", [f"{group}={option}"] if option else [])[group])
