"""Turns a command line into a checked config for every job, before any job starts.

The schemas load torch, so they are imported only once the command line has been found valid.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from hydra import main as hydra_main
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from irmanet.core.environment import paused_gc
from irmanet.core.plugins import instantiate
from irmanet.core.settings import flatten, sets_key
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composer import Composed, resolved, values_of
from irmanet.launch.hydra.grid import Grid, is_read, unused, user_keys
from irmanet.launch.hydra.internals import CONF, Override, as_current, hydra_loader, parse_overrides
from irmanet.launch.hydra.job import OUTPUT_DIR, SWEEP_DIR, HydraJob, describe_job, placed, to_keep
from irmanet.launch.hydra.launcher import for_each_job, to_store
from irmanet.launch.hydra.overrides import with_quoted_paths
from irmanet.launch.hydra.search_space import Space, shown
from irmanet.launch.like import Like

if TYPE_CHECKING:
    from irmanet.runs.config import RunConfig

_NAMING_GROUPS = ("model", "input", "features", "scheme")


@dataclass(frozen=True)
class Job:
    """A job's config, with its option of each config group and its value of each swept key.

    Attributes:
        title: ``hydra.job.name``, if the user set it.
        home: The folder that the user named for the launch, if any.
        subdir: ``hydra.sweep.subdir``, if the user set it.
        like: The run that ``--like`` names.
    """

    config: "RunConfig"
    choices: dict[str, str]
    swept: dict[str, str]
    hydra: HydraJob
    title: str = ""
    home: Path | None = None
    subdir: str = ""
    like: Path | None = None

    @property
    def label(self) -> str:
        """The settings that distinguish the job from the other jobs of its sweep."""
        named = self.swept or {
            group: self.choices[group] for group in _NAMING_GROUPS if group in self.choices
        }
        return ",".join(f"{key}={value}" for key, value in named.items())

    @property
    def name(self) -> str:
        return ",".join(filter(None, [self.title, self.label if self.swept or not self.title else ""]))

    def config_in(self, folder: Path) -> "RunConfig":
        """Return the config with the job's folder filled in for ``${hydra:runtime.output_dir}``."""
        return self.config.changed(placed(self.hydra.in_folder, folder))


@dataclass(frozen=True)
class Launch:
    """What a command line asks for.

    Attributes:
        folder: The folder that the user named, if any.
        launcher: The config of Hydra's launcher, for a sweep.
        space: Set for tuning. ``jobs`` are then the extremes of the space, and are only checked.
        import_folders: The folders that the caller had made importable.
    """

    jobs: Sequence[Job]
    multirun: bool
    folder: Path | None
    launcher: dict[str, Any]
    space: Space | None
    config_dir: Path | None
    like: Like | None
    import_folders: Sequence[str] = field(default_factory=instantiate.import_folders)


def compose_launch(
    arguments: Sequence[str], multirun: bool, config_dir: Path | None = None, like: Like | None = None
) -> Launch:
    """Expand a sweep and check all its jobs. Jobs that would compute the same are run once."""
    with hydra_loader() as loader:
        grid = Grid.of(loader, arguments, multirun, config_dir, like)
        cells = [_compose(grid, cell, number) for number, cell in enumerate(grid.cells())]
        first, jobs = cells[0].config, []
        if len({OmegaConf.to_yaml(cell.config.hydra.launcher) for cell in cells}) > 1:
            raise IrmanetError("The swept options set hydra.launcher differently, but a sweep has only one.")
        for cell in cells:  # The cache holds ${now:...}, which is one time for the whole launch.
            OmegaConf.copy_cache(first, cell.config)
            jobs.append(_job(grid, cell, grid.swept, config_dir))
        _require_all_used(grid, cells, jobs)
        jobs = _on_one_split(jobs)
        if len({job.home for job in jobs}) > 1:
            raise IrmanetError(
                "hydra.sweep.dir differs between the jobs. Put that part in hydra.sweep.subdir."
            )
        describe_job(first.hydra, grid.typed, None)
        launcher = to_store(first)
        for_each_job(launcher, first, [(job.config.as_dict(), job.choices, job.hydra) for job in jobs])
    unique: dict[str, Job] = {}
    for job in jobs:
        unique.setdefault(job.config.fingerprint(), job)
    jobs = [replace(job, like=like.path) if like else job for job in unique.values()]
    return Launch(jobs, grid.multirun, jobs[0].home, launcher, grid.space, config_dir, like)


def compose_job(
    arguments: Sequence[str],
    swept: Sequence[str],
    number: int,
    config_dir: Path | None = None,
    like: Like | None = None,
) -> Job:
    """Compose one more job for a sweep from single-valued overrides, and name it after the ``swept`` keys."""
    with hydra_loader() as loader:
        grid = Grid.of(loader, arguments, True, config_dir, like, checked=False)
        (cell,) = grid.cells()
        return _job(grid, _compose(grid, cell, number), swept, config_dir)


