"""Hands jobs to a Hydra launcher: joblib on this machine, or submitit on Slurm.

submitit is called directly, since Hydra's plugin for it stops waiting at the first job that fails.

Each job gets a separate process, so one that the system kills takes no other job with it.
"""

import os
import traceback
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import psutil
import submitit
import torch
from joblib.externals.loky import get_reusable_executor

from irmanet.core.environment import READERS, usable_cores
from irmanet.core.hardware import Hardware
from irmanet.core.signals import stop_request
from irmanet.core.terminal import log
from irmanet.data.readers.parallel import most_workers
from irmanet.errors import explain
from irmanet.launch.hydra.internals import launch_with_plugin
from irmanet.launch.hydra.launcher import submitit_parameters, uses_submitit
from irmanet.launch.worker import Task

_ON_A_CLUSTER = 4


@dataclass(frozen=True)
class _Requeued(submitit.helpers.Checkpointable):
    task: Task

    def __call__(self, number: int) -> str | None:
        """Run a job, and return any error around it. submitit would keep only a traceback's text."""
        try:
            self.task.run(number)
        except Exception as error:
            traceback.print_exc()
            return explain(error) or str(error)
        return None


def _submit_and_wait(task: Task, settings: Sequence[Mapping[str, Any]]) -> None:
    """Submit jobs with equal settings as one job array, wait, and log every job that is cut short."""
    arrays: dict[str, list[int]] = {}
    for number, job_settings in enumerate(settings):
        arrays.setdefault(repr(job_settings), []).append(number)
    jobs: dict[int, submitit.Job[str | None]] = {}
    try:
        for numbers in arrays.values():
            submitted = _executor(settings[numbers[0]]).map_array(_Requeued(task), numbers)
            jobs |= zip(numbers, submitted, strict=True)
    except Exception as error:  # The arrays that were accepted run all the same.
        log(f"The launcher failed: {error}")
    for number, job in jobs.items():
        if cause := "The job ended without a result." if job.exception() else job.result():
            log(f"{task.name(task.folders[number])}: {cause} See {job.paths.stderr}")


def _executor(settings: Mapping[str, Any]) -> submitit.AutoExecutor:
    cluster = "slurm" if settings["_target_"].endswith(".SlurmLauncher") else "local"
    given = submitit_parameters(settings, cluster)
    requeues = {key: given.pop(key) for key in [f"{cluster}_max_num_timeout"] if key in given}
    executor = submitit.AutoExecutor(given.pop("submitit_folder"), cluster, **requeues)
    executor.update_parameters(**given)
    return executor


def is_sequential(launcher: Mapping[str, Any]) -> bool:
    return launcher["_target_"].endswith(".BasicLauncher")


def runs_here(launcher: Mapping[str, Any]) -> bool:
    return not launcher["_target_"].endswith(".SlurmLauncher")


def hand_over(task: Task, settings: Sequence[Mapping[str, Any]], on_gpu: bool, devices: int) -> None:
    """Run a task's jobs, each with its launcher settings, and wait until all have finished or failed."""
    launcher = settings[0]
    if is_joblib := launcher["_target_"].endswith(".JoblibLauncher"):
        shares = _shares(launcher["n_jobs"], len(task.folders), on_gpu, devices)
        launcher = {**launcher, "n_jobs": len(shares), "batch_size": 1}
        task = replace(task, shares=shares, launcher=os.getpid())
    try:
        # Jobs on this machine stop with this process. Jobs on a cluster outlive it.
        with stop_request.deferred(_stop_children) if is_joblib else nullcontext():
            if uses_submitit(launcher):
                _submit_and_wait(task, settings)
            else:
                launch_with_plugin(launcher, task.home, task.run, len(task.folders))
    except Exception as error:
        log(f"The launcher failed: {error}")
    finally:
        if is_joblib:  # It would keep its idle workers for minutes.
            get_reusable_executor(reuse=True).shutdown()


def jobs_at_once(launcher: Mapping[str, Any], jobs: int, hardware: Hardware) -> int:
    """Return how many of these jobs the launcher runs in parallel. For a cluster, that is a guess."""
    if launcher["_target_"].endswith(".JoblibLauncher"):
        n_jobs = launcher["n_jobs"] if isinstance(launcher["n_jobs"], int) else -1
        return len(_shares(n_jobs, jobs, hardware.on_gpu, hardware.processes))
    return 1 if runs_here(launcher) else _ON_A_CLUSTER


def _shares(n_jobs: int, jobs: int, on_gpu: bool, devices: int) -> list[dict[str, str]]:
    return share_out(n_jobs, jobs, usable_cores(), _visible_gpus() if on_gpu else [], devices)


def share_out(n_jobs: int, jobs: int, cores: int, gpus: Sequence[str], devices: int) -> list[dict[str, str]]:
    """Divide GPUs and cores into an environment per parallel job. The default is a job per GPU or core."""
    most = max(1, (len(gpus) or cores) // devices)
    workers = max(1, min(jobs, n_jobs if n_jobs > 0 else most + 1 + n_jobs))
    threads, next_gpu = str(max(1, cores // workers)), cycle(gpus)
    readers = os.environ.get(READERS) or str(max(1, most_workers() // workers))
    share = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, READERS: readers}
    shares = [dict(share) for _ in range(workers)]
    for share in shares if gpus else ():
        share["CUDA_VISIBLE_DEVICES"] = ",".join(next(next_gpu) for _ in range(devices))
    return shares


def _visible_gpus() -> list[str]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",") if named else [str(number) for number in range(torch.cuda.device_count())]


def _stop_children() -> None:
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            child.terminate()
