"""``irmanet ui``: opens MLflow's UI on a table of runs with their settings and results, which it lacks.

This module holds all that depends on the UI's internals: its browser storage, URLs, columns and server.
MLflow applies a view from a link only until the next reload, and forgets `workflowType` on a run's page.
Lasting settings are in the browser's storage, which only a page of the same server can write.
"""

import heapq
import json
import os
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from string import Template
from typing import Any

import uvicorn
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Run as MlflowRun
from mlflow.entities import ViewType
from starlette.requests import Request
from starlette.responses import HTMLResponse
from starlette.routing import Route

from irmanet.core.signals import stop_request
from irmanet.core.terminal import log
from irmanet.errors import IrmanetError
from irmanet.runs.listing import differences, varying
from irmanet.runs.mlflow.mirror import experiment_batches
from irmanet.runs.mlflow.store import configured_server, has_store, open_store
from irmanet.runs.mlflow.tags import BEST_TAG, DIRECTION_TAG, ID_TAG, METRIC_TAG, TUNING_TAG

_HOST, _ENTRY = "127.0.0.1", "/irmanet"
_PAGE = Template("""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>irmanet</title>
<script>
const {experiment, table, search, page} = $view;
try {
  localStorage.setItem("mlflow.workflowType_v1", JSON.stringify("machine_learning"));
  // The assistant's panel would open over a third of the table.
  localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
  const state = `MLflowLocalStorage-1.1-ExperimentPage-["$${experiment}"]-ReactComponentState`;
  const given = `irmanet.table-$${experiment}`;
  // Columns that the user has chosen stay, until the runs call for others. An old filter would hide runs.
  const columns = localStorage.getItem(given) === JSON.stringify(table) ? {} : table;
  const before = JSON.parse(localStorage.getItem(state));
  localStorage.setItem(state, JSON.stringify({...before, ...columns, ...search}));
  localStorage.setItem(given, JSON.stringify(table));
} finally {
  location.replace(page);
}
</script>
""")

_Columns = dict[str, int]  # Each column's width in pixels.

