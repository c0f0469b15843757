"""Jobs under a real Slurm of two nodes, which the tests start on this machine."""

import os
import shutil
import subprocess

import psutil
import pytest

from tests.harness import (
    assert_mirrored,
    curves_of,
    finish,
    kill_tree,
    mlflow_statuses,
    start,
    state_of,
    wait_until,
)
from tests.launch.pacing import hold
from tests.launch.test_nodes import ONE_STAGE
from tests.slurm import private_slurm

pytestmark = [
    pytest.mark.soak,
    pytest.mark.skipif(not shutil.which("slurmctld"), reason="needs Slurm's daemons and munge"),
]
SWEEP = ("hydra/launcher=submitit_slurm", "hydra.sweep.dir=sweep", "hydra.sweep.subdir=${seed}")
SECONDS = 400


@pytest.fixture
def submit(work):
    """Starts a command that sees the Slurm."""
    commands = []

    def submit(*arguments):
        commands.append(start(*arguments, cwd=work, **submit.variables))
        return commands[-1]

    with private_slurm(nodes=2) as submit.variables:
        yield submit
        for command in commands:
            command.kill()


def preempt(submit):
    command = [
        "sbatch",
        "--partition=urgent",
        "--nodes=2",
        "--exclusive",
        "--output=/dev/null",
        "--wrap=true",
    ]
    subprocess.run(command, env=os.environ | submit.variables, check=True, capture_output=True)


def wait_until_held(work, command, rank):
    wait_until(lambda: (work / f"held-{rank}").exists() or not command.is_alive(), SECONDS)
    assert command.is_alive(), (work / "log").read_text()


def test_a_preempted_job_on_two_nodes_is_requeued_and_trains_as_two_processes_do(work, submit):
    command, run = (
        submit("train", "-m", *ONE_STAGE, hold(work), "trainer.num_nodes=2", *SWEEP),
        work / "sweep/0",
    )
    wait_until_held(work, command, rank=1)
    preempt(submit)
    wait_until(lambda: state_of(run)["status"] != "RUNNING", SECONDS)
    assert state_of(run)["status"] == "KILLED", (run / "job.log").read_text()
    (work / "go").touch()
    assert finish(command, SECONDS) == 0, (work / "log").read_text()
    assert (run / "job.log").read_text().count("was stopped") == 1
    assert_mirrored(run, work / "outputs/mlflow.db")

    assert finish(start("train", *ONE_STAGE, "trainer.devices=2", "hydra.run.dir=one", cwd=work)) == 0
    assert curves_of(run) == pytest.approx(curves_of(work / "one"), rel=1e-5)


def test_a_killed_node_ends_the_job_and_it_resumes_on_one_node(work, submit):
    command = submit(
        "train", "-m", *ONE_STAGE, hold(work), "trainer.num_nodes=2", "hydra.launcher.nodes=2", *SWEEP
    )
    wait_until_held(work, command, rank=1)
    run = work / "sweep/0"
    jobs = [
        process for process in psutil.process_iter(["cmdline"]) if str(run) in (process.info["cmdline"] or ())
    ]
    kill_tree(next(job for job in jobs if job.environ()["GROUP_RANK"] == "1").ppid())
    assert finish(command, SECONDS) == 1
    assert "was killed, or can no longer be reached" in state_of(run)["error"]
    assert mlflow_statuses(work / "outputs/mlflow.db") == ["FAILED"]
    (work / "go").touch()
    assert finish(submit("resume", "sweep", "trainer.num_nodes=1"), SECONDS) == 0, (work / "log").read_text()
    assert_mirrored(run, work / "outputs/mlflow.db")


def test_a_sweep_waits_for_jobs_preempted_with_grace_and_only_its_command_writes_sqlite(work, submit):
    command = submit(
        "train", "-m", *ONE_STAGE, hold(work), "seed=0,1", "hydra.launcher.partition=graceful", *SWEEP
    )
    wait_until_held(work, command, rank=0)
    runs = [work / "sweep/0", work / "sweep/1"]
    wait_until(lambda: all((run / "checkpoints/last.ckpt").exists() for run in runs), SECONDS)
    preempt(submit)
    wait_until(lambda: all(state_of(run)["status"] == "KILLED" for run in runs), SECONDS)
    assert mlflow_statuses(work / "outputs/mlflow.db") == []
    (work / "go").touch()
    assert finish(command, SECONDS) == 0, (work / "log").read_text()
    for run in runs:
        assert_mirrored(run, work / "outputs/mlflow.db")
