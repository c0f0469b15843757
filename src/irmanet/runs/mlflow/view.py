"""Chooses the columns of MLflow's table of runs, which by default shows no setting or result."""

import heapq
import json
from dataclasses import dataclass
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Run, ViewType

from irmanet.errors import IrmanetError
from irmanet.runs.differences import differences
from irmanet.runs.mlflow.store import ID_TAG, experiment_batches

_SAVED_AS = "irmanet"
_NOT_GENAI = "workflowType=machine_learning"
_NAME, _DATA = "attributes.`Run Name`", "attributes.`Dataset`"
_CREATED, _DURATION = "runDateAndNestInfo", "duration"
# From each tuple, the first metric that any run has. MLflow shows a column once a run has a value for it.
_RESULTS = (
    ("test/accuracy", "test/f1"),
    ("test/irma_error_mean", "test/axis_error_mean", "test/auroc"),
)
_FURTHER_RESULTS = (
    "val/accuracy",
    "test/irma_error_mean",
    "test/axis_error_mean",
    "test/wildcard_error_mean",
    "test/retrieval_irma_error_mean",
)
_PIXELS = 950  # What a window of 1280 leaves beside MLflow's side bar and check boxes.
_SHORT_NAME_PIXELS, _NAME_PIXELS, _DATA_PIXELS = 130, 235, 150
_CREATED_PIXELS = 50  # MLflow cannot hide this column. This much shows the status.
_MOST_SETTINGS, _NEWEST_RUNS = 12, 200


@dataclass(frozen=True)
class View:
    """The experiment with the newest run, and the state of its table as MLflow's UI stores it."""

    experiment: str | None
    table: dict[str, Any]

    @property
    def page(self) -> str:
        """The path of the experiment's table of runs. MLflow's start page shows no runs."""
        return f"/#/experiments{f'/{self.experiment}/runs' if self.experiment else ''}?{_NOT_GENAI}"


def newest_view(client: MlflowClient) -> View:
    found = (
        run
        for experiments in experiment_batches(client, ViewType.ACTIVE_ONLY)
        for run in client.search_runs(experiments, f"tags.`{ID_TAG}` != ''", max_results=_NEWEST_RUNS)
    )
    runs = heapq.nlargest(_NEWEST_RUNS, found, key=lambda run: run.info.start_time or 0)
    if not runs:
        return View(None, {})
    experiment = runs[0].info.experiment_id
    return View(experiment, _table([run for run in runs if run.info.experiment_id == experiment]))


def shared_page(uri: str) -> str:
    """Save the view on a server, and return the path that opens it."""
    try:
        client = MlflowClient(uri)
        view = newest_view(client)
        if view.experiment is None:
            return view.page
        saved = json.dumps(view.table)
        client.set_experiment_tag(view.experiment, f"mlflow.sharedViewState.{_SAVED_AS}", saved)
    except MlflowException as error:
        raise IrmanetError(f"MLflow cannot be read: {str(error)[:200]}") from error
    return f"{view.page}&viewStateShareKey={_SAVED_AS}"


def _table(runs: list[Run]) -> dict[str, Any]:
    """Lay out the table: name, data and main results, and between them any other columns that fit."""
    logged = {name for run in runs for name in run.data.metrics}
    main = [next((name for name in names if name in logged), names[0]) for names in _RESULTS]
    results = {f"metrics.`{name}`": _pixels(name) for name in main}
    first = {_NAME: _SHORT_NAME_PIXELS, _CREATED: _CREATED_PIXELS, _DATA: _DATA_PIXELS}
    later: dict[str, int] = {}

    def room() -> int:
        return _PIXELS - sum([*first.values(), *results.values()])

    def add_settings(keys: list[str]) -> None:
        for key in keys:
            values = [run.data.params[key][:20] for run in runs if key in run.data.params]
            if values and (column := f"params.`{key}`") not in first:
                (first if _pixels(key, *values) <= room() else later)[column] = _pixels(key, *values)

    # A job's name only repeats what was swept, so it gives way to those columns.
    add_settings(runs[0].data.tags.get("swept", "").split())
    first[_NAME] += min(room(), _NAME_PIXELS - _SHORT_NAME_PIXELS)
    add_settings(_differing(runs))
    for name in _FURTHER_RESULTS:
        if name not in main:
            (results if _pixels(name) <= room() else later)[f"metrics.`{name}`"] = _pixels(name)
    first[_NAME] += room()
    widths = first | results | later
    return {
        "selectedColumns": [column for column in widths if column not in (_NAME, _CREATED)],
        "columnOrder": [*widths, _DURATION],
        "columnWidths": widths,
        "runsHiddenMode": "SHOW_ALL",
    }


def _differing(runs: list[Run]) -> list[str]:
    """The settings that differ between runs, the newest run's first."""
    keys = [key for differing in differences([run.data.params for run in runs]) for key in differing]
    keys += [key for run in runs for key in run.data.tags.get("swept", "").split()]
    return list(dict.fromkeys(keys))[:_MOST_SETTINGS]


def _pixels(*texts: str) -> int:
    return 6 * max(map(len, texts)) + 26
