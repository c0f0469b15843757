"""Builds a data source and a scheme from a command's DATASET argument and ``train``-style overrides."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from irmanet.core.settings import Settings
from irmanet.core.spelling import column_name
from irmanet.data.irma_files import holds_irma
from irmanet.data.patients import NO_COLUMN
from irmanet.data.sources import FolderSource, IrmaSource, TableSource, UserSource, matched
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.launch.hydra.internals import parse_overrides
from irmanet.launch.hydra.overrides import packaged, with_quoted_paths

_Settings = TypeVar("_Settings", bound=Settings)
_SOURCES: dict[str, type[UserSource]] = {"table": TableSource, "folder": FolderSource, "irma": IrmaSource}


def data_at(
    path: Path, arguments: Sequence[str], trained: Scheme | None = None
) -> tuple[UserSource, Scheme | None]:
    """Return the source for a table, an IRMA folder or an image folder, and any scheme in the overrides.

    Args:
        trained: A trained model's scheme. ``scheme.*`` overrides change it; without any, the source uses it.
    """
    options: dict[str, str] = {}
    values: dict[str, dict[str, Any]] = {"data": {}, "scheme": {}}
    for override in parse_overrides(with_quoted_paths(arguments, multirun=False)):
        group, _, key = override.key_or_group.partition(".")
        if group not in values or key == "name" or override.is_delete() or override.is_sweep_override():
            raise IrmanetError(
                f"{override.input_line} has no effect here. Only data.*, scheme and scheme.* have, "
                "with one value each."
            )
        if key:
            values[group][key] = override.value()
        else:
            options[group] = str(override.value())
    source = _source(path, options.get("data"), values["data"])
    if "scheme" in options or values["scheme"]:
        return matched(source, _scheme(options.get("scheme"), values["scheme"], trained))
    return matched(source, trained)[0] if trained else source, None


def _source(path: Path, option: str | None, values: dict[str, Any]) -> UserSource:
    name = option or ("table" if not path.is_dir() else "irma" if holds_irma(path) else "folder")
    if name not in _SOURCES:
        raise IrmanetError(f"data={name} is none of {', '.join(_SOURCES)}.")
    if (key := "file" if name == "table" else "root") in values:
        raise IrmanetError(f"data.{key} has no effect here, since DATASET is {path}.")
    if name == "irma" and str(patient := values.pop("patient", None)).casefold() != NO_COLUMN:
        raise IrmanetError(f"data.patient={patient}: IRMA's label files name no patients.")
    return _checked(_SOURCES[name], "data", {**values, "name": name, key: path})


def _scheme(option: str | None, values: dict[str, Any], trained: Scheme | None) -> Scheme:
    if option:
        start = packaged("scheme", option)
        if option in ("column", "ordinal", "regression") and "column" not in start | values:
            raise IrmanetError("scheme.column is required here. Add scheme.column=... to the command.")
    elif values.keys() & {"columns", "separator", "empty"} or (trained and trained.is_multilabel):
        start = {"name": "multilabel", "column": None}
        if trained and trained.is_multilabel and "columns" not in values:
            start |= {"separator": trained.separator, "column": trained.column}
            start |= {} if "column" in values else {"columns": trained.columns}
    else:
        start = trained.model_dump() if trained else {"name": "column", "column": "label"}
    scheme = _checked(Scheme, "scheme", start | values)
    return scheme.model_copy(update={"column": column_name(scheme.column)})


def _checked(kind: type[_Settings], group: str, values: dict[str, Any]) -> _Settings:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join([group, *map(str, problem["loc"][:1])])
        if problem["type"] == "extra_forbidden":
            raise IrmanetError(f"{key} has no effect with {group}={values['name']}.") from error
        raise IrmanetError(f"{key}: {problem['msg'].removeprefix('Value error, ')}.") from error
