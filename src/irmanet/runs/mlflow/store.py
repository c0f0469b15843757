"""Where runs are tracked: on a server, or in the embedded store, a SQLite file and a folder of artifacts.

This module holds all that depends on MLflow's schema, SQL tables and store classes. It uses them where the
public client has no call, or would migrate a database that is not irmanet's. Importing it loads no MLflow.
"""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from importlib import import_module, resources
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import url2pathname

from irmanet.core.files import exclusive, replacing
from irmanet.core.terminal import log
from irmanet.errors import IrmanetError
from irmanet.runs.folder import DAMAGE, Run
from irmanet.runs.layout import DATABASE
from irmanet.runs.mlflow.tags import (
    DESCRIPTION_TAG,
    EXPERIMENT_KIND,
    FOLDER_TAG,
    ID_TAG,
    described,
    next_step,
)

_ARTIFACT_ROOT = re.compile(r"(file:.*/artifacts)(/\d+)?")
_DEFAULT_LOCATION = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
# Any experiment can be deleted, even Default. Users' experiments may keep their artifacts elsewhere.
_IRMANET_LOCATIONS = f"""{_DEFAULT_LOCATION}
    OR experiment_id IN (SELECT experiment_id FROM runs JOIN tags USING (run_uuid) WHERE key = ?)
    OR experiment_id IN (SELECT experiment_id FROM experiment_tags WHERE key = ? AND value = ?)
"""
_TAGS_OF_RUN = "SELECT key, value FROM tags WHERE run_uuid = ?"
_RUNS = "SELECT a.value, b.value FROM tags a JOIN tags b USING (run_uuid) WHERE a.key = ? AND b.key = ?"
_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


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


def local_path(uri: str) -> Path:
    return Path(url2pathname(urlsplit(uri).path))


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
                SqlAlchemyStore(_sqlite_uri(partial), root).engine.dispose()
        with _connected(database) as store:
            if _is_outdated(store, database):
                _require_embedded(store, database)
                _upgrade(store, database)
            for former in _former_roots(store, root) if follow_move else ():
                _relocate(store, former, root)
    return _sqlite_uri(database)


def artifact_path(uri: str, output_root: Path) -> Path:
    """Return where the store's artifacts are now, without recording a move: the disk may be full."""
    root = artifact_root(output_root)
    with _connected(output_root / DATABASE) as store:
        for former in _former_roots(store, root):
            if uri.startswith(f"{former}/"):
                return local_path(root + uri.removeprefix(former))
    return local_path(uri)


def stored_tags(mlflow_run_id: str, folder: Path) -> dict[str, str]:
    """Return a run's tags, or none if the folder has no store that knows the run."""
    return dict(_peek(folder, _TAGS_OF_RUN, mlflow_run_id))


def stored_runs(folder: Path) -> list[dict[str, str]]:
    """Return the id and the folder, as tags, of each run that a folder's store knows."""
    return [{ID_TAG: known, FOLDER_TAG: place} for known, place in _peek(folder, _RUNS, ID_TAG, FOLDER_TAG)]


def source_run(model_id: str, folder: Path) -> str | None:
    """Return the id of the run that logged a model, if the folder has a store that knows the model."""
    rows = _peek(folder, "SELECT source_run_id FROM logged_models WHERE model_id = ?", model_id)
    return rows[0][0] if rows else None


def _peek(folder: Path, query: str, *values: str) -> list[Any]:
    """Query a database that may be missing, or another project's, without creating or migrating it."""
    uri = f"{(folder / DATABASE).as_uri()}?mode=rw"
    with suppress(OSError, sqlite3.Error), closing(sqlite3.connect(uri, timeout=60, uri=True)) as store:
        return store.execute(query, values).fetchall()
    return []


@contextmanager
def _connected(database: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(database, timeout=60)) as store, store:
            yield store
    except sqlite3.Error as error:
        raise IrmanetError(f"{database} cannot be used as MLflow's store: {error}.") from error


def _sqlite_uri(database: Path) -> str:
    """Build a database's URI. SQLAlchemy unquotes the path only from 2.1 on."""
    return f"sqlite:///{quote(database.as_posix(), safe='/: ')}"


def _is_outdated(store: sqlite3.Connection, database: Path) -> bool:
    """Whether an older MLflow wrote the store. Refuses a store that a newer MLflow wrote."""
    newest, *older = _known_revisions()
    if (revision := _revision(store)) not in (newest, *older):
        raise IrmanetError(
            f"{database} was written by a newer MLflow than the installed {_mlflow_version()}. "
            "Upgrade it with `pip install --upgrade mlflow`."
        )
    return revision != newest


