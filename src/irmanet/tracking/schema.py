"""Brings the embedded store to the schema of the installed MLflow, which refuses to open any other."""

import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path
from urllib.parse import quote

import mlflow
from alembic.script import ScriptDirectory

from irmanet.errors import IrmanetError
from irmanet.files import replacing
from irmanet.terminal import tell


def sqlite_uri(database: Path) -> str:
    """SQLAlchemy unquotes the path only from 2.1 on."""
    return f"sqlite:///{quote(database.as_posix(), safe='/: ')}"


def is_outdated(store: sqlite3.Connection, database: Path) -> bool:
    """Whether an older MLflow wrote the store. Refuses one of a newer MLflow."""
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
    tell(f"Upgrading {database} for MLflow {mlflow.__version__}. The old store is kept as {backup.name}.")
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
    """Those of the installed MLflow's migrations, the newest first."""
    scripts = ScriptDirectory(Path(mlflow.__file__).parent / "store" / "db_migrations")
    return [script.revision for script in scripts.walk_revisions()]
