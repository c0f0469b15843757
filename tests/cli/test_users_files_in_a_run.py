"""What a user adds to a run's folder or changes in it outlasts resuming and ``rm``."""

import io
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient

from irmanet.core.files import write_json
from irmanet.core.outputs import output_folder
from irmanet.launch import job
from irmanet.runs.folder import Run
from irmanet.runs.mlflow.store import open_store
from tests.cli.test_runs_and_rm import QUICK, files_below, in_mlflow
from tests.harness import state_of

RUN = Path("run")
ADDED = {"folds.csv", "checkpoints/best.ckpt", "stages/mine.safetensors", "skipped.csv", "traceback.txt"}


@pytest.fixture
def finished(work, trained):
    return shutil.copytree(trained("autoencoder"), RUN)


def as_released():
    """Releases before the record wrote the same files, but for these two."""
    for name in (".written.json", "environment.json"):
        (RUN / name).unlink(missing_ok=True)


@pytest.fixture
def released(finished):
    as_released()


@pytest.fixture(scope="module")
def failed_once(tmp_path_factory, irmanet, warm):
    home = warm(tmp_path_factory.mktemp("failed"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setattr(job, "write_scores", lambda *_: 1 / 0)
        irmanet("train", *QUICK, "trainer.max_epochs=3", f"hydra.run.dir={RUN}", expect=1)
    return home


@pytest.fixture
def failed(tmp_path, monkeypatch, failed_once):
    """A run that has its stages, its checkpoints and its model, but no results yet."""
    monkeypatch.chdir(shutil.copytree(failed_once, tmp_path, dirs_exist_ok=True))


def put(*names, folder=RUN):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("a") as file:
            file.write("# mine\n")


def test_rm_keeps_and_names_what_was_added_or_changed(finished, irmanet):
    changed = {"predictions.csv", "config.yaml", "model/annotator.json"}
    put(*ADDED, *changed)
    said = irmanet("rm", RUN, "--yes").err
    assert files_below(RUN) == ADDED | changed
    assert all(name in said for name in ADDED | changed)


def test_rm_keeps_an_edit_that_leaves_size_and_time_as_they_were(finished, irmanet):
    table, before = RUN / "predictions.csv", (RUN / "predictions.csv").stat()
    table.write_bytes(table.read_bytes().replace(b"synthetic", b"SYNTHETIC"))
    os.utime(table, ns=(before.st_atime_ns, before.st_mtime_ns))
    irmanet("rm", RUN, "--yes")
    assert files_below(RUN) == {"predictions.csv"}


def test_rm_keeps_a_users_copy_of_a_runs_file(finished, irmanet):
    shutil.copy2(RUN / "predictions.csv", RUN / "folds.csv")
    shutil.copy2(RUN / "checkpoints/last.ckpt", RUN / "checkpoints/best.ckpt")
    irmanet("rm", RUN, "--yes")
    assert files_below(RUN) == {"folds.csv", "checkpoints/best.ckpt"}


def test_rm_keeps_a_checkpoint_with_other_weights(failed, irmanet):
    checkpoint = torch.load(RUN / "checkpoints/last.ckpt", weights_only=True)
    next(iter(checkpoint["state_dict"].values())).add_(1)
    with (RUN / "checkpoints/last.ckpt").open("wb") as file:
        torch.save(checkpoint, file)
    irmanet("rm", RUN, "--yes")
    assert files_below(RUN) == {"checkpoints/last.ckpt"}


def test_rm_keeps_a_file_that_is_changed_while_it_asks(finished, irmanet, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def readline(self):
            put("predictions.csv")
            return "y"

    monkeypatch.setattr(sys, "stdin", Terminal())
    irmanet("rm", RUN)
    assert files_below(RUN) == {"predictions.csv"}


def test_a_copy_with_new_times_is_removed_whole(work, trained, irmanet):
    shutil.copytree(trained("autoencoder"), RUN, copy_function=shutil.copy)
    irmanet("rm", RUN, "--yes")
    assert not RUN.exists()


def test_a_released_run_keeps_what_is_newer_than_its_end(released, irmanet):
    put(*ADDED, "predictions.csv")
    irmanet("rm", RUN, "--yes")
    assert files_below(RUN) == ADDED | {"predictions.csv"}


def test_a_released_run_keeps_older_files_whose_names_it_had_no_use_for(released, irmanet):
    put(*ADDED)
    for name in ADDED:
        os.utime(RUN / name, (0, 0))
    irmanet("rm", RUN, "--yes")
    assert files_below(RUN) == ADDED


def test_a_released_run_that_was_killed_outright_ends_with_its_last_checkpoint(released, irmanet):
    (RUN / "metrics.json").unlink()
    (RUN / "run.json").write_text(json.dumps(state_of(RUN) | {"status": "RUNNING", "ended": None}))
    os.utime(RUN / "run.json", (0, 0))
    put("predictions.csv")
    irmanet("rm", RUN, "--yes")
    assert files_below(RUN) == {"predictions.csv"}


def test_nothing_is_left_of_untouched_runs_of_format_2(tmp_path, monkeypatch, irmanet):
    shutil.unpack_archive(Path(__file__).parents[1] / "formats/format-2.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    runs = [path.parent for path in Path("outputs").rglob("run.json")]
    irmanet("rm", *runs, "--yes")
    assert {run: files_below(run) for run in runs if run.exists()} == {}


def test_a_released_copy_with_new_times_is_refused(released, irmanet):
    copy = shutil.copytree(RUN, "copy", copy_function=shutil.copy)
    assert "cannot be told from yours" in irmanet("rm", copy, "--yes", expect=1).err
    assert Run(Path(copy)).finished


@pytest.mark.parametrize("has_record", [True, False])
def test_files_put_there_before_a_resume_outlast_it_and_rm(failed, irmanet, has_record):
    if not has_record:
        as_released()
    mine = {
        "folds.csv",
        "stages/notes.txt",
        "model/card.md",
        "checkpoints/best.ckpt",
        "checkpoints/a.damaged",
    }
    put(*mine, "predictions.csv")
    assert "kept as kept-predictions.csv" in irmanet("resume", RUN).err
    assert files_below(RUN / "stages") == {"notes.txt"}
    irmanet("rm", RUN, "--yes")
    mine.add("kept-predictions.csv")
    assert {name: (RUN / name).read_text() for name in files_below(RUN)} == dict.fromkeys(mine, "# mine\n")
    assert files_below("outputs/artifacts") == set()


def test_a_users_metrics_do_not_finish_a_run(failed, irmanet):
    (RUN / "metrics.json").write_text("{}")
    assert "FAILED" in irmanet("runs", RUN).out


def test_what_a_user_logged_to_mlflow_outlasts_rm(failed, tmp_path, irmanet):
    client = MlflowClient(open_store(tmp_path / "outputs"))
    put("folds.csv", folder=tmp_path)
    for folder in (None, "pictures"):
        client.log_artifact(state_of(RUN)["mlflow_run_id"], "folds.csv", folder)
    irmanet("rm", RUN, "--yes")
    left = {name.partition("/artifacts/")[2] for name in files_below("outputs/artifacts")}
    assert left == {"folds.csv", "pictures/folds.csv"}


def test_a_sweep_does_not_overwrite_a_users_file_of_its_name(work, irmanet):
    put("sweep.json")
    refusal = irmanet("train", "-m", *QUICK, f"hydra.sweep.dir={RUN}", expect=1).err
    assert ("not written by irmanet" in refusal, (RUN / "sweep.json").read_text()) == (True, "# mine\n")


def test_a_sweep_keeps_a_users_log_and_search_json(work, trained, irmanet):
    Run(shutil.copytree(trained("autoencoder"), work / "sweep/job")).update(sweep="sweep")
    write_json(work / "sweep/sweep.json", {"format": 1, "launcher": {}})
    put("search.json", "job/job.log", folder=work / "sweep")
    irmanet("rm", "sweep", "--yes")
    assert files_below("sweep") == {"search.json", "job/job.log"}


@pytest.mark.parametrize("has_record", [True, False])
def test_an_ensemble_keeps_what_was_changed(work, irmanet, has_record):
    with output_folder(RUN, "ensemble", force=False) as partial:
        put("predictions.csv", "classes.csv", folder=partial)
        write_json(partial / "ensemble.json", {"format": 1, "members": []})
    if not has_record:
        (RUN / ".irmanet").unlink()
    put("predictions.csv")
    later = (RUN / "ensemble.json").stat().st_mtime + 1
    os.utime(RUN / "predictions.csv", (later, later))
    irmanet("rm", RUN, "--yes")
    assert files_below(RUN) == {"predictions.csv"}


@pytest.mark.parametrize("edited", [False, True])
def test_a_jobs_log_goes_unless_it_was_edited(finished, irmanet, edited):
    Run(RUN).open_log()
    (RUN / "job.log").write_text("epoch 1")
    Run(RUN).close_log()
    put(*["job.log"] * edited)
    irmanet("rm", RUN, "--yes")
    assert RUN.exists() == edited


@pytest.mark.slow
def test_rm_frees_space_before_it_writes(failed, irmanet):
    ended = subprocess.run(
        [sys.executable, "-B", "-m", "irmanet", "rm", RUN, "--yes"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
        capture_output=True,
        text=True,
    )
    assert "models and results are deleted" in ended.stderr
    assert {name for name in files_below(RUN) if name[0] != "."} == {"run.json", "config.yaml"}
    irmanet("rm", RUN, "--yes")
    assert (RUN.exists(), in_mlflow()) == (False, [0, 0])
