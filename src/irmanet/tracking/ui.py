"""Serves the embedded store with MLflow's UI, on a view that compares the runs at a glance."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Run

from irmanet.errors import IrmanetError
from irmanet.tracking.store import ID_TAG, has_store, open_store

_HOST = "127.0.0.1"
_VIEW = "irmanet"
_CHOICES = ("scheme", "input", "features", "model")
_RESULTS = (
    "test/accuracy",
    "val/accuracy",
    "test/irma_error_mean",
    "test/axis_error_mean",
    "test/wildcard_error_mean",
    "test/retrieval_irma_error_mean",
)


def store_uri(output_root: Path) -> str:
    if not has_store(output_root):
        raise IrmanetError(
            f"{output_root} holds no runs yet. Train one, or name the folder with --output-root."
        )
    return open_store(output_root)


def runs_page(uri: str) -> str:
    """Save a view of the experiment with the newest run, and return the path that opens it.

    MLflow's own start page shows no runs, and its table starts without any setting or result.
    """
    try:
        return _runs_page(MlflowClient(uri))
    except MlflowException as error:
        raise IrmanetError(f"MLflow cannot be read: {str(error)[:200]}") from error


def _runs_page(client: MlflowClient) -> str:
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    runs = client.search_runs(experiments, f"tags.`{ID_TAG}` != ''", max_results=200) if experiments else []
    if not runs:
        return "/#/experiments?workflowType=machine_learning"
    experiment = runs[0].info.experiment_id
    view = _view([run for run in runs if run.info.experiment_id == experiment])
    client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{_VIEW}", json.dumps(view))
    return f"/#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={_VIEW}"


def _view(runs: list[Run]) -> dict[str, object]:
    """Columns for the newest launch's choices, then the main results, then what older runs varied."""
    newest = [run for run in runs if run.data.tags.get("sweep") == runs[0].data.tags.get("sweep")]

    def settings(of: list[Run]) -> list[str]:
        keys = [*_CHOICES, *(key for run in of for key in run.data.tags.get("swept", "").split())]
        return [f"params.`{key}`" for key in keys if any(key in run.data.params for run in of)]

    results = [f"metrics.`{key}`" for key in _RESULTS if any(key in run.data.metrics for run in runs)]
    columns = list(dict.fromkeys([*settings(newest), *results, *settings(runs)]))
    widths = {column: max(115, 7 * len(column) - 25) for column in columns}
    return {
        "selectedColumns": columns,
        "columnOrder": columns,
        "columnWidths": widths,
        "runsHiddenMode": "SHOW_ALL",
    }


@contextmanager
def serving(uri: str, port: int) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """MLflow's server on loopback, once it answers: its address and its process."""
    try:
        with socket.create_server((_HOST, port)) as probe:
            port = probe.getsockname()[1]
    except (OSError, OverflowError) as error:
        raise IrmanetError(f"Port {port} cannot be used ({error}). Choose another with --port.") from error
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--backend-store-uri", uri]
    # One worker and no job runner: a sixth of the memory, and a quarter of the wait.
    command += ["--host", _HOST, "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    command += ["--default-artifact-root", "artifacts", "--uvicorn-opts", "--log-level warning"]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PYTHONWARNINGS": "ignore"}
    server = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    try:
        while not _answers(port):
            if server.poll() is not None:
                raise IrmanetError(f"MLflow's server stopped with exit code {server.returncode}.")
            time.sleep(0.2)
        yield f"http://{_HOST}:{port}", server
    finally:
        with suppress(psutil.NoSuchProcess):
            for worker in psutil.Process(server.pid).children(recursive=True):
                worker.terminate()
        server.terminate()
        server.wait()


def _answers(port: int) -> bool:
    connection = HTTPConnection(_HOST, port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
