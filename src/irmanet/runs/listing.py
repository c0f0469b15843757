"""What ``irmanet runs`` says of each run, from its folder alone."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from irmanet.core.files import read_json
from irmanet.core.settings import flatten
from irmanet.errors import IrmanetError, explain
from irmanet.runs.differences import differences
from irmanet.runs.folder import ENSEMBLE_FILE, ENSEMBLE_FORMAT, FolderInUseError, RunFolder, locked
from irmanet.runs.own_files import TRAINING_FILES, files_of_ensemble, matching

_MAIN_RESULTS = {
    "test/accuracy": "accuracy {:.1%}",
    "test/f1": "F1 {:.3f}",
    "val/accuracy": "val accuracy {:.1%}",
    "val/f1": "val F1 {:.3f}",
    "test/retrieval_accuracy": "retrieval {:.1%}",
}
# What reading a file raises that is not as irmanet wrote it.
DAMAGE = (IrmanetError, OSError, ValueError, KeyError, TypeError, AttributeError)


@dataclass(frozen=True)
class Entry:
    """A run or an ensemble. ``size`` is in bytes, and ``remark`` says what else there is to know."""

    folder: Path
    status: str
    size: int = 0
    data: str = ""
    result: str = ""
    settings: dict[str, str] = field(default_factory=dict)
    remark: str = ""


def list_runs(folder: Path) -> list[Entry]:
    """The runs and ensembles at or below a folder, each with only the settings that tell it from others."""
    entries = [_entry(place) for place in folders_below(folder)]
    differing = differences([entry.settings for entry in entries])
    return [replace(entry, settings=settings) for entry, settings in zip(entries, differing, strict=True)]


def folders_below(root: Path, deepest: int = 12, also: Collection[str] = ()) -> Iterator[Path]:
    """Find every run and ensemble at or below a folder, in the order of their paths.

    Args:
        also: The names of files that mark further folders to find.
    """
    for name, subfolders, files in os.walk(root):
        folder = Path(name)
        if not {"run.json", ENSEMBLE_FILE, *also}.isdisjoint(files):
            yield folder
        is_output_root = "mlflow.db" in files or ".server-runs" in subfolders
        skipped = ("cache", "artifacts") if is_output_root else ()
        descends = len(folder.relative_to(root).parts) < deepest
        subfolders[:] = sorted(n for n in subfolders if descends and n not in skipped and n[0] != ".")


def _entry(folder: Path) -> Entry:
    try:
        return _run(RunFolder(folder)) if RunFolder(folder).exists else _ensemble(folder)
    except DAMAGE as error:
        return Entry(folder, "DAMAGED", remark=explain(error) or "Its files are not as irmanet writes them.")


def _run(run: RunFolder) -> Entry:
    state = run.state
    return Entry(
        run.path,
        "KILLED" if state.status == "RUNNING" and not _is_held(run.path) else state.status,
        _size(_files_of(run)),
        state.data.name,
        _main_result(run.metrics()),
        {key: str(value) for key, value in flatten(run.config())} | state.choices,
        (state.error or "").partition("\n")[0],
    )


def _ensemble(folder: Path) -> Entry:
    record = read_json(folder / ENSEMBLE_FILE, ENSEMBLE_FORMAT)
    return Entry(
        folder,
        "FINISHED",
        _size(files_of_ensemble(folder / ENSEMBLE_FILE, verified=False)),
        record.get("data", {}).get("name", ""),
        _main_result(RunFolder(folder).metrics()),
        remark=f"ensemble of {len(record['members'])}",
    )


def _files_of(run: RunFolder) -> list[Path]:
    """By their names alone, since comparing every run's files with their digests would take long."""
    if unrecorded := run.unrecorded():
        return unrecorded.candidates()
    return matching(run.path, [*run.record.digests(), *TRAINING_FILES])


def _is_held(folder: Path) -> bool:
    try:
        with locked(folder):
            return False
    except (FolderInUseError, OSError):  # Of another user's run, only its own word is known.
        return True


def _size(files: list[Path]) -> int:
    size = 0
    for path in files:
        with suppress(FileNotFoundError):  # A live run replaces its files.
            size += path.stat().st_size
    return size


def _main_result(metrics: Mapping[str, float]) -> str:
    if "cv/chosen_fold" in metrics:  # The plain figures are the best fold's, which flatter.
        means = {name: metrics[f"cv_mean/{name}"] for name in _MAIN_RESULTS if f"cv_mean/{name}" in metrics}
        return f"{_main_result(means)}, mean of folds"
    return next((form.format(metrics[name]) for name, form in _MAIN_RESULTS.items() if name in metrics), "")
