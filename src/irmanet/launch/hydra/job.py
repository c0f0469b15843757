"""Reproduces what Hydra does around a launch and each job: callbacks, logging and the working folder."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from hydra.core.utils import JobReturn, JobStatus, configure_log
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from irmanet.core.files import read_json, write_json, write_text
from irmanet.core.fingerprints import fingerprint
from irmanet.core.plugins import instantiate
from irmanet.core.terminal import log
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composer import ABSENT, resolved, value_at
from irmanet.launch.hydra.settings import HydraJob, placed
from irmanet.launch.hydra.state import as_current, plain_errors
from irmanet.runs.folder import RunFolder


def read_record(folder: RunFolder) -> HydraJob:
    return HydraJob(**read_json(folder.hydra, 1)) if folder.hydra.exists() else HydraJob()


def write_record(folder: RunFolder, record: HydraJob) -> None:
    write_json(folder.hydra, record.model_dump())


@dataclass(frozen=True)
class JobConfig:
    """A job's whole config: its values, and Hydra's part from its record."""

    record: HydraJob
    values: Mapping[str, Any]
    folder: Path

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        return cls(read_record(run), run.config(), run.path)

    @cached_property
    def whole(self) -> DictConfig:
        """The config as Hydra would give it to the job and its callbacks."""
        with plain_errors():
            return self.record.config(self.values, self.folder)

    def setting(self, key: str) -> Any:
        """Return the value of ``hydra.KEY``. Building ``whole`` is slow, so a plain value is just read."""
        stored = value_at(self.record.hydra, key.split("."))
        if stored is not ABSENT and "${" not in str(stored):
            return placed(stored, self.folder)
        with plain_errors(), as_current(self.whole):
            return resolved(self.whole, f"hydra.{key}")

    @property
    def env_set(self) -> dict[str, str]:
        return self.setting("job.env_set")


class Callbacks:
    """Runs Hydra callbacks. Each is built once per process, so it can keep state between events."""

    def __init__(self) -> None:
        self._built: dict[str, Callback] = {}

    def notify(self, event: str, job: JobConfig, arguments: Callable[[], Mapping[str, object]]) -> None:
        """Call each callback's method for the event. ``arguments`` is called only if there is a callback."""
        specs = [(name, spec) for name, spec in job.setting("callbacks").items() if spec is not None]
        given = arguments() if specs else {}
        for name, spec in reversed(specs) if event.endswith("_end") else specs:
            if (key := fingerprint(name, spec)) not in self._built:
                self._built[key] = instantiate.build(spec, Callback, f"hydra.callbacks.{name}")
            try:
                getattr(self._built[key], event)(config=job.whole, **given)
            except Exception as error:  # As in Hydra, a callback cannot fail a job.
                log(f"hydra.callbacks.{name}.{event} raised {type(error).__name__}: {error}")


@contextmanager
def around_launch(first: RunFolder, multirun: bool, callbacks: Callbacks) -> Iterator[None]:
    """Call the callbacks at a launch's start and end, with the config of the first job left to run."""
    job, kind = JobConfig.of(first), "multirun" if multirun else "run"
    if not job.setting("callbacks") and job.setting("hydra_logging.root") is None:
        yield
        return
    with as_current(job.whole), _logging(job.whole, "hydra_logging"):
        callbacks.notify(f"on_{kind}_start", job, lambda: {"config_name": "config"})
        yield
        result = {} if multirun else {"job_return": _job_return(first, job.whole, None)}
        callbacks.notify(f"on_{kind}_end", job, lambda: {"config_name": "config", **result})


def run_as_hydra_would(folder: RunFolder, task: Callable[[], None], callbacks: Callbacks) -> None:
    """Run a job's task, in a process that has the job's ``env_set`` already."""
    job = JobConfig.of(folder)
    config, inside = job.whole, chdir(folder.path) if job.setting("job.chdir") else nullcontext()
    with as_current(config), inside, _logging(config, "job_logging"):
        if subdir := config.hydra.output_subdir:
            task_config, hydra = _parts(config)
            parts = {"config": task_config, "hydra": hydra, "overrides": hydra.hydra.overrides.task}
            for name, part in parts.items():
                write_text(folder.path / subdir / f"{name}.yaml", OmegaConf.to_yaml(part))

        def end(error: Exception | None) -> None:
            callbacks.notify("on_job_end", job, lambda: {"job_return": _job_return(folder, config, error)})

        callbacks.notify("on_job_start", job, lambda: {"task_function": task})
        try:
            task()
        except Exception as error:
            end(error)
            raise
        end(None)


def _parts(config: DictConfig) -> tuple[DictConfig, DictConfig]:
    task_keys = [str(key) for key in config if key != "hydra"]
    return OmegaConf.masked_copy(config, task_keys), OmegaConf.masked_copy(config, ["hydra"])


def _job_return(folder: RunFolder, config: DictConfig, error: Exception | None) -> JobReturn:
    hydra = config.hydra
    result = JobReturn(
        list(hydra.overrides.task),
        *_parts(config),
        working_dir=hydra.runtime.output_dir if hydra.job.chdir else hydra.runtime.cwd,
        task_name=hydra.job.name,
        status=JobStatus.COMPLETED if folder.finished else JobStatus.FAILED,
    )
    result.return_value = folder.metrics() if folder.finished else error or IrmanetError(folder.state.error)
    return result


@contextmanager
def _logging(config: DictConfig, kind: str) -> Iterator[None]:
    """Configure logging as Hydra does, and restore every logger afterwards."""
    wanted, verbose = config.hydra[kind], config.hydra.verbose
    if wanted.get("root") is None and not (verbose and kind == "job_logging"):
        yield
        return
    before = {
        logger: (logger.level, logger.handlers[:], logger.propagate, logger.disabled) for logger in _loggers()
    }
    configured: dict[logging.Logger, list[logging.Handler]] = {}
    try:
        try:
            # None gives Hydra's plain log on the terminal, without which hydra.verbose would show nothing.
            configure_log(None if wanted.get("root") is None else wanted, verbose)  # type: ignore[arg-type]
        except ValueError as error:
            raise IrmanetError(f"hydra.{kind}: {error}: {error.__cause__}") from error
        finally:
            configured = {logger: logger.handlers[:] for logger in _loggers()}
        yield
    finally:
        for logger, handlers in configured.items():
            level, old, logger.propagate, logger.disabled = before.get(
                logger, (logging.NOTSET, [], True, False)
            )
            for handler in set(handlers) - set(old):
                handler.close()
            logger.handlers = old
            logger.setLevel(level)


def _loggers() -> list[logging.Logger]:
    named = logging.root.manager.loggerDict.values()
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]
