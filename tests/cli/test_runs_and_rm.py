"""Listing runs, and removing them."""

import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow import MlflowClient
from rich.filesize import decimal

from irmanet.launch import job
from irmanet.runs.folder import Run, locked
from irmanet.runs.listing import differences
from irmanet.runs.mlflow.store import open_store
from tests.harness import AUTOENCODER, METHODS, finish, query, start, state_of, wait_until
from tests.permissions import unreadable

QUICK = (*AUTOENCODER, "trainer.max_epochs=1")
SWEEP = Path("outputs/runs/sweep")
FIRST, SECOND = SWEEP / "seed=0", SWEEP / "seed=1"


@pytest.fixture
def sweep(work, shared, warm, irmanet):
    """A sweep of two runs with its store. The copy keeps the hard links between runs and artifacts."""

    def train(folder):
        warm(folder)
        irmanet("train", "-m", *QUICK, "seed=0,1", f"hydra.sweep.dir={SWEEP}")
        Path("outputs").rename("moved")  # Or a copy of a run would go back to this store.

    root = shared("sweep-to-remove", train) / "moved"
    subprocess.run(["cp", "-a", root / "runs", root / "artifacts", root / "mlflow.db", "outputs"], check=True)
    open_store(work / "outputs")


def files_below(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


def bytes_below(*folders):
    statuses = [path.stat() for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    return sum({status.st_ino: status.st_size for status in statuses}.values())


def in_mlflow(root="outputs"):
    """The numbers of runs and of logged models."""
    count = "SELECT count(*) FROM {} WHERE lifecycle_stage = 'active'"
    return [query(f"{root}/mlflow.db", count.format(table))[0][0] for table in ("runs", "logged_models")]


def entries(out):
    return {lines.partition("\n")[0]: " ".join(lines.split()[1:]) for lines in re.split(r"\n(?=\S)", out)}


def test_runs_shows_what_tells_runs_apart_and_a_damaged_one_hides_nothing(sweep, irmanet):
    config = shutil.copytree(FIRST, Path("outputs/runs/small")) / "config.yaml"
    config.write_text(config.read_text().replace("batch_size: 8", "batch_size: 4"))
    irmanet("ensemble", FIRST, SECOND, "--out", "outputs/both")
    for name, damage in (("run.json", "{"), ("config.yaml", "- 1"), ("metrics.json", "null")):
        (shutil.copytree(FIRST, Path("outputs", name)) / name).write_text(damage)
    out = irmanet("runs").out
    listed, accuracy = entries(out), Run(SECOND).metrics()["test/accuracy"]
    assert re.fullmatch(
        rf"FINISHED accuracy {accuracy:.1%} [\d.]+ .B synthetic demo model.batch_size=8 seed=1",
        listed[str(SECOND)],
    )
    assert listed["outputs/runs/small"].endswith("demo model.batch_size=4 seed=0")
    assert listed["outputs/both"].endswith("ensemble of 2")
    assert sum(entry.startswith("DAMAGED") for entry in listed.values()) == 3
    assert max(map(len, out.splitlines())) <= 100
    assert "holds no runs" in irmanet("runs", "nowhere", expect=1).err


@given(st.lists(st.fixed_dictionaries({key: st.sampled_from("ab") for key in ("model", "model.lr", "seed")})))
def test_runs_with_other_settings_never_look_alike(runs):
    distinct = [{tuple(sorted(run.items())) for run in shown} for shown in (runs, differences(runs))]
    assert len(distinct[0]) == len(distinct[1])


@pytest.mark.slow
def test_commands_that_only_read_load_no_torch(work, trained, demo_table):
    code = """
import sys
from irmanet.cli import main

run, table = sys.argv[1:]
for command in ("runs", "report"):
    assert main([command, run]) == 0
    assert not {"torch", "mlflow"} & sys.modules.keys(), command
assert main(["check", table]) == 0
assert "torch" not in sys.modules, "check"
import irmanet.runs.removal
assert "torch" not in sys.modules, "rm"
"""
    subprocess.run([sys.executable, "-c", code, trained("autoencoder"), demo_table], check=True)


@pytest.mark.slow
def test_a_live_run_is_refused_and_once_killed_is_not_listed_as_running(work, irmanet):
    process = start(
        "train",
        *AUTOENCODER,
        "trainer.max_epochs=9999",
        "trainer.checkpoint_seconds=0",
        "hydra.run.dir=run",
        cwd=work,
    )
    try:
        wait_until((work / "run/checkpoints/previous.ckpt").exists)
        assert "RUNNING" in irmanet("runs", "run").out
        assert "in use" in irmanet("rm", "run", "--yes", expect=1).err
    finally:
        process.kill()
        finish(process)
    assert "KILLED" in irmanet("runs", "run").out
    irmanet("rm", "run", "--yes")
    assert not (work / "run").exists()
    assert in_mlflow() == [0, 0]


@pytest.mark.parametrize("method", METHODS)
def test_rm_leaves_nothing_of_any_method(work, irmanet, trained, method):
    shutil.copytree(trained(method), "copy")
    irmanet("rm", "copy", "--yes")
    assert not (work / "copy").exists(), files_below("copy")


def test_rm_frees_what_it_says_and_leaves_the_rest_working(sweep, irmanet, monkeypatch):
    irmanet("ensemble", FIRST, SECOND, "--out", "both")
    with monkeypatch.context() as patch:
        patch.setattr(job, "_train", lambda *_: 1 / 0)
        irmanet("resume", FIRST, "trainer.max_epochs=2", expect=1)
    before = bytes_below(SWEEP, "outputs/artifacts")
    said = irmanet("rm", FIRST, "--yes").out
    assert said == f"Freed {decimal(before - bytes_below(SWEEP, 'outputs/artifacts'))}.\n"
    assert irmanet("resume", SWEEP).out.count("FINISHED") == 2
    assert in_mlflow() == [2, 2]
    irmanet("rm", SWEEP, "--yes")
    assert [*Path("outputs/runs").iterdir(), *files_below("outputs/artifacts")] == []
    assert in_mlflow() == [0, 0]
    irmanet("predict", "both", min(Path("outputs").glob("cache/demo/*/images/*")))
    irmanet("rm", "both", "--yes")
    assert not Path("both").exists()


def test_rm_asks_and_one_refusal_keeps_everything(sweep, irmanet, monkeypatch):
    Path("other").mkdir()
    Path("other/run.json").write_text('{"format": 1, "name": "another program"}')
    before = files_below(".")
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    assert "--yes" in irmanet("rm", FIRST, expect=1).err
    for folder in (".", "outputs", "outputs/runs", FIRST / "model", FIRST / "run.json", "nowhere"):
        assert "is not a run" in irmanet("rm", SECOND, folder, "--yes", expect=1).err
    assert "not written by irmanet" in irmanet("rm", SECOND, "other", "--yes", expect=1).err
    with locked(SWEEP):
        assert "in use" in irmanet("rm", FIRST, "--yes", expect=1).err
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})
    monkeypatch.setattr(sys, "stdin", terminal("\ny\n"))
    irmanet("rm", FIRST, expect=1)
    assert files_below(".") == before
    irmanet("rm", FIRST)
    assert not FIRST.exists()


