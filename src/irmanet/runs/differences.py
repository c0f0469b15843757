"""Which settings tell runs apart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from irmanet.config.keys import CIRCUMSTANCES, HARDWARE_KEYS, LOCATION_KEYS, within

_GROUPS = ("scheme", "input", "features", "model", "recipe", "experiment")
_LEFT_OUT = (*CIRCUMSTANCES, *HARDWARE_KEYS, *LOCATION_KEYS, "tracking", "continues")


def differences(runs: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """For each run, its choices and settings that differ from another run's.

    A setting is compared only within one model and one option of its group, since options differ in their
    settings as a matter of course.

    Args:
        runs: Each run's option of each config group, and its value of each dotted key.
    """
    values: dict[tuple[str | None, ...], set[str]] = defaultdict(set)
    for run in runs:
        for key, value in run.items():
            values[_context(key, run)].add(value)
    return [
        {
            key: run[key]
            for key in dict.fromkeys([*_GROUPS, *run])
            if key in run and len(values[_context(key, run)]) > 1
            if key != "data" and not any(within(key, other) for other in _LEFT_OUT)
        }
        for run in runs
    ]


def _context(key: str, run: Mapping[str, str]) -> tuple[str | None, ...]:
    if key in (*_GROUPS, "seed"):
        return (key,)
    # An option of `features` also sets how much the autoencoder reduces them.
    group = "features" if key == "model.reduction" else key.partition(".")[0]
    return key, run.get("model"), run.get(group) if group in (*_GROUPS, "data") else None
