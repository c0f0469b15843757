import shutil
from pathlib import Path

import psutil
import pytest

from irmanet.errors import IrmanetError
from irmanet.launch import shards, worker
from tests.archive.test_prediction_cache import INDEX, PREDICT, written
from tests.harness import finish, shard_process, start, wait_until
from tests.slurm import private_slurm

BASIC = ("--shards", "4", "hydra/launcher=basic")


@pytest.fixture
def failures(monkeypatch, passes):
    """Shards run in this process, since each new one takes seconds. Lists those to stop after two images."""
    stopping = []

    def run_here(task, number):
        folder = task.folders[number]
        (folder / "job.log").touch()
        passes.stop_after = passes.count + 2 if folder.name in stopping else None
        try:
            shards.run_shard(folder, shards.Order.parse(task.order))
        except KeyboardInterrupt:
            stopping.remove(folder.name)
        passes.stop_after = None

    monkeypatch.setattr(worker.Task, "run", run_here)
    return stopping


@pytest.mark.slow
@pytest.mark.parametrize("line", [PREDICT, INDEX])
def test_shards_are_retried_and_merge_to_what_one_process_writes(
    irmanet, run, images, passes, failures, line
):
    Path("disk/0005-broken.png").write_text("no image")
    failures += ["shard-2", "shard-2", "shard-4"]
    assert "Trying again with 1 of 4 shards" in irmanet(line[0], run, *BASIC, *line[1:], expect=1).err
    assert passes.count == 20
    Path("out").rename("merged")
    irmanet(line[0], run, *line[1:], expect=1)
    assert written("merged") == written()


def test_a_shard_that_keeps_failing_is_named_and_loses_nothing(irmanet, run, images, passes, failures):
    failures += ["shard-1"] * 3
    command = ("predict", run, *PREDICT[1:])
    assert "shard-1 failed 3 times" in irmanet(*command, "--shards", "2", BASIC[-1], expect=1).err
    assert not Path("out/a.csv").exists()
    irmanet(*command)
    assert passes.count == 20


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("hydra/launcher=nowhere", "Could not find"),
        ("hydra.launcher.partition=a", "Could not override"),
        ("hydra.launcher.n_jobs=1,2", "one value"),
        ("hydra.launcher.n_jobs=many", "n_jobs"),
        ("hydra.run.dir=a", "hydra.launcher"),
    ],
)
def test_a_wrong_override_is_named_before_any_work(irmanet, run, images, override, message):
    assert message in irmanet("predict", run, *PREDICT[1:], "--shards", "2", override, expect=1).err
    assert not Path("out").exists()


def assert_shards_survive_a_kill(irmanet, work, run, *sharding, **environment):
    process = start("index", run, *INDEX[1:], *sharding, cwd=work, **environment)
    shard_process(work).kill()
    assert finish(process, 400) == 0, (work / "log").read_text()
    assert "Trying again with 1 of" in (work / "log").read_text()
    Path("out").rename("merged")
    irmanet("index", run, *INDEX[1:])
    assert written("merged") == written()


@pytest.mark.slow
def test_a_killed_shard_is_retried_under_joblib(irmanet, work, run, images):
    assert_shards_survive_a_kill(irmanet, work, run, "--shards", "2", "hydra.launcher.n_jobs=2")


@pytest.mark.soak
@pytest.mark.skipif(not shutil.which("slurmctld"), reason="needs Slurm's daemons and munge")
def test_a_killed_shard_is_retried_under_slurm(irmanet, work, run, images):
    with private_slurm() as variables:
        launcher = "hydra/launcher=submitit_slurm"
        assert_shards_survive_a_kill(irmanet, work, run, "--shards", "4", launcher, **variables)


@pytest.mark.slow
def test_a_shard_that_does_not_see_the_archive_fails(irmanet, run, images, failures, monkeypatch):
    run_here = worker.Task.run

    def unmounted(task, number):
        Path("disk").rename("away")
        with pytest.raises(IrmanetError, match="sees none of"):
            run_here(task, number)
        Path("away").rename("disk")

    monkeypatch.setattr(worker.Task, "run", unmounted)
    assert "failed 3 times" in irmanet("predict", run, *PREDICT[1:], *BASIC, expect=1).err


@pytest.mark.soak
def test_a_shard_on_this_machine_ends_with_its_command(work, run, images):
    process = start("index", run, *INDEX[1:], "--shards", "1", cwd=work)
    shard = shard_process(work)
    process.kill()
    wait_until(lambda: not shard.is_running() or shard.status() == psutil.STATUS_ZOMBIE)
    assert not list(work.glob("out/*/*/*/finished"))
