"""Hands jobs to a Hydra launcher: joblib on this machine, or submitit on Slurm.

submitit is called directly, since Hydra's plugin for it stops waiting at the first job that fails.

Each job gets a separate process, so one that the system kills takes no other job with it.
"""

import os
import re
import signal
import subprocess
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import submitit
from joblib.externals.loky import get_reusable_executor

from irmanet.core.environment import READERS, usable_cores
from irmanet.core.nodes import nodes
from irmanet.core.signals import stop_request
from irmanet.core.terminal import log
from irmanet.data.readers.parallel import most_workers
from irmanet.errors import IrmanetError, explain
from irmanet.launch.hydra.internals import launch_with_plugin
from irmanet.launch.hydra.launcher import submitit_parameters, uses_submitit
from irmanet.launch.worker import Task

if TYPE_CHECKING:  # These load torch, which a worker does not need.
    from irmanet.core.hardware import Hardware
    from irmanet.runs.config import RunConfig

_ON_A_CLUSTER = 4
_SECONDS_BETWEEN_SQUEUES = 15
_Job = submitit.Job[str | None]


@dataclass(frozen=True)
class _Requeued(submitit.helpers.Checkpointable):
    task: Task

    def __call__(self, number: int) -> str | None:
        """Run a job, and return any error around it. submitit would keep only a traceback's text."""
        place = submitit.JobEnvironment()
        try:
            self.task.run(number, _as_torchrun_would(place))
        except Exception as error:
            traceback.print_exc()
            return explain(error) or str(error)
        was_stopped = signal.SIGTERM in stop_request.received and place.cluster == "slurm"
        if was_stopped and not place.global_rank and not self.task.has_finished(self.task.folders[number]):
            _sit_out_grace_time(place.job_id)
            # Slurm may requeue a job that it has preempted, and a result would tell that the job is over.
            stop_request.raise_if_stopped()
        return None


def _sit_out_grace_time(job_id: str) -> None:
    """Wait out a preempted job's ``GraceTime``, since Slurm requeues no job that exits earlier."""
    signals = len(stop_request.received)
    if re.match(r"RUNNING\s+\d", _squeue(f"--jobs={job_id}", "--Format=State,PreemptTime") or ""):
        log("The job is preempted. It has saved its work, and waits for Slurm to end it.")
        while len(stop_request.received) == signals:
            time.sleep(1)


def _squeue(*options: str) -> str | None:
    """Return what ``squeue`` lists, or None if it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["squeue", "--all", "--array", "--noheader", *options]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    return None


def _as_torchrun_would(place: submitit.JobEnvironment) -> dict[str, str]:
    """Return the variables by which the nodes of a Slurm job find each other."""
    if place.num_nodes == 1:
        return {}
    job = os.environ["SLURM_JOB_ID"]  # Unlike submitit's id, it is a number also in an array.
    return {
        "GROUP_RANK": str(place.node),
        "GROUP_WORLD_SIZE": str(place.num_nodes),
        "LOCAL_RANK": "0",
        "TORCHELASTIC_RUN_ID": job,
        "MASTER_ADDR": os.environ.get("MASTER_ADDR") or place.hostnames[0],
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(15000 + int(job) % 10000),
    }


class _SlurmQueue:
    """Tells which jobs have left Slurm's queue. submitit asks ``sacct``, which not every cluster has."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._queued: set[str] = set()
        self._next_look = 0.0

    def has_left(self, job: _Job) -> bool:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_SQUEUES
            if (listed := _squeue("--format=%i", f"--user={os.getuid()}")) is not None:
                self._queued = set(listed.split())
                self._seen |= self._queued
        # A job that was never listed may have gone to another cluster.
        return job.job_id in self._seen and job.job_id not in self._queued


def _submit_and_wait(
    task: Task, settings: Sequence[Mapping[str, Any]], on_end: Callable[[Path], None]
) -> None:
    """Submit jobs with equal settings as one job array, wait, and log every job that is cut short.

    If the task has shares, a job is submitted only once a share is free, since its time runs from then.
    """
    arrays: dict[object, list[int]] = {}
    for number, job_settings in enumerate(settings):
        arrays.setdefault(number if task.shares else repr(job_settings), []).append(number)
    waiting, queue = list(arrays.values()), None if runs_here(settings[0]) else _SlurmQueue()
    jobs: dict[int, _Job] = {}
    while waiting or jobs:
        while waiting and len(jobs) < (len(task.shares) or len(settings)):
            numbers = waiting.pop(0)
            try:
                submitted = _executor(settings[numbers[0]]).map_array(_Requeued(task), numbers)
                # Of a job on several nodes, only the first task tells how it went.
                jobs |= zip(
                    numbers, (job.task(0) if job.num_tasks > 1 else job for job in submitted), strict=True
                )
            except Exception as error:  # The arrays that were accepted run all the same.
                log(f"The launcher failed: {error}")
                waiting.clear()
        for number, job in list(jobs.items()):
            if (queue and queue.has_left(job)) or job.done():
                del jobs[number]
                _log_if_cut_short(task, task.folders[number], job)
                on_end(task.folders[number])
        time.sleep(1 if jobs else 0)


