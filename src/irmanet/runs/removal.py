"""``irmanet rm``: deletes a run's files and its MLflow run, whose artifacts are hard links to them."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from rich.filesize import decimal

from irmanet.core.files import RUN_RECORD, files_at, read_json
from irmanet.core.outputs import RECORD
from irmanet.core.terminal import log, show
from irmanet.errors import IrmanetError, first_few
from irmanet.runs.folder import DAMAGE, Run, delete, files_of_ensemble, locked, remove_if_empty, runs_in
from irmanet.runs.layout import (
    CLAIM_FILE,
    ENSEMBLE_FILE,
    ENSEMBLE_FORMAT,
    LOCK_FILE,
    RUN_FILE,
    SWEEP_FILES,
    File,
    matching,
)
from irmanet.runs.listing import folders_below, id_of
from irmanet.runs.mlflow.mirror import Mirror, mirror_of

_SUBFOLDERS = (*(file.value for file in File if file.inside), f"{File.PICTURES}/unnamed")


def remove(paths: Sequence[Path], ask: bool) -> bool:
    """Remove runs, sweeps and ensembles, and return False if the user was asked and declined."""
    if ask and not (sys.stdin and sys.stdin.isatty()):
        raise IrmanetError("Nothing was removed, since there is no terminal to ask at. Add --yes.")
    with _removal_of(paths) as removal:
        for item in removal.items:
            log(f"{item.folder}{f' ({item.remark})' if item.remark else ''}")
        freed = decimal(_freed_by(removal.versions))
        if ask:
            print(f"Remove for good, which frees {freed}? [y/N] ", end="", file=sys.stderr, flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                log("Nothing was removed.")
                return False
        removal.carry_out()
    for item in removal.items:
        item.log_what_stays()
    show(f"Freed {freed}.")
    return True


@dataclass(frozen=True)
class Item:
    """A folder, the files to delete from it, and what to delete from MLflow with them.

    Attributes:
        marks: The files that identify the folder. They are deleted last, so that a removal can be repeated.
        artifacts: The MLflow artifacts to delete, by folder.
    """

    folder: Path
    files: list[Path]
    marks: list[Path]
    remark: str = ""
    mirror: Mirror | None = None
    artifacts: dict[Path, list[Path]] = field(default_factory=dict)

    @property
    def all_files(self) -> list[Path]:
        return [*self.files, *self.marks, *(file for files in self.artifacts.values() for file in files)]

    def log_what_stays(self) -> None:
        """After the removal, say which files and folders are left, and why."""
        kept = sorted(path for name in File for path in files_at(self.folder / name))
        for reason, readable in (
            ("as changed or not written by irmanet", True),
            ("as unreadable, so that irmanet cannot check whether it wrote them", False),
        ):
            files = [path for path in kept if _is_readable(path) == readable]
            if names := [path.relative_to(self.folder).as_posix() for path in files]:
                log(f"Kept in {self.folder}, {reason}: {first_few(names, limit=50)}.")
        for folder in filter(Path.exists, self.artifacts):
            log(f"{folder} stays, since it holds other artifacts.")
        if left := sorted(path.name for path in self.folder.glob("*")):
            log(f"{self.folder} stays, since it holds other files: {first_few(left)}.")


class Removal:
    """The items to delete, with each file's size and time when it was checked."""

    def __init__(self, items: list[Item]) -> None:
        self.items = items
        self.emptied: list[Path] = []
        self.versions = {file: _version(file) for item in items for file in item.all_files}

    def carry_out(self) -> None:
        """Delete everything. Files go before a local store is updated, since that needs free disk space."""
        for mirror in (item.mirror for item in self.items):
            if mirror and not mirror.is_on_this_machine:
                mirror.remove()
        for item in self.items:
            for folder, files in item.artifacts.items():
                self._delete(folder, files)
                remove_if_empty(folder)
                remove_if_empty(folder.parent)
            self._delete(item.folder, item.files, _SUBFOLDERS)
        for item in self.items:
            if item.mirror and item.mirror.is_on_this_machine:
                try:
                    item.mirror.remove()
                except IrmanetError as error:
                    raise IrmanetError(f"The models and results are deleted. {error}") from error
            self._delete(item.folder, item.marks)
            self.emptied.append(item.folder)

    def _delete(self, folder: Path, files: list[Path], subfolders: Sequence[str] = ()) -> None:
        """Delete the files, except any that changed while the user was being asked."""
        delete(folder, [file for file in files if _version(file) == self.versions[file]], subfolders)


def _is_readable(file: Path) -> bool:
    with suppress(OSError), file.open("rb"):
        return True
    return False


