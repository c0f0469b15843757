"""Finds the runs below a folder, works out which settings differ between them, and lists them."""

import os
import shlex
import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TypeVar

from rich.filesize import decimal

from irmanet.core.files import read_json
from irmanet.core.plugins.instantiate import TARGET
from irmanet.core.settings import (
    CIRCUMSTANCES,
    HARDWARE_KEYS,
    LENGTH_KEYS,
    LOCATION_KEYS,
    TRAINER_FLAGS,
    flatten,
    within,
)
from irmanet.core.terminal import show
from irmanet.errors import explain, first_few
from irmanet.runs.folder import DAMAGE, FolderInUseError, Run, files_of_ensemble, locked
from irmanet.runs.layout import (
    DATABASE,
    ENSEMBLE_FILE,
    ENSEMBLE_FORMAT,
    RUN_FILE,
    SERVER_RUNS,
    TRAINING_FILES,
    matching,
)
from irmanet.runs.ranking import Ranking

Key = TypeVar("Key", bound=Hashable)
_BestTrial = Callable[[Ranking], Run | None]

_DEEPEST, _COLUMNS = 12, 100
_GROUPS = ("scheme", "input", "features", "model", "recipe", "experiment")
_IGNORED = {*CIRCUMSTANCES, *HARDWARE_KEYS, *LOCATION_KEYS, "tracking", "continues"} - {
    "model.init",
    "data.unlabelled",
}
# The config group whose option sets a key. Other keys of `input`, such as the size, suit every option.
_SET_BY = {"model.reduction": "features"} | {
    f"input.{name}": "input" for name in ("name", "layers", "padding")
}
_MAIN_RESULTS = {
    "test/kappa": "kappa {:.3f}",
    "test/mae": "MAE {:.3g}",
    "test/accuracy": "accuracy {:.1%}",
    "test/f1": "F1 {:.3f}",
    "val/mae": "val MAE {:.3g}",
    "val/accuracy": "val accuracy {:.1%}",
    "val/f1": "val F1 {:.3f}",
    "test/retrieval_accuracy": "retrieval {:.1%}",
}


def folders_below(root: Path, also: Collection[str] = ()) -> Iterator[Path]:
    """Find every run and ensemble at or below a folder, in the order of their paths.

    Hidden folders and an output root's cache and artifacts are skipped. A link is followed only if it lies
    directly in ``root`` and leads out of it.

    Args:
        also: The names of files that mark further folders to find.
    """

    def is_searched(folder: Path) -> bool:
        if folder.is_symlink() and (folder.parent != root or folder.resolve().is_relative_to(root.resolve())):
            return False
        return folder.name[0] != "." and len(folder.relative_to(root).parts) <= _DEEPEST

    for place, subfolders, files in os.walk(root, followlinks=True):
        if not {RUN_FILE, ENSEMBLE_FILE, *also}.isdisjoint(files):
            yield Path(place)
        skipped = ("cache", "artifacts") if DATABASE in files or SERVER_RUNS in subfolders else ()
        subfolders[:] = sorted(n for n in subfolders if n not in skipped and is_searched(Path(place, n)))


def id_of(folder: Path) -> str | None:
    """Return the id of the run in a folder, or None if no run can be read there."""
    with suppress(*DAMAGE):
        return Run(folder).state.id
    return None


def varying(runs: Iterable[Mapping[Key, object]]) -> list[Key]:
    """Return the keys that have several values among the runs that have them."""
    values = defaultdict(set)
    for run in runs:
        for key, value in run.items():
            values[key].add(value)
    return [key for key, seen in values.items() if len(seen) > 1]


def differences(runs: Sequence[Mapping[str, str]], among: Sequence[str] = ("model",)) -> list[dict[str, str]]:
    """For each run, return its choices and settings that differ from another run's.

    A setting is compared only within one option of its config group, since options differ in their
    settings as a matter of course.

    Args:
        runs: Each run's option of each config group, and its value of each dotted key.
        among: Settings are compared only among runs that agree in these keys.
    """
    optional = _optional({key for run in runs for key in run})

    def scoped(key: str, run: Mapping[str, str]) -> tuple[str | None, ...]:
        if key in (*_GROUPS, "seed"):
            return (key,)
        group = key.partition(".")[0]
        group = _SET_BY.get(key, group if group != "input" and group in (*_GROUPS, "data") else "")
        return key, *map(run.get, (*among, group))

    def values(run: Mapping[str, str]) -> dict[tuple[str | None, ...], str | None]:
        possible = [key for key, plugin in optional.items() if not plugin or plugin in run]
        return {scoped(key, run): run.get(key) for key in (*run, *possible)}

    differing = set(varying(map(values, runs)))
    return [
        {
            key: run[key]
            for key in dict.fromkeys([*_GROUPS, *run])
            if key in run and scoped(key, run) in differing
            if key != "data" and not any(within(key, other) for other in _IGNORED)
        }
        for run in runs
    ]


