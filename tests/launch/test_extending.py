"""``resume`` trains a finished run further in a new folder, and only reads the run itself."""

import shutil

import pytest

from irmanet.core.files import read_csv
from tests.harness import AUTOENCODER, DISCRIMINANT, curves_of, metrics_of, mlflow_statuses, state_of
from tests.permissions import bound_by_modes


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}


def losses(run, stage):
    return [value for (name, _), value in curves_of(run).items() if name == f"{stage}/train_loss"]


@pytest.mark.parametrize(("method", "stage"), [("network", "finetune"), ("autoencoder", "autoencoder")])
def test_a_finished_run_stays_as_it_is_and_one_new_run_starts_from_its_weights(
    work, irmanet, trained, method, stage
):
    run = shutil.copytree(trained(method), work / "outputs/runs/run")
    before, first = contents(run), losses(run, stage)
    longer = f"max_epochs={len(first) + 2}"
    for _ in range(2):
        irmanet("resume", run, f"trainer.{longer}")
    assert contents(run) == before
    added = losses(run.with_name(f"run,{longer}"), stage)
    assert len(added) == 2
    assert added[0] < (first[0] + first[-1]) / 2
    assert mlflow_statuses("outputs/mlflow.db") == ["FINISHED"]


@pytest.mark.slow
def test_a_sweep_is_extended_only_in_jobs_with_epochs_and_in_their_chosen_fold(work, irmanet):
    grid = (
        "model=discriminant,autoencoder",
        "trainer.max_epochs=1",
        "split.folds=2",
        "hydra.sweep.dir=sweep",
    )
    irmanet("train", "-m", *DISCRIMINANT, *AUTOENCODER, *grid)
    irmanet("resume", "sweep", "trainer.max_epochs=2")
    first, longer = work / "sweep/model=autoencoder", work / "sweep/model=autoencoder,max_epochs=2"
    assert sorted(work.glob("sweep/*/")) == [first, longer, work / "sweep/model=discriminant"]
    assert read_csv(longer / "split.csv") == read_csv(first / "split.csv")
    assert "cv/folds" not in metrics_of(longer)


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
        message = irmanet("resume", read_only_run, "trainer.max_epochs=5", expect=1).err
    assert f"{read_only_run.parent} is read-only" in message
    assert "copy" in message
