"""Hydra's override syntax, with paths taken as they are typed."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from irmanet.config.hydra_state import hydra_loader, load
from irmanet.config.keys import LOCATION_KEYS
from irmanet.errors import IrmanetError

if TYPE_CHECKING:
    from irmanet.data.sources import UserSource

_ONE_VALUE = (
    *("output_root", "code_table", "hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir"),
    *("tracking.experiment", "data.patient", "data.image", "data.split", "scheme.separator"),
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


def source_at(path: Path, arguments: Sequence[str]) -> "UserSource":
    """A folder is IRMA, and a file is a table. Overrides say how to read it, as they do in training."""
    # Here, because these load torch, which a mistyped override should not wait for.
    from irmanet.data.patient_column import NO_COLUMN
    from irmanet.data.sources import IrmaSource, TableSource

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
    with hydra_loader() as loader:
        return dict(load(loader, [f"{group}={option}"] if option else [])[group])
