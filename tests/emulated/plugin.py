"""Runs a pytest session on the emulated card: ``python -m pytest -p tests.emulated.plugin``."""

import importlib
import multiprocessing.forkserver
import os
from pathlib import Path

import pytest

from tests.emulated.driver import UnavailableError

_HERE = Path(__file__).parent
_INSTALLED = "tests.emulated.installed"

# Torch loads here, before tests/conftest.py can limit its threads.
os.environ.update(OMP_NUM_THREADS="1", IRMANET_TEST_GPU="1")
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
try:
    importlib.import_module(_INSTALLED)
    _obstacle = None
except UnavailableError as error:
    _obstacle = f"no GPU can be emulated: {error}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # This folder goes first, because its `trained` watches the runs that all tests share.
    items.sort(key=lambda item: not item.path.is_relative_to(_HERE))
    for item in items:
        if item.path.is_relative_to(_HERE):
            item.add_marker("gpu")
        if _obstacle:
            item.add_marker(pytest.mark.skip(reason=_obstacle))


@pytest.fixture(scope="session", autouse=True)
def _children_have_a_card():
    # The server is a new interpreter, and may start in any folder.
    paths = [str(_HERE.parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    preloaded = multiprocessing.forkserver._forkserver._preload_modules
    multiprocessing.set_forkserver_preload([_INSTALLED, *preloaded])


@pytest.fixture(autouse=True)
def card():
    """The emulated card, working and with nothing counted."""
    from irmanet.core import hardware
    from tests.emulated.emulator import card

    def renew():
        card.reset()
        hardware._faults.clear()  # A process tries its GPU only once.

    renew()
    yield card
    renew()
