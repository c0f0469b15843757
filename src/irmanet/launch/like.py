"""``--like RUN``: a run's config in place of the defaults."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from irmanet.core.plugins.instantiate import TARGET, literal

_ABSENT = object()


@dataclass(frozen=True)
class Like:
    """A run to start from, with its stored config and its option of each group."""

    path: Path
    values: Mapping[str, Any]
    choices: Mapping[str, str]

    def option(self, group: str, options: Collection[str]) -> str | None:
        """Find the option nearest to the run's, which may be gone or recorded under a network's name."""
        if not isinstance(stored := self.values.get(group), Mapping):
            return None
        names = (self.choices.get(group), stored.get("method"), stored.get("name"), "timm")
        return next((name for name in names if name in options), None)

    def merged(
        self, old: Mapping[str, Any], new: Mapping[str, Any], chosen: Collection[str]
    ) -> dict[str, Any]:
        """Return the run's values, updated wherever the ``new`` options differ from its ``old`` options.

        Args:
            chosen: The groups whose option was chosen anew. In other groups, a value that the run
                had overridden stays, as it would if its command were typed again.
        """
        stored = literal(
            {key: value for key, value in self.values.items() if key not in ("continues", "sources")}
        )
        overlay = any(group not in new for group in chosen)  # Such as an experiment, which may set anything.
        result = {**new, **stored}
        for key in stored.keys() & new.keys():
            result[key] = _merged(stored[key], old.get(key, _ABSENT), new[key], overlay or key in chosen)
            if key in chosen and "name" in new[key]:
                result[key]["name"] = new[key]["name"]
        if result["data"]["name"] != stored["data"]["name"]:
            result["data"] = new["data"]  # A table's columns and places mean nothing to a folder.
        return result


def _merged(stored: Any, old: Any, new: Any, new_wins: bool) -> Any:
    if old == new:
        return stored
    if not all(isinstance(value, Mapping) and TARGET not in value for value in (stored, old, new)):
        return new if new_wins or stored == old else stored
    added = {key: value for key, value in new.items() if key not in old}
    return added | {
        key: _merged(value, old.get(key, _ABSENT), new[key], new_wins) if key in new else value
        for key, value in stored.items()
        if key in new or key not in old
    }
