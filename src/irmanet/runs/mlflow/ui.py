"""Serves a store with MLflow's own UI, behind one page that sets up its table of runs.

MLflow applies a view from a link only until the next reload, and forgets `workflowType` on a run's page.
Lasting settings are in the browser's storage, which only a page of the same server can write.
"""

import json
import os
import socket
import warnings
from collections.abc import Callable
from pathlib import Path
from string import Template

import uvicorn
from mlflow import MlflowClient, MlflowException
from starlette.requests import Request
from starlette.responses import HTMLResponse
from starlette.routing import Route

from irmanet.errors import IrmanetError
from irmanet.runs.mlflow.store import has_store, open_store
from irmanet.runs.mlflow.view import newest_view

_HOST, _ENTRY = "127.0.0.1", "/irmanet"
_PAGE = Template("""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>irmanet</title>
<script>
const {experiment, table, page} = $view;
try {
  localStorage.setItem("mlflow.workflowType_v1", JSON.stringify("machine_learning"));
  // The assistant's panel would open over a third of the table.
  localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
  const state = `MLflowLocalStorage-1.1-ExperimentPage-["$${experiment}"]-ReactComponentState`;
  const given = `irmanet.table-$${experiment}`;
  // Columns that the user has chosen stay, until the runs call for others.
  if (localStorage.getItem(given) !== JSON.stringify(table)) {
    localStorage.setItem(state, JSON.stringify({...JSON.parse(localStorage.getItem(state)), ...table}));
    localStorage.setItem(given, JSON.stringify(table));
  }
} finally {
  location.replace(page);
}
</script>
""")


def store_uri(output_root: Path) -> str:
    if not has_store(output_root):
        raise IrmanetError(
            f"{output_root} holds no runs yet. Train one, or name the folder with --output-root."
        )
    return open_store(output_root)


def serve(uri: str, port: int, announce: Callable[[str], None]) -> None:
    """Serve on loopback until a signal comes. ``announce`` gets the link once it works."""
    try:
        listener = socket.create_server((_HOST, port))
    except (OSError, OverflowError) as error:
        raise IrmanetError(f"Port {port} cannot be used ({error}). Choose another with --port.") from error
    with listener:
        server = uvicorn.Server(_configured(uri))
        announce(f"http://{_HOST}:{listener.getsockname()[1]}{_ENTRY}")
        server.run([listener])


def _configured(uri: str) -> uvicorn.Config:
    warnings.simplefilter("ignore")  # MLflow warns about its dependencies.
    from mlflow.server.constants import ARTIFACT_ROOT_ENV_VAR, BACKEND_STORE_URI_ENV_VAR
    from mlflow.server.fastapi_app import create_fastapi_app

    try:
        client = MlflowClient(uri)
        newest_view(client)
    except MlflowException as error:
        raise IrmanetError(f"MLflow cannot be read: {str(error)[:200]}") from error

    def entry(_: Request) -> HTMLResponse:
        view = newest_view(client)
        values = json.dumps({"experiment": view.experiment, "table": view.table, "page": view.page})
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
