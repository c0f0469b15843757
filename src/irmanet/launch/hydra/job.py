"""Reproduces what Hydra does around a launch and each job: callbacks, logging and the working folder."""

import logging
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, nullcontext
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, configure_log
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from irmanet.core.files import read_json, write_json, write_text
from irmanet.core.fingerprints import fingerprint
from irmanet.core.plugins import instantiate
from irmanet.core.terminal import log
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composer import resolved
from irmanet.launch.hydra.settings import HydraJob
from irmanet.launch.hydra.state import as_current, plain_errors
from irmanet.runs.folder import RunFolder


def read_record(folder: RunFolder) -> HydraJob:
    return HydraJob(**read_json(folder.hydra, 1)) if folder.hydra.exists() else HydraJob()


def write_record(folder: RunFolder, record: HydraJob) -> None:
    write_json(folder.hydra, record.model_dump())


def config_of(folder: RunFolder) -> DictConfig:
    """A run's config with Hydra's part, as callbacks get it."""
    with plain_errors():
        return read_record(folder).config(folder.config(), folder.path)


def setting(config: DictConfig, key: str) -> Any:
    with plain_errors(), as_current(config):
        return resolved(config, key)


def env_set(config: DictConfig) -> dict[str, str]:
    return setting(config, "hydra.job.env_set")


class Callbacks:
    """Runs Hydra callbacks. Each is built once per process, so it can keep state between events."""

    def __init__(self) -> None:
        self._built: dict[str, Callback] = {}

    def notify(self, event: str, config: DictConfig, **arguments: object) -> None:
        specs = [
            (name, spec) for name, spec in setting(config, "hydra.callbacks").items() if spec is not None
        ]
        for name, spec in reversed(specs) if event.endswith("_end") else specs:
            if (key := fingerprint(name, spec)) not in self._built:
                self._built[key] = instantiate.build(spec, Callback, f"hydra.callbacks.{name}")
            try:
                getattr(self._built[key], event)(config=config, **arguments)
            except Exception as error:  # As in Hydra, a callback cannot fail a job.
                log(f"hydra.callbacks.{name}.{event} raised {type(error).__name__}: {error}")


@contextmanager
def around_launch(first: RunFolder, multirun: bool, callbacks: Callbacks) -> Iterator[None]:
    """Call the callbacks at a launch's start and end, with the config of the first job left to run."""
    config, kind = config_of(first), "multirun" if multirun else "run"
    with as_current(config), _logging(config, "hydra_logging"):
        callbacks.notify(f"on_{kind}_start", config, config_name="config")
        yield
        result = {} if multirun else {"job_return": _job_return(first, config, None)}
        callbacks.notify(f"on_{kind}_end", config, config_name="config", **result)


def run_as_hydra_would(folder: RunFolder, task: Callable[[], None], callbacks: Callbacks) -> None:
    """Run a job's task, in a process that has the job's ``env_set`` already."""
    config = config_of(folder)
    inside = chdir(folder.path) if setting(config, "hydra.job.chdir") else nullcontext()
    with as_current(config), inside, _logging(config, "job_logging"):
        if subdir := config.hydra.output_subdir:
            task_config, hydra = _parts(config)
            for name, part in {
                "config": task_config,
                "hydra": hydra,
                "overrides": hydra.hydra.overrides.task,
            }.items():
                write_text(folder.path / subdir / f"{name}.yaml", OmegaConf.to_yaml(part))
        callbacks.notify("on_job_start", config, task_function=task)
        try:
            task()
        except Exception as error:
            callbacks.notify("on_job_end", config, job_return=_job_return(folder, config, error))
            raise
        callbacks.notify("on_job_end", config, job_return=_job_return(folder, config, None))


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