def test_rm_keeps_a_users_files_in_a_folder_of_their_own(work, irmanet):
    irmanet("train", *QUICK, "split.folds=2", "hydra.run.dir=.")
    (work / "index").rename(work / "elsewhere")
    (work / "index").symlink_to("elsewhere")
    added = {"notes.txt", "job.log", "model/card.md", "pictures/figure.png", "checkpoints/epoch3.ckpt"}
    for name in added:
        (work / name).write_text("mine")
    added |= {f"elsewhere/{name}" for name in files_below("elsewhere")}
    assert "holds other files: checkpoints, elsewhere" in irmanet("rm", ".", "--yes").err
    assert {name for name in files_below(".") if not name.startswith(("outputs/", "index/"))} == added
    assert in_mlflow() == [0, 0]


def test_rm_calls_an_unreadable_file_unreadable_and_an_edited_one_changed(sweep, irmanet):
    (FIRST / "split.csv").write_text("edited")
    with unreadable(FIRST / "predictions.csv"):
        said = irmanet("rm", FIRST, "--yes").err
    assert "as changed or not written by irmanet: split.csv." in said
    assert re.search(r"as unreadable.*: predictions.csv.\n", said)


def test_the_mlflow_run_goes_with_the_last_copy_in_its_own_store(sweep, irmanet):
    shutil.copytree("outputs", "backup")
    irmanet("rm", "backup/runs/sweep", "--yes")
    assert (in_mlflow("backup"), in_mlflow()) == ([0, 0], [2, 2])
    shutil.copytree(FIRST, "outside")
    assert "MLflow run stays" in irmanet("rm", "outside", "--yes").err
    shutil.copytree(FIRST, "outputs/kept")
    irmanet("rm", FIRST, "--yes")
    assert in_mlflow() == [2, 2]
    assert len(list(Path("outputs/artifacts/models").rglob("weights.safetensors"))) == 2
    irmanet("rm", "outputs/kept", "--yes")
    assert in_mlflow() == [1, 1]


