"""Reads runs, ensembles and evaluations for a report, each with the factors that set it apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from irmanet.core.files import has_digest, read_csv, read_json
from irmanet.core.fingerprints import fingerprint
from irmanet.core.settings import flatten
from irmanet.errors import IrmanetError
from irmanet.evaluation.answers import GROUPS, OUT_OF_FOLD, read_answers, read_classes, read_patient_groups
from irmanet.evaluation.overlay import ModelCurves
from irmanet.evaluation.statistics import Statistic, statistics_of
from irmanet.irma import Scheme
from irmanet.runs.folder import Run
from irmanet.runs.layout import (
    ENSEMBLE_FILE,
    ENSEMBLE_FORMAT,
    EVALUATION_FILE,
    DataSummary,
    Evaluation,
    File,
    RunState,
)
from irmanet.runs.listing import differences, folders_below
from irmanet.runs.migration import migrated


@dataclass(frozen=True)
class RunResult:
    """A run as a report sees it.

    Attributes:
        factors: The choices and settings that distinguish it from the other runs, apart from its seed.
        test_set: Equal for runs that are scored on the same images.
        official: Whether its metrics are comparable with published results.
        wildcards: Whether its answers may say "don't know".
        uniform: Whether its validation weighs all classes equally.
        validated_on: Equal for runs whose validation images are the same.
        patients_in: The folder that says which test images share a patient, if any does.
        positive: The positive class that the report gives metrics for. If None, it gives macro means.
        out_of_fold: Whether all folds' held-out images stand in for the test images, also in ``metrics``.
        by_group: Whether the groups of ``data.group`` stand in for the images, likewise.
    """

    folder: Path
    name: str
    status: str
    factors: dict[str, str]
    seed: int
    scheme: Scheme
    metrics: Mapping[str, float]
    data: str
    test_set: str
    official: bool
    wildcards: bool = False
    uniform: bool = False
    validated_on: str = ""
    is_ensemble: bool = False
    patients_in: Path | None = None
    positive: str | None = None
    out_of_fold: bool = False
    by_group: bool = False

    @property
    def tables(self) -> Path:
        """The folder with the predictions that the report scores."""
        return self.folder.joinpath(*[OUT_OF_FOLD] * self.out_of_fold, *[GROUPS] * self.by_group)

    @cached_property
    def classes(self) -> list[str]:
        return read_classes(self.tables)

    @property
    def has_two_classes(self) -> bool:
        return not (self.scheme.is_multilabel or self.scheme.is_ordered) and len(self.classes) == 2

    @cached_property
    def statistics(self) -> dict[str, Statistic]:
        """The metrics that come from per-class predictions, all computed at once."""
        ids, answers = read_answers(self.tables, self.scheme)
        order = np.argsort(ids)
        groups = self.groups([ids[at] for at in order])
        return statistics_of(answers.among(order), groups, positive=self.positive)

    @cached_property
    def curves(self) -> ModelCurves | None:
        """The ROC and precision-recall curves on the test images, if the run kept its probabilities."""
        if "test/auroc" not in self.metrics:
            return None
        return ModelCurves.of(read_answers(self.tables, self.scheme)[1], self.statistics, self.positive)

    def groups(self, ids: Sequence[str]) -> np.ndarray | None:
        numbers = self.patients_in and read_patient_groups(self.patients_in)
        return np.array([numbers[name] for name in ids]) if numbers else None


class _Trained(NamedTuple):
    folder: Path
    state: RunState
    config: Mapping[str, Any]
    metrics: Mapping[str, float]


def read_results(folders: Sequence[Path]) -> list[RunResult]:
    """Read the runs, ensembles and evaluations at or below these folders."""
    found: dict[str, Run] = {}
    ensembles: dict[Path, RunResult] = {}
    evaluations: dict[Path, Evaluation] = {}
    for folder in folders:
        places = [place.resolve() for place in folders_below(folder, also=[EVALUATION_FILE])]
        runs = [run for run in map(Run, places) if run.exists]
        finished = [place for place in places if Run(place).finished]
        scored = {place: _ensemble(place) for place in finished if (place / ENSEMBLE_FILE).is_file()}
        evaluated = {
            place: Evaluation.load(place) for place in finished if (place / EVALUATION_FILE).is_file()
        }
        if (folder / ENSEMBLE_FILE).is_file() and not scored:
            raise IrmanetError(f"{folder} is an ensemble that was not scored, so it has no metrics.")
        if not (runs or scored or evaluated):
            if Run(folder).finished:
                raise IrmanetError(f"{folder} does not say what was evaluated. Run irmanet evaluate again.")
            raise IrmanetError(f"{folder} holds no runs. They are below outputs/runs by default.")
        found |= {run.state.id: run for run in runs}
        ensembles |= scored
        evaluations |= evaluated
    runs_found = [_Trained(run.path, run.state, run.stored_config, run.metrics()) for run in found.values()]
    trained = {folder: _evaluated_run(folder, evaluation) for folder, evaluation in evaluations.items()}
    return [
        *_runs([*runs_found, *filter(None, trained.values())]),
        *ensembles.values(),
        *(_evaluated_model(folder, evaluations[folder]) for folder, run in trained.items() if not run),
    ]


def as_scored(runs: Sequence[RunResult], out_of_fold: bool, by_group: bool) -> list[RunResult]:
    """Choose what the runs are compared on. Without test images, that is their out-of-fold predictions."""
    finished = [run for run in runs if run.metrics]
    out_of_fold |= bool(finished) and all(
        "test/images" not in run.metrics and f"{OUT_OF_FOLD}/images" in run.metrics for run in finished
    )
    if out_of_fold or by_group:
        runs = [_on_others(replace(run, out_of_fold=out_of_fold, by_group=by_group)) for run in runs]
    for run in runs:
        _require_unedited_predictions(run)
    return list(runs)


def _on_others(run: RunResult) -> RunResult:
    """Put the metrics of the out-of-fold images, or of the groups, under the names of the test images'."""
    if not run.metrics:
        return run
    if not (table := run.tables / File.PREDICTIONS).is_file():
        needs = ["split.folds"] * run.out_of_fold + ["data.group"] * run.by_group
        kind = "out-of-fold " * run.out_of_fold + "predictions" + " for groups" * run.by_group
        raise IrmanetError(f"{run.folder} has no {kind}. They take a run with {' and '.join(needs)}.")
    metrics = {}
    for name, value in run.metrics.items():
        split, _, metric = name.rpartition("/")
        is_replaced = run.out_of_fold and split.endswith("test")
        if split == "train" or (metric.startswith("group_") == run.by_group and not is_replaced):
            split = "test" if run.out_of_fold and split == OUT_OF_FOLD else split
            metrics[f"{split}/{metric.removeprefix('group_')}"] = value
    scored = sorted(row["image_id"] for row in read_csv(table))
    return replace(run, metrics=metrics, test_set=fingerprint(run.test_set, scored), official=False)


