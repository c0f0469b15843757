import gc
import io
import os
import shutil
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# Before torch and the hub's client load. Tests run side by side, and must download nothing.
os.environ.update(
    OMP_NUM_THREADS="1", IRMANET_READERS="1", HF_HUB_OFFLINE="1", MLFLOW_DISABLE_TELEMETRY="true"
)
os.environ.pop("MLFLOW_TRACKING_URI", None)
if not os.environ.get("IRMANET_TEST_GPU"):  # Results are bit-identical only on a CPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch
from hypothesis import settings

from irmanet.cli import main
from irmanet.core.signals import stop_request
from tests.harness import METHODS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Or each collection, of which every fold makes one, would go through all that is imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and `make test-gpu`")


def pytest_runtest_teardown():
    stop_request.received.clear()  # A test's signal must not stop the next test in this process.


@dataclass
class Ended:
    code: int
    out: str
    err: str


def _irmanet(*arguments, expect=0):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = main([str(argument) for argument in arguments])
    assert code == expect, out.getvalue() + err.getvalue()
    return Ended(code, out.getvalue(), err.getvalue())


@pytest.fixture(scope="session")
def irmanet():
    """Runs a command line in this process, and checks its exit code."""
    return _irmanet


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("IRMANET_TEST_DATA"):
        pytest.skip("IRMANET_TEST_DATA does not name the folder of real data")
    return Path(os.environ["IRMANET_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run of a method, trained once for all tests that only read it."""
    home = tmp_path_factory.mktemp("trained")

    @cache
    def run_of(method):
        with chdir(home):
            _irmanet("train", *METHODS[method], f"hydra.run.dir=outputs/runs/{method}")
        return home / "outputs" / "runs" / method

    return run_of


@pytest.fixture(scope="session")
def demo_table(trained):
    return next(trained("network").parents[1].glob("cache/demo/*/labels.csv"))


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    from irmanet.runs.mlflow.store import open_store

    root = tmp_path_factory.mktemp("store")
    open_store(root)
    return root / "mlflow.db"


@pytest.fixture
def work(tmp_path, monkeypatch, empty_store):
    """An empty working folder, but for an MLflow store, whose creation would take every test seconds."""
    (tmp_path / "outputs").mkdir()
    shutil.copy(empty_store, tmp_path / "outputs")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def archive(work, demo_table):
    """The demo data as a user's own table, to be changed."""
    return shutil.copytree(demo_table.parent, work / "archive") / "labels.csv"
