"""Overrides as a user types them: paths without quotes, the packaged defaults, and Tab completion."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from irmanet.core.settings import LOCATION_KEYS, flatten
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composer import Composer
from irmanet.launch.hydra.internals import hydra_loader, parse_overrides, quoted

PATH_KEYS = (*LOCATION_KEYS, "output_root", "code_table", "hydra.run.dir", "hydra.sweep.dir")
_HYDRAS_GROUPS = ("hydra/launcher", "hydra/sweeper", "hydra/sweeper/sampler")
_FILLED_IN = ("hydra.runtime", "hydra.overrides", "hydra.help", "hydra.hydra_help")
_TEXT_KEYS = (
    *("hydra.sweep.subdir", "tracking.experiment", "scheme.separator"),
    *("data.patient", "data.patient_pattern", "data.image", "data.split", "data.group"),
)
_NAME_KEYS = ("scheme.column", "scheme.positive")
_NAME_LIST_KEYS = ("scheme.columns", "scheme.order")
# What Hydra is to read itself: a plain word or number, quotes, escapes, an interpolation or a function.
_IN_HYDRAS_GRAMMAR = re.compile(
    r"""|[A-Za-z_][A-Za-z_\d -]*|0|[1-9]\d*|(['"]).*\1|.*(\\|\$\{).*"""
    r"|(choice|range|sort|shuffle|tag|str)\(.*\)"
)
_ITEM_PART = re.compile(r"""(?:^|(?<=[,\[(]))\s*(['"]).*?\1|\\.|.""", re.DOTALL)


def with_quoted_paths(arguments: Sequence[str], multirun: bool) -> list[str]:
    """Quote paths and names, in which Hydra's grammar would trip over ``=``, brackets, commas and accents.

    In a sweep, commas separate data sets, unless the whole value is an existing path.
    """
    result = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        name = key.lstrip("+")
        if name in (*PATH_KEYS, *_TEXT_KEYS) and value != "null" and not re.match(r"['\"]|$", value):
            several = multirun and name in LOCATION_KEYS and "${" not in value
            several = several and not Path(value).expanduser().exists()
            value = ",".join(map(quoted, value.split(",") if several else [value]))
        elif name in _NAME_KEYS and not multirun and ", " in value:
            value = _quoted_name(value)
        elif name in (*_NAME_KEYS, *_NAME_LIST_KEYS):
            value = ",".join(map(_quoted_names if name in _NAME_LIST_KEYS else _quoted_name, _items(value)))
        result.append(key + equals + value)
    return result


def _quoted_name(name: str) -> str:
    return name if _IN_HYDRAS_GRAMMAR.fullmatch(name.strip()) else quoted(name.strip())


def _quoted_names(value: str) -> str:
    listed = re.fullmatch(r"\s*\[(.*)\]\s*", value)
    return f"[{','.join(map(_quoted_name, _items(listed[1])))}]" if listed else value


def _items(value: str) -> list[str]:
    """Split at the commas outside quotes and brackets."""
    items, depth = [""], 0
    for part in (match[0] for match in _ITEM_PART.finditer(value)):
        depth += (part in "([{") - (part in ")]}")
        if part == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += part
    return items


def config_dir_entries(config_dir: Path | None) -> list[str]:
    """What ``--config-dir`` adds to Hydra's search path."""
    if config_dir and not config_dir.is_dir():
        raise IrmanetError(f"--config-dir {config_dir} is not a folder.")
    return [f"file://{config_dir.resolve()}"] if config_dir else []


def packaged(group: str, option: str | None = None) -> dict[str, Any]:
    """Return the packaged values of a top-level key, by default or for ``option``, without missing ones."""
    with hydra_loader() as loader:
        values = Composer(loader, []).files(parse_overrides([f"{group}={option}"] if option else []))[group]
        return {key: values[key] for key in values if not OmegaConf.is_missing(values, key)}


def completions(prefix: str, words: Sequence[str], config_dir: Path | None) -> list[str]:
    """Return the config groups, options and keys (up to their next dot) that complete ``prefix``.

    Args:
        words: The rest of the line. Its choices of options decide which keys there are, and nothing in
            their files is resolved.
    """
    search_path = config_dir_entries(config_dir and config_dir.expanduser())
    key, equals, value = prefix.partition("=")
    name = key.lstrip("+~")
    with hydra_loader() as loader:
        composer = Composer(loader, search_path)
        if equals and "." not in name and (options := composer.options(name)):
            listed = value[: value.rfind(",") + 1]
            values = (listed + option for option in options if option not in listed.split(","))
            return [f"{key}={candidate}" for candidate in values if candidate.startswith(value)]
        chosen = []
        for word in words:
            with suppress(IrmanetError):  # Flags and paths are no overrides.
                (override,) = parse_overrides([word])
                if composer.is_group(override):  # In a sweep, only the first option is used.
                    chosen += parse_overrides([word.partition(",")[0]])
        config = OmegaConf.to_container(composer.compose(chosen).config)
        groups = [
            group for group in (*loader.groups(search_path), *_HYDRAS_GROUPS) if composer.options(group)
        ]
    defaults = {k: v for k, v in flatten(config) if not k.startswith(_FILLED_IN)}  # type: ignore[arg-type]
    if equals:
        truths = ("true", "false") if isinstance(defaults.get(name), bool) else ()
        return [f"{key}={truth}" for truth in truths if truth.startswith(value)]
    keys = [f"{candidate}=" for candidate in (*groups, *defaults) if candidate.startswith(name)]
    shortened = {full[: full.find(".", len(name)) + 1] or full for full in keys}
    # If only one group of keys matches, offer its full keys, since the shell would end the word after it.
    return sorted(key.removesuffix(name) + full for full in (shortened if len(shortened) > 1 else keys))