def _log_if_cut_short(task: Task, folder: Path, job: _Job) -> None:
    cause = job.result() if job.done() and not job.exception() else "The job ended without a result."
    if cause and not task.has_finished(folder):
        log(f"{task.name(folder)}: {cause} See {job.paths.stderr}")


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


def may_use_other_machines(launcher: Mapping[str, Any]) -> bool:
    return not launcher["_target_"].endswith((".BasicLauncher", ".JoblibLauncher", ".LocalLauncher"))


def require_nodes(config: "RunConfig", launcher: Mapping[str, Any] | None) -> None:
    """Refuse a job whose numbers of nodes and devices are not what torchrun or the launcher will start."""
    trainer, trains = config.trainer, bool(config.method.main_stages)
    wanted = trainer.num_nodes
    if launcher and not is_sequential(launcher) and nodes.count > 1:
        raise IrmanetError("Under torchrun, each job runs on all nodes in turn. Leave out hydra/launcher.")
    if launcher and uses_submitit(launcher) and str(launcher["tasks_per_node"]) != "1":
        raise IrmanetError(
            "hydra.launcher.tasks_per_node must be 1: that task starts a process for each of trainer.devices."
        )
    if launcher and not runs_here(launcher):
        if trains and isinstance(asked := launcher["nodes"], int) and asked not in (1, wanted):
            raise IrmanetError(
                f"hydra.launcher.nodes={asked} differs from trainer.num_nodes={wanted}. Set "
                f"trainer.num_nodes={asked}, which alone is enough."
            )
    elif trains and nodes.count == 1 < wanted:
        raise IrmanetError(
            f"trainer.num_nodes={wanted}, but only this node runs the command. Start it on each node with "
            f"`torchrun --nnodes={wanted} ... -m irmanet`, add -m hydra/launcher=submitit_slurm, or set "
            "trainer.num_nodes=1."
        )
    elif trains and nodes.count != wanted:
        raise IrmanetError(
            f"torchrun has started {nodes.count} nodes, but trainer.num_nodes is {wanted}. Set "
            f"trainer.num_nodes={nodes.count}."
        )
    elif trains and nodes.per_node not in (1, trainer.processes):
        raise IrmanetError(
            f"torchrun has started {nodes.per_node} processes on this node, but trainer.devices is "
            f"{trainer.processes}. Set trainer.devices={nodes.per_node}, or leave out --nproc-per-node."
        )


def with_nodes(settings: Mapping[str, Any], config: "RunConfig") -> Mapping[str, Any]:
    """Return a job's launcher settings, with the nodes to ask Slurm for."""
    require_nodes(config, settings)
    if runs_here(settings) or not config.method.main_stages:
        return settings
    return {**settings, "nodes": config.trainer.num_nodes}


def hand_over(
    task: Task,
    settings: Sequence[Mapping[str, Any]],
    on_gpu: bool,
    devices: int,
    on_end: Callable[[Path], None] = lambda folder: None,
) -> None:
    """Run a task's jobs, each with its launcher settings, and wait until all have finished or failed.

    Args:
        on_gpu: With ``devices``, what each job needs of this machine.
        on_end: With submitit, called with a job's folder as soon as that job is over.
    """
    launcher = settings[0]
    if is_joblib := launcher["_target_"].endswith(".JoblibLauncher"):
        shares = _shares(launcher["n_jobs"], len(task.folders), on_gpu, devices)
        launcher = {**launcher, "n_jobs": len(shares), "batch_size": 1}
        task = replace(task, shares=shares, launcher=os.getpid())
    elif uses_submitit(launcher) and runs_here(launcher) and on_gpu and _visible_gpus():
        # submitit would hide every GPU, or with gpus_per_node give all jobs the same ones.
        task = replace(task, shares=_shares(-1, len(task.folders), on_gpu, devices))
    try:
        # Jobs on this machine stop with this process. Jobs on a cluster outlive it.
        with stop_request.deferred(_stop_children) if is_joblib else nullcontext():
            if uses_submitit(launcher):
                _submit_and_wait(task, settings, on_end)
            else:
                launch_with_plugin(launcher, task.home, task.run, len(task.folders))
    except Exception as error:
        log(f"The launcher failed: {error}")
    finally:
        if is_joblib:  # It would keep its idle workers for minutes.
            get_reusable_executor(reuse=True).shutdown()


def jobs_at_once(launcher: Mapping[str, Any], jobs: int, hardware: "Hardware") -> int:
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
    import torch

    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",") if named else [str(number) for number in range(torch.cuda.device_count())]


def _stop_children() -> None:
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            child.terminate()
