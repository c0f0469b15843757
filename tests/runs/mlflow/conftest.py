import shutil
import sys

import pytest
from mlflow import MlflowClient

from irmanet.runs.folder import Run
from irmanet.runs.mlflow.store import open_store
from tests.harness import free_port, server


@pytest.fixture
def client(work):
    uri = open_store(work / "outputs")
    return MlflowClient(uri, uri)


@pytest.fixture
def new_run(work, trained):
    """Makes a finished run that MLflow has not heard of. A relative name is below ``outputs/runs``."""

    def make(name, root="outputs", **state):
        run = Run(shutil.copytree(trained("autoencoder"), work / "outputs/runs" / name))
        run.update(id=str(name).replace("/", "-"), mlflow_run_id=None, published=None, **state)
        run.update(to_output_root=run.way_to(work / root))
        return run

    return make


@pytest.fixture(scope="module")
def mlflow_server(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("server"), free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
    command += [
        "--backend-store-uri",
        f"sqlite:///{home}/server.db",
        "--artifacts-destination",
        home / "files",
    ]
    with server(command, port, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"):
        yield home, port
