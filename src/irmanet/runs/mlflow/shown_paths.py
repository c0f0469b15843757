"""Finds a run's folder from what MLflow's pages show, since artifacts lack its index and checkpoints."""

import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from irmanet.errors import IrmanetError
from irmanet.runs.mlflow.moves import local_path

_RUN_ID = "[0-9a-f]{32}"
_ARTIFACTS = re.compile(
    rf"(?P<root>.*)/artifacts/(?:(?P<run>{_RUN_ID})|models/(?P<model>m-{_RUN_ID}))/artifacts(?P<inner>/model)?"
)


def shown_folder(text: str) -> tuple[Path, bool]:
    """The folder that a path, a ``file://`` URI or a run id stands for, and whether its model/ was named."""
    path = local_path(text) if text.startswith("file:/") else Path(text)
    if re.fullmatch(_RUN_ID, text) and not path.exists():
        if folder := _find(text, None):
            return folder, False
        raise IrmanetError(f"No run with the MLflow id {text} is known here. Name the run's folder.")
    if shown := _ARTIFACTS.fullmatch(path.absolute().as_posix()):
        root = Path(shown["root"]).resolve()
        if (run_id := shown["run"] or _source_run(shown["model"], root)) and (folder := _find(run_id, root)):
            return folder, bool(shown["model"] or shown["inner"])
    return path, False


def _find(run_id: str, output_root: Path | None) -> Path | None:
    from irmanet.runs.mlflow.finding import find_run  # It loads MLflow, which a plain path does not need.

    with suppress(IrmanetError):
        return find_run(run_id, output_root)
    return None


def _source_run(model_id: str, root: Path) -> str | None:
    database = f"{(root / 'mlflow.db').as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(database, timeout=60, uri=True)) as store:
        for (run_id,) in store.execute(
            "SELECT source_run_id FROM logged_models WHERE model_id = ?", [model_id]
        ):
            return run_id
    return None