def _version(file: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        status = file.stat()
        return status.st_size, status.st_mtime_ns
    return None


@contextmanager
def _removal_of(paths: Sequence[Path]) -> Iterator[Removal]:
    """Check and lock the named folders, and yield their removal. Nothing is deleted before ``carry_out``."""
    named = list(dict.fromkeys(path.expanduser().resolve() for path in paths))
    for path in named:
        _require_removable(path)
    runs = list(dict.fromkeys(run for path in named for run in runs_in(path) if _belongs(run, path)))
    ensembles = [path for path in named if not Run(path).exists and not _is_sweep(path)]
    sweeps = list(dict.fromkeys(filter(_is_sweep, [*named, *(run.path.parent for run in runs)])))
    removal = Removal([])
    try:
        with ExitStack() as held:
            # A sweep reads even its finished runs until it ends.
            for folder in dict.fromkeys([*sweeps, *(run.path for run in runs)]):
                held.enter_context(locked(folder))
            whole = [sweep for sweep in sweeps if set(runs_in(sweep)) <= set(runs)]
            removal = Removal([*_run_items(runs), *map(_ensemble_item, ensembles), *map(_sweep_item, whole)])
            yield removal
    finally:
        for folder in removal.emptied:
            if folder not in ensembles:
                (folder / LOCK_FILE).unlink(missing_ok=True)
            remove_if_empty(folder)


def _is_sweep(folder: Path) -> bool:
    return _has(folder / "sweep.json", "launcher")


def _has(file: Path, key: str) -> bool:
    """Whether this is one of irmanet's JSON files, with this key."""
    with suppress(*DAMAGE):
        return {"format", key} <= read_json(file).keys()
    return False


def _require_removable(path: Path) -> None:
    if Run(path).exists or _is_sweep(path):
        return
    if (path / ENSEMBLE_FILE).is_file() and "members" in read_json(path / ENSEMBLE_FILE, ENSEMBLE_FORMAT):
        return
    raise IrmanetError(f"{path} is not a run, a sweep or an ensemble. `irmanet runs` lists them.")


def _belongs(run: Run, named: Path) -> bool:
    """Whether a run goes with the named folder. A user's single runs and links in a sweep's folder do not."""
    try:
        is_job = run.state.sweep is not None
    except ValueError as error:
        raise IrmanetError(f"{run.path / RUN_FILE} is damaged, or was not written by irmanet.") from error
    return run.path == named or (is_job and _is_sweep(named) and not run.path.is_symlink())


def _ensemble_item(folder: Path) -> Item:
    return Item(folder, files_of_ensemble(folder / ENSEMBLE_FILE), matching(folder, [ENSEMBLE_FILE, RECORD]))


def _sweep_item(folder: Path) -> Item:
    marks = ["search.json", "sweep.json"] if _has(folder / "search.json", "sweeper") else ["sweep.json"]
    return Item(folder, matching(folder, SWEEP_FILES), matching(folder, marks), "the sweep")


def _run_item(run: Run) -> Item:
    if (unrecorded := run.unrecorded()) and unrecorded.lost_its_times:
        raise IrmanetError(
            f"{run.path} is from an earlier release, and its files have lost their times, as in a copy. "
            "Without those times, its files cannot be told from yours. Delete the folder by hand."
        )
    files, config = run.written_files(), run.path / File.CONFIG
    marks = [config] if config in files else []
    marks += matching(run.path, [CLAIM_FILE, RUN_FILE, RUN_RECORD])
    return Item(run.path, [file for file in files if file != config], marks)


def _run_items(runs: Sequence[Run]) -> Iterator[Item]:
    near = cache(lambda root: [(folder.resolve(), id_of(folder)) for folder in folders_below(root)])
    going, seen = {run.path for run in runs}, set()
    for run in runs:
        item, root, run_id = _run_item(run), _output_root(run), run.state.id
        mirror = None if (root, run_id) in seen else mirror_of(run, root)
        seen.add((root, run_id))
        if mirror is None:
            yield item
            continue
        # A copy has the ids of its original, so the MLflow run is deleted with the last copy.
        copies = [folder for folder, other in near(root) if other == run_id]
        copies += [
            folder
            for folder in mirror.last_seen
            if id_of(folder) == run_id and (run.state.server or _output_root(Run(folder)) == root)
        ]
        if staying := [folder for folder in copies if folder not in going]:
            yield replace(item, remark=f"its MLflow run stays, since {staying[0]} is the same run")
        else:
            mirror.require_unregistered()
            yield replace(item, remark="with its MLflow run", mirror=mirror, artifacts=mirror.artifacts())


def _output_root(run: Run) -> Path:
    with suppress(*DAMAGE):
        return Path(run.stored_config["output_root"])
    return (run.path / run.state.to_output_root).resolve()


def _freed_by(files: Iterable[Path]) -> int:
    """The bytes that deleting these frees. A file with a hard link elsewhere stays on the disk."""
    statuses = [path.stat() for path in set(files)]
    links = Counter((status.st_dev, status.st_ino) for status in statuses)
    sizes = {(s.st_dev, s.st_ino): s.st_size for s in statuses if links[s.st_dev, s.st_ino] >= s.st_nlink}
    return sum(sizes.values())
