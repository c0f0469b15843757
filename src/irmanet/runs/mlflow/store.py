"""The embedded MLflow store: one SQLite file, kept at the installed schema, and a folder of artifacts."""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urlsplit

import mlflow
from alembic.script import ScriptDirectory
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Run
from mlflow.store.entities import PagedList

from irmanet.core.files import exclusive, replacing
from irmanet.core.terminal import log
from irmanet.errors import IrmanetError
from irmanet.runs.folder import RunState
from irmanet.runs.mlflow.moves import relocate

DATABASE = "mlflow.db"
ID_TAG = "irmanet.id"
EXPERIMENT_KIND = ("mlflow.experimentKind", "custom_model_development")
# Any experiment can be deleted, even Default. Users' experiments may keep their artifacts elsewhere.
_OWN_LOCATIONS = """
    SELECT artifact_location FROM experiments WHERE experiment_id = 0
    OR experiment_id IN (SELECT experiment_id FROM runs JOIN tags USING (run_uuid) WHERE key = ?)
    OR experiment_id IN (SELECT experiment_id FROM experiment_tags WHERE key = ? AND value = ?)
"""
_DEFAULT_LOCATION = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
_ARTIFACT_ROOT = re.compile(r"(file:.*/artifacts)(/\d+)?")

Found = TypeVar("Found")
_EXPERIMENTS_PER_SEARCH = 100  # Servers and databases limit how many one search may name.


def sqlite_uri(database: Path) -> str:
    """Build a database's URI. SQLAlchemy unquotes the path only from 2.1 on."""
    return f"sqlite:///{quote(database.as_posix(), safe='/: ')}"


def is_outdated(store: sqlite3.Connection, database: Path) -> bool:
    """Whether an older MLflow wrote the store. Refuses a store that a newer MLflow wrote."""
    newest, *older = _known_revisions()
    if (revision := _revision(store)) not in (newest, *older):
        raise IrmanetError(
            f"{database} was written by a newer MLflow than the installed {mlflow.__version__}. "
            "Upgrade it with `pip install --upgrade mlflow`."
        )
    return revision != newest


def upgrade(store: sqlite3.Connection, database: Path) -> None:
    """Upgrade a copy, and write it back in one transaction. The store as it was stays beside it.

    MLflow's migrations are not transactional, so one that is cut short would leave a store that never opens.
    """
    # Until the connection closes, no other process can write what the copy would lack.
    store.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
    backup = database.with_name(f"{database.stem}-backup-{_revision(store)}{database.suffix}")
    log(f"Upgrading {database} for MLflow {mlflow.__version__}. The old store is kept as {backup.name}.")
    with replacing(backup) as partial, closing(sqlite3.connect(partial)) as old:
        shutil.copymode(database, partial)
        store.backup(old)
    with tempfile.TemporaryDirectory(prefix=".partial-upgrade-", dir=database.parent) as folder:
        copy = shutil.copyfile(backup, Path(folder, database.name))
        command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", sqlite_uri(copy)]
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if ended.returncode:
            causes = [line for line in ended.stderr.splitlines() if "Error" in line] or ["it was stopped"]
            raise IrmanetError(
                f"{database} is unchanged, since `mlflow db upgrade` failed on a copy ({causes[-1][:200]}). "
                "Mend that, or install the MLflow that wrote it."
            )
        with closing(sqlite3.connect(copy)) as upgraded:
            upgraded.backup(store)


def _revision(store: sqlite3.Connection) -> str | None:
    return store.execute("SELECT max(version_num) FROM alembic_version").fetchone()[0]


@cache
def _known_revisions() -> list[str]:
    """List the revisions of the installed MLflow's migrations, the newest first."""
    scripts = ScriptDirectory(Path(mlflow.__file__).parent / "store" / "db_migrations")
    return [script.revision for script in scripts.walk_revisions()]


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
    """Return the outdated artifact URIs that the store still has after ``output_root`` has moved."""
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
    """Refuse a database that irmanet did not create. MLflow's default database has the same name."""
    made_here = all(_ARTIFACT_ROOT.fullmatch(location) for (location,) in store.execute(_DEFAULT_LOCATION))
    if not (made_here or store.execute("SELECT 1 FROM tags WHERE key = ?", [ID_TAG]).fetchone()):
        raise IrmanetError(
            f"{database} is of an older MLflow, and irmanet did not make it. Name another output_root, "
            f"or back it up and run `mlflow db upgrade {sqlite_uri(database)}`."
        )


def all_pages(search: Callable[..., PagedList[Found]]) -> Iterator[Found]:
    """Every result of a search that takes a ``page_token``."""
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page


def experiment_batches(client: MlflowClient, view: int) -> list[list[str]]:
    """The ids of all experiments, as many at a time as a search for runs takes."""
    ids = [experiment.experiment_id for experiment in all_pages(partial(client.search_experiments, view))]
    return [ids[at : at + _EXPERIMENTS_PER_SEARCH] for at in range(0, len(ids), _EXPERIMENTS_PER_SEARCH)]


def runs_of(client: MlflowClient, irmanet_id: str, view: int) -> Iterator[Run]:
    """The MLflow runs that mirror an irmanet run, in any experiment."""
    for experiments in experiment_batches(client, view):
        yield from all_pages(partial(client.search_runs, experiments, tagged_with(irmanet_id), view))


def recorded_run(client: MlflowClient, state: RunState) -> Run | None:
    """The MLflow run whose id is in ``run.json``, deleted or not, if the store has it."""
    try:
        return client.get_run(state.mlflow_run_id) if state.mlflow_run_id else None
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise


def tagged_with(irmanet_id: str) -> str:
    """The filter for the runs and the models that mirror one of irmanet's runs."""
    return f"tags.`{ID_TAG}` = '{irmanet_id}'"
