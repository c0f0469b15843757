"""Repeats what Hydra does around a launch and each job: callbacks, logging and the working folder.

This module depends on the layout of Hydra's ``hydra`` node, which it fills in and stores with each run.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

from hydra.conf import HydraConf, JobConf, RunDir, SweepDir
from hydra.core.utils import JobReturn, JobStatus, configure_log
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
from pydantic import Field

from irmanet.core.files import read_json, write_json, write_text
from irmanet.core.fingerprints import fingerprint
from irmanet.core.plugins import instantiate
from irmanet.core.plugins.instantiate import literal
from irmanet.core.settings import Settings
from irmanet.core.terminal import log
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composer import ABSENT, resolved, value_at
from irmanet.launch.hydra.internals import Override, as_current, plain_errors
from irmanet.runs.folder import Run
from irmanet.runs.layout import File

# Placeholders for the folders of a job and its sweep, which depend on the config and so are known later.
OUTPUT_DIR, SWEEP_DIR = "/irmanet-output-dir", "/irmanet-sweep-dir"
_SCHEMAS = {"hydra": HydraConf, "hydra.job": JobConf, "hydra.run": RunDir, "hydra.sweep": SweepDir}
_WITHOUT_A_RECORD = {
    "job": {"name": "irmanet"},
    "job_logging": {"root": None},
    "hydra_logging": {"root": None},
    "output_subdir": None,
}


class HydraJob(Settings):
    """``hydra.json``: a job's Hydra settings, stored so that they also apply when it is resumed.

    Attributes:
        hydra: Hydra's part of the config. It is unresolved, so it holds no value of ``${oc.env:...}``.
        context: The user's top-level keys, which the ``hydra`` node may refer to.
        in_folder: The job's values that name its folder, by key.
        import_folders: Where a ``_target_``'s module is looked for, after the installed ones.
    """

    format: int = 1
    hydra: dict[str, Any] = Field(default_factory=dict)
    context: dict[str, Any] = Field(default_factory=dict)
    in_folder: dict[str, Any] = Field(default_factory=dict)
    import_folders: tuple[str, ...] = ()


def placed(value: Any, folder: Path) -> Any:
    """Replace the placeholders in a value with the folders of the job and its sweep."""
    return map_strings(
        value, lambda text: text.replace(OUTPUT_DIR, str(folder)).replace(SWEEP_DIR, str(folder.parent))
    )


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Apply ``change`` to each string in nested mappings and lists."""
    if isinstance(value, Mapping):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def to_keep(hydra: DictConfig) -> dict[str, Any]:
    """Return the ``hydra`` node as a record stores it."""
    kept = cast(dict[str, Any], OmegaConf.to_container(hydra, enum_to_str=True))
    for name in hydra.job.env_copy:  # It may be a password, and every job inherits it anyway.
        kept["job"]["env_set"].pop(name, None)
    return {key: value for key, value in kept.items() if key not in ("help", "hydra_help", "env")}


def describe_job(hydra: DictConfig, overrides: Sequence[Override], number: int | None) -> None:
    """Fill in what Hydra would, had it seen every override and launched the job itself."""
    task = [override for override in overrides if not override.is_hydra_override()]
    style = hydra.job.config.override_dirname
    lines = sorted(str(o.input_line) for o in task if o.key_or_group not in style.exclude_keys)
    hydra.overrides.task = [literal(override.input_line) for override in task]
    hydra.job.override_dirname = literal(style.item_sep.join(lines).replace("=", style.kv_sep))
    hydra.runtime.output_dir = OUTPUT_DIR
    if number is not None:
        hydra.job.num, hydra.job.id = number, str(number)


def require_hydras_keys(config: DictConfig) -> None:
    """Refuse a key that was added to the ``hydra`` node, where Hydra would ignore it."""
    for group, schema in _SCHEMAS.items():
        known = {"env", *(field.name for field in fields(schema))}  # Hydra adds an empty group hydra/env.
        if unknown := set(OmegaConf.select(config, group)) - known:
            raise IrmanetError(f"{group}.{min(unknown)} is not one of Hydra's settings.")


def read_record(folder: Run) -> HydraJob:
    file = folder.path / File.HYDRA
    return HydraJob(**read_json(file, 1)) if file.exists() else HydraJob()


def write_record(folder: Run, record: HydraJob) -> None:
    write_json(folder.path / File.HYDRA, record.model_dump())


@dataclass(frozen=True)
class JobConfig:
    """A job's whole config: its values, and Hydra's part from its record."""

    record: HydraJob
    values: Mapping[str, Any]
    folder: Path

    @classmethod
    def of(cls, run: Run) -> Self:
        return cls(read_record(run), run.stored_config, run.path)

    @cached_property
    def whole(self) -> DictConfig:
        """The config as Hydra would give it to the job and its callbacks."""
        stored = placed(self.record.hydra, self.folder)
        stored = stored or {**_WITHOUT_A_RECORD, "runtime": {"cwd": literal(str(Path.cwd()))}}
        with plain_errors():
            config = OmegaConf.create({**self.record.context, **literal(self.values), "hydra": HydraConf})
            config.hydra.merge_with(stored, {"runtime": {"output_dir": literal(str(self.folder))}})
        return config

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
def around_launch(first: Run, multirun: bool, callbacks: Callbacks) -> Iterator[None]:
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


@contextmanager
def around_job(folder: Run, task: Callable[..., object], callbacks: Callbacks) -> Iterator[None]:
    """Give a job its folder, logging and callbacks, in a process that has the job's ``env_set`` already.

    Args:
        task: The function that the caller runs. Callbacks get it as their ``task_function``.
    """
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
            yield
        except Exception as error:
            end(error)
            raise
        end(None)


def _parts(config: DictConfig) -> tuple[DictConfig, DictConfig]:
    task_keys = [str(key) for key in config if key != "hydra"]
    return OmegaConf.masked_copy(config, task_keys), OmegaConf.masked_copy(config, ["hydra"])


def _job_return(folder: Run, config: DictConfig, error: Exception | None) -> JobReturn:
    hydra = config.hydra
    result = JobReturn(
        list(hydra.overrides.task),
        *_parts(config),
        working_dir=hydra.runtime.output_dir if hydra.job.chdir else hydra.runtime.cwd,
        task_name=hydra.job.name,
        status=JobStatus.COMPLETED if folder.is_over else JobStatus.FAILED,
    )
    result.return_value = folder.metrics() if folder.is_over else error or IrmanetError(folder.state.error)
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
