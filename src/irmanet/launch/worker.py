"""What a launcher's worker does: start a job's process, and pass requests to stop on to it.

Kept free of torch, since it lives as long as the job does.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig

from irmanet.runs.folder import RunFolder
from irmanet.terminal import tell
from irmanet.training.signals import TIME_IS_UP, stop_request


@dataclass(frozen=True)
class Task:
    """Hydra's task function.

    Attributes:
        shares: Environments that give a job its GPUs or cores. Each serves one job at a time.
        launcher: The process whose end stops the jobs. Jobs on a cluster have none.
    """

    home: Path
    folders: Sequence[Path]
    shares: Sequence[Mapping[str, str]]
    launcher: int | None

    def __call__(self, _config: object) -> None:
        self.run(HydraConfig.get().job.num)

    def run(self, number: int) -> None:
        if stop_request.received or self._orphaned:
            return
        folder = self.folders[number]
        requeue = signal.getsignal(TIME_IS_UP) if TIME_IS_UP else None
        stop_request.defer_for_good()
        with self._share() as share, (folder / "job.log").open("ab") as log:
            command = [sys.executable, "-P", "-m", "irmanet.launch.job", str(folder)]
            job = subprocess.Popen(command, env={**os.environ, **share}, stdout=log, stderr=log)
            with stop_request.deferred(job.terminate):
                while job.poll() is None and not self._orphaned:
                    time.sleep(0.1)
                job.terminate()  # Does nothing to a job that has ended.
                job.wait()
        state = RunFolder(folder).state
        tell(f"{state.name}: {'killed' if state.status == 'RUNNING' else state.status.lower()}")
        # submitit's handler requeues the job. It comes last, so that the checkpoint is written by then.
        if TIME_IS_UP in stop_request.received and callable(requeue) and state.status != "FINISHED":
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
