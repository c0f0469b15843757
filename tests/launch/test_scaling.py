"""Launchers, DDP and an MLflow server, each with its real processes."""

import os
import signal
import sys
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest
from mlflow import MlflowClient
from mlflow.pyfunc import load_model

from irmanet.core.files import read_csv
from tests.harness import (
    AUTOENCODER,
    FOREST,
    NETWORK,
    assert_mirrored,
    assert_same_result,
    curves_of,
    finish,
    free_port,
    kill_tree,
    metrics_of,
    mlflow_statuses,
    server,
    start,
    state_of,
    wait_until,
)

pytestmark = pytest.mark.slow
LONG = ("trainer.max_epochs=60", "model.autoencoder.patience=null", "model.mlp.patience=null")


def job_process(launch, folder_name):
    children = psutil.Process(launch.pid).children(recursive=True)
    for child in children:
        with suppress(psutil.NoSuchProcess):  # A short-lived helper of a library.
            if any(word.endswith(folder_name) for word in child.cmdline()):
                return child
    raise LookupError(folder_name)


@pytest.mark.soak
def test_four_parallel_jobs_finish_on_an_empty_store_and_cache(tmp_path):
    parallel = (
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=4",
        "scheme=technical,directional,anatomical,irma",
    )
    assert finish(start("train", "-m", *AUTOENCODER, *parallel, cwd=tmp_path)) == 0, (
        tmp_path / "log"
    ).read_text()
    assert mlflow_statuses(tmp_path / "outputs/mlflow.db") == ["FINISHED"] * 4
    assert len(list(tmp_path.glob("outputs/cache/stages*/autoencoder*"))) == 1


