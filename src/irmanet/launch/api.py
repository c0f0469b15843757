"""Starts training for the command and for ``irmanet.train``. Torch loads once the overrides are valid."""

import signal
import sys
import threading
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING

from irmanet.core import environment
from irmanet.core.nodes import nodes
from irmanet.core.plugins import instantiate
from irmanet.core.plugins.sources import forget_edited
from irmanet.core.signals import Interrupted, stop_request
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composing import compose_launch
from irmanet.launch.hydra.internals import check_launcher
from irmanet.launch.hydra.job import read_record
from irmanet.launch.like import Like
from irmanet.launch.trust import trusted_folders
from irmanet.runs.folder import Run, locked
from irmanet.runs.layout import File
from irmanet.runs.mlflow import MLFLOW_ENVIRONMENT

if TYPE_CHECKING:
    from irmanet.launch.sweep import Jobs
    from irmanet.models.annotator import Annotator


@dataclass(frozen=True)
class RunResult:
    """A finished run."""

    folder: Path
    metrics: dict[str, float]
    _packages: Collection[str] = field(default=(), repr=False)

    @cached_property
    def annotator(self) -> "Annotator":
        """The trained model, loaded on first use."""
        from irmanet.models.annotator import Annotator

        run = Run(self.folder)
        with instantiate.importing_from(read_record(run).import_folders):
            return Annotator.load(self.folder, trust=self._packages)


@dataclass(frozen=True)
class SweepResult:
    """A finished sweep, with its runs in the order of the grid."""

    folder: Path
    runs: list[RunResult]


@dataclass(frozen=True)
class TuningResult(SweepResult):
    """A finished tuning. ``runs`` has no failed or pruned trials, and ``best`` is chosen on validation."""

    best: RunResult


def launch(
    overrides: Sequence[str],
    multirun: bool,
    config_dir: Path | None,
    like: Path | None,
    trust: Collection[str],
) -> "Jobs":
    """Check a command line, and run its jobs. A job that fails says so in its folder."""
    forget_edited()
    base = read_like(like) if like else None
    with instantiate.importing_from(trusted_folders([Run(base.path)] if base else [], trust, False)):
        request = compose_launch(overrides, multirun, config_dir, base)
    homes = [request.folder] if request.folder else [job.config.output_root for job in request.jobs]
    if base and any(home.is_relative_to(base.path) for home in homes):
        raise IrmanetError(f"A run that is like {like} cannot go into that folder. Name another one.")
    check_launcher(request.launcher)

    with environment.paused_gc():
        from irmanet.launch.folders import home_of, plan_grid
        from irmanet.launch.launchers import require_nodes, runs_here
        from irmanet.launch.preflight import Preflight
        from irmanet.launch.sweep import run_all

    for job in request.jobs:
        require_nodes(job.config, request.launcher)
    plan = plan_grid
    if request.space:
        from irmanet.launch.tuning import plan_tuning  # It loads Optuna.

        plan = plan_tuning

    with instantiate.importing_from(folder for job in request.jobs for folder in job.hydra.import_folders):
        place = plan(request, Preflight(runs_here(request.launcher)))
        with locked(home := home_of(request)):
            run_all(jobs := place(home))
    return jobs


def read_like(path: Path) -> Like:
    run = Run(path.expanduser().resolve())
    if not run.exists:
        raise IrmanetError(f"--like {path}: that is no run. For a sweep, name one of its subfolders.")
    values = run.stored_config
    for key, value in read_record(run).in_folder.items():  # These values name the run's folder.
        *groups, name = key.split(".")
        reduce(dict.__getitem__, groups, values)[name] = value
    return Like(run.path, values, run.state.choices)


def train(
    overrides: Sequence[str],
    multirun: bool,
    config_dir: Path | None,
    like: Path | None,
    trust: Collection[str],
) -> RunResult | SweepResult:
    """Implement ``irmanet.train``. The caller restores the environment variables afterwards."""
    environment.set_defaults(environment.TRAINING | MLFLOW_ENVIRONMENT)
    takes_signals = threading.current_thread() is threading.main_thread()
    script = getattr(sys.modules["__main__"], "__file__", None)  # A job's subprocess needs its modules too.
    try:
        with (
            stop_request.listening() if takes_signals else nullcontext(),
            instantiate.importing_from([Path(script).resolve().parent] if script else []),
        ):
            command = partial(launch, overrides, multirun, config_dir, like, trust)
            jobs = nodes.lead(command, lambda jobs: jobs.succeeded)
    except Interrupted as stop:
        if stop.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise
    finally:
        stop_request.received.clear()
    if not jobs.succeeded:
        run = next((run for run in jobs.runs if not run.is_over), None)
        details = f" See {file}." if run and (file := run.path / File.TRACEBACK).exists() else ""
        reason = (run.state.error or run.state.status) if run else "it has no valid trial."
        raise IrmanetError(f"{run.path if run else jobs.home} did not finish: {reason}{details}")
    results = {
        run: RunResult(run.path, run.metrics(), instantiate.packages_named(run.stored_config))
        for run in jobs.runs
        if run.finished
    }
    runs = list(results.values())
    if jobs.best:
        return TuningResult(jobs.home, runs, results[jobs.best])
    return SweepResult(jobs.home, runs) if jobs.sweep else runs[0]
