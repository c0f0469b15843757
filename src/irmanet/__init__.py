"""Annotate radiographs with their IRMA code, and find similar ones."""

from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING, Any

from irmanet.core import environment

if TYPE_CHECKING:
    from irmanet.launch.api import RunResult, SweepResult
    from irmanet.models.annotator import Annotator

__all__ = ["Annotator", "train"]

_one_at_a_time = RLock()  # Hydra's state and the environment belong to the whole process.


def train(
    *overrides: str,
    multirun: bool = False,
    config_dir: str | Path | None = None,
    like: str | Path | None = None,
    trust: Collection[str] = (),
) -> "RunResult | SweepResult":
    """Train as ``irmanet train`` does. The keywords are that command's flags.

    Returns:
        A run's ``folder``, ``metrics`` and ``annotator``. For a sweep, its ``folder`` and its ``runs``.

    Raises:
        IrmanetError: If the overrides are wrong, or a job fails. A sweep's other jobs finish first.
        KeyboardInterrupt: On Ctrl-C, once a checkpoint is written.
    """
    settings = [override for override in overrides if override not in ("-m", "--multirun")]
    with _one_at_a_time, environment.restored():
        return import_module("irmanet.launch.api").train(
            settings,
            multirun or len(settings) < len(overrides),
            Path(config_dir) if config_dir else None,
            Path(like) if like else None,
            [trust] if isinstance(trust, str) else trust,
        )


def __getattr__(name: str) -> Any:
    # Loading torch takes seconds, which `irmanet --help` and `irmanet.irma` should not pay.
    if name == "Annotator":
        return import_module("irmanet.models.annotator").Annotator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