def test_parallel_jobs_outlive_a_killed_one_and_stop_together_on_sigterm(work):
    sweep = ("train", "-m", *AUTOENCODER, *LONG, "seed=0,1,2", "hydra.sweep.dir=sweep")
    process = start(*sweep, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", cwd=work)
    wait_until((work / "sweep/seed=0/checkpoints/last.ckpt").exists)
    job_process(process, "seed=0").kill()
    wait_until((work / "sweep/seed=2/checkpoints/last.ckpt").exists)
    process.terminate()
    assert finish(process) == 143, (work / "log").read_text()
    assert state_of(work / "sweep/seed=2")["status"] == "KILLED"
    assert "RUNNING" not in mlflow_statuses(work / "outputs/mlflow.db")
    assert finish(start("resume", "sweep", "hydra/launcher=basic", cwd=work)) == 0
    assert mlflow_statuses(work / "outputs/mlflow.db") == ["FINISHED"] * 3


@pytest.mark.soak
def test_parallel_jobs_stop_when_their_launcher_is_killed(work):
    sweep = (
        "train",
        "-m",
        *AUTOENCODER,
        *LONG,
        "trainer.max_epochs=9999",
        "seed=0,1",
        "hydra.sweep.dir=sweep",
    )
    process = start(*sweep, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", cwd=work)
    wait_until(lambda: len(list(work.glob("sweep/*/checkpoints/last.ckpt"))) >= 1)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    try:
        wait_until(lambda: "RUNNING" not in mlflow_statuses(work / "outputs/mlflow.db"), seconds=60)
        assert "KILLED" in mlflow_statuses(work / "outputs/mlflow.db")
    finally:
        for child in children:
            kill_tree(child.pid)


def test_ddp_in_a_sweep_scores_each_image_once_logs_one_run_and_resumes(work):
    ddp = ("trainer.accelerator=cpu", "trainer.devices=2", "trainer.max_epochs=20", "recipe.head.epochs=0")
    process = start("train", "-m", *NETWORK, *ddp, "recipe.lr=3e-3", "hydra.sweep.dir=sweep", cwd=work)
    wait_until(lambda: any(work.glob("sweep/*/checkpoints/last.ckpt")) or not process.is_alive())
    process.terminate()
    assert finish(process) == 143, (work / "log").read_text()
    assert mlflow_statuses(work / "outputs/mlflow.db") == ["KILLED"]
    assert finish(start("resume", "sweep", cwd=work)) == 0, (work / "log").read_text()
    (run,) = (work / "sweep").glob("*/")
    images = [row["image_id"] for row in read_csv(run / "predictions.csv")]
    assert len(images) == len(set(images)) == metrics_of(run)["test/images"] == 12
    assert metrics_of(run)["train/accuracy"] > 0.4
    assert [step for name, step in curves_of(run) if name == "finetune/val_loss"] == list(range(4, 81, 4))
    assert_mirrored(run, work / "outputs/mlflow.db")
    assert "Traceback" not in (work / "log").read_text()


def test_ddp_needs_no_file_descriptor_for_each_tensor(work):
    (work / "many.py").write_text(
        "import resource, torch\nfrom pytorch_lightning import Callback\nclass Tensors(Callback):\n"
        "    def __init__(self):\n        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))\n"
        "        self.tensors = [torch.zeros(1) for _ in range(1300)]\n"
    )
    ddp = ("trainer.accelerator=cpu", "trainer.devices=2", "trainer.callbacks.a._target_=many.Tensors")
    assert finish(start("train", *NETWORK, *ddp, "recipe.head.epochs=0", cwd=work)) == 0


def test_a_mistake_under_ddp_is_one_message_too(work):
    ddp = ("trainer.accelerator=cpu", "trainer.devices=2", "recipe.head.epochs=0", "recipe.lr=1e30")
    assert finish(start("train", *NETWORK, *ddp, "hydra.run.dir=run", cwd=work)) == 1
    assert state_of(work / "run")["error"].startswith("Training diverged")


@pytest.mark.soak
def test_submitit_requeues_a_job_whose_time_is_up(work, irmanet):
    irmanet("train", *AUTOENCODER, *LONG, "output_root=elsewhere", "hydra.run.dir=whole")
    sweep = ("train", "-m", *AUTOENCODER, *LONG, "hydra/launcher=submitit_local", "hydra.sweep.dir=sweep")
    process = start(*sweep, cwd=work)
    wait_until(lambda: any(work.glob("sweep/*/checkpoints/last.ckpt")) or not process.is_alive())
    children = psutil.Process(process.pid).children(recursive=True)
    next(child for child in children if "irmanet.launch.job" in child.cmdline()).parent().send_signal(
        signal.SIGUSR2
    )
    assert finish(process) == 0, (work / "log").read_text()
    (run,) = (work / "sweep").glob("model*/")
    assert (run / "job.log").read_text().count("was stopped") == 1
    assert_same_result(run, work / "whole")
    assert_mirrored(run, work / "outputs/mlflow.db")


def test_submitit_names_a_job_that_ran_out_of_time_and_waits_for_the_others(work):
    launcher = (
        "hydra/launcher=submitit_local",
        "+hydra.launcher.max_num_timeout=0",
        "hydra.launcher.timeout_min=5",
    )
    process = start("train", "-m", *AUTOENCODER, "seed=0,1", *launcher, "hydra.sweep.dir=sweep", cwd=work)

    wait_until(lambda: len(list(work.glob("sweep/*/job.log"))) == 2 or not process.is_alive())
    time.sleep(0.5)
    slow = job_process(process, "seed=1")
    slow.suspend()
    job_process(process, "seed=0").parent().send_signal(signal.SIGUSR2)
    wait_until(lambda: "timed-out" in (work / "log").read_text())
    slow.resume()
    assert finish(process) == 1
    assert state_of(work / "sweep/seed=1")["status"] == "FINISHED"
    assert "seed=0: Job not requeued because: timed-out" in (work / "log").read_text()
    assert "Traceback" not in (work / "log").read_text()


def assert_a_killed_sweep_resumes_and_loads_back(work, irmanet):
    """Leaves the server's runs as it found them, but for the deleted ones."""
    client, run = MlflowClient(), work / "killed/seed=1"
    arguments = ("train", "-m", *AUTOENCODER, "trainer.checkpoint_seconds=0", "seed=0,1")
    sweep = start(*arguments, "trainer.max_epochs=8", "hydra.sweep.dir=killed", cwd=work, **os.environ)
    wait_until((run / "checkpoints/last.ckpt").exists)
    sweep.kill()
    finish(sweep)
    run_id = state_of(run)["mlflow_run_id"]
    description = client.get_run(run_id).data.tags["mlflow.note.content"]
    assert f"irmanet resume {run_id} " in description
    assert "killed" not in description
    irmanet("resume", run_id)
    assert_mirrored(run, work / "server.db")
    (logged,) = client.get_run(run_id).outputs.model_outputs
    image = min(work.glob("outputs/cache/demo/*/images/*"))
    irmanet("predict", run_id, image, "--out", "expected.csv")
    for uri in (f"runs:/{run_id}/model", f"models:/{logged.model_id}"):
        answer = load_model(uri).predict(pd.DataFrame({"image": [image.read_bytes()]}))
        assert answer["prediction"][0] == read_csv(work / "expected.csv")[0]["prediction"]
    irmanet("rm", "killed", "--yes")
    assert client.get_run(run_id).info.lifecycle_stage == "deleted"
    assert len(client.search_logged_models(["1"])) == 3


def test_a_server_gets_the_runs_but_no_radiograph_and_catches_up_after_an_outage(work, irmanet, monkeypatch):
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
    command += [
        "--backend-store-uri",
        f"sqlite:///{work}/server.db",
        "--artifacts-destination",
        work / "served",
    ]
    ended = irmanet("train", "-m", *AUTOENCODER, "seed=0,1", "hydra.sweep.dir=sweep")
    assert "MLflow could not be updated" in ended.err
    assert "irmanet resume sweep" in ended.out
    with server(command, port, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"):
        irmanet("resume", "sweep")
        assert not any((work / "served").rglob("matches.png"))
        irmanet("train", *FOREST, "tracking.upload_pictures=true")
        assert len(list((work / "served").rglob("matches.png"))) == 1
        assert irmanet("ui").out.startswith(f"{os.environ['MLFLOW_TRACKING_URI']}/#/experiments/1/runs")
        assert len(MlflowClient().search_runs(["1"])) == 3
        assert_a_killed_sweep_resumes_and_loads_back(work, irmanet)
        last = start("train", *AUTOENCODER, *LONG, "hydra.run.dir=cut", cwd=work, **os.environ)
        wait_until((work / "cut/checkpoints/last.ckpt").exists)
    assert finish(last) == 0
    assert mlflow_statuses(work / "server.db") == ["FINISHED"] * 5 + ["RUNNING"]
    assert "Try again when MLflow works" in irmanet("rm", "cut", "--yes", expect=1).err
    with server(command, port, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"):
        irmanet("resume", "cut")
    for run in (work / "sweep/seed=0", work / "sweep/seed=1", work / "cut"):
        assert_mirrored(run, work / "server.db")
    assert mlflow_statuses(work / "outputs/mlflow.db") == []
