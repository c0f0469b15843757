"""``resume`` is advised only where it can help, and extends a run that it may only read."""

import shutil

import pytest
from pytorch_lightning import Callback

from tests.harness import AUTOENCODER, query, state_of
from tests.permissions import bound_by_modes


class Mistaken(Callback):
    def on_train_start(self, trainer, module):
        raise KeyError("weihgt")


@pytest.mark.parametrize(
    "cause",
    ["model.mlp.lr=30", "model.mlp.lr=1e30", f"trainer.callbacks.a._target_={__name__}.Mistaken"],
    ids=["diverged", "not finite", "mistake in code"],
)
def test_resuming_is_not_advised_where_it_would_repeat_the_failure(work, irmanet, cause):
    out = irmanet("train", *AUTOENCODER, cause, "hydra.run.dir=run", expect=1).out
    ((page,),) = query(work / "outputs/mlflow.db", "SELECT value FROM tags WHERE key = 'mlflow.note.content'")
    assert "irmanet train --like run" in out
    assert "irmanet resume" not in out + page


def test_a_diverged_job_does_not_keep_the_rest_of_its_sweep_from_being_extended(work, irmanet):
    irmanet("train", "-m", *AUTOENCODER, "model.mlp.lr=0.01,30", "hydra.sweep.dir=sweep", expect=1)
    assert "model.mlp.lr=30 is not trained further" in irmanet("resume", "sweep", "trainer.max_epochs=5").err
    assert state_of(work / "sweep/model.mlp.lr=0.01,max_epochs=5")["status"] == "FINISHED"


@pytest.fixture
def read_only_run(work, trained):
    run = shutil.copytree(trained("autoencoder"), work / "outputs/runs/run")
    modes = {path: path.stat().st_mode for path in (run.parent, run, *run.rglob("*"))}
    for path in (run, *run.rglob("*")):
        path.chmod(modes[path] & ~0o222)
    yield run
    for path, mode in modes.items():
        path.chmod(mode)


def test_a_read_only_run_is_extended_beside_it(irmanet, read_only_run):
    with bound_by_modes():
        irmanet("resume", read_only_run, "trainer.max_epochs=5")
    longer = read_only_run.with_name("run,max_epochs=5")
    assert state_of(longer)["status"] == "FINISHED"
    assert not (longer / "start").exists()


def test_a_run_in_a_read_only_folder_is_refused_with_the_way_out(irmanet, read_only_run):
    read_only_run.parent.chmod(0o555)
    with bound_by_modes():
        told = irmanet("resume", read_only_run, "trainer.max_epochs=5", expect=1).err
    assert f"{read_only_run.parent} is read-only" in told
    assert "copy" in told