def _require_unedited_predictions(result: RunResult) -> None:
    """Refuse edited predictions, since the metrics computed from them would pass for the model's."""
    run, file = Run(result.folder), result.tables / File.PREDICTIONS
    digests = run.exists and run.record.digests().get(file.relative_to(run.path).as_posix())
    if digests and run.finished and file.exists() and not has_digest(file, digests):
        raise IrmanetError(
            f"{file} has changed since the run wrote it, and a report's metrics are computed from it. "
            "Restore it, or leave this run out."
        )


def _evaluated_run(folder: Path, evaluation: Evaluation) -> _Trained | None:
    """Treat an evaluation as its run with other test images, so that it is compared as runs are."""
    if not (run := evaluation.training):
        return None
    changes = {"name": evaluation.data, "test_set": evaluation.test_set, "official": False}
    state = run.state.model_copy(update={"data": run.state.data.model_copy(update=changes)})
    return _Trained(folder, state, migrated(run.config), run.metrics | Run(folder).metrics())


def _evaluated_model(folder: Path, evaluation: Evaluation) -> RunResult:
    result = _without_settings(
        folder, evaluation.scheme, evaluation.decode, evaluation.data, evaluation.test_set
    )
    return replace(result, factors={**result.factors, "model": folder.name, "input": "its own"})


