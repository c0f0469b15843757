import shutil

import pytest
from mlflow import MlflowClient

from irmanet.runs.folder import Run
from irmanet.runs.mlflow.store import open_store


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
