"""Jobs through submitit. Hydra's plugin for it would stop waiting at the first one that fails."""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, cast

import submitit
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from omegaconf import OmegaConf

from irmanet.errors import explain
from irmanet.launch.worker import Task
from irmanet.terminal import tell


@dataclass(frozen=True)
class _Requeued(submitit.helpers.Checkpointable):
    task: Task

    def __call__(self, number: int) -> str | None:
        """Returns what went wrong around the job, of which submitit would keep only a traceback's text."""
        try:
            self.task.run(number)
        except Exception as error:
            traceback.print_exc()
            return explain(error) or str(error)
        return None


def submit_and_wait(task: Task, settings: Sequence[Mapping[str, Any]]) -> None:
    """Submit one array for the jobs whose settings are equal, and name every job that is cut short."""
    arrays: dict[str, list[int]] = {}
    for number, own in enumerate(settings):
        arrays.setdefault(repr(own), []).append(number)
    jobs: dict[int, submitit.Job[str | None]] = {}
    try:
        for numbers in arrays.values():
            submitted = _executor(settings[numbers[0]]).map_array(_Requeued(task), numbers)
            jobs |= zip(numbers, submitted, strict=True)
    except Exception as error:  # The arrays that were accepted run all the same.
        tell(f"The launcher failed: {error}")
    for number, job in jobs.items():
        if cause := "The job ended without a result." if job.exception() else job.result():
            tell(f"{task.name(task.folders[number])}: {cause} See {job.paths.stderr}")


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