@contextmanager
def datamodule_arguments(overrides: Sequence[str], config_dir: Path | None) -> Iterator[dict[str, Any]]:
    """Yield the arguments of ``RadiographDataModule`` for these overrides, with their plugins importable."""
    from irmanet.methods.autoencoder import Autoencoding
    from irmanet.methods.finetuning import FineTuning

    if not all(isinstance(override, str) for override in overrides):
        raise IrmanetError('Give each override as a string of its own: from_overrides("data=irma", ...).')
    with hydra_loader() as loader:
        parsed = parse_overrides(with_quoted_paths(overrides, multirun=False), loader)
    sweeps = any(override.is_sweep_override() for override in parsed)
    if sweeps or (launch := compose_launch(overrides, False, config_dir)).multirun:
        raise IrmanetError("These overrides describe a sweep. Build a DataModule for each of its values.")
    config = launch.jobs[0].config
    method, arguments = config.method, dict[str, Any]()
    if isinstance(method, FineTuning):
        inputs = method.input.model_copy(update={"size": method.input.size or method.model.native_size()})
        arguments |= {"inputs": inputs, "augment": method.augment, "batch_size": method.recipe.batch_size}
        arguments |= {"mixup": method.recipe.mixup, "cutmix": method.recipe.cutmix}
    elif not isinstance(method, Autoencoding):
        raise IrmanetError(
            "This model trains no network, so it takes no batches. Leave it out for images, or use "
            "model=autoencoder for feature vectors."
        )
    elif method.model.augmented_copies:
        raise IrmanetError("model.augmented_copies works only in `irmanet train`. Leave it out.")
    else:
        arguments |= {"inputs": method.features, "batch_size": method.model.batch_size}
    with instantiate.importing_from(launch.jobs[0].hydra.import_folders):
        yield arguments | {
            **{
                key: getattr(config, key) for key in ("data", "scheme", "split", "cache_root", "read_reduced")
            },
            "sampling": method.sampling,
            "mirror": method.mirrors(config.length),
            "seed": config.seed if config.seed or sets_key(overrides, "seed") else None,
            "device": config.trainer.device,
        }


def config_as_yaml(
    arguments: Sequence[str],
    multirun: bool,
    config_dir: Path | None,
    like: Like | None,
    *,
    part: str,
    package: str | None,
    resolve: bool,
) -> str:
    """Return the first job's config, for ``--cfg PART``. Hydra would refuse overrides that work here."""
    with hydra_loader() as loader:
        grid = Grid.of(loader, arguments, multirun, config_dir, like)
        config = grid.compose(grid.cells()[0], 0).config
        config.hydra.help.template = config.hydra.hydra_help.template = ""  # Hydra leaves them out too.
        if not OmegaConf.is_config(node := OmegaConf.select(config, package) if package else config):
            raise IrmanetError(f"--package {package}: the config has no such group.")
        with as_current(config):
            values = yaml.safe_load(OmegaConf.to_yaml(node, resolve=resolve))
    if not package and part != "all":
        values = {key: value for key, value in values.items() if (key == "hydra") == (part == "hydra")}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def let_hydra_answer(argv: Sequence[str]) -> None:
    """Let Hydra print the answer to ``--help`` or ``--info``, which only describe the config."""
    sys.argv[1:] = with_quoted_paths(argv, multirun=False)
    hydra_main(str(CONF), "config", version_base="1.3")(lambda config: None)()


def _on_one_split(jobs: list[Job]) -> list[Job]:
    """Stratify a sweep over label columns on its first column. IRMA codes need no such choice."""
    schemes = [job.config.scheme for job in jobs if job.config.scheme.names_columns]
    if len(set(schemes)) < 2:
        return jobs
    change = {"split.balance_on": (jobs[0].config.split.balance_on or schemes[0]).model_dump()}
    return [replace(job, config=job.config.changed(change)) for job in jobs]


def _compose(grid: Grid, cell: Sequence[Override], number: int) -> Composed:
    with paused_gc():  # The first job loads torch, Lightning and timm here.
        from irmanet.runs.config import unread_groups

    composed, others = grid.compose(cell, number), [o for o in cell if o.key_or_group != "features"]
    # Two presets of features also set the autoencoder's depth, which other models have no place for.
    if len(others) < len(cell) and "features" in unread_groups(values_of(composed.config)):
        composed = grid.compose(others, number)
        describe_job(composed.config.hydra, cell, number if grid.multirun else None)
    return composed


