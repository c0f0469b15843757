"""Jobs through submitit. Hydra's plugin for it would stop waiting at the first one that fails."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, cast

import submitit
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from omegaconf import OmegaConf

from irmanet.launch.worker import Task
from irmanet.runs.folder import RunFolder
from irmanet.terminal import tell


@dataclass(frozen=True)
class _Requeued(submitit.helpers.Checkpointable):
    task: Task

    def __call__(self, number: int) -> None:
        self.task.run(number)


def submit_and_wait(task: Task, settings: Sequence[Mapping[str, Any]]) -> None:
    """Submit one array for the jobs whose settings are equal, and name every job that is cut short."""
    arrays: dict[str, list[int]] = {}
    for number, own in enumerate(settings):
        arrays.setdefault(repr(own), []).append(number)
    jobs: dict[int, submitit.Job[None]] = {}
    try:
        for numbers in arrays.values():
            submitted = _executor(settings[numbers[0]]).map_array(_Requeued(task), numbers)
            jobs |= zip(numbers, submitted, strict=True)
    except Exception as error:  # The arrays that were accepted run all the same.
        tell(f"The launcher failed: {error}")
    for number, job in jobs.items():
        if failure := job.exception():
            name = RunFolder(task.folders[number]).state.name
            tell(f"{name}: {_cause(failure)} See {job.paths.stderr}")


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


def _cause(failure: Exception) -> str:
    """submitit's message holds a whole traceback or log."""
    raised = re.findall(r"^[\w.]*Error: (.+)", str(failure), re.MULTILINE)
    return raised[-1] if raised else "The job ended without a result."
