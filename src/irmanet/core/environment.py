"""Environment variables: irmanet's settings, and defaults for libraries that a user's values override."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from irmanet.errors import IrmanetError

READERS, READ_SECONDS = "IRMANET_READERS", "IRMANET_READ_SECONDS"
# Telemetry is off, so that nothing leaves the machine unasked.
TRAINING = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # torch puts large tensors in huge pages: far fewer page faults.
}
MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # A server that is down costs seconds instead of the minutes of MLflow's usual retries.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # MLflow logs pages of SQL with errors that it also raises.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def whole_number(name: str, default: int, least: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not text.isdecimal() or int(text) < least:
        raise IrmanetError(f"{name}={text} is not a whole number of at least {least}.")
    return int(text)


def set_defaults(variables: Mapping[str, str]) -> None:
    """Set the variables that are unset. Call this before importing the library that reads them."""
    for name, value in variables.items():
        os.environ.setdefault(name, value)


@contextmanager
def restored(changes: Mapping[str, str] | None = None) -> Iterator[None]:
    """Apply ``changes`` to the environment, and restore the whole environment on exit."""
    before = dict(os.environ)
    os.environ.update(changes or {})
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
