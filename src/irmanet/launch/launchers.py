"""Hands jobs to a Hydra launcher: joblib on this machine, or submitit on Slurm.

submitit is called directly, since Hydra's plugin for it stops waiting at the first job that fails.

Each job gets a process of its own, so one that the system kills takes no other job with it.
"""

import os
import traceback
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, fields, replace
from itertools import cycle
from pathlib import Path
from typing import Any, cast

import psutil
import submitit
import torch
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from joblib.externals.loky import get_reusable_executor
from omegaconf import DictConfig, OmegaConf, open_dict

from irmanet.core.environment import READERS, usable_cores
from irmanet.core.plugins.instantiate import check
from irmanet.core.signals import stop_request
from irmanet.core.terminal import log
from irmanet.data.readers.parallel import most_workers
from irmanet.errors import IrmanetError, explain
from irmanet.launch.hydra.job import read_record
from irmanet.launch.hydra.overrides import quoted
from irmanet.launch.hydra.settings import for_each_job, uses_submitit
from irmanet.launch.hydra.state import hydra_loader, load
from irmanet.launch.job import close
from irmanet.launch.trust import check_launcher
from irmanet.launch.worker import RunTask, Task
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import FolderInUseError, RunFolder, locked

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


def submit_and_wait(task: Task, settings: Sequence[Mapping[str, Any]]) -> None:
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
    # submitit knows some settings by one name for all clusters, and insists on their types.
    general = {field.name: settings[field.name] for field in fields(BaseQueueConf)}
    given = asdict(cast(BaseQueueConf, OmegaConf.to_object(OmegaConf.merge(BaseQueueConf, general))))
    given |= {f"{cluster}_{key}": settings[key] for key in settings.keys() - {*general, "_target_"}}
    requeues = {key: given.pop(key) for key in [f"{cluster}_max_num_timeout"] if key in given}
    executor = submitit.AutoExecutor(given.pop("submitit_folder"), cluster, **requeues)
    executor.update_parameters(**given)
    return executor


def is_sequential(launcher: Mapping[str, Any]) -> bool:
    return launcher["_target_"].endswith(".BasicLauncher")


def runs_here(launcher: Mapping[str, Any]) -> bool:
    return not launcher["_target_"].endswith(".SlurmLauncher")


def run_with_launcher(home: Path, launcher: Mapping[str, Any], folders: Sequence[RunFolder]) -> None:
    """Run the folders and wait for them."""
    if not folders:
        return
    with hydra_loader() as loader:
        config = load(loader, [f"hydra.sweep.dir={quoted(str(home))}"])
        settings = for_each_job(
            launcher, config, [(run.config(), run.state.choices, read_record(run)) for run in folders]
        )
    check_launcher(settings[0])
    hardware = RunConfig.parse(folders[0].config()).trainer
    log(f"Launching {len(folders)} jobs. Each writes its progress to job.log in its folder.")
    for folder in folders:  # A job that runs already, or whose disk is full, says so itself.
        with suppress(IrmanetError), locked(folder.path):
            folder.open_log()
    try:
        task = RunTask(home, [folder.path for folder in folders])
        hand_over(task, config, settings, hardware.on_gpu, hardware.processes)
    finally:
        for folder in (folder for folder in folders if folder.state.status != "SCHEDULED"):
            with suppress(FolderInUseError), locked(folder.path):
                close_if_abandoned(folder)
                with suppress(IrmanetError):
                    folder.close_log()
    stop_request.raise_if_stopped()


def hand_over(
    task: Task, config: DictConfig, settings: Sequence[Mapping[str, Any]], on_gpu: bool, devices: int
) -> None:
    """Run a task's jobs, each with its launcher settings, and wait until all have finished or failed."""
    launcher = settings[0]
    if is_joblib := launcher["_target_"].endswith(".JoblibLauncher"):
        shares = _shares(launcher["n_jobs"], len(task.folders), on_gpu, devices)
        launcher = {**launcher, "n_jobs": len(shares), "batch_size": 1}
        task = replace(task, shares=shares, launcher=os.getpid())
    try:
        # Jobs on this machine stop with this process. Jobs on a cluster outlive it.
        with hydra_loader() as loader, stop_request.deferred(_stop_children) if is_joblib else nullcontext():
            if uses_submitit(launcher):
                submit_and_wait(task, settings)
            else:
                _launch_with_plugin(loader, config, launcher, task)
    except Exception as error:
        log(f"The launcher failed: {error}")
    finally:
        if is_joblib:  # It would keep its idle workers for minutes.
            get_reusable_executor(reuse=True).shutdown()


def _launch_with_plugin(
    loader: ConfigLoader, config: DictConfig, launcher: Mapping[str, Any], task: Task
) -> None:
    check(launcher, Launcher, "hydra.launcher")  # type: ignore[type-abstract]
    with open_dict(config):
        config.hydra.launcher = dict(launcher)
    HydraConfig.instance().set_config(config)
    context = HydraContext(config_loader=loader, callbacks=Callback())  # type: ignore[arg-type]
    plugin = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)
    for result in plugin.launch([[] for _ in task.folders], initial_job_idx=0):
        _ = result.return_value  # Raises what went wrong around a job, as opposed to in it.


def jobs_at_once(launcher: Mapping[str, Any], jobs: int, config: RunConfig) -> int:
    """Return how many of these jobs the launcher runs in parallel. For a cluster, that is a guess."""
    if launcher["_target_"].endswith(".JoblibLauncher"):
        n_jobs = launcher["n_jobs"] if isinstance(launcher["n_jobs"], int) else -1
        return len(_shares(n_jobs, jobs, config.trainer.on_gpu, config.trainer.processes))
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


def close_if_abandoned(folder: RunFolder) -> None:
    """Record the end of a run whose process was killed outright. The caller has locked the folder."""
    if folder.state.status != "RUNNING":
        return
    if stop_request.received:
        close(folder, "KILLED")
    else:
        hint = " See job.log." if (folder.path / "job.log").exists() else ""
        close(folder, "FAILED", f"Its process was killed, perhaps for lack of memory.{hint}")
