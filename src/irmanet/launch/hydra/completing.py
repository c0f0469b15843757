"""Tab completion of a half-typed override."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hydra.core.object_type import ObjectType
from omegaconf import OmegaConf

from irmanet.core.settings import LOCATION_KEYS, flatten
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composer import Composer
from irmanet.launch.hydra.overrides import parse_overrides, quoted
from irmanet.launch.hydra.state import hydra_loader

PATH_KEYS = (*LOCATION_KEYS, "output_root", "code_table", "hydra.run.dir", "hydra.sweep.dir")
_HYDRAS_GROUPS = ("hydra/launcher", "hydra/sweeper", "hydra/sweeper/sampler")
_FILLED_IN = ("hydra.runtime", "hydra.overrides", "hydra.help", "hydra.hydra_help")


def completions(prefix: str, words: Sequence[str], config_dir: Path | None) -> list[str]:
    """Return the config groups, options and keys (up to their next dot) that complete ``prefix``.

    Args:
        words: The rest of the line. Its choices of options decide which keys there are, and nothing in
            their files is resolved.
    """
    search_path = [f"file://{config_dir.expanduser().resolve()}"] if config_dir else []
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
        searching = [f"hydra.searchpath=[{quoted(entry)}]" for entry in search_path]
        groups = loader.get_group_options("", ObjectType.GROUP, overrides=searching)
        groups = [group for group in (*groups, *_HYDRAS_GROUPS) if composer.options(group)]
    defaults = {k: v for k, v in flatten(config) if not k.startswith(_FILLED_IN)}  # type: ignore[arg-type]
    if equals:
        truths = ("true", "false") if isinstance(defaults.get(name), bool) else ()
        return [f"{key}={truth}" for truth in truths if truth.startswith(value)]
    keys = [f"{candidate}=" for candidate in (*groups, *defaults) if candidate.startswith(name)]
    shortened = {full[: full.find(".", len(name)) + 1] or full for full in keys}
    # If only one group of keys matches, offer its full keys, since the shell would end the word after it.
    return sorted(key.removesuffix(name) + full for full in (shortened if len(shortened) > 1 else keys))
