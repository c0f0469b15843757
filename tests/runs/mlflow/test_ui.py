import shutil
import socket
import sqlite3
from contextlib import closing

import pytest

from irmanet.runs.mlflow.store import open_store
from irmanet.runs.mlflow.ui import shared_page, store_uri
from tests.harness import assert_mirrored, query
from tests.runs.mlflow.test_changes_in_mlflow import publish


def test_a_missing_store_and_a_busy_port_are_explained(work, irmanet):
    assert "holds no runs" in irmanet("ui", "--output-root", "elsewhere", expect=1).err
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "--port" in irmanet("ui", "--port", busy.getsockname()[1], expect=1).err


def test_the_store_works_and_moves_without_its_default_experiment(work, new_run, client):
    publish(new_run("first"))
    client.delete_experiment("0")
    assert shared_page(store_uri(work / "outputs")).startswith("/#/experiments/1/runs")
    with closing(sqlite3.connect("outputs/mlflow.db")) as store, store:
        store.execute("DELETE FROM experiments WHERE experiment_id = 0")  # As `mlflow gc` does.
    assert query(work / "outputs/mlflow.db", "SELECT name FROM experiments") == [("irmanet",)]
    moved = (work / "outputs").rename(work / "moved")
    assert shared_page(store_uri(moved)).startswith("/#/experiments/1/runs")
    publish(new_run(work / "second", moved))
    assert_mirrored(work / "second", moved / "mlflow.db")
    assert len(list(moved.glob("artifacts/*/artifacts/metrics.json"))) == 2
    assert not (work / "outputs").exists()


@pytest.mark.slow
def test_a_store_can_be_made_again_in_a_folder_with_any_name(tmp_path):
    root = tmp_path / "100% größer?"
    for _ in range(2):
        shutil.rmtree(root, ignore_errors=True)
        open_store(root)
        assert query(root / "mlflow.db", "SELECT name FROM experiments") == [("Default",)]
    assert list(tmp_path.iterdir()) == [root]