def _require_embedded(store: sqlite3.Connection, database: Path) -> None:
    """Refuse a database that irmanet did not create. MLflow's default database has the same name."""
    made_here = all(_ARTIFACT_ROOT.fullmatch(location) for (location,) in store.execute(_DEFAULT_LOCATION))
    if not (made_here or store.execute("SELECT 1 FROM tags WHERE key = ?", [ID_TAG]).fetchone()):
        raise IrmanetError(
            f"{database} was written by an older MLflow, and not for irmanet. Name another output_root, "
            f"or back it up and run `mlflow db upgrade {_sqlite_uri(database)}`."
        )


def _upgrade(store: sqlite3.Connection, database: Path) -> None:
    """Upgrade a copy, and write it back in one transaction. The store as it was stays beside it.

    MLflow's migrations are not transactional, so one that is cut short would leave a store that never opens.
    """
    # Until the connection closes, no other process can write what the copy would lack.
    store.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
    backup = database.with_name(f"{database.stem}-backup-{_revision(store)}{database.suffix}")
    log(f"Upgrading {database} for MLflow {_mlflow_version()}. The old store is kept as {backup.name}.")
    with replacing(backup) as partial, closing(sqlite3.connect(partial)) as old:
        shutil.copymode(database, partial)
        store.backup(old)
    with tempfile.TemporaryDirectory(prefix=".partial-upgrade-", dir=database.parent) as folder:
        copy = shutil.copyfile(backup, Path(folder, database.name))
        command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", _sqlite_uri(copy)]
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if ended.returncode:
            causes = [line for line in ended.stderr.splitlines() if "Error" in line] or ["it was stopped"]
            raise IrmanetError(
                f"{database} is unchanged, since `mlflow db upgrade` failed on a copy ({causes[-1][:200]}). "
                "Fix that cause, or install the MLflow that wrote it."
            )
        with closing(sqlite3.connect(copy)) as upgraded:
            upgraded.backup(store)


def _revision(store: sqlite3.Connection) -> str | None:
    return store.execute("SELECT max(version_num) FROM alembic_version").fetchone()[0]


@cache
def _known_revisions() -> list[str]:
    """List the revisions of the installed MLflow's migrations, the newest first."""
    from alembic.script import ScriptDirectory

    scripts = ScriptDirectory(str(resources.files("mlflow") / "store" / "db_migrations"))
    return [script.revision for script in scripts.walk_revisions()]


def _mlflow_version() -> str:
    return import_module("mlflow").__version__


def _former_roots(store: sqlite3.Connection, root: str) -> set[str]:
    """Return the outdated artifact URIs that the store still has after its output root has moved."""
    locations = store.execute(_IRMANET_LOCATIONS, [ID_TAG, *EXPERIMENT_KIND]).fetchall()
    return {match[1] for (location,) in locations if (match := _ARTIFACT_ROOT.fullmatch(location))} - {root}


def _relocate(store: sqlite3.Connection, old: str, new: str) -> None:
    """Replace the URI of the artifact folder in the store, and update the paths of runs that moved along."""
    for table, column in _PATH_COLUMNS:
        store.execute(
            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
            f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
            {"old": old, "new": new},
        )
    # The output root may have moved alone, or with the folder that it is in.
    moves = list(zip(local_path(old).parents[:2], local_path(new).parents[:2], strict=False))
    folders = store.execute("SELECT run_uuid, value FROM tags WHERE key = ?", [FOLDER_TAG]).fetchall()
    for run_id, tag in folders:
        for was, now in moves:
            with suppress(*DAMAGE):
                run = Run(now / Path(tag).relative_to(was))
                if run.state.mlflow_run_id == run_id:
                    _retag(store, run_id, run)
                    break


def _retag(store: sqlite3.Connection, run_id: str, run: Run) -> None:
    tags = dict(store.execute(_TAGS_OF_RUN, [run_id]))
    description = described(tags, run_id, str(run.path), next_step(run, with_folder=True))
    store.executemany(
        "UPDATE tags SET value = ? WHERE run_uuid = ? AND key = ?",
        [(str(run.path), run_id, FOLDER_TAG), (description, run_id, DESCRIPTION_TAG)],
    )
