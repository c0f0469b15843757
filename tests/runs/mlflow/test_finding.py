"""`resume RUN_ID`, from other folders and after moves."""

import json
import shutil

import pytest

from irmanet.errors import IrmanetError
from irmanet.runs.mlflow.finding import find_run
from tests.harness import state_of


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """A run in a copy of its output root, whose store still names the original."""
    original = trained("autoencoder")
    shutil.copytree(original, tmp_path / "outputs/runs/autoencoder")
    shutil.copy(original.parents[1] / "mlflow.db", tmp_path / "outputs")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "outputs/runs/autoencoder"


@pytest.mark.parametrize("place", [".", "notes/deep", "outputs", "outputs/runs"])
def test_a_moved_run_is_found_from_any_folder_of_its_project(run, irmanet, tmp_path, monkeypatch, place):
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(tmp_path / place)
    assert find_run(state_of(run)["mlflow_run_id"], None) == run
    assert "FINISHED" in irmanet("resume", state_of(run)["mlflow_run_id"]).out


def test_a_renamed_run_is_found_and_not_the_one_in_its_place(run):
    state = state_of(run)
    renamed = shutil.copytree(run, run.parents[1] / "kept/best")
    (run / "run.json").write_text(json.dumps({**state, "id": "another"}))
    assert find_run(state["mlflow_run_id"], None) == renamed
    shutil.copytree(renamed, run.with_name("backup"))
    with pytest.raises(IrmanetError, match="copies of this run"):
        find_run(state["mlflow_run_id"], None)


def test_an_output_root_elsewhere_is_asked_for_and_a_foreign_database_left_alone(run, irmanet, tmp_path):
    run_id = state_of(run)["mlflow_run_id"]
    (tmp_path / "outputs").rename(tmp_path / "else?where #1")
    (tmp_path / "mlflow.db").touch()
    assert "output_root=" in irmanet("resume", run_id, expect=1).err
    assert find_run(run_id, tmp_path / "else?where #1") == tmp_path / "else?where #1/runs/autoencoder"
    assert (tmp_path / "mlflow.db").read_bytes() == b""
