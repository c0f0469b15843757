"""Composes one job's config: Hydra chooses the config files, and this module applies the other overrides.

That way a key that only some jobs of a sweep have is not an error, and a mapping can replace a name.
"""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from irmanet.core.plugins.instantiate import TARGET
from irmanet.core.settings import TRAINER_FLAGS, flatten, is_set, within
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.internals import CONF, Loader, Override
from irmanet.launch.like import Like
from irmanet.runs.migration import missing_keys

ABSENT = object()
# Configs that only packaged files went into, by their overrides and those files' times of change.
_packaged_configs: dict[object, bytes] = {}


@dataclass(frozen=True)
class Composed:
    """An unresolved config, its overrides, and the keys of the overrides that could be applied."""

    config: DictConfig
    overrides: Sequence[Override]
    applied: set[str]


class Composer:
    """Composes the configs of one launch. With ``like``, they start from that run's config."""

    def __init__(self, loader: Loader, search_path: Sequence[str], like: Like | None = None) -> None:
        for entry in search_path:
            _refuse_hidden_files(entry)
        self._loader, self._search_path, self._like = loader, search_path, like
        self._loaded: dict[object, bytes] = {}
        self._stamps = {file: file.stat().st_mtime_ns for file in CONF.rglob("*.yaml")}
        self._composed: dict[object, Composed] = {}
        self._options: dict[str, list[str]] = {}

    def options(self, group: str) -> list[str]:
        if group not in self._options:
            self._options[group] = self._loader.options(group, self._search_path)
        return self._options[group]

    def is_group(self, override: Override) -> bool:
        key = override.key_or_group
        if "." in key or isinstance(override.value(), dict):
            return False
        return any((CONF / key).glob("*.yaml")) or bool(self.options(key))

    def compose(self, overrides: Sequence[Override]) -> Composed:
        """Return the overrides' config. Equal overrides give one object, which must not be changed."""
        if (lines := tuple(override.input_line for override in overrides)) not in self._composed:
            self._composed[lines] = self._compose(overrides)
        return self._composed[lines]

    def _compose(self, overrides: Sequence[Override]) -> Composed:
        hydras = [o for o in overrides if o.is_hydra_override() or self.is_group(o)]
        config = self._like_the_run(self._like, hydras) if self._like else self.files(hydras)
        applied = {override.key_or_group for override in hydras}
        # With --like only the run's `_target_`s were trusted, so no other stored string may become a class.
        typed = [override.value() for override in overrides]

        def is_name(text: str) -> bool:
            return (
                (text.isidentifier() or not self._like or text in typed)
                and "${" not in text
                and text != "???"
            )

        with open_dict(config):
            for key, value in missing_keys(values_of(config)).items():  # A user's own files may be older.
                OmegaConf.update(config, key, value, force_add=True)
            for override in sorted((o for o in overrides if o not in hydras), key=_outermost_first):
                if _delete(config, override) if override.is_delete() else _assign(config, override, is_name):
                    applied.add(override.key_or_group)
        return Composed(config, overrides, applied)

    def files(self, overrides: Sequence[Override], before: Sequence[str] = ()) -> DictConfig:
        """Return a copy of the config that Hydra composes from group choices and ``hydra.*`` overrides."""
        lines = (*before, *filter(None, map(self._line, overrides)))
        is_packaged = not self._search_path and all(map(self._is_packaged, lines))
        loaded = _packaged_configs if is_packaged else self._loaded
        if (key := (lines, *self._stamps.values())) not in loaded:
            try:
                loaded[key] = pickle.dumps(self._loader.load(lines, self._search_path))
            except KeyError as error:
                if type(error) is not KeyError:  # OmegaConf raises subclasses of KeyError.
                    raise
                raise IrmanetError(f"hydra.job.env_copy names {error.args[0]}, which is not set.") from None
        config = pickle.loads(loaded[key])
        config.hydra.runtime.cwd = str(Path.cwd())
        return config

    def _is_packaged(self, line: str) -> bool:
        """Whether Hydra needs nothing but packaged files for an override."""
        key, _, value = line.partition("=")
        return key in ("hydra.run.dir", "hydra.sweep.dir") or CONF / key / f"{value}.yaml" in self._stamps

    def _line(self, override: Override) -> str | None:
        line, key, value = str(override.input_line), override.key_or_group, override.value()
        if key == "hydra.searchpath" or (key == "experiment" and value is None):
            return None
        if override.is_hydra_override() or override.is_delete():
            return line
        packaged = (CONF / key).is_dir() and not override.package
        if not isinstance(value, str) and (packaged or not isinstance(value, list)):
            raise IrmanetError(f"{line} names no option. `irmanet train --help` lists them.")
        # Other Hydra apps add an experiment with a plus, so that works here too.
        return line.lstrip("+") if packaged else line

    def _like_the_run(self, like: Like, overrides: Sequence[Override]) -> DictConfig:
        # A model's default recipe does not count as chosen, unlike a recipe from the user or an experiment.
        others = [override for override in overrides if override.key_or_group != "model"]
        usual, asked = (self.files(given).hydra.runtime.choices for given in ([], others))
        chosen = {o.key_or_group for o in overrides} | {g for g in asked if asked[g] != usual.get(g)}
        if "model" in chosen and asked["recipe"] == self._recipe_of(f"model={asked['model']}"):
            chosen -= {"recipe"} - {o.key_or_group for o in overrides}
        chosen = {group for group in chosen if not group.startswith(("hydra.", "hydra/"))}
        old = {g: f"{g}={option}" for g in usual if (option := like.option(g, self.options(g)))}
        follows_model = "model" in old and old.get("recipe") == f"recipe={self._recipe_of(old['model'])}"
        anew = chosen | ({"recipe"} if follows_model and "model" in chosen else set())
        config = self.files(overrides, [line for group, line in old.items() if group not in anew])
        values = like.merged(values_of(self.files([], list(old.values()))), values_of(config), chosen)
        with open_dict(config):
            for key, value in values.items():
                config[key] = value
            config.hydra.runtime.choices.update({g: o for g, o in like.choices.items() if g not in anew})
        return config

    def _recipe_of(self, model_line: str) -> str:
        return self.files([], [model_line]).hydra.runtime.choices["recipe"]


