"""Clusters, containers and Windows, as far as one machine can stand in for them."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from irmanet.core.environment import cgroup_limits
from irmanet.core.hardware import Hardware
from irmanet.core.signals import Interrupted, stop_request
from irmanet.launch import launchers, sweep, worker
from irmanet.launch.hydra.launcher import chosen_launcher
from tests.harness import NETWORK
from tests.launch.shell_task import ShellTask

V1, V2 = "memory.limit_in_bytes", "memory.max"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slurm/job_7/step_0", {f"slurm/job_7/{V2}": 4096, f"slurm/job_7/step_0/{V2}": "max"}),
        ("0::/", {V2: 4096}),
        (
            "5:cpu:/other\n4:memory:/job/step\n0::/",
            {f"memory/job/{V1}": 4096, f"memory/job/step/{V1}": 2**63},
        ),
        ("4:memory:/docker/unseen", {f"memory/{V1}": 4096, f"memory/other/{V1}": 1}),
    ],
)
def test_memory_is_the_tightest_limit_of_the_enclosing_cgroups(tmp_path, monkeypatch, membership, files):
    contents = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": n for name, n in files.items()}
    assert cgroup_limits(tmp_path) == []
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr("irmanet.core.environment.cgroup_limits", lambda: cgroup_limits(tmp_path))
    assert Hardware(accelerator="cpu", devices=1, precision="auto", compile=None).memory == 4096


@pytest.fixture
def submitted(work, monkeypatch):
    """The scripts that reach a stand-in for Slurm, whose jobs all end at once without running."""
    programs = {
        "sbatch": f'cat "$1" >> {work}/scripts; echo "Submitted batch job $$"',
        "srun": "true",
        "squeue": "true",
    }
    (work / "bin").mkdir()
    for name, body in programs.items():
        (work / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (work / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{work / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("submitit.Job.done", lambda job: True)
    monkeypatch.setattr("submitit.Job.exception", lambda job: None)
    monkeypatch.setattr("submitit.Job.result", lambda job: None)
    return work / "scripts"


@pytest.mark.slow
def test_a_tuning_submits_one_batch_and_stops_if_it_never_runs(irmanet, submitted, work):
    search = ("hydra/sweeper=optuna", "recipe.lr=interval(0.001,0.01)", "hydra.sweep.dir=search")
    ended = irmanet("train", "-m", *NETWORK, *search, "hydra/launcher=submitit_slurm", expect=1)
    assert "--array=0-3" in submitted.read_text()
    assert len([*work.glob("search/*/run.json")]) == 4
    assert "Continue with: irmanet resume search" in ended.out


def test_launcher_settings_refer_to_each_jobs_own_config_also_on_resume(irmanet, submitted, work):
    slurm = (
        "hydra/launcher=submitit_slurm",
        "hydra.job.name=mine",
        "hydra.launcher.comment=${model.name}-${seed}",
    )
    ended = irmanet("train", "-m", *NETWORK, "seed=3,4", *slurm, "hydra.sweep.dir=sweep", expect=1)
    assert "Launching 2 jobs" in ended.err
    for line in (
        "--comment=test_resnet-3",
        "--comment=test_resnet-4",
        "--job-name=mine",
        f"{work}/sweep/.submitit",
    ):
        assert line in submitted.read_text()
    submitted.unlink()
    (work / "sweep").rename(work / "moved")
    irmanet("resume", "moved", "hydra.launcher.name=${input.size}", expect=1)
    for line in ("--comment=test_resnet-4", "--job-name=48", f"{work}/moved/.submitit"):
        assert line in submitted.read_text()


def test_slurm_is_asked_for_each_jobs_nodes_and_on_resume_either_key_changes_them(irmanet, submitted, work):
    slurm = ("hydra/launcher=submitit_slurm", "hydra.sweep.dir=sweep")
    ended = irmanet("train", "-m", *NETWORK, "trainer.num_nodes=2,3", *slurm, expect=1)
    assert "adds each job to MLflow once it has ended" in ended.err
    assert re.findall(r"--nodes=(\d)", submitted.read_text()) == ["2", "3"]
    for change in ("hydra.launcher.nodes=4", "trainer.num_nodes=1"):
        submitted.unlink()
        irmanet("resume", "sweep", change, expect=1)
        assert re.findall(r"--nodes=(\d)", submitted.read_text()) == [change[-1]]


@pytest.fixture
def slurm_job(tmp_path, monkeypatch):
    """Runs a shell command as the job of a worker that Slurm has started in this process."""
    for name, value in {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "7"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(launchers, "_squeue", lambda *_: "COMPLETING N/A")
    monkeypatch.setattr(stop_request, "_when_deferred", None)  # A worker defers signals for good.
    with stop_request.listening():
        yield lambda command: launchers._Requeued(ShellTask(tmp_path, [tmp_path], command=command))(0)


def test_a_preempted_worker_leaves_no_result_unless_its_job_has_finished(slurm_job):
    with pytest.raises(Interrupted):
        slurm_job("kill $PPID; exec sleep 60")
    assert stop_request.received == [signal.SIGTERM]
    stop_request.received.clear()
    assert slurm_job("touch finished; kill $PPID; exec sleep 60") is None


def test_parallel_jobs_get_as_many_cards_as_each_asks_for(work, irmanet, monkeypatch):
    cards = {}

    def start(folder, held, imports, share, output):
        cards[folder.name] = share["CUDA_VISIBLE_DEVICES"]
        return subprocess.Popen(["true"])

    def on_gpus(task, settings, on_gpu, *rest):
        launchers.hand_over(task, settings, True, *rest)

    monkeypatch.setattr(launchers, "_visible_gpus", lambda: list("0123"))
    monkeypatch.setattr(launchers, "launch_with_plugin", lambda _, home, job, n: list(map(job, range(n))))
    monkeypatch.setattr(sweep, "hand_over", on_gpus)
    monkeypatch.setattr(worker, "_start", start)
    monkeypatch.setattr(stop_request, "_when_deferred", None)
    irmanet("train", "-m", *NETWORK, "trainer.devices=1,2,4", "hydra/launcher=joblib", expect=1)
    assert cards == {"trainer.devices=1": "0", "trainer.devices=2": "0,1", "trainer.devices=4": "0,1,2,3"}


@pytest.mark.slow
def test_local_submitit_jobs_get_a_card_each_and_wait_for_a_free_one(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    monkeypatch.chdir(Path(__file__).parents[2])  # The workers import the task from there.
    folders = [tmp_path / name for name in "abc"]
    for folder in folders:
        folder.mkdir()
    command = "mkdir ../busy-$CUDA_VISIBLE_DEVICES && sleep 1 && rmdir ../busy-$CUDA_VISIBLE_DEVICES"
    task = ShellTask(tmp_path, folders, command=f"{command} && printf $CUDA_VISIBLE_DEVICES > finished")
    launcher = chosen_launcher(["hydra/launcher=submitit_local"], None, tmp_path)
    launchers.hand_over(task, [launcher] * 3, on_gpu=True, devices=1)
    assert {(folder / "finished").read_text() for folder in folders} <= {"4", "5"}


@pytest.mark.parametrize(
    ("value", "message"), [("${seed}", "differs between"), ("${sed}", "'sed' not found")]
)
def test_a_launcher_setting_without_one_value_is_refused_before_any_run(work, irmanet, value, message):
    launcher = ("hydra/launcher=joblib", f"hydra.launcher.n_jobs={value}")
    assert message in irmanet("train", "-m", *NETWORK, "seed=1,2", *launcher, expect=1).err
    assert not (work / "outputs/runs").exists()


WITHOUT_UNIX_SIGNALS = """
import pathlib, signal, subprocess, sys
del signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGKILL
from irmanet.launch.worker import RunTask

sys.executable = "true"
RunTask(pathlib.Path(), [pathlib.Path(sys.argv[1])], [], None).run(0)
"""


def test_a_worker_needs_no_signal_that_windows_lacks(trained, tmp_path):
    (tmp_path / "run.json").write_bytes((trained("autoencoder") / "run.json").read_bytes())
    ended = subprocess.run(
        [sys.executable, "-c", WITHOUT_UNIX_SIGNALS, tmp_path], capture_output=True, text=True
    )
    assert ended.stderr.endswith("finished\n")
