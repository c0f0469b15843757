"""The embedded MLflow store: one SQLite file and a folder of artifacts below ``output_root``."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from irmanet.errors import IrmanetError
from irmanet.files import exclusive, replacing
from irmanet.tracking.moves import relocate
from irmanet.tracking.schema import is_outdated, sqlite_uri, upgrade

DATABASE = "mlflow.db"
ID_TAG = "irmanet.id"
EXPERIMENT_KIND = ("mlflow.experimentKind", "custom_model_development")
# Any of them can be deleted, Default too. Those that users made may keep their artifacts elsewhere.
_OWN_LOCATIONS = """
    SELECT artifact_location FROM experiments WHERE experiment_id = 0
    OR experiment_id IN (SELECT experiment_id FROM runs JOIN tags USING (run_uuid) WHERE key = ?)
    OR experiment_id IN (SELECT experiment_id FROM experiment_tags WHERE key = ? AND value = ?)
"""
_DEFAULT_LOCATION = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
_ARTIFACT_ROOT = re.compile(r"(file:.*/artifacts)(/\d+)?")


def configured_server() -> str | None:
    """``MLFLOW_TRACKING_URI`` without a password, which must not be written into a run."""
    uri = os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        return None
    credentials, at, _ = urlsplit(uri).netloc.rpartition("@")
    return uri.replace(credentials + at, "", 1)


def server_uri(recorded: str | None) -> str | None:
    """A run's server. The environment's URI may carry the password that the recorded one lacks."""
    return os.environ["MLFLOW_TRACKING_URI"] if recorded and recorded == configured_server() else recorded


def is_file(uri: str) -> bool:
    return uri != "databricks" and urlsplit(uri).scheme in ("", "file", "sqlite")


def has_store(output_root: Path) -> bool:
    return (output_root / DATABASE).is_file()


def artifact_root(output_root: Path) -> str:
    return (output_root / "artifacts").as_uri()


def open_store(output_root: Path, follow_move: bool = True) -> str:
    """The store's tracking URI, after creating the store if there is none, or upgrading it if need be.

    Args:
        follow_move: Whether to write the new place of a moved ``output_root`` into the store.
    """
    database, root = output_root / DATABASE, artifact_root(output_root)
    # Two jobs that set up the schema at once, or a kill during it, would leave a file that never opens.
    with exclusive(database):
        if not database.exists() or not database.stat().st_size:
            from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

            with replacing(database) as partial:
                partial.with_name(f"{partial.name}-journal").unlink(missing_ok=True)
                SqlAlchemyStore(sqlite_uri(partial), root).engine.dispose()
        with _connected(database) as store:
            if is_outdated(store, database):
                _require_embedded(store, database)
                upgrade(store, database)
            for former in _former_roots(store, root) if follow_move else ():
                relocate(store, former, root)
    return sqlite_uri(database)


def former_roots(output_root: Path) -> set[str]:
    """The URIs at which the store still takes its artifacts to be, after ``output_root`` has moved."""
    with _connected(output_root / DATABASE) as store:
        return _former_roots(store, artifact_root(output_root))


@contextmanager
def _connected(database: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(database, timeout=60)) as store, store:
            yield store
    except sqlite3.Error as error:
        raise IrmanetError(f"{database} cannot be used as MLflow's store: {error}.") from error


def _former_roots(store: sqlite3.Connection, root: str) -> set[str]:
    locations = store.execute(_OWN_LOCATIONS, [ID_TAG, *EXPERIMENT_KIND]).fetchall()
    return {match[1] for (location,) in locations if (match := _ARTIFACT_ROOT.fullmatch(location))} - {root}


def _require_embedded(store: sqlite3.Connection, database: Path) -> None:
    """MLflow gives its own default database this name too, so ``output_root`` may hold a user's."""
    made_here = all(_ARTIFACT_ROOT.fullmatch(location) for (location,) in store.execute(_DEFAULT_LOCATION))
    if not (made_here or store.execute("SELECT 1 FROM tags WHERE key = ?", [ID_TAG]).fetchone()):
        raise IrmanetError(
            f"{database} is of an older MLflow, and irmanet did not make it. Name another output_root, "
            f"or back it up and run `mlflow db upgrade {sqlite_uri(database)}`."
        )