def test_a_registered_model_keeps_its_run(sweep, work, irmanet):
    uri = open_store(work / "outputs")
    client = MlflowClient(uri, uri)
    client.create_registered_model("annotator")
    client.create_model_version("annotator", f"runs:/{state_of(SECOND)['mlflow_run_id']}/model")
    assert "registered as annotator version 1" in irmanet("rm", SWEEP, "--yes", expect=1).err
    assert Run(FIRST).finished
    client.delete_model_version("annotator", "1")
    client.delete_run(state_of(FIRST)["mlflow_run_id"])
    irmanet("rm", SWEEP, "--yes")
    assert files_below("outputs/artifacts") == set()


def test_format_1_is_listed_and_removed(tmp_path, monkeypatch, irmanet):
    shutil.unpack_archive(Path(__file__).parents[1] / "formats/format-1.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    listed = entries(irmanet("runs").out)
    assert len(listed) == len(list(tmp_path.rglob("run.json"))) + 1
    assert {entry.split()[0] for entry in listed.values()} == {"FINISHED", "KILLED", "SCHEDULED"}
    Path("outputs/runs/network/splits.csv").write_text("A user's, since format 1 wrote none.")
    irmanet("rm", *listed, "--yes")
    assert files_below("outputs/runs") | files_below("outputs/stopped") == {"network/splits.csv"}
    assert in_mlflow() == [0, 0]


def test_a_part_or_a_flag_that_only_one_run_has_tells_it_apart():
    added = {
        "recipe.loss._target_": "my.Loss",
        "trainer.callbacks.a._target_": "my.Hook",
        "trainer.min_epochs": "3",
    }
    assert differences([added, {"recipe.loss": "focal"}]) == [added, {"recipe.loss": "focal"}]
    argument = {"recipe.loss.gamma": "1"}
    assert differences([added | argument, added]) == [argument, {}]


def test_a_report_finds_the_runs_that_are_listed_at_any_depth(work, irmanet, trained):
    shutil.copytree(trained("autoencoder"), work / "outputs/runs/march/first")
    assert "first" in irmanet("runs", "outputs").out
    assert "autoencoder" in irmanet("report", "outputs").out


def test_runs_and_report_both_follow_a_link_to_runs_elsewhere(work, irmanet, trained):
    (work / "outputs/linked").symlink_to(
        shutil.copytree(trained("autoencoder"), work / "elsewhere/run").parent
    )
    (work / "outputs/again").symlink_to(work / "outputs")
    assert list(entries(irmanet("runs", "outputs").out)) == ["outputs/linked/run"]
    assert "autoencoder" in irmanet("report", "outputs").out