def _job(grid: Grid, composed: Composed, swept: Sequence[str], config_dir: Path | None) -> Job:
    from irmanet.runs.config import RunConfig, unread_groups

    whole, hydra, context_keys = composed.config, composed.config.hydra, user_keys(composed.config)
    home, subdir = _folders(whole, grid.multirun)
    with as_current(whole):
        values = values_of(whole, resolve=True, without=[*unread_groups(values_of(whole)), *context_keys])
        callbacks, title = resolved(whole, "hydra.callbacks"), str(hydra.job.name)
    for key, value in flatten(values):
        if value == "???":
            raise IrmanetError(f"{key} is required here. Add {key}=... to the command.")
    values["output_root"] = _output_root(values.get("output_root"), home, grid.multirun)
    folders = [
        *instantiate.import_folders(),
        str(Path.cwd()),
        *([str(config_dir.resolve())] if config_dir else []),
    ]
    folders = list(dict.fromkeys(folders)) if instantiate.packages_named([values, callbacks]) else []
    with instantiate.importing_from(folders):
        config = RunConfig.parse(values).with_sources()
        for name, spec in callbacks.items():
            if spec is not None:
                instantiate.check(spec, Callback, f"hydra.callbacks.{name}")
    record = HydraJob(
        hydra=to_keep(hydra),
        context={key: value for key, value in values_of(whole).items() if key in context_keys},
        in_folder={key: value for key, value in config.flat().items() if placed(value, Path()) != value},
        import_folders=tuple(folders),
    )
    texts = {
        o.key_or_group: shown(o) for o in composed.overrides if _counts(grid, o, composed, config, swept)
    }
    choices, varied = _choices(hydra, values, config), {key: texts[key] for key in swept if key in texts}
    return Job(config, choices, varied, record, "" if title == "irmanet" else title, home, subdir)


def _folders(config: DictConfig, multirun: bool) -> tuple[Path | None, str]:
    """The folder that the user named for the launch, and for a sweep's job within it."""
    kind = "sweep" if multirun else "run"
    with as_current(config):
        named, subdir = config.hydra[kind].dir, config.hydra.sweep.subdir if multirun else ""
    if OUTPUT_DIR in named + subdir:
        raise IrmanetError(f"hydra.runtime.output_dir follows from hydra.{kind}, which cannot refer to it.")
    if Path(subdir).name != subdir or subdir == "..":
        raise IrmanetError(
            f"hydra.sweep.subdir gives {subdir}, but a sweep's runs are its direct subfolders. Leave keys "
            "that hold paths out, with hydra.job.config.override_dirname.exclude_keys."
        )
    home = Path(named).expanduser().resolve() if named else None
    config.hydra[kind].dir = SWEEP_DIR if multirun else OUTPUT_DIR
    return home, subdir


def _output_root(value: Any, home: Path | None, multirun: bool) -> Any:
    if isinstance(value, str) and home:
        value = value.replace(SWEEP_DIR if multirun else OUTPUT_DIR, str(home))
    if placed(value, Path()) != value:
        raise IrmanetError(
            "output_root cannot lie in a folder that is not known yet. Name hydra.run.dir, or in a sweep "
            "name hydra.sweep.dir and refer to that."
        )
    return value


def _choices(hydra: DictConfig, values: dict[str, Any], config: "RunConfig") -> dict[str, str]:
    choices = {
        str(group): str(option)
        for group, option in hydra.runtime.choices.items()
        if option and group != "trainer" and (group in values or group == "experiment")
    }
    if network := config.method.network:
        choices["model"] = network.label
    if config.scheme.name == "column" or config.scheme.is_ordered:
        choices["scheme"] = config.scheme.title
    return choices


def _counts(
    grid: Grid,
    override: Override,
    composed: Composed,
    config: "RunConfig",
    among: Sequence[str] | None = None,
) -> bool:
    """Whether an override has an effect on this job."""
    key, top = override.key_or_group, override.key_or_group.partition(".")[0]
    if key not in composed.applied or (among is not None and key not in among):
        return False
    if override.is_hydra_override() or override.is_delete() or config.uses(key):
        return True
    if key in ("trainer.monitor", "trainer.monitor_mode") and grid.space and grid.space.sweeper.prunes:
        return True
    if grid.composer.is_group(override):  # An overlay, such as an experiment, has no key of its own.
        return key not in composed.config or key in user_keys(composed.config)
    return top in user_keys(composed.config) and is_read(composed.config, key)


def _require_all_used(grid: Grid, cells: Sequence[Composed], jobs: Sequence[Job]) -> None:
    for key in (override.key_or_group for override in grid.typed):
        if not any(
            _counts(grid, override, cell, job.config, [key])
            for cell, job in zip(cells, jobs, strict=True)
            for override in cell.overrides
        ):
            raise unused(key, {name for job in jobs for name in job.config.effective()})
