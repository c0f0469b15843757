"""``irmanet resume``: continue a run or a sweep from what its folders hold."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from irmanet.core.files import duplicate, is_writable
from irmanet.core.nodes import nodes
from irmanet.core.plugins.instantiate import TARGET, importing_from
from irmanet.core.plugins.sources import forget_edited
from irmanet.core.settings import (
    CIRCUMSTANCES,
    HARDWARE_KEYS,
    LENGTH_KEYS,
    LOCATION_KEYS,
    TRAINER_FLAGS,
    flatten,
    within,
)
from irmanet.core.terminal import as_typed, log
from irmanet.errors import IrmanetError, would_repeat
from irmanet.launch.hydra.internals import Override, parse_overrides
from irmanet.launch.hydra.job import placed, read_record, write_record
from irmanet.launch.hydra.launcher import changed_launcher, is_for_launcher
from irmanet.launch.hydra.overrides import with_quoted_paths
from irmanet.launch.launchers import require_nodes, runs_here
from irmanet.launch.preflight import Preflight
from irmanet.launch.sweep import Jobs, Sweep, run_all
from irmanet.launch.trust import require_launcher, trusted_folders
from irmanet.launch.tuning import Trials, reopen_tuning, sizes
from irmanet.runs.config import Continuation, RunConfig
from irmanet.runs.folder import Run, locked, runs_in
from irmanet.runs.layout import File, RunState
from irmanet.runs.mlflow.finding import find_run
from irmanet.runs.ranking import Ranking
from irmanet.runs.run_data import RunData
from irmanet.training.checkpoints import Checkpoints

_CHANGEABLE = (*LENGTH_KEYS, *HARDWARE_KEYS, *LOCATION_KEYS, *CIRCUMSTANCES)
_NODES = "trainer.num_nodes"


def resume(target: str, arguments: Sequence[str], trust: Collection[str] = ()) -> bool:
    """Continue a folder, a checkpoint's run or an MLflow run, and say whether all of it finished."""
    overrides = parse_overrides(with_quoted_paths(arguments, multirun=False))
    if swept := [override for override in overrides if override.is_sweep_override() or override.is_delete()]:
        raise IrmanetError(f"{swept[0].input_line}: resuming takes one value for a key.")
    changes = dict(_dotted({o.key_or_group: o.value() for o in overrides if not o.is_hydra_override()}))
    root = Path(str(changes["output_root"])).expanduser().resolve() if "output_root" in changes else None
    home = _find(target, root)
    forget_edited()
    stored = Sweep.at(home)
    if stored and not any(override.key_or_group == "hydra/launcher" for override in overrides):
        require_launcher(home, stored.launcher, trust)
    tuning = reopen_tuning(home, overrides, trust)
    sweep = _relaunched(stored, [o for o in overrides if o.is_hydra_override() and not (tuning and sizes(o))])
    # A finished run runs no callback, unless it is trained further.
    active = [run for run in runs_in(home) if not run.is_over or not changes.keys().isdisjoint(LENGTH_KEYS)]
    imports = trusted_folders(active, trust) + trusted_folders(runs_in(home), trust, with_hydra=False)
    # A finished run is only read, also when a longer run is made beside it.
    is_only_read = Run(home).finished and not is_writable(home)
    if not is_only_read:
        _require_writable(home, "Make it writable, or resume a copy of it.")
    with nullcontext() if is_only_read else locked(home), importing_from(imports):
        plans = _plan(runs_in(home), changes) if active or not tuning else {}
        sweep = _settle_nodes(plans, sweep, {o.key_or_group for o in overrides} | changes.keys())
        for run, config in plans.items():
            if config and run.finished:
                _require_writable(
                    run.path.parent, f"A longer run goes beside {run.path.name}, so copy that elsewhere."
                )
                _require_writable(
                    config.output_root, "Name a folder for the cache and MLflow with output_root=DIR."
                )
        preflight = Preflight(runs_here(sweep.launcher) if sweep else True)
        checked = {run: (config, preflight.check(config, run)) for run, config in plans.items() if config}
        applied = {_apply(run, *checked[run], home) if run in checked else run: None for run in plans}
        if tuning and sweep:
            return run_all(Trials(tuning, sweep, preflight))
        folders = list(applied)
        if sweep or folders[0].path == home:
            return run_all(Jobs(home, folders, sweep, preflight))
        with locked(folders[0].path):
            return run_all(Jobs(folders[0].path, folders, None, preflight))


