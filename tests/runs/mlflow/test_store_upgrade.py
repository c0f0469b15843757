"""The embedded store after MLflow was upgraded or downgraded."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import mlflow
import pytest
from alembic import command
from alembic.config import Config
from mlflow import MlflowClient
from mlflow.store.tracking.dbmodels.initial_models import Base
from sqlalchemy import create_engine

from irmanet.errors import IrmanetError
from irmanet.runs.mlflow.store import open_store

DATABASE = Path("outputs/mlflow.db")
OLDER = "bf29a5ff90ea"


@pytest.fixture(scope="module")
def older_schema(tmp_path_factory):
    """Made as MLflow makes a store, but only with its migrations up to an earlier one."""
    database, config = tmp_path_factory.mktemp("older") / "mlflow.db", Config()
    engine = create_engine(f"sqlite:///{database}")
    Base.metadata.create_all(engine)
    engine.dispose()
    config.set_main_option("script_location", str(Path(mlflow.__file__).parent / "store/db_migrations"))
    config.set_main_option("sqlalchemy.url", str(engine.url))
    command.upgrade(config, OLDER)
    return database


@pytest.fixture
def older_store(work, older_schema):
    shutil.copy(older_schema, DATABASE)
    execute(
        "INSERT INTO experiments (experiment_id, name, artifact_location, lifecycle_stage) "
        f"VALUES (0, 'Default', '{work.as_uri()}/outputs/artifacts/0', 'active'), (1, 'knees', '', 'active')"
    )


def execute(statement):
    with closing(sqlite3.connect(DATABASE)) as store, store:
        store.execute(statement)


def content(database):
    with closing(sqlite3.connect(database)) as store:
        return list(store.iterdump())


@pytest.mark.slow
def test_an_older_store_is_upgraded_and_kept_as_a_backup(older_store, work):
    before = content(DATABASE)
    uri = open_store(work / "outputs")
    assert content(f"outputs/mlflow-backup-{OLDER}.db") == before != content(DATABASE)
    assert MlflowClient(uri).get_experiment("1").name == "knees"


def test_an_upgrade_that_fails_halfway_leaves_the_store_as_it_was(older_store, work, monkeypatch):
    def failing(command, **_):
        Path(command[-1].removeprefix("sqlite:///")).write_text("half")
        return subprocess.CompletedProcess(command, 1, "", "OperationalError: database or disk is full")

    before = DATABASE.read_bytes()
    monkeypatch.setattr(subprocess, "run", failing)
    with pytest.raises(IrmanetError, match=r"is unchanged.*disk is full"):
        open_store(work / "outputs")
    assert DATABASE.read_bytes() == before


def test_a_users_own_database_of_that_name_is_not_upgraded(older_store, irmanet):
    execute("UPDATE experiments SET artifact_location = '/project/mlruns/0'")
    before = DATABASE.read_bytes()
    assert "mlflow db upgrade sqlite:///" in irmanet("ui", "--port", -1, expect=1).err
    assert DATABASE.read_bytes() == before


def test_a_store_of_a_newer_mlflow_is_refused_with_the_way_out(work, irmanet):
    execute("UPDATE alembic_version SET version_num = 'later'")
    assert "pip install --upgrade mlflow" in irmanet("ui", "--port", -1, expect=1).err


def test_a_damaged_store_is_named(work, irmanet):
    DATABASE.write_text("no database" * 100)
    assert "mlflow.db cannot be used" in irmanet("ui", "--port", -1, expect=1).err
