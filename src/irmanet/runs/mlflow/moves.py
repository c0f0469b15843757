"""Rewrites the store's absolute paths in SQL after ``output_root`` has moved. Most have no MLflow call."""

from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection
from urllib.parse import urlsplit
from urllib.request import url2pathname

from irmanet.runs.folder import RunFolder
from irmanet.runs.listing import DAMAGE
from irmanet.runs.mlflow.description import DESCRIPTION_TAG, FOLDER_TAG, described

_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def relocate(store: Connection, old: str, new: str) -> None:
    """Replace the URI of the artifact folder in the store, and update the paths of runs that moved along."""
    for table, column in _LOCATIONS:
        store.execute(
            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
            f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
            {"old": old, "new": new},
        )
    # The output root may have moved alone, or with the folder that it is in.
    moves = list(zip(local_path(old).parents[:2], local_path(new).parents[:2], strict=False))
    for run_id, tag in store.execute(
        "SELECT run_uuid, value FROM tags WHERE key = ?", [FOLDER_TAG]
    ).fetchall():
        for was, now in moves:
            with suppress(*DAMAGE):
                run = RunFolder(now / Path(tag).relative_to(was))
                if run.state.mlflow_run_id == run_id:
                    _retag(store, run_id, run)
                    break


def _retag(store: Connection, run_id: str, run: RunFolder) -> None:
    tags = dict(store.execute("SELECT key, value FROM tags WHERE run_uuid = ?", [run_id]))
    description = described(tags, run_id, str(run.path), run.finished, run.state.error)
    store.executemany(
        "UPDATE tags SET value = ? WHERE run_uuid = ? AND key = ?",
        [(str(run.path), run_id, FOLDER_TAG), (description, run_id, DESCRIPTION_TAG)],
    )


def local_path(uri: str) -> Path:
    return Path(url2pathname(urlsplit(uri).path))