_SAVED_AS = "irmanet"
_NOT_GENAI = "workflowType=machine_learning"
_NAME, _DATA = "attributes.`Run Name`", "attributes.`Dataset`"
_CREATED, _DURATION = "runDateAndNestInfo", "duration"
# From each tuple, the first metric that any run has. MLflow shows a column once a run has a value for it.
_RESULTS = (
    ("test/accuracy", "test/f1", "test/r2", "out_of_fold/accuracy", "out_of_fold/r2"),
    (
        *("test/irma_error_mean", "test/axis_error_mean", "test/kappa", "test/mae", "test/auroc"),
        *("out_of_fold/kappa", "out_of_fold/mae", "out_of_fold/auroc"),
    ),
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
_ARROW_PIXELS = 24  # In the heading that the table is sorted by.
_MOST_SETTINGS, _NEWEST_RUNS = 12, 200
_EVERY_RUN = {
    "searchFilter": "",
    "datasetsFilter": [],
    "startTime": "ALL",
    "lifecycleFilter": "Active",
    "modelVersionFilter": "All Runs",
    "orderByKey": "attributes.start_time",
    "orderByAsc": False,
}


@dataclass(frozen=True)
class View:
    """The experiment with the newest run, and the state of its table as MLflow's UI stores it.

    Attributes:
        table: The columns.
        search: Which runs are shown, and in which order.
    """

    experiment: str | None
    table: dict[str, Any]
    search: dict[str, Any]

    @property
    def page(self) -> str:
        """The path of the experiment's table of runs. MLflow's start page shows no runs."""
        return f"/#/experiments{f'/{self.experiment}/runs' if self.experiment else ''}?{_NOT_GENAI}"


def open_ui(output_root: Path, port: int) -> None:
    """Print the link to the runs. Unless they are on a server, serve the UI until a signal comes."""
    uri = os.environ.get("MLFLOW_TRACKING_URI") or store_uri(output_root.resolve())
    if uri.startswith(("http:", "https:")):
        print(f"{str(configured_server()).rstrip('/')}{shared_page(uri)}")
        return
    log("Starting MLflow...")
    try:
        listener = socket.create_server((_HOST, port))
    except (OSError, OverflowError) as error:
        raise IrmanetError(f"Port {port} cannot be used ({error}). Choose another with --port.") from error
    with stop_request.listening(), listener:
        server = uvicorn.Server(_configured(uri))
        print(f"http://{_HOST}:{listener.getsockname()[1]}{_ENTRY}", flush=True)
        log("Open this link in a browser. Ctrl-C stops the server.")
        server.run([listener])


def store_uri(output_root: Path) -> str:
    if not has_store(output_root):
        raise IrmanetError(
            f"{output_root} holds no runs yet. Train one, or name the folder with --output-root."
        )
    return open_store(output_root)


def shared_page(uri: str) -> str:
    """Save the view on a server, and return the path that opens it."""
    with _connected(uri) as client:
        view = newest_view(client)
        if view.experiment is None:
            return view.page
        saved = json.dumps(view.table | view.search)
        client.set_experiment_tag(view.experiment, f"mlflow.sharedViewState.{_SAVED_AS}", saved)
    return f"{view.page}&viewStateShareKey={_SAVED_AS}"


@contextmanager
def _connected(uri: str) -> Iterator[MlflowClient]:
    try:
        yield MlflowClient(uri)
    except MlflowException as error:
        raise IrmanetError(f"MLflow cannot be read: {str(error)[:200]}") from error


def _configured(uri: str) -> uvicorn.Config:
    """Configure MLflow's server, with one more page that stores the view and then opens the table."""
    warnings.simplefilter("ignore")  # MLflow warns about its dependencies.
    from mlflow.server.constants import ARTIFACT_ROOT_ENV_VAR, BACKEND_STORE_URI_ENV_VAR
    from mlflow.server.fastapi_app import create_fastapi_app

    with _connected(uri) as client:
        newest_view(client)  # A store that cannot be read fails here, and not in the browser.

    def entry(_: Request) -> HTMLResponse:
        view = newest_view(client)
        values = json.dumps(asdict(view) | {"page": view.page})
        page = _PAGE.substitute(view=values.replace("<", r"\u003c"))
        return HTMLResponse(page, headers={"Cache-Control": "no-store"})

    os.environ |= {
        BACKEND_STORE_URI_ENV_VAR: uri,
        ARTIFACT_ROOT_ENV_VAR: "artifacts",
        "MLFLOW_TRACKING_URI": uri,  # Where the registry looks up a model that is being registered.
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    app = create_fastapi_app()
    app.router.routes.insert(0, Route(_ENTRY, entry))  # MLflow's last route takes every path.
    return uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)


def newest_view(client: MlflowClient) -> View:
    found = (
        run
        for experiments in experiment_batches(client, ViewType.ACTIVE_ONLY)
        for run in client.search_runs(experiments, f"tags.`{ID_TAG}` != ''", max_results=_NEWEST_RUNS)
    )
    runs = heapq.nlargest(_NEWEST_RUNS, found, key=lambda run: run.info.start_time or 0)
    if not runs:
        return View(None, {}, {})
    experiment, newest = runs[0].info.experiment_id, runs[0].data.tags
    runs = [run for run in runs if run.info.experiment_id == experiment]
    if not {METRIC_TAG, TUNING_TAG} <= newest.keys():
        return View(experiment, _table(runs, *_results(runs)), _EVERY_RUN)
    # After a tuning, the table has no test metric, so that nobody chooses a trial by the test images.
    metric, tuning = newest[METRIC_TAG], newest[TUNING_TAG]
    trials = [run for run in runs if run.data.tags.get(TUNING_TAG) == tuning]
    order = {"orderByKey": f"metrics.`{metric}`", "orderByAsc": newest.get(DIRECTION_TAG) == "minimize"}
    search = _EVERY_RUN | order | {"searchFilter": f"tags.`{TUNING_TAG}` = '{tuning}'"}
    return View(experiment, _table(trials, _ranking(metric), {}), search)


def _metrics(*names: str) -> _Columns:
    return {f"metrics.`{name}`": _pixels(name) for name in names}


def _ranking(metric: str) -> _Columns:
    return {f"tags.`{BEST_TAG}`": _pixels(BEST_TAG), f"metrics.`{metric}`": _pixels(metric) + _ARROW_PIXELS}


def _results(runs: list[MlflowRun]) -> tuple[_Columns, _Columns]:
    """Choose the main results, and further ones. Where trials are among the runs, their ranking is one."""
    logged = {name for run in runs for name in run.data.metrics}
    main = _metrics(*(next((name for name in names if name in logged), names[0]) for names in _RESULTS))
    ranked = [_ranking(run.data.tags[METRIC_TAG]) for run in runs if METRIC_TAG in run.data.tags]
    further = next(iter(ranked), {}) | _metrics(*_FURTHER_RESULTS)
    return main, {column: pixels for column, pixels in further.items() if column not in main}


def _table(runs: list[MlflowRun], main: _Columns, further: _Columns) -> dict[str, Any]:
    """Lay out the table: name, data and main results, and between them any other columns that fit."""
    results = dict(main)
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
    # The last thing that the user changed. If no setting differs, that may be the data or the hardware.
    add_settings(_differing(runs[:2]) or varying(run.data.params for run in runs[:2]))
    first[_NAME] += min(room(), _NAME_PIXELS - _SHORT_NAME_PIXELS)
    add_settings(_differing(runs))
    for column, pixels in further.items():
        (results if pixels <= room() else later)[column] = pixels
    first[_NAME] += room()
    widths = first | results | later
    return {
        "selectedColumns": [column for column in widths if column not in (_NAME, _CREATED)],
        "columnOrder": [*widths, _DURATION],
        "columnWidths": widths,
        "runsHiddenMode": "SHOW_ALL",
    }


def _differing(runs: list[MlflowRun]) -> list[str]:
    """The settings that differ between runs, the newest run's first."""
    keys = [key for differing in differences([run.data.params for run in runs]) for key in differing]
    keys += [key for run in runs for key in run.data.tags.get("swept", "").split()]
    return list(dict.fromkeys(keys))[:_MOST_SETTINGS]


def _pixels(*texts: str) -> int:
    return 6 * max(map(len, texts)) + 26
