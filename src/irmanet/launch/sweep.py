"""Running a launch's folders to their end, and saying what to do next."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from irmanet.errors import would_repeat
from irmanet.files import read_json, write_json
from irmanet.launch.closing_table import print_closing_table
from irmanet.launch.hydra_job import Callbacks, around_launch
from irmanet.launch.job import run_job
from irmanet.launch.launchers import close_if_abandoned, is_sequential, run_with_launcher
from irmanet.launch.preflight import Preflight
from irmanet.launch.trust import remember_launcher
from irmanet.launch.worker import needs_own_process, run_in_own_process
from irmanet.runs.folder import FolderInUseError, RunFolder, holding
from irmanet.terminal import as_typed, tell
from irmanet.training.signals import stop_request

FORMAT = 1


@dataclass(frozen=True)
class Sweep:
    """A folder of runs, and the config of the launcher that runs them."""

    path: Path
    launcher: dict[str, Any]

    @classmethod
    def at(cls, path: Path) -> "Sweep | None":
        file = path / "sweep.json"
        return cls(path, read_json(file, FORMAT)["launcher"]) if file.is_file() else None

    def save(self) -> None:
        write_json(self.path / "sweep.json", {"format": FORMAT, "launcher": self.launcher})
        remember_launcher(self.launcher)


def run_all(home: Path, folders: Sequence[RunFolder], sweep: Sweep | None, preflight: Preflight) -> bool:
    """Run whatever is unfinished, while the caller holds ``home``. Says whether all has finished."""
    failures: dict[RunFolder, str] = {}  # On a full disk, a run cannot record its own.
    callbacks, left = Callbacks(), [folder for folder in folders if not folder.finished]
    try:
        with around_launch(left[0], sweep is not None, callbacks) if left else nullcontext():
            failures = run_batch(home, folders, sweep, preflight, callbacks)
    finally:
        _print_results(home, folders, failures)
    return all(folder.finished for folder in folders)


def run_batch(
    home: Path, folders: Sequence[RunFolder], sweep: Sweep | None, preflight: Preflight, callbacks: Callbacks
) -> dict[RunFolder, str]:
    """Run some folders with the sweep's launcher, and return why those failed that ran in this process."""
    failures = {}
    if sweep and not is_sequential(sweep.launcher):
        run_with_launcher(sweep.path, sweep.launcher, [folder for folder in folders if not folder.finished])
        folders = [folder for folder in folders if folder.finished]
    for number, folder in enumerate(folders, start=1):
        stop_request.honour()
        if folder.state.published == "FINISHED":
            continue
        if not folder.finished:
            tell(f"[{number}/{len(folders)}] {folder.state.name}" if folders[1:] else folder.state.name)
        try:
            with nullcontext() if folder.path == home else holding(folder.path):
                if not folder.finished and needs_own_process(folder):
                    run_in_own_process(folder)
                    close_if_abandoned(folder)
                    stop_request.honour()
                elif reason := run_job(folder, preflight, callbacks):
                    failures[folder] = reason
        except FolderInUseError as error:
            tell(str(error))
    return failures


def _print_results(home: Path, folders: Sequence[RunFolder], failures: Mapping[RunFolder, str]) -> None:
    states = [
        folder.state.model_copy(
            update={"status": "FAILED", "error": failures[folder]} if folder in failures else {}
        )
        for folder in folders
    ]
    print_closing_table(folders, states)
    for state in states:
        if state.status == "FAILED":
            print(f"{state.name} failed: {state.error}")
    print_next_step(home, folders, all(folder.finished for folder in folders))


def print_next_step(
    home: Path, folders: Sequence[RunFolder], complete: bool, is_search: bool = False
) -> None:
    """A search that is not complete has trials still to come, whatever became of those that it has."""
    place = as_typed(home)
    print(f"Results: {place}")
    left = [folder for folder in folders if not folder.finished]
    if not complete and left and all(would_repeat(folder.state.error) for folder in left) and not is_search:
        print(f"Train anew, with other settings, by: irmanet train --like {as_typed(left[0].path)} KEY=VALUE")
    elif not complete:
        print(f"Continue with: irmanet resume {place}")
    elif any(folder.state.published != folder.state.status for folder in folders):
        print(f"MLflow is not up to date. When it can be reached, run: irmanet resume {place}")
    else:
        print("Compare runs with: irmanet ui")
