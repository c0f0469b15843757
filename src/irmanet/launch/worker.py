"""A launcher's worker: it starts a job's process, and forwards stop requests to it.

Kept free of torch, since it lives as long as the job does.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from irmanet.core.plugins.instantiate import import_folders
from irmanet.core.signals import TIME_IS_UP, stop_request
from irmanet.core.terminal import log
from irmanet.launch.hydra.job import JobConfig
from irmanet.runs.folder import Run
from irmanet.runs.layout import File

SHARD_FILES, SHARD_FINISHED = "files.json", "finished"
# Set for a job that must leave MLflow alone, since jobs on other machines have the same SQLite store.
LAUNCHER_MIRRORS = "IRMANET_LAUNCHER_MIRRORS"
Output = IO[bytes] | None  # None is the worker's own output.


def needs_subprocess(folder: Run) -> bool:
    """Whether a job needs a subprocess, for its ``env_set`` or because this is not the main thread.

    Libraries read many variables only as they load, and only the main thread can take signals.
    """
    return not _takes_signals() or not JobConfig.of(folder).env_set.items() <= os.environ.items()


def run_in_subprocess(folder: Run) -> None:
    """Run a job whose folder the caller has locked, with its output on this process's terminal."""
    with _start(folder.path, True, import_folders(), {}, None) as job, stop_request.deferred(job.terminate):
        job.wait()


def _start(
    folder: Path, held: bool, imports: Sequence[str], share: Mapping[str, str], output: Output
) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "irmanet.launch.job", str(folder), "held" if held else "free"]
    job_env = JobConfig.of(Run(folder)).env_set if (Run(folder).path / File.HYDRA).exists() else {}
    pipe, variables = subprocess.PIPE if held else None, {**os.environ, **share, **job_env}
    return subprocess.Popen([*command, *imports], env=variables, stdin=pipe, stdout=output, stderr=output)


def _takes_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


@dataclass(frozen=True)
class Task(ABC):
    """The jobs that a launcher is given. Its workers call ``run`` with each job's number.

    Attributes:
        folders: Each job's folder, which also holds its log.
        shares: Environments that give a job its GPUs or cores. Each serves one job at a time.
        launcher: The process whose end stops the jobs. Jobs on a cluster have none.
    """

    home: Path
    folders: Sequence[Path]
    shares: Sequence[Mapping[str, str]] = ()
    launcher: int | None = None

    @abstractmethod
    def start(self, folder: Path, share: Mapping[str, str], output: Output) -> subprocess.Popen[bytes]: ...

    @abstractmethod
    def name(self, folder: Path) -> str: ...

    @abstractmethod
    def outcome(self, folder: Path) -> str:
        """Describe in one word how a job's process ended."""

    def has_finished(self, folder: Path) -> bool:
        return self.outcome(folder) in ("finished", "pruned")

    def run(self, number: int, node: Mapping[str, str] | None = None) -> None:
        """Run a job. For a job on several nodes, ``node`` has the variables that torchrun would set here."""
        if stop_request.received or self._orphaned:
            return
        folder = self.folders[number]
        requeue = signal.getsignal(TIME_IS_UP) if TIME_IS_UP else None
        if _takes_signals():
            stop_request.defer_for_good()
        leads = not node or node["GROUP_RANK"] == "0"
        with self._share() as share, (folder / File.LOG).open("ab") if leads else nullcontext() as output:
            job = self.start(folder, {**share, **(node or {})}, output)
            with stop_request.deferred(job.terminate):
                while job.poll() is None and not self._orphaned:
                    time.sleep(0.1)
                job.terminate()  # Does nothing to a job that has ended.
                job.communicate()
        if not leads:
            return
        log(f"{self.name(folder)}: {self.outcome(folder)}")
        # submitit's handler requeues the job. It comes last, so that the checkpoint is written by then.
        if TIME_IS_UP in stop_request.received and callable(requeue) and not self.has_finished(folder):
            requeue(TIME_IS_UP, None)

    @property
    def _orphaned(self) -> bool:
        return self.launcher not in (None, os.getpid(), os.getppid())

    @contextmanager
    def _share(self) -> Iterator[Mapping[str, str]]:
        if not self.shares:
            yield {}
            return
        for number, share in cycle(enumerate(self.shares)):
            lock = FileLock(self.home / f".share-{number}.lock")
            try:
                lock.acquire(timeout=0.05)
            except Timeout:
                continue
            try:
                yield share
            finally:
                lock.release()
            return


@dataclass(frozen=True)
class RunTask(Task):
    """Trains runs.

    Attributes:
        imports: The folders with the user's modules.
        launcher_mirrors: Whether the jobs leave MLflow to the process that launches them.
    """

    imports: Sequence[str] = field(default_factory=import_folders)
    launcher_mirrors: bool = False

    def start(self, folder: Path, share: Mapping[str, str], output: Output) -> subprocess.Popen[bytes]:
        mirroring = {LAUNCHER_MIRRORS: "1"} if self.launcher_mirrors else {}
        return _start(folder, False, self.imports, {**share, **mirroring}, output)

    def name(self, folder: Path) -> str:
        return Run(folder).state.name

    def outcome(self, folder: Path) -> str:
        status = Run(folder).state.status
        return "killed" if status == "RUNNING" else status.lower()


@dataclass(frozen=True)
class ShardTask(Task):
    """Annotates shards. ``order`` is an ``Order`` as JSON."""

    order: str = field(kw_only=True)

    def start(self, folder: Path, share: Mapping[str, str], output: Output) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-m", "irmanet.launch.shards", str(folder), self.order]
        return subprocess.Popen(
            command, env={**os.environ, **share}, stdin=subprocess.PIPE, stdout=output, stderr=output
        )

    def name(self, folder: Path) -> str:
        return folder.name

    def outcome(self, folder: Path) -> str:
        # A listing, since a network drive may remember for a minute that a name was missing.
        if folder / SHARD_FINISHED in folder.iterdir():
            return "finished"
        return "stopped" if stop_request.received else "failed"
