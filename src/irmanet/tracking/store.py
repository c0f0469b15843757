"""The embedded MLflow store: one SQLite file and a folder of artifacts below ``output_root``."""

import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, urlsplit

from irmanet.files import exclusive, replacing
from irmanet.tracking.moves import relocate

DATABASE = "mlflow.db"
ID_TAG = "irmanet.id"
EXPERIMENT_KIND = ("mlflow.experimentKind", "custom_model_development")
# Any of them can be deleted, Default too. Those that users made may keep their artifacts elsewhere.
_OWN_LOCATIONS = """
    SELECT artifact_location FROM experiments WHERE experiment_id = 0
    OR experiment_id IN (SELECT experiment_id FROM runs JOIN tags USING (run_uuid) WHERE key = ?)
    OR experiment_id IN (SELECT experiment_id FROM experiment_tags WHERE key = ? AND value = ?)
"""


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


def open_store(output_root: Path) -> str:
    """The store's tracking URI, after creating the store if there is none."""
    database = output_root / DATABASE
    # Two jobs that set up the schema at once, or a kill during it, would leave a file that never opens.
    with exclusive(database):
        if not database.exists():
            from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

            with replacing(database) as partial:
                partial.with_name(f"{partial.name}-journal").unlink(missing_ok=True)
                SqlAlchemyStore(_uri(partial), artifact_root(output_root)).engine.dispose()
        _follow_move(database, artifact_root(output_root))
    return _uri(database)


def _uri(database: Path) -> str:
    """SQLAlchemy unquotes the path only from 2.1 on."""
    return f"sqlite:///{quote(database.as_posix(), safe='/: ')}"


def _follow_move(database: Path, root: str) -> None:
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        locations = connection.execute(_OWN_LOCATIONS, [ID_TAG, *EXPERIMENT_KIND]).fetchall()
        matches = (re.fullmatch(r"(file:.*/artifacts)(/\d+)?", location) for (location,) in locations)
        for recorded in {match[1] for match in matches if match} - {root}:
            relocate(connection, recorded, root)
