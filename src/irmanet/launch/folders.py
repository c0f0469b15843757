"""Checks a launch's new jobs, and gives each a run's folder, or the folder that it has already."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from irmanet.core import environment
from irmanet.core.plugins.instantiate import packages_named
from irmanet.core.settings import CIRCUMSTANCES, READ_REDUCED, sets_key
from irmanet.data.dataset import write_left_out
from irmanet.errors import IrmanetError, first_few, would_repeat
from irmanet.launch import trust
from irmanet.launch.hydra.composing import Job, Launch
from irmanet.launch.hydra.job import JobConfig, write_record
from irmanet.launch.preflight import Preflight, check_new_job
from irmanet.launch.sweep import Jobs, Sweep
from irmanet.runs.folder import Run, runs_in
from irmanet.runs.layout import RESERVED_NAMES, TUNING_FILE, RunState
from irmanet.runs.mlflow.store import configured_server
from irmanet.runs.run_data import RunData, summarise

_LONGEST_NAME = 120


def plan_grid(request: Launch, preflight: Preflight) -> Callable[[Path], Jobs]:
    """Check one job or a sweep's jobs. Return the function that gives them folders in a locked folder."""
    request = _reading_as_it_began(request)
    known = _present_runs(request.folder, request) if request.folder else {}
    checked = [check_job(job, preflight, known.get(job.config.fingerprint())) for job in request.jobs]

    def place(home: Path) -> Jobs:
        present = _present_runs(home, request)  # Another launch may have come and gone meanwhile.
        runs = [
            take_up(run, job, home)
            if (run := present.get(job.config.fingerprint()))
            else create_run(home, job, data, request.multirun)
            for job, data in zip(request.jobs, checked, strict=True)
        ]
        return Jobs(home, runs, Sweep(home, request.launcher) if request.multirun else None, preflight)

    return place


def _reading_as_it_began(request: Launch) -> Launch:
    """Keep reading images at full size if the folder's runs did, unless the command says otherwise."""
    runs = runs_in(request.folder) if request.folder and request.folder.is_dir() else []
    typed = [line for job in request.jobs for line in job.hydra.hydra["overrides"]["task"]]
    if not runs or sets_key(typed, READ_REDUCED) or any(run.stored_config.get(READ_REDUCED) for run in runs):
        return request
    jobs = [replace(job, config=job.config.changed({READ_REDUCED: False})) for job in request.jobs]
    return replace(request, jobs=jobs)


def check_job(job: Job, preflight: Preflight, run: Run | None = None) -> RunData:
    """Check a new job, or one that has this folder already."""
    subdir = JobConfig(job.hydra, job.config.as_dict(), Path()).setting("output_subdir")
    if subdir is not None and (subdir in ("", "..", *RESERVED_NAMES) or Path(subdir).name != subdir):
        raise IrmanetError(f"hydra.output_subdir={subdir} is not a free name in a run's folder. Use .hydra.")
    if run:
        require_same_code(run, job)
    data = preflight.check(job.config, run)
    if run is None:
        check_new_job(job.config)
        if job.like:
            preflight.log_changes_since(Run(job.like), job.config)
    return data


def take_up(run: Run, job: Job, home: Path) -> Run:
    """Reuse a job's existing folder, with this launch's ``CIRCUMSTANCES`` keys and Hydra settings."""
    if not run.finished:
        wanted = job.config_in(run.path).flat()
        now = {key: wanted[key] for key in CIRCUMSTANCES}
        run.reconfigure(run.config.changed(now).as_dict(), held=run.path == home)
        write_record(run, job.hydra)
        trust.remember(run)
    return run


def _folder_name(name: str) -> str:
    """Turn a job's name into a folder name that every file system accepts."""
    return re.sub(r"[^\w=,.+-]+", "_", name).encode()[:_LONGEST_NAME].decode(errors="ignore")


def home_of(request: Launch) -> Path:
    """Make the folder that the user named, or a new one."""
    home = request.folder or _new_folder(request.jobs[0].config.output_root / "runs")
    home.mkdir(parents=True, exist_ok=True)
    if request.multirun:
        Sweep.at(home)  # Refuses a user's sweep.json, which the launch would overwrite.
    return home


def _new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in count(1):
        folder = parent / (stamp if attempt == 1 else f"{stamp}_{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()  # Atomic, so of two launches in one second only one gets it.
            break
    return folder


def _present_runs(home: Path, request: Launch) -> dict[str, Run]:
    """Return the folder's runs by job fingerprint. Refuse a launch that shares no job with them."""
    if (home / TUNING_FILE).exists():
        raise IrmanetError(f"{home} holds a tuning. Name another folder.")
    runs = runs_in(home)
    if runs and Run(home).exists == request.multirun:
        raise IrmanetError(
            f"{home} holds a {'single run' if request.multirun else 'sweep'}. Name another folder."
        )
    present = {run.state.job: run for run in runs}
    if present and not any(job.config.fingerprint() in present for job in request.jobs):
        hopeless = all(would_repeat(run.state.error) for run in runs)
        way_out = (
            "remove this one with `irmanet rm`" if hopeless else "continue this one with `irmanet resume`"
        )
        wanted = request.jobs[0].config.effective()
        changes = [changed_settings(run.config.effective(), wanted) for run in runs]
        difference = first_few(min(changes, key=len), "; ", limit=3) or "it was changed when it was resumed"
        raise IrmanetError(f"{home} holds another config ({difference}). Name another folder, or {way_out}.")
    return present


def changed_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Describe each setting that has another value now."""
    changed = [key for key in {**now, **before} if before.get(key) != now.get(key)]
    return [f"{key} was {before.get(key)}, not {now.get(key)}" for key in changed]


def require_same_code(run: Run, job: Job) -> None:
    """Refuse to take up a folder whose config names packages that the user's command does not."""
    if packages_named(run.stored_config) - packages_named(job.config.as_dict()):
        raise IrmanetError(f"{run.path} names other code than this command does. Name another folder.")


def create_run(home: Path, job: Job, data: RunData, multirun: bool) -> Run:
    """Give a checked job its folder in ``home``, which the caller has locked."""
    config, folder = job.config, Run(home)
    if multirun:
        folder = Run(home / (job.subdir or _folder_name(job.label)))
        if folder.exists:
            folder = Run(home / f"{folder.path.name}-{config.fingerprint()[:8]}")
    with environment.restored(JobConfig(job.hydra, config.as_dict(), folder.path).env_set):
        server = configured_server()
    state = RunState(
        name=job.name,
        job=config.fingerprint(),
        choices=job.choices,
        swept=job.swept,
        sweep=home.name if multirun else None,
        to_output_root=folder.way_to(config.output_root),
        data=summarise(config, data.dataset, data.splits[0]),
        server=server,
    )
    folder.claim()
    data.save(folder)
    write_left_out(folder.path, data.dataset.left_out)
    write_record(folder, job.hydra)
    folder.create(state, job.config_in(folder.path).as_dict())
    trust.remember(folder)
    return folder
