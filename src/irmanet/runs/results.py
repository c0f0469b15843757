"""Reads runs' folders for a report, and works out what tells them apart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.reports.results import RunResult
from irmanet.runs.folder import RunFolder, RunState, runs_in
from irmanet.runs.keys import CIRCUMSTANCES, HARDWARE_KEYS, LOCATION_KEYS, flatten, within

_NOT_FACTORS = (
    *CIRCUMSTANCES,
    *HARDWARE_KEYS,
    *LOCATION_KEYS,
    "seed",
    "data",
    "scheme",
    "tracking",
    "continues.run",
    "continues.name",
    "continues.fold",
)
_GROUPS = ("model", "recipe", "input", "features", "scheme", "data", "experiment")
# What an option of `input` or `features` stands for, and so differs between options as a matter of course.
_SAID_BY_INPUT = (
    "input.name",
    "input.layers",
    "input.padding",
    "features.name",
    "features.angles",
    "features.orientations",
    "features.size",
    "model.reduction",
)


def read_results(folders: Sequence[Path]) -> list[RunResult]:
    """The runs in these folders, each of which is a run, a sweep, or a folder of both."""
    found: dict[str, RunFolder] = {}
    for folder in folders:
        nested = [run for sweep in sorted(folder.glob("*/sweep.json")) for run in runs_in(sweep.parent)]
        runs = [*runs_in(folder.resolve()), *nested]
        if not runs:
            raise IrmanetError(f"{folder} holds no runs. They are below outputs/runs by default.")
        found |= {run.state.id: run for run in runs}
    states = [run.state for run in found.values()]
    configs = [run.config() for run in found.values()]
    return [
        RunResult(
            folder=run.path,
            name=state.name,
            status=state.status,
            factors=factors,
            seed=config["seed"],
            scheme=Scheme(**config["scheme"]),
            metrics=run.metrics(),
            data=state.data.name,
            test_set=state.data.test_set,
            official=state.data.official,
        )
        for run, state, config, factors in zip(
            found.values(), states, configs, _factors(states, configs), strict=True
        )
    ]


def _factors(states: Sequence[RunState], configs: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """Each run's choices, and every setting that differs between runs of one model, swept or not.

    Runs with equal factors differ only by seed or hardware, so they may be averaged.
    """
    choices = [
        {**state.choices, "input": state.choices.get("input") or state.choices["features"]}
        for state in states
    ]
    settings = [
        {key: str(value) for key, value in flatten(config)} | {"training data": state.data.fingerprint[:6]}
        for state, config in zip(states, configs, strict=True)
    ]
    swept = {key for state in states for key in state.swept} - {"seed", *_GROUPS}
    values: dict[tuple[str | None, ...], set[str | None]] = defaultdict(set)
    keys = {key for flat in settings for key in flat if not any(within(key, other) for other in _NOT_FACTORS)}
    for state, chosen, flat in zip(states, choices, settings, strict=True):
        for key in keys:
            option = chosen["input"] if key in _SAID_BY_INPUT else None
            if key in flat or key.startswith("continues."):
                values[key, state.data.test_set, chosen["model"], chosen.get("recipe"), option].add(
                    flat.get(key)
                )
    differing = sorted(swept | {str(key) for (key, *_), seen in values.items() if len(seen) > 1})
    return [
        {group: chosen[group] for group in ("model", "recipe", "input", "scheme") if group in chosen}
        | {key: flat[key] for key in differing if key in flat}
        for chosen, flat in zip(choices, settings, strict=True)
    ]
