"""Finds a run's folder, even after a move, from its MLflow run id."""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path

from mlflow import MlflowClient, MlflowException

from irmanet.core.files import read_json, write_json
from irmanet.errors import IrmanetError, first_few
from irmanet.runs.folder import RunFolder
from irmanet.runs.mlflow.description import FOLDER_TAG
from irmanet.runs.mlflow.store import DATABASE, ID_TAG

_DEEPEST = 12
_SERVER_RUNS = ".server-runs"


def remember(mlflow_run_id: str, run: RunFolder, output_root: Path) -> None:
    """Record a run's folder below ``output_root``, since a server is not given the path."""
    record, tags = _record(mlflow_run_id, output_root), {ID_TAG: run.state.id, FOLDER_TAG: str(run.path)}
    if not record.exists() or read_json(record) != tags:
        write_json(record, tags)


def remembered(mlflow_run_id: str, output_root: Path) -> dict[str, str]:
    record = _record(mlflow_run_id, output_root)
    return read_json(record) if record.is_file() else {}


def forget(mlflow_run_id: str, output_root: Path) -> None:
    _record(mlflow_run_id, output_root).unlink(missing_ok=True)


def find_run(mlflow_run_id: str, output_root: Path | None) -> Path:
    """The run's folder. Without an ``output_root``, the working folder and its parents are tried."""
    parents = [Path.cwd(), *Path.cwd().parents]
    roots = [output_root] if output_root else [at for one in parents for at in (one / "outputs", one)]
    known = {root: tags for root in roots if ID_TAG in (tags := _tags_below(root, mlflow_run_id))}
    if not known and ID_TAG in (tags := _tags_on_server(mlflow_run_id)):
        known = {roots[0]: tags}
    if not known:
        place = f"in {output_root}" if output_root else "here or in a parent folder"
        raise IrmanetError(
            f"No run with the MLflow id {mlflow_run_id} is known {place}. "
            "Add output_root=FOLDER with the one that it was trained with, or name the run's folder."
        )
    for root, tags in known.items():
        if folder := _follow(tags, root):
            return folder
    raise IrmanetError(
        f"The run {mlflow_run_id} is neither where it was last seen nor below {next(iter(known))}. "
        "Name its folder, or add output_root=FOLDER."
    )


def _follow(tags: Mapping[str, str], root: Path) -> Path | None:
    """Locate a run. Folders near the root precede the recorded path, so a copy never resumes its original."""

    def is_it(folder: Path) -> bool:
        with suppress(IrmanetError, OSError, ValueError):
            return RunFolder(folder).state.id == tags[ID_TAG]
        return False

    recorded = Path(tags.get(FOLDER_TAG, root))
    endings = [Path(*recorded.parts[start:]) for start in range(1, len(recorded.parts))]
    if recorded.is_relative_to(root) and is_it(recorded):
        return recorded
    if moved := next(filter(is_it, (root / ending for ending in endings)), None):
        return moved
    found = sorted(filter(is_it, _runs_below(root)))
    if len(found) > 1:
        raise IrmanetError(f"There are copies of this run: {first_few(list(map(str, found)))}. Name one.")
    return next(filter(is_it, [*found, *(root.parent / ending for ending in endings), recorded]), None)


def _runs_below(root: Path) -> Iterator[Path]:
    for folder, subfolders, files in os.walk(root):
        if "run.json" in files:
            yield Path(folder)
        too_deep = len(Path(folder).relative_to(root).parts) >= _DEEPEST
        if too_deep or "run.json" in files or Path(folder) in (root / "cache", root / "artifacts"):
            subfolders.clear()


def _record(mlflow_run_id: str, root: Path) -> Path:
    return root / _SERVER_RUNS / f"{mlflow_run_id}.json"


def _tags_below(root: Path, mlflow_run_id: str) -> dict[str, str]:
    # A parent folder's database may be another project's, which MLflow's client would migrate.
    with suppress(OSError, sqlite3.Error):
        if (record := _record(mlflow_run_id, root)).is_file():
            return read_json(record)
        with closing(sqlite3.connect(f"{(root / DATABASE).as_uri()}?mode=rw", timeout=60, uri=True)) as store:
            return dict(store.execute("SELECT key, value FROM tags WHERE run_uuid = ?", [mlflow_run_id]))
    return {}


def _tags_on_server(mlflow_run_id: str) -> dict[str, str]:
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        with suppress(MlflowException):
            return MlflowClient(uri).get_run(mlflow_run_id).data.tags
    return {}
