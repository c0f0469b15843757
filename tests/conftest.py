import gc
import io
import os
import shutil
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

# Before torch and the hub's client load. Tests run side by side, and must download nothing.
os.environ.update(
    OMP_NUM_THREADS="1", IRMANET_READERS="1", HF_HUB_OFFLINE="1", MLFLOW_DISABLE_TELEMETRY="true"
)
os.environ.pop("MLFLOW_TRACKING_URI", None)
if not os.environ.get("IRMANET_TEST_GPU"):  # Results are bit-identical only on a CPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from irmanet.cli import main
from irmanet.core.plugins import sources
from irmanet.core.signals import stop_request
from irmanet.data.image_store import ImageStore
from tests.harness import METHODS, NETWORK, drawing

IMAGE_STORE = ImageStore(Path()).root.name

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


gc.set_threshold(20_000, 20, 100)  # At the default, collecting takes a tenth of the tests' time.
_frozen = {"modules": 0}


def _freeze_imports():
    """Keep the garbage collector, which every fold calls, from going through all that is imported."""
    gc.collect()
    gc.freeze()
    _frozen["modules"] = len(sys.modules) + 50


def pytest_collection_finish():
    _freeze_imports()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs `make test-gpu` and a CUDA device, or `make test-emulated`")


def pytest_runtest_teardown():
    if len(sys.modules) > _frozen["modules"]:  # Libraries that the product imports late.
        _freeze_imports()
    # Once a test edits a plugin, irmanet unloads every plugin that it has read. Those in tests/ must stay.
    for name in [name for name in sources._read if name.partition(".")[0] == "tests"]:
        del sources._read[name]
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
def shared(tmp_path_factory, worker_id):
    """``shared(name, build)`` is a folder that ``build(folder)`` fills once, for all workers to read."""
    base = tmp_path_factory.getbasetemp()
    home = (base if worker_id == "master" else base.parent) / "shared"
    home.mkdir(exist_ok=True)

    def folder_of(name, build):
        folder, done = home / name, home / f"{name}.done"
        with FileLock(home / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                with chdir(folder):
                    build(folder)
                done.touch()
        return folder

    return folder_of


@pytest.fixture(scope="session")
def warm_root(shared):
    """An ``output_root`` with an empty MLflow store, and the demo's images with their layers in its cache."""

    def build(folder):
        from irmanet.runs.mlflow.store import open_store

        _irmanet("train", *NETWORK, "trainer.max_epochs=1", "output_root=first")
        (folder / "outputs/cache").mkdir(parents=True)
        for cached in ("demo", IMAGE_STORE):
            shutil.move(folder / "first/cache" / cached, folder / "outputs/cache" / cached)
        open_store(folder / "outputs")

    return shared("warm", build) / "outputs"


@pytest.fixture(scope="session")
def warm(warm_root):
    """``warm(folder)`` gives a working folder such an ``outputs``, which saves each run a second or two."""

    def fill(folder):
        root = folder / "outputs"
        shutil.copytree(warm_root / "cache/demo", root / "cache/demo")
        # The store's entries are replaced, never changed, so hard links are safe.
        shutil.copytree(
            warm_root / "cache" / IMAGE_STORE, root / "cache" / IMAGE_STORE, copy_function=os.link
        )
        shutil.copy(warm_root / "mlflow.db", root)
        return folder

    return fill


@pytest.fixture(scope="session")
def trained(shared, warm):
    """A finished run of a method, with its pictures, trained once for all tests that only read it."""
    home = shared("trained", warm)

    def run_of(method):
        def train(_):
            with chdir(home), drawing(True):
                _irmanet("train", *METHODS[method], f"hydra.run.dir=outputs/runs/{method}")

        shared(f"trained-{method}", train)
        return home / "outputs" / "runs" / method

    return run_of


@pytest.fixture(scope="session")
def demo_table(warm_root):
    return next(warm_root.glob("cache/demo/*/labels.csv"))


@pytest.fixture(scope="session")
def empty_store(warm_root):
    return warm_root / "mlflow.db"


@pytest.fixture
def work(tmp_path, monkeypatch, warm):
    """The working folder. It is empty but for a warm ``outputs``, without runs, inputs or stages."""
    monkeypatch.chdir(tmp_path)
    return warm(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def _shortcuts():
    """Leave pictures blank, and wait for no disk: no test cuts the power."""
    with drawing(False), mock.patch("os.fsync"):
        yield


@pytest.fixture
def pictures():
    """Draw a test report's plots and contact sheets. Without this fixture, their files are blank."""
    with drawing(True):
        yield


@pytest.fixture
def archive(work, demo_table):
    """The demo data as a user's own table, to be changed."""
    return shutil.copytree(demo_table.parent, work / "archive") / "labels.csv"


@pytest.fixture(scope="module")
def browser():
    """Chromium, for one file's tests: while Playwright runs, no other event loop can start in this thread."""
    from playwright.sync_api import expect, sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])