def _ensemble(folder: Path) -> RunResult:
    record = read_json(folder / ENSEMBLE_FILE, ENSEMBLE_FORMAT)
    data = DataSummary(**record["data"])
    result = _without_settings(folder, Scheme(**record["scheme"]), record["decode"], data.name, data.test_set)
    validated_on = _validated_on(record["split"], data)
    return replace(result, official=data.official, uniform=record["uniform"], validated_on=validated_on)


def _without_settings(folder: Path, scheme: Scheme, decode: str, data: str, test_set: str) -> RunResult:
    """Describe a model that has no settings to compare, and so gets a separate row."""
    wildcards = decode == "wildcards" and bool(scheme.axes)
    return RunResult(
        folder=folder,
        name=folder.name,
        status="FINISHED",
        factors={
            "model": f"ensemble {folder.name}",
            "input": "ensemble",
            "scheme": scheme.title,
            **({"decode": "wildcards"} if wildcards else {}),
        },
        seed=0,
        scheme=scheme,
        metrics=Run(folder).metrics(),
        data=data,
        test_set=test_set,
        official=False,
        wildcards=wildcards,
        is_ensemble=True,
    )


def _validated_on(split: Mapping[str, Any], data: DataSummary, extended: bool = False) -> str:
    """Identify the validation images. An extended cross-validation has only those of its best fold."""
    folds = split["folds"]
    share = split["validation"] if folds == 1 else None
    return fingerprint(data.fingerprint, share, folds, split["seed"], extended and folds > 1)


def _runs(runs: Sequence[_Trained]) -> list[RunResult]:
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
        for (folder, state, config, metrics), factors in zip(runs, _factors(runs), strict=True)
    ]


def _settings(run: _Trained) -> dict[str, str]:
    """Flatten a run's config. An extended run's length names its start, since one long run would differ."""
    flat = {key: str(value) for key, value in flatten(run.config)}
    if before := run.config.get("continues"):
        length = "max_steps" if run.config["trainer"]["max_steps"] else "max_epochs"
        flat[f"trainer.{length}"] += f" (from {before[length]})"
    return flat | {"training data": run.state.data.fingerprint[:6], "test set": run.state.data.test_set}


def _factors(runs: Sequence[_Trained]) -> list[dict[str, str]]:
    """Return each run's choices, and every setting that is swept or differs between runs of one model.

    Runs with equal factors differ only by seed or hardware, so they may be averaged.
    """
    settings = [_settings(run) | run.state.choices for run in runs]
    differing = {key for run in differences(settings, among=("test set", "model", "recipe")) for key in run}
    keys = {key for key in differing if not key.startswith(("data.", "scheme."))}
    keys |= differing & {"scheme.threshold", "scheme.order", "scheme.bins", "scheme.zoom"}
    keys |= {key for run in runs for key in run.state.swept}
    keys -= {"seed", *(group for run in runs for group in run.state.choices)}
    factors = []
    for run, flat in zip(runs, settings, strict=True):
        chosen = {"input": run.state.choices.get("features", ""), **run.state.choices}
        factors.append(
            {group: chosen[group] for group in ("model", "recipe", "input", "scheme") if group in chosen}
            | {key: flat[key] for key in sorted(keys) if key in flat}
            | ({"decode": "wildcards"} if flat["decode"] == "wildcards" else {})
        )
    return factors
