"""``irmanet train``: give every job a folder, and then run the folders, just as resuming does."""

import re
from collections.abc import Sequence
from datetime import datetime
from itertools import count
from pathlib import Path

from irmanet.config.composing import Job, Launch
from irmanet.config.keys import CIRCUMSTANCES
from irmanet.config.run_config import RunConfig
from irmanet.data.dataset import write_left_out
from irmanet.errors import IrmanetError, first_few
from irmanet.launch.launchers import runs_here
from irmanet.launch.preflight import Preflight
from irmanet.launch.sweep import Sweep, run_all
from irmanet.runs.folder import RunFolder, RunState, holding, runs_in
from irmanet.runs.provenance import summarise
from irmanet.runs.run_data import RunData
from irmanet.tracking.store import configured_server

_LONGEST_NAME = 120


def launch(request: Launch) -> bool:
    """Run what a command line asks for, and say whether all of it finished."""
    preflight = Preflight(runs_here(request.launcher))
    known = _present_runs(request.folder, request) if request.folder else {}
    checked = [preflight.check(job.config, known.get(job.config.fingerprint())) for job in request.jobs]
    home = request.folder or _new_folder(request.jobs[0].config.output_root / "runs")
    home.mkdir(parents=True, exist_ok=True)
    with holding(home):
        present = _present_runs(home, request)  # Another launch may have come and gone meanwhile.
        for job in request.jobs:
            if (run := present.get(job.config.fingerprint())) and not run.finished:
                now = {key: job.config.flat()[key] for key in CIRCUMSTANCES}
                run.reconfigure(RunConfig.parse(run.config()).changed(now).as_dict(), held=run.path == home)
        folders = [
            present.get(job.config.fingerprint()) or _create(home, job, data, request.multirun)
            for job, data in zip(request.jobs, checked, strict=True)
        ]
        sweep = Sweep(home, request.launcher) if request.multirun else None
        if sweep:
            sweep.save()
        return run_all(home, folders, sweep, preflight)


def folder_name(name: str) -> str:
    """A job's name as every file system takes it."""
    return re.sub(r"[^\w=,.+-]+", "_", name).encode()[:_LONGEST_NAME].decode(errors="ignore")


def _new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in count(1):
        folder = parent / (stamp if attempt == 1 else f"{stamp}_{attempt}")
        try:
            folder.mkdir()  # Atomic, so of two launches in one second only one gets it.
        except FileExistsError:
            continue
        break
    return folder


def _present_runs(home: Path, request: Launch) -> dict[str, RunFolder]:
    """The folder's runs by job. A launch that shares none of them is another experiment, and is refused."""
    runs = runs_in(home)
    if runs and RunFolder(home).exists == request.multirun:
        raise IrmanetError(
            f"{home} holds a {'single run' if request.multirun else 'sweep'}. Name another folder."
        )
    present = {run.state.job: run for run in runs}
    if present and not any(job.config.fingerprint() in present for job in request.jobs):
        raise IrmanetError(
            f"{home} holds another config ({_differences(runs, request.jobs)}). Name another folder, "
            f"or continue this one with `irmanet resume`."
        )
    return present


def _differences(runs: Sequence[RunFolder], jobs: Sequence[Job]) -> str:
    wanted = jobs[0].config.effective()
    stored = [RunConfig.parse(run.config()).effective() for run in runs]
    differences = [
        [f"{key} is {old.get(key)}, not {value}" for key, value in wanted.items() if old.get(key) != value]
        for old in stored
    ]
    return first_few(min(differences, key=len), "; ", limit=3) or "it was changed when it was resumed"


def _create(home: Path, job: Job, data: RunData, multirun: bool) -> RunFolder:
    config, folder = job.config, RunFolder(home)
    if multirun:
        folder = RunFolder(home / folder_name(job.name))
        if folder.exists:
            folder = RunFolder(home / f"{folder.path.name}-{config.fingerprint()[:8]}")
    state = RunState(
        name=job.name,
        job=config.fingerprint(),
        choices=job.choices,
        swept=job.swept,
        sweep=home.name if multirun else None,
        to_output_root=folder.way_to(config.output_root),
        data=summarise(config, data.dataset, data.splits[0]),
        server=configured_server(),
    )
    folder.claim()
    data.save(folder)
    write_left_out(folder.path, data.dataset.left_out)
    folder.create(state, config.as_dict())
    return folder