def _dotted(changes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Flatten mappings, so that ``a={b:1}`` is ``a.b=1``. A plugin's key stands for its ``_target_``."""
    for name, given in changes.items():
        for key, value in flatten({name: given}) if given else [(name, given)]:
            yield key.removesuffix(f".{TARGET}"), value


def _require_writable(folder: Path, way_out: str) -> None:
    if folder.exists() and not is_writable(folder):
        raise IrmanetError(f"{folder} is read-only. {way_out}")


def _find(target: str, output_root: Path | None) -> Path:
    path = Path(target).expanduser().resolve()
    if not path.exists() and re.fullmatch(r"[0-9a-f]{32}", target):
        run = Run(find_run(target, output_root))
        # A server knows no folder, so a stopped trial's id stands for its tuning.
        path = run.path.parent if Ranking.of_trial(run) and not run.is_over else run.path
    if path.suffix.lower() == ".ckpt" and not path.is_dir():
        path = _run_of_checkpoint(path)
    if not (Run(path).exists or Sweep.at(path)):
        raise IrmanetError(f"{path} is neither a run nor a sweep. They are below outputs/runs by default.")
    return path


def _run_of_checkpoint(path: Path) -> Path:
    """Return a checkpoint's run. Only its newest checkpoint is accepted, which matches curves and stages."""
    if not path.is_file():
        raise IrmanetError(f"{path} does not exist. Name the run's folder, or its newest checkpoint.")
    run = Run(path.parent.parent)
    if not run.exists:
        raise IrmanetError(f"{path} lies in no run. A checkpoint can be resumed only in its run's folder.")
    if not Checkpoints(run.path / File.CHECKPOINTS).is_newest(path):
        raise IrmanetError(
            f"{path} is not the newest checkpoint of its run, which is the only one that it can go on from. "
            f"For that, name the folder {run.path}."
        )
    return run.path


def _relaunched(sweep: Sweep | None, overrides: Sequence[Override]) -> Sweep | None:
    """The sweep with the launcher that the overrides ask for."""
    for override in overrides:
        if sweep is None or not is_for_launcher(override):
            raise IrmanetError(
                f"{override.key_or_group} would have no effect. Only a sweep's launcher can change."
            )
    if sweep is None or not overrides:
        return sweep
    return Sweep(sweep.path, changed_launcher(sweep.launcher, overrides))


def _plan(runs: Sequence[Run], changes: dict[str, Any]) -> dict[Run, RunConfig | None]:
    """Each run's config from now on, or None where there is nothing left to train."""
    stored = {run: run.config for run in runs}
    superseded = {config.continues.run for config in stored.values() if config.continues}
    plans: dict[Run, RunConfig | None] = {}
    accepted = {"output_root"}  # It also says where to look for an MLflow id.
    hopeless = [run for run in runs if would_repeat(run.state.error)]
    if not changes.keys().isdisjoint(LENGTH_KEYS) and len(hopeless) < len(runs):
        for run in hopeless:
            log(f"{run.state.name} is not trained further, since it would fail again.")
            del stored[run]
    for run, old in stored.items():
        known = {key: value for key, value in changes.items() if _would_change(key, old)}
        for key in sorted(known.keys() - {*_CHANGEABLE}):
            _require_same_value(run, key, known[key], old)
        new = old.changed({key: value for key, value in known.items() if key in _CHANGEABLE})
        differing = {key for key in known if new.flat().get(key) != old.flat().get(key)}
        for key in sorted(differing.intersection(LENGTH_KEYS)):
            _require_extensible(run, key, old, new)
        extended = not differing.isdisjoint(LENGTH_KEYS) and run.state.id not in superseded
        plans[run] = new if extended or not run.is_over else None
        # Retyping a value that a run has anyway does no harm.
        accepted |= known.keys() if plans[run] else known.keys() - differing
    if unused := changes.keys() - accepted:
        reason = "no unfinished run here uses it" if any(plans.values()) else "there is nothing left to train"
        raise IrmanetError(f"{min(unused)} would have no effect: {reason}.")
    return plans


def _settle_nodes(
    plans: dict[Run, RunConfig | None], sweep: Sweep | None, given: Collection[str]
) -> Sweep | None:
    """Make the plans and the launcher agree on the number of nodes, so that it need be given only once.

    On this machine the number is that of the nodes which run the command. Returns the sweep to go on with.
    """
    count: int | None = nodes.count
    if sweep and not runs_here(sweep.launcher):
        count = sweep.launcher["nodes"] if "hydra.launcher.nodes" in given else None
        if _NODES in given and not count:  # With its default, the launcher follows each job.
            sweep = Sweep(sweep.path, {**sweep.launcher, "nodes": 1})
    for run, config in plans.items():
        if not config:
            continue
        before = config.trainer.num_nodes
        if _NODES not in given and isinstance(count, int) and before != count and config.uses(_NODES):
            log(f"{run.state.name} had {_NODES}={before}, and goes on with {count}.")
            plans[run] = config = config.changed({_NODES: count})
        require_nodes(config, sweep.launcher if sweep else None)
    return sweep


def _would_change(key: str, config: RunConfig) -> bool:
    """Whether a new run would use this key: a setting, a plugin's argument, or a new callback or flag."""
    settings = dict(_dotted(config.effective()))
    below_setting = any(within(key, name) for name in settings)
    group, name, *_ = *key.split("."), ""
    trains = group == "trainer" and name in TRAINER_FLAGS and bool(config.method.main_stages)
    return below_setting or (trains and key not in config.flat())


def _require_same_value(run: Run, key: str, value: Any, old: RunConfig) -> None:
    before = dict(_dotted(old.flat())).get(key)
    if value == before:
        return
    if key in old.flat():
        with suppress(IrmanetError):  # It may be another spelling of the same value.
            if old.changed({key: value}).flat() == old.flat():
                return
    raise IrmanetError(
        f"{key} cannot change in a run that has begun ({run.state.name} has {before}). Resuming can "
        f"change {', '.join(_CHANGEABLE)}; for anything else, train a new run."
    )


def _require_extensible(run: Run, key: str, old: RunConfig, new: RunConfig) -> None:
    """Refuse a new value for a key that sets the length of training, unless the run can train that long."""
    name, before, after = run.state.name, old.flat()[key], new.flat()[key]
    if run.pruned:
        raise IrmanetError(
            f"{name} was pruned, and has no checkpoint to go on from. Train it anew with: "
            f"irmanet train --like {as_typed(run.path)} {key}={after}"
        )
    if would_repeat(run.state.error):
        raise IrmanetError(f"{name} cannot be trained further. {run.state.error}")
    if before is None or after is None or after < before:
        raise IrmanetError(f"{key} can only grow, and {name} has {before}.")
    if run.finished:
        if old.effective().get("split.refit"):
            raise IrmanetError(f"{key}: {name} has no validation images left to calibrate a longer run on.")
    elif "." in old.effective().get(f"recipe.schedule.{TARGET}", ""):
        raise IrmanetError(
            f"{key} would not reach the schedule of {name}, since a custom schedule keeps its length. "
            "Resume it to its end first."
        )
    elif any(map(run.has_stage, old.method.main_stages)):
        raise IrmanetError(
            f"{key} would undo the stages that {name} has finished. Resume it to its end first."
        )


def _apply(run: Run, config: RunConfig, data: RunData, inside: Path) -> Run:
    if run.finished:
        return _continuation(run, config, data)
    run.reconfigure(config.as_dict(), held=run.path == inside)
    return run


def _continuation(parent: Run, config: RunConfig, data: RunData) -> Run:
    """Create the run that extends a finished run, in a folder beside it. Asking twice gives the same run."""
    old, before = parent.state, parent.config
    fold = before.continues.fold if before.continues else int(parent.metrics().get("cv/chosen_fold", 1)) - 1
    so_far = before.trainer
    continues = Continuation(
        run=old.id, name=old.name, fold=fold, max_epochs=so_far.max_epochs, max_steps=so_far.max_steps or 0
    )
    config = config.model_copy(update={"continues": continues})
    key = "max_steps" if config.trainer.max_steps else "max_epochs"
    length = str(getattr(config.trainer, key))
    folder = Run(parent.path.with_name(f"{parent.path.name},{key}={length}"))
    if folder.exists:
        if folder.config.continues != continues:
            raise IrmanetError(f"{folder.path} is in the way of the longer run. Move it.")
        return folder
    state = RunState(
        **old.model_dump(include={"choices", "sweep", "data", "server"}),
        name=f"{old.name},{key}={length}",
        job=config.fingerprint(),
        swept={**old.swept, f"trainer.{key}": length},
        to_output_root=folder.way_to(config.output_root),
    )
    folder.claim()
    start = folder.path / File.START
    duplicate(parent.path / File.MODEL, start / File.MODEL)
    duplicate(Checkpoints(parent.path / File.CHECKPOINTS).last, Checkpoints(start).last)
    data.log_new_readings()
    data.save(folder)
    write_record(folder, record := read_record(parent))
    folder.create(state, config.changed(placed(record.in_folder, folder.path)).as_dict())
    return folder
