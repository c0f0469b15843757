"""Limits what is sent to an MLflow server, since paths and image ids often hold patients' names."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from irmanet.core.fingerprints import fingerprint
from irmanet.core.plugins.instantiate import TARGET
from irmanet.core.settings import LOCATION_KEYS, flatten, within
from irmanet.data.table_splits import may_name_a_list
from irmanet.models.pretrained import LOCAL_DIR
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import Run
from irmanet.runs.layout import RunState

WITHHELD = "withheld"


def _is_users_text(key: str, value: object) -> bool:
    if isinstance(value, Mapping):
        return any(_is_users_text(str(name), item) for name, item in value.items())
    if isinstance(value, list | tuple):
        return any(_is_users_text("", item) for item in value)
    return not (key.endswith(TARGET) or isinstance(value, int | float | None))


def _users_texts(values: dict[str, Any]) -> set[str]:
    """Find the keys with private text: a plugin's argument may be a path or password, a network a folder."""
    flat = dict(flatten(values))
    plugins = [key.removesuffix(TARGET) for key in flat if key.endswith(TARGET)]
    return {
        key
        for key, value in flat.items()
        if (key.startswith(tuple(plugins)) and _is_users_text(key, value))
        or key in ("augment.extra", "trainer.default_root_dir")
        or str(value).startswith(LOCAL_DIR)
    }


@dataclass(frozen=True)
class Redaction:
    """A run's config and state without any path, or any text that was made from one."""

    folder: Run
    config: RunConfig

    @property
    def keys(self) -> set[str]:
        """The settings whose values are withheld."""
        values = self.config.model_dump()
        values |= values.pop("method")
        paths = {key for key, value in flatten(values) if isinstance(value, Path)}
        parts_of_paths = {"data.exclude", "data.patient_pattern", "continues.name"}
        if (split := values["data"].get("split")) and may_name_a_list(values["data"]["file"], split):
            parts_of_paths.add("data.split")
        return paths | _users_texts(values) | {*LOCATION_KEYS, "code_table", *parts_of_paths}

    @property
    def keys_in_model(self) -> list[str]:
        """The withheld settings that the saved model contains, since it needs them to load."""
        backbone = self.config.method.network and self.config.method.network.custom
        return [
            key for key, value in flatten(backbone or {}, "model.backbone.") if _is_users_text(key, value)
        ]

    def settings(self) -> dict[str, Any]:
        private = self.keys

        def redacted(values: dict[str, Any], prefix: str) -> dict[str, Any]:
            return {
                name: redacted(value, f"{prefix}{name}.")
                if isinstance(value, dict)
                else (value and WITHHELD if prefix + name in private else value)
                for name, value in values.items()
            }

        return redacted(self.config.as_dict(), "")

    def state(self, state: RunState) -> RunState:
        swept, name = dict(state.swept), state.name
        for key, value in state.swept.items():
            if state.choices.get(key) != value and any(within(private, key) for private in self.keys):
                swept[key], name = WITHHELD, name.replace(f"{key}={value}", f"{key}={WITHHELD}", 1)
        source = self.config.data.name
        return state.model_copy(
            update={
                "name": name,
                "swept": swept,
                "sweep": state.sweep and fingerprint(str(self.folder.path.parent))[:8],
                "error": state.error and "The cause is in run.json in the run's folder.",
                "data": state.data if source == "demo" else state.data.model_copy(update={"name": source}),
            }
        )