def _optional(keys: set[str]) -> dict[str, str | None]:
    """Map each key that only a user adds to its plugin's ``_target_`` key, or None if it is no argument."""
    found: dict[str, str | None] = {}
    for key in keys.difference(LENGTH_KEYS):
        group, _, name = key.rpartition(".")
        if name == TARGET or f"{key}.{TARGET}" in keys or (group == "trainer" and name in TRAINER_FLAGS):
            found[key] = None
        elif (plugin := f"{group}.{TARGET}") in keys:
            found[key] = plugin
    return found


@dataclass(frozen=True)
class _Entry:
    """A listed run or ensemble. ``size`` is in bytes."""

    folder: Path
    status: str
    size: int = 0
    data: str = ""
    result: str = ""
    settings: dict[str, str] = field(default_factory=dict)
    remark: str = ""


def print_runs(folders: Iterable[Path]) -> None:
    """List runs and ensembles, of which there must be some, each with the settings that set it apart."""
    best_trial = cache(Ranking.best)
    entries = [_entry(folder, best_trial) for folder in folders]
    widest = max(len(entry.result) for entry in entries)
    for entry, differing in zip(entries, differences([entry.settings for entry in entries]), strict=True):
        start = f"{entry.status:9}  {entry.result:{widest}}  {decimal(entry.size) if entry.size else '':>8}  "
        settings = first_few([f"{key}={value}" for key, value in differing.items()], " ", limit=8)
        text = start + "  ".join(filter(None, (entry.data, settings, entry.remark)))
        lines = textwrap.wrap(text, _COLUMNS - 2, subsequent_indent=" " * len(start), break_on_hyphens=False)
        # A folder has a line to itself, so that it is never cut and can be copied into the next command.
        show(shlex.quote(str(entry.folder)), *lines)


def _entry(folder: Path, best_trial: _BestTrial) -> _Entry:
    try:
        return _run(Run(folder), best_trial) if Run(folder).exists else _ensemble(folder)
    except DAMAGE as error:
        return _Entry(folder, "DAMAGED", remark=explain(error) or "Its files are not as irmanet writes them.")


def _run(run: Run, best_trial: _BestTrial) -> _Entry:
    state = run.state
    result, remark = _main_result(run.metrics()), (state.error or "").partition("\n")[0]
    if run.finished and (ranking := Ranking.of_trial(run)):
        # Only the best trial shows its test result, so that nobody chooses by the test images.
        tested = f", test {result}" if run.metrics().keys() & {"test/accuracy", "test/mae"} else ""
        remark = f"BEST TRIAL{tested}" if best_trial(ranking) == Run(run.path.resolve()) else ""
        result = "" if (value := ranking.value_of(run)) is None else f"{ranking.metric} {value:.4f}"
    return _Entry(
        run.path,
        "KILLED" if state.status == "RUNNING" and not _is_locked(run.path) else state.status,
        _size(_files_of(run)),
        state.data.name,
        result,
        {key: str(value) for key, value in flatten(run.stored_config)} | state.choices,
        remark,
    )


def _ensemble(folder: Path) -> _Entry:
    record = read_json(folder / ENSEMBLE_FILE, ENSEMBLE_FORMAT)
    return _Entry(
        folder,
        "FINISHED",
        _size(files_of_ensemble(folder / ENSEMBLE_FILE, verified=False)),
        record.get("data", {}).get("name", ""),
        _main_result(Run(folder).metrics()),
        remark=f"ensemble of {len(record['members'])}",
    )


def _files_of(run: Run) -> list[Path]:
    """List a run's files by name alone, since comparing them with their digests would take long."""
    if unrecorded := run.unrecorded():
        return unrecorded.candidates()
    return matching(run.path, [*run.record.digests(), *TRAINING_FILES])


def _is_locked(folder: Path) -> bool:
    try:
        with locked(folder):
            return False
    except (FolderInUseError, OSError):  # Another user's lock cannot be tried, so run.json is believed.
        return True


def _size(files: list[Path]) -> int:
    size = 0
    for path in files:
        with suppress(FileNotFoundError):  # A live run replaces its files.
            size += path.stat().st_size
    return size


def _main_result(metrics: Mapping[str, float]) -> str:
    if "cv/chosen_fold" in metrics:  # The plain metrics are the best fold's, and so optimistic.
        means = {name: metrics[f"cv_mean/{name}"] for name in _MAIN_RESULTS if f"cv_mean/{name}" in metrics}
        return f"{_main_result(means)}, mean of folds"
    return next((form.format(metrics[name]) for name, form in _MAIN_RESULTS.items() if name in metrics), "")
