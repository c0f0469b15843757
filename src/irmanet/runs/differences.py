"""Finds the settings that differ between runs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product

from irmanet.core.plugins.instantiate import TARGET
from irmanet.core.settings import (
    CIRCUMSTANCES,
    HARDWARE_KEYS,
    LENGTH_KEYS,
    LOCATION_KEYS,
    TRAINER_FLAGS,
    within,
)

_GROUPS = ("scheme", "input", "features", "model", "recipe", "experiment")
_LEFT_OUT = (*CIRCUMSTANCES, *HARDWARE_KEYS, *LOCATION_KEYS, "tracking", "continues")


def differences(runs: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """For each run, its choices and settings that differ from another run's.

    A setting is compared only within one model and one option of its group, since options differ in their
    settings as a matter of course.

    Args:
        runs: Each run's option of each config group, and its value of each dotted key.
    """
    optional = _optional({key for run in runs for key in run})
    values: dict[tuple[str | None, ...], set[str | None]] = defaultdict(set)
    for run in runs:
        for key, value in run.items():
            values[_context(key, run)].add(value)
    for run, (key, part) in product(runs, optional.items()):
        if key not in run and (not part or part in run):
            values[_context(key, run)].add(None)
    return [
        {
            key: run[key]
            for key in dict.fromkeys([*_GROUPS, *run])
            if key in run and len(values[_context(key, run)]) > 1
            if key != "data" and not any(within(key, other) for other in _LEFT_OUT)
        }
        for run in runs
    ]


def _optional(keys: set[str]) -> dict[str, str | None]:
    """Map each key that only a user adds to its plugin's ``_target_`` key, or None if it is no argument."""
    found: dict[str, str | None] = {}
    for key in keys.difference(LENGTH_KEYS):
        group, _, name = key.rpartition(".")
        if name == TARGET or f"{key}.{TARGET}" in keys or (group == "trainer" and name in TRAINER_FLAGS):
            found[key] = None
        elif (part := f"{group}.{TARGET}") in keys:
            found[key] = part
    return found


def _context(key: str, run: Mapping[str, str]) -> tuple[str | None, ...]:
    if key in (*_GROUPS, "seed"):
        return (key,)
    # An option of `features` also sets how much the autoencoder reduces them.
    group = "features" if key == "model.reduction" else key.partition(".")[0]
    return key, run.get("model"), run.get(group) if group in (*_GROUPS, "data") else None
