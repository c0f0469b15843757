"""These tests need a process that was started with the emulator, so a plain pytest leaves them out."""

import pytest

_PLUGIN = "tests.emulated.plugin"


def pytest_ignore_collect(config):
    return None if config.pluginmanager.has_plugin(_PLUGIN) else True


def pytest_runtest_setup(item):
    if not item.config.pluginmanager.has_plugin(_PLUGIN):  # The file was asked for by name.
        pytest.skip(f"needs `python -m pytest -p {_PLUGIN}`, as in `make test-emulated`")


@pytest.fixture(scope="session")
def seen_in_training():
    """For each method that ``trained`` has trained, what the card saw of it."""
    return {}


@pytest.fixture(scope="session")
def trained(trained, seen_in_training):
    from tests.emulated.steps import watching

    def run_of(method):
        with watching() as seen:
            run = trained(method)
        seen_in_training.setdefault(method, seen)
        return run

    return run_of
