"""One run on several machines under torchrun."""

import os
import pickle
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from irmanet.core import nodes as nodes_module
from irmanet.core.nodes import nodes
from irmanet.core.nodes.work import read_work, written_work
from irmanet.core.plugins.instantiate import importing_from
from irmanet.errors import IrmanetError
from tests.harness import (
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
    start,
    state_of,
    wait_until,
)
from tests.launch.namespaces import two_nodes
from tests.launch.pacing import hold

ONE_STAGE = (*NETWORK, "recipe.head.epochs=0", "trainer.accelerator=cpu")


@pytest.fixture
def cluster(work):
    with two_nodes(work) as cluster:
        yield cluster


def wait_for_checkpoint(run, agents):
    wait_until(lambda: (run / "checkpoints/last.ckpt").exists() or agents[0].poll() is not None, 240)


def start_nodes(work, *arguments, count=2):
    """Start a command with the variables that torchrun sets. Each node logs to a folder named by its rank."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GROUP_WORLD_SIZE": str(count)}
    for rank in range(count):
        (work / str(rank)).mkdir()
    arguments += (f"output_root={work / 'outputs'}", f"hydra.run.dir={work / 'run'}")
    return [start(*arguments, cwd=work / str(rank), GROUP_RANK=str(rank), **meeting) for rank in range(count)]


SLURM = ("-m", "hydra/launcher=submitit_slurm")


@pytest.mark.parametrize(
    ("count", "per_node", "arguments", "message"),
    [
        (
            1,
            1,
            ["trainer.num_nodes=2"],
            "only this node runs the command. Start it on each node with `torchrun",
        ),
        (2, 1, [], "has started 2 nodes, but trainer.num_nodes is 1"),
        (2, 4, ["trainer.num_nodes=2", "trainer.devices=2"], "Set trainer.devices=4, or leave out --nproc"),
        (2, 1, ["-m", "trainer.num_nodes=2", "hydra/launcher=joblib"], "Leave out hydra/launcher"),
        (1, 1, [*SLURM, "hydra.launcher.nodes=2"], "Set trainer.num_nodes=2"),
        (1, 1, [*SLURM, "hydra.launcher.tasks_per_node=2"], "tasks_per_node must be 1"),
    ],
)
def test_other_nodes_than_were_started_are_refused_before_any_run(
    tmp_path, irmanet, monkeypatch, count, per_node, arguments, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(nodes, "count", count)
    monkeypatch.setattr(nodes, "per_node", per_node)
    assert message in irmanet("train", *NETWORK, *arguments, expect=1).err
    assert not (tmp_path / "outputs").exists()


def test_a_node_with_another_torch_is_refused_and_told_why(monkeypatch):
    sent, versions = {}, nodes_module._versions() | {"torch": "2.0"}
    link = SimpleNamespace(name="Node 1", said={"versions": versions}, send=sent.update)
    monkeypatch.setattr(nodes, "_links", [link])
    with pytest.raises(IrmanetError, match=r"Node 1 has torch 2\.0, but node 0 has") as refusal:
        nodes.lead(lambda: True)
    assert sent == {"ended": [1, str(refusal.value)]}


def test_a_node_unpickles_only_work_that_its_user_wrote(tmp_path, monkeypatch):
    with written_work(partial(int, "7"), tmp_path) as file:
        assert read_work(Path(file))() == 7
        (tmp_path / ".work-for-nodes-link").symlink_to(file)
        (tmp_path / "download").write_bytes(pickle.dumps(int))
        for other in (".work-for-nodes-link", "download", "absent"):
            with pytest.raises(IrmanetError):
                read_work(tmp_path / other)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(IrmanetError, match="as one user"):
            read_work(Path(file))


@pytest.mark.slow
def test_a_mistake_before_training_ends_every_node_with_its_message(work):
    assert list(map(finish, start_nodes(work, "train", *NETWORK, "trainer.num_node=2"))) == [1, 1]
    message = (work / "0/log").read_text().partition("irmanet: ")[2]
    assert "trainer.num_node" in message
    assert (work / "1/log").read_text().endswith(f" has failed. {message}")


@pytest.mark.slow
def test_more_nodes_than_chunks_prepare_a_forests_inputs_as_one_node_does(work, trained):
    assert list(map(finish, start_nodes(work, "train", *FOREST, count=3))) == [0, 0, 0]
    assert "Node 2 prepares 0 of 48 inputs" in (work / "2/log").read_text()
    assert_same_result(work / "run", trained("forest"))


@pytest.mark.slow
def test_two_nodes_train_as_two_processes_do_and_one_node_resumes_what_a_kill_left(work, cluster, irmanet):
    lengths = ("trainer.max_epochs=3,40", "hydra.sweep.dir=sweep", "hydra.sweep.subdir=${trainer.max_epochs}")
    agents = cluster.torchrun("train", "-m", *ONE_STAGE, "trainer.num_nodes=2", *lengths)
    short, long = work / "sweep/3", work / "sweep/40"
    wait_for_checkpoint(long, agents)
    kill_tree(agents[1].pid)
    assert agents[0].wait(60) == 1
    assert state_of(long)["status"] == "FAILED", cluster.log(0)
    assert state_of(long)["error"].startswith("Node 1 (")
    assert "was killed" in state_of(long)["error"]
    assert "Continue with: irmanet resume sweep" in cluster.log(0)
    assert mlflow_statuses(work / "outputs/mlflow.db") == ["FAILED", "FINISHED"]
    assert "Node 0 prepares 32 of 48 inputs" in cluster.log(0)
    assert "Node 1 prepares 16 of 48 inputs" in cluster.log(1)
    assert "epoch" not in cluster.log(1)

    (shared_inputs,) = work.glob("outputs/cache/inputs-cpu/*.npy")
    written_by_two = shared_inputs.read_bytes()
    shared_inputs.unlink()
    assert finish(start("train", *ONE_STAGE, "trainer.devices=2", "hydra.run.dir=one", cwd=work)) == 0
    assert shared_inputs.read_bytes() == written_by_two
    assert curves_of(short) == pytest.approx(curves_of(work / "one"), rel=1e-5)
    assert metrics_of(short) == pytest.approx(metrics_of(work / "one"), rel=1e-4)

    before = curves_of(long)
    assert "had trainer.num_nodes=2, and goes on with 1" in irmanet("resume", "sweep").err
    assert before.items() < curves_of(long).items()
    assert [step for name, step in curves_of(long) if name == "finetune/val_loss"] == list(range(4, 161, 4))
    for run in (short, long):
        assert_mirrored(run, work / "outputs/mlflow.db")
    assert not list(work.rglob(".work-for-nodes-*"))


def held_run(work, cluster, *arguments, per_node=1):
    settings = (*ONE_STAGE, hold(work), "trainer.num_nodes=2", "hydra.run.dir=run", *arguments)
    agents = cluster.torchrun("train", *settings, per_node=per_node)
    wait_until(lambda: (work / "held-1").exists() or agents[0].poll() is not None, 400)
    assert agents[0].poll() is None, cluster.log(0)
    return agents


@pytest.mark.soak
def test_a_node_that_falls_silent_ends_the_run_on_both_nodes(work, cluster):
    agents = held_run(work, cluster)
    workers = [psutil.Process(agent.pid).children(recursive=True) for agent in agents]
    cluster.unplug(1)
    (work / "go").touch()
    assert not psutil.wait_procs([*workers[0], *workers[1]], timeout=150)[1]
    assert state_of(work / "run")["status"] == "FAILED"
    assert "can no longer be reached" in state_of(work / "run")["error"]
    assert "irmanet: Node 0 (" in cluster.log(1)


@pytest.mark.soak
def test_a_signal_on_one_node_saves_a_checkpoint_from_which_torchrun_resumes_folds(work, cluster):
    agents, run = held_run(work, cluster, "split.folds=2", "trainer.devices=2", per_node=2), work / "run"
    agents[1].terminate()
    wait_until((work / "stopped").exists)
    (work / "go").touch()
    agents[0].wait(120)
    assert state_of(run)["status"] == "KILLED", cluster.log(0)
    assert [agent.wait(400) for agent in cluster.torchrun("resume", "run", "trainer.devices=1")] == [0, 0]
    assert metrics_of(run)["cv/folds"] == 2
    assert_mirrored(run, work / "outputs/mlflow.db")


@pytest.mark.soak
def test_the_other_node_exits_when_node_0_is_killed(work):
    leader, other = start_nodes(work, "train", *ONE_STAGE, "trainer.max_epochs=999", "trainer.num_nodes=2")
    wait_until((work / "run/checkpoints/last.ckpt").exists, 400)
    kill_tree(leader.pid)
    assert finish(other) == 1
    assert (work / "1/log").read_text().endswith("can no longer be reached. Resume the run.\n")


@pytest.mark.soak
def test_an_error_on_another_node_is_the_runs_error(work):
    (work / "faulty.py").write_text(
        "from pytorch_lightning import Callback\nclass Faulty(Callback):\n"
        "    def on_train_batch_start(self, trainer, *_):\n        1 / (1 - trainer.global_rank)\n"
    )
    faulty = ("--config-dir", work, "trainer.callbacks.a._target_=faulty.Faulty", "trainer.num_nodes=2")
    assert [finish(node, 400) for node in start_nodes(work, "train", *ONE_STAGE, *faulty)] == [1, 1]
    assert state_of(work / "run")["error"].endswith("): ZeroDivisionError: division by zero")
    assert "faulty.py" in (work / "run/traceback.txt").read_text()


def test_work_on_another_node_finds_the_modules_that_node_0_finds(tmp_path):
    (tmp_path / "only_in_config_dir.py").write_text("")
    with ExitStack() as stack:
        with importing_from([tmp_path]):
            file = stack.enter_context(written_work(partial(find_spec, "only_in_config_dir"), tmp_path))
        assert read_work(Path(file))()
    assert not find_spec("only_in_config_dir")
