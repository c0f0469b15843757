"""Reads runs' folders for a report, and works out what tells them apart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from irmanet.core.files import has_digest, read_json
from irmanet.core.fingerprints import fingerprint
from irmanet.core.settings import CIRCUMSTANCES, HARDWARE_KEYS, LOCATION_KEYS, flatten, within
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.runs.comparison.results import RunResult
from irmanet.runs.evaluations import EVALUATION_FILE, Evaluation
from irmanet.runs.folder import ENSEMBLE_FILE, ENSEMBLE_FORMAT, DataSummary, RunFolder, RunState
from irmanet.runs.listing import folders_below
from irmanet.runs.migration import migrated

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


class _Trained(NamedTuple):
    folder: Path
    state: RunState
    config: Mapping[str, Any]
    metrics: Mapping[str, float]


def read_results(folders: Sequence[Path]) -> list[RunResult]:
    """Read the runs, ensembles and evaluations at or below these folders."""
    found: dict[str, RunFolder] = {}
    ensembles: dict[Path, RunResult] = {}
    evaluations: dict[Path, Evaluation] = {}
    for folder in folders:
        roots = [folder, *(link for link in sorted(folder.glob("*")) if link.is_symlink())]
        places = [place for root in roots for place in folders_below(root.resolve(), also=[EVALUATION_FILE])]
        runs = [run for run in map(RunFolder, places) if run.exists]
        finished = [place for place in places if RunFolder(place).finished]
        scored = {place: _ensemble(place) for place in finished if (place / ENSEMBLE_FILE).is_file()}
        evaluated = {
            place: Evaluation.load(place) for place in finished if (place / EVALUATION_FILE).is_file()
        }
        if (folder / ENSEMBLE_FILE).is_file() and not scored:
            raise IrmanetError(f"{folder} is an ensemble that was not scored, so it has no figures.")
        if not (runs or scored or evaluated):
            if RunFolder(folder).finished:
                raise IrmanetError(f"{folder} does not say what was evaluated. Run irmanet evaluate again.")
            raise IrmanetError(f"{folder} holds no runs. They are below outputs/runs by default.")
        found |= {run.state.id: run for run in runs}
        ensembles |= scored
        evaluations |= evaluated
    for run in found.values():
        _require_unedited_predictions(run)
    runs_found = [_Trained(run.path, run.state, run.config(), run.metrics()) for run in found.values()]
    trained = {folder: _evaluated_run(folder, evaluation) for folder, evaluation in evaluations.items()}
    return [
        *_runs([*runs_found, *filter(None, trained.values())]),
        *ensembles.values(),
        *(_evaluated_model(folder, evaluations[folder]) for folder, run in trained.items() if not run),
    ]


def _require_unedited_predictions(run: RunFolder) -> None:
    """A report works its figures out from the predictions, so edited ones would pass for the model's."""
    file = run.path / "predictions.csv"
    digests = run.record.digests().get(file.name)
    if digests and run.finished and file.exists() and not has_digest(file, digests):
        raise IrmanetError(
            f"{file} has changed since the run wrote it, and a report's figures rest on it. Put it back "
            "as it was, or leave this run out."
        )


def _evaluated_run(folder: Path, evaluation: Evaluation) -> _Trained | None:
    """Its run, as if these had been its test images, so that seeds are averaged and settings are rows."""
    if not (run := evaluation.training):
        return None
    changes = {"name": evaluation.data, "test_set": evaluation.test_set, "official": False}
    state = run.state.model_copy(update={"data": run.state.data.model_copy(update=changes)})
    return _Trained(folder, state, migrated(run.config), run.metrics | RunFolder(folder).metrics())


def _evaluated_model(folder: Path, evaluation: Evaluation) -> RunResult:
    result = _alone(folder, evaluation.scheme, evaluation.decode, evaluation.data, evaluation.test_set)
    return replace(result, factors={**result.factors, "model": folder.name, "input": "its own"})


def _ensemble(folder: Path) -> RunResult:
    record = read_json(folder / ENSEMBLE_FILE, ENSEMBLE_FORMAT)
    data = DataSummary(**record["data"])
    result = _alone(folder, Scheme(**record["scheme"]), record["decode"], data.name, data.test_set)
    validated_on = _validated_on(record["split"], data)
    return replace(result, official=data.official, uniform=record["uniform"], validated_on=validated_on)


def _alone(folder: Path, scheme: Scheme, decode: str, data: str, test_set: str) -> RunResult:
    """A model without settings to compare, which gets a row of its own."""
    wildcards = decode == "wildcards" and bool(scheme.axes)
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
        data=data,
        test_set=test_set,
        official=False,
        wildcards=wildcards,
        is_ensemble=True,
    )


def _validated_on(split: Mapping[str, Any], data: DataSummary, extended: bool = False) -> str:
    """An extended cross-validation goes on with its best fold alone, which compares with no mean of folds."""
    share = split["validation"] if split["folds"] == 1 else None
    return fingerprint(
        data.fingerprint, share, split["folds"], split["seed"], extended and split["folds"] > 1
    )


def _runs(runs: Sequence[_Trained]) -> list[RunResult]:
    states, configs = [run.state for run in runs], [run.config for run in runs]
    return [
        RunResult(
            folder=folder,
            name=state.name,
            status=state.status,
            factors=factors,
            seed=config["seed"],
            scheme=Scheme(**config["scheme"]),
            metrics=metrics,
            data=state.data.name,
            test_set=state.data.test_set,
            official=state.data.official,
            wildcards=config["decode"] == "wildcards" and bool(Scheme(**config["scheme"]).axes),
            uniform=config["prior"] == "uniform",
            validated_on=_validated_on(config["split"], state.data, bool(config.get("continues"))),
        )
        for (folder, state, config, metrics), factors in zip(runs, _factors(states, configs), strict=True)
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
