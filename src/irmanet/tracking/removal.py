"""``irmanet rm``: a run's own files go, and its MLflow run, whose artifacts are hard links to them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from irmanet.errors import IrmanetError
from irmanet.files import read_json
from irmanet.runs.folder import ENSEMBLE_FILE, ENSEMBLE_FORMAT, RunFolder, holding, runs_in
from irmanet.runs.listing import DAMAGE
from irmanet.runs.own_files import (
    SWEEP_FILES,
    delete,
    files_of_ensemble,
    files_of_run,
    folders_below,
    freed_by,
    own_files,
    remove_if_empty,
)
from irmanet.tracking.mirror import Mirror, mirror_of


@dataclass(frozen=True)
class Item:
    """A folder, the files that go from it, and what goes from MLflow with them."""

    folder: Path
    files: list[Path]
    mirror: Mirror | None = None
    remark: str = ""


@dataclass
class Removal:
    items: list[Item]
    emptied: list[Path] = field(default_factory=list)

    @property
    def freed(self) -> int:
        linked = [file for item in self.items if item.mirror for file in item.mirror.files]
        return freed_by([*linked, *(file for item in self.items for file in item.files)])

    def carry_out(self) -> None:
        """MLflow comes first, since only the folder leads there if this has to be repeated."""
        for item in self.items:
            if item.mirror:
                item.mirror.remove()
            delete(item.folder, item.files)
            self.emptied.append(item.folder)


@contextmanager
def removal_of(paths: Sequence[Path]) -> Iterator[Removal]:
    """Check all that is named, and keep other processes out of it. Nothing goes before ``carry_out``."""
    named = list(dict.fromkeys(path.expanduser().resolve() for path in paths))
    for path in named:
        _require_ours(path)
    runs = list(dict.fromkeys(run for path in named for run in runs_in(path) if _belongs(run, path)))
    ensembles = [path for path in named if not RunFolder(path).exists and not _is_sweep(path)]
    sweeps = list(dict.fromkeys(filter(_is_sweep, [*named, *(run.path.parent for run in runs)])))
    removal = Removal([])
    try:
        with ExitStack() as held:
            # A sweep reads even its finished runs until it ends.
            for folder in dict.fromkeys([*sweeps, *(run.path for run in runs)]):
                held.enter_context(holding(folder))
            removal.items = [
                *_run_items(runs),
                *(Item(path, files_of_ensemble(path)) for path in ensembles),
                *(
                    Item(sweep, own_files(sweep, SWEEP_FILES), remark="the sweep")
                    for sweep in sweeps
                    if set(runs_in(sweep)) <= set(runs)
                ),
            ]
            yield removal
    finally:
        for folder in removal.emptied:
            if folder not in ensembles:
                (folder / ".lock").unlink(missing_ok=True)
            remove_if_empty(folder)


def _is_sweep(folder: Path) -> bool:
    with suppress(*DAMAGE):
        return "launcher" in read_json(folder / "sweep.json", 1)
    return False


def _require_ours(path: Path) -> None:
    if RunFolder(path).exists or _is_sweep(path):
        return
    if (path / ENSEMBLE_FILE).is_file() and "members" in read_json(path / ENSEMBLE_FILE, ENSEMBLE_FORMAT):
        return
    raise IrmanetError(f"{path} is no run, sweep or ensemble. `irmanet runs` lists those that there are.")


def _belongs(run: RunFolder, named: Path) -> bool:
    """A sweep's folder may be a user's own, with single runs or links to runs beside its jobs."""
    try:
        is_job = run.state.sweep is not None
    except ValueError as error:
        raise IrmanetError(f"{run.path / 'run.json'} is damaged, or was not written by irmanet.") from error
    return run.path == named or (is_job and _is_sweep(named) and not run.path.is_symlink())


def _run_items(runs: Sequence[RunFolder]) -> Iterator[Item]:
    near = cache(lambda root: [(folder, _id_of(folder)) for folder in folders_below(root)])
    going, seen = {run.path for run in runs}, set()
    for run in runs:
        files, root, own_id = files_of_run(run), _output_root(run), run.state.id
        mirror = None if (root, own_id) in seen else mirror_of(run, root)
        seen.add((root, own_id))
        if mirror is None:
            yield Item(run.path, files)
            continue
        # A copy has the ids of its original, so the MLflow run goes with the last of them.
        copies = [folder for folder, other in near(root) if other == own_id]
        copies += [
            folder
            for folder in mirror.last_seen
            if _id_of(folder) == own_id and (run.state.server or _output_root(RunFolder(folder)) == root)
        ]
        if staying := [folder for folder in copies if folder not in going]:
            yield Item(run.path, files, remark=f"its MLflow run stays, since {staying[0]} is the same run")
        else:
            mirror.require_unregistered()
            yield Item(run.path, files, mirror, "with its MLflow run")


def _id_of(folder: Path) -> str | None:
    with suppress(*DAMAGE):
        return RunFolder(folder).state.id
    return None


def _output_root(run: RunFolder) -> Path:
    with suppress(*DAMAGE):
        return Path(run.config()["output_root"])
    return (run.path / run.state.to_output_root).resolve()
