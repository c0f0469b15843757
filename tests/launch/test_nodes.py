"""One run on several machines under torchrun."""

import pytest

from tests.harness import (
    NETWORK,
    assert_mirrored,
    curves_of,
    finish,
    kill_tree,
    metrics_of,
    mlflow_statuses,
    start,
    state_of,
    wait_until,
)
from tests.launch.namespaces import two_nodes

ONE_STAGE = (*NETWORK, "recipe.head.epochs=0", "trainer.accelerator=cpu")


@pytest.fixture
def cluster(work):
    with two_nodes(work) as nodes:
        yield nodes


def wait_for_checkpoint(run, agents):
    wait_until(lambda: (run / "checkpoints/last.ckpt").exists() or agents[0].poll() is not None, 240)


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