def copied(config: DictConfig) -> DictConfig:
    """Copy a config by pickling, which is faster than ``deepcopy``."""
    return pickle.loads(pickle.dumps(config))


def values_of(config: DictConfig, resolve: bool = False, without: Sequence[str] = ()) -> dict[str, Any]:
    """Return the config as plain containers, without the ``hydra`` node."""
    keys = [str(key) for key in config if key not in ("hydra", *without)]
    if resolve:
        return {key: resolved(config, key) for key in keys}
    nodes = dict(config.items_ex(resolve=False, keys=keys))
    return {str(key): OmegaConf.to_container(n) if OmegaConf.is_config(n) else n for key, n in nodes.items()}


def resolved(config: DictConfig, key: str) -> Any:
    """Return a value as plain containers. It is resolved in place, so it can refer to any other key."""
    value = OmegaConf.select(config, key, default="???")
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _outermost_first(override: Override) -> tuple[int, bool]:
    return override.key_or_group.count("."), not override.key_or_group.endswith(TARGET)


def value_at(values: Any, parts: Sequence[str]) -> Any:
    """Return the value at a path of keys and list positions, or ``ABSENT``."""
    for part in parts:
        if isinstance(values, list):
            values = {str(number): item for number, item in enumerate(values)}
        values = values.get(part, ABSENT) if isinstance(values, Mapping) else ABSENT
    return values


def _assign(config: DictConfig, override: Override, is_name: Callable[[str], bool]) -> bool:
    key, values = override.key_or_group, values_of(config)
    parts = key.split(".")
    if not (override.is_add() or override.is_force_add() or _has_place(parts, values)):
        return False
    for end in range(1, len(parts)):
        # A plugin given by name gets arguments, so its name becomes the `_target_`.
        if isinstance(name := value_at(values, parts[:end]), str) and is_name(name):
            OmegaConf.update(config, ".".join(parts[:end]), {TARGET: name}, merge=False)
    before, value = value_at(values, parts), override.value()
    if isinstance(value, dict) and isinstance(before, str) and is_name(before) and override.is_add():
        value = {TARGET: before, **value}
    OmegaConf.update(
        config, key, value, merge=isinstance(before, dict) and isinstance(value, dict), force_add=True
    )
    return True


def _has_place(parts: Sequence[str], values: Mapping[str, Any]) -> bool:
    """Whether a key needs no plus: it is there, or belongs to the Trainer, timm or a ``_target_``."""
    key, parent = ".".join(parts), value_at(values, parts[:-1])
    return (
        value_at(values, parts) is not ABSENT
        or is_set(key, dict(flatten(values)))
        or any(within(key, f"trainer.{flag}") for flag in TRAINER_FLAGS)
        or (within(key, "model.args") and value_at(values, parts[:2]) is not ABSENT)
        or (parts[-1] == TARGET and parent is not ABSENT)
        or any(
            isinstance(o := value_at(values, parts[:end]), dict) and TARGET in o for end in range(len(parts))
        )
    )


def _delete(config: DictConfig, override: Override) -> bool:
    group, _, name = override.key_or_group.rpartition(".")
    present = value_at(values_of(config), override.key_or_group.split("."))
    if present is ABSENT or override.value() not in (None, present):
        return False
    parent = OmegaConf.select(config, group)
    del parent[name if isinstance(parent, DictConfig) else int(name)]
    return True


def _refuse_hidden_files(entry: str) -> None:
    if entry.startswith("pkg://") or (folder := Path(entry.removeprefix("file://"))).resolve() == CONF:
        return
    if not folder.is_dir():
        raise IrmanetError(f"{folder} is to be searched for configs, but is not a folder.")
    for file in (folder / packaged.relative_to(CONF) for packaged in CONF.rglob("*.yaml")):
        if file.exists():
            raise IrmanetError(
                f"{file} has the name of a packaged config, so Hydra would ignore it. Rename it."
            )
