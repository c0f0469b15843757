"""Dotted config keys, and those of them that are special."""

from collections.abc import Iterator, Mapping
from typing import Any

LENGTH_KEYS = ("trainer.max_epochs", "trainer.max_steps")
HARDWARE_KEYS = ("trainer.accelerator", "trainer.devices", "trainer.precision", "trainer.compile")
LOCATION_KEYS = ("data.root", "data.file", "features.file")
# Where and how a job runs, as opposed to what it computes.
CIRCUMSTANCES = (
    "output_root",
    "code_table",
    "trainer.checkpoint_seconds",
    "tracking.upload_pictures",
    "tracking.upload_names",
)


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def within(key: str, group: str) -> bool:
    """Whether a key is this one, or lies below it."""
    return key == group or key.startswith(f"{group}.")


def is_set(key: str, flat: Mapping[str, Any]) -> bool:
    """Whether a key names one of these values, a group of them, or an item of a list."""
    return any(
        within(name, key) or (isinstance(value, list) and within(key, name)) for name, value in flat.items()
    )
