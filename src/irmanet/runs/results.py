"""Reads runs' folders for a report, and works out what tells them apart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from irmanet.config.keys import CIRCUMSTANCES, HARDWARE_KEYS, LOCATION_KEYS, flatten, within
from irmanet.errors import IrmanetError
from irmanet.files import read_json
from irmanet.fingerprints import fingerprint
from irmanet.irma import Scheme
from irmanet.reports.comparison.results import RunResult
from irmanet.runs.folder import ENSEMBLE_FILE, ENSEMBLE_FORMAT, DataSummary, RunFolder, RunState, runs_in

_NOT_FACTORS = (
    *CIRCUMSTANCES,
    *HARDWARE_KEYS,
    *(key for key in LOCATION_KEYS if key != "model.init"),
    "seed",
    "data",
    "scheme",
    "tracking",
    "continues",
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
    """The runs in these folders, each of which is a run, a sweep, an ensemble, or a folder of them."""
    found: dict[str, RunFolder] = {}
    ensembles: dict[Path, RunResult] = {}
    for folder in folders:
        nested = [run for sweep in sorted(folder.glob("*/sweep.json")) for run in runs_in(sweep.parent)]
        runs = [*runs_in(folder.resolve()), *nested]
        scored = {
            place.resolve(): _ensemble(place.resolve())
            for place in (folder, *sorted(folder.glob("*")))
            if (place / ENSEMBLE_FILE).is_file() and (place / "metrics.json").is_file()
        }
        if (folder / ENSEMBLE_FILE).is_file() and not scored:
            raise IrmanetError(f"{folder} is an ensemble that was not scored, so it has no figures.")
        if not runs and not scored:
            raise IrmanetError(f"{folder} holds no runs. They are below outputs/runs by default.")
        found |= {run.state.id: run for run in runs}
        ensembles |= scored
    return [*_runs(found), *ensembles.values()]


def _ensemble(folder: Path) -> RunResult:
    record = read_json(folder / ENSEMBLE_FILE, ENSEMBLE_FORMAT)
    scheme, data = Scheme(**record["scheme"]), DataSummary(**record["data"])
    wildcards = record["decode"] == "wildcards" and bool(scheme.axes)
    return RunResult(
        folder=folder,
        name=folder.name,
        status="FINISHED",
        factors={
            "model": f"ensemble {folder.name}",
            "input": "ensemble",
            "scheme": scheme.column if scheme.name == "column" else scheme.name,
            **({"decode": "wildcards"} if wildcards else {}),
        },
        seed=0,
        scheme=scheme,
        metrics=read_json(folder / "metrics.json"),
        data=data.name,
        test_set=data.test_set,
        official=data.official,
        wildcards=wildcards,
        uniform=record["uniform"],
        validated_on=_validated_on(record["split"], data),
        is_ensemble=True,
    )


def _validated_on(split: Mapping[str, Any], data: DataSummary) -> str:
    share = split["validation"] if split["folds"] == 1 else None
    return fingerprint(data.fingerprint, share, split["folds"], split["seed"])


def _runs(found: Mapping[str, RunFolder]) -> list[RunResult]:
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
            wildcards=config["decode"] == "wildcards" and bool(Scheme(**config["scheme"]).axes),
            uniform=config["prior"] == "uniform",
            validated_on=_validated_on(config["split"], state.data),
        )
        for run, state, config, factors in zip(
            found.values(), states, configs, _factors(states, configs), strict=True
        )
    ]


def _settings(config: Mapping[str, Any]) -> dict[str, str]:
    """An extended run's length says where it took over, since a run of that length in one go differs."""
    flat = {key: str(value) for key, value in flatten(config)}
    if before := config.get("continues"):
        length = "max_steps" if config["trainer"]["max_steps"] else "max_epochs"
        flat[f"trainer.{length}"] += f" (from {before[length]})"
    return flat


def _factors(states: Sequence[RunState], configs: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """Each run's choices, and every setting that differs between runs of one model, swept or not.

    Runs with equal factors differ only by seed or hardware, so they may be averaged.
    """
    choices = [
        {**state.choices, "input": state.choices.get("input") or state.choices["features"]}
        for state in states
    ]
    settings = [
        _settings(config) | {"training data": state.data.fingerprint[:6]}
        for state, config in zip(states, configs, strict=True)
    ]
    swept = {key for state in states for key in state.swept} - {"seed", *_GROUPS}
    values: dict[tuple[str | None, ...], set[str]] = defaultdict(set)
    keys = {key for flat in settings for key in flat if not any(within(key, other) for other in _NOT_FACTORS)}
    for state, chosen, flat in zip(states, choices, settings, strict=True):
        for key in keys:
            option = chosen["input"] if key in _SAID_BY_INPUT else None
            if key in flat:
                values[key, state.data.test_set, chosen["model"], chosen.get("recipe"), option].add(flat[key])
    differing = sorted(swept | {str(key) for (key, *_), seen in values.items() if len(seen) > 1})
    return [
        {group: chosen[group] for group in ("model", "recipe", "input", "scheme") if group in chosen}
        | {key: flat[key] for key in differing if key in flat}
        | ({"decode": "wildcards"} if flat["decode"] == "wildcards" else {})
        for chosen, flat in zip(choices, settings, strict=True)
    ]
