"""A run that was stopped, killed, moved or damaged goes on, and ends as if nothing had happened."""

import resource
import shutil
from signal import SIGINT, SIGKILL, SIGTERM, raise_signal
from unittest.mock import Mock

import pytest
import torch
import yaml

from irmanet.core.files import read_csv
from irmanet.data import image_store
from irmanet.data.readers.decoding import Decoded
from irmanet.data.records import LeftOut
from irmanet.data.seen import SeenImages
from irmanet.errors import IrmanetError
from irmanet.training.checkpoints import StageCheckpoint
from tests.harness import (
    AUTOENCODER,
    METHODS,
    NETWORK,
    assert_mirrored,
    assert_same_result,
    curves_of,
    mlflow_statuses,
    state_of,
)
from tests.launch.stopping import EVERY_STEP, before_checkpoint, interrupt, kill, saved_step

RUN = "outputs/runs/run"
STORE = "outputs/mlflow.db"
MLP = (*AUTOENCODER, "model.reduction=0")  # One stage, and so the quickest run that has checkpoints.


@pytest.fixture
def half_done(tmp_path, monkeypatch, shared, warm, irmanet):
    """A network's run in the working folder, stopped in the middle of its second epoch of fine-tuning."""

    def stop(folder):
        warm(folder)
        interrupt(irmanet, "train", *NETWORK, EVERY_STEP, f"hydra.run.dir={RUN}", at=17)
        assert saved_step(RUN) == ("finetune", 6)

    shutil.copytree(shared("half-done", stop), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / RUN


@pytest.fixture
def stopped_autoencoder(work, irmanet):
    """A run that began in this very folder, which ``half_done`` did not."""
    interrupt(irmanet, "train", *AUTOENCODER, f"hydra.run.dir={RUN}", at=5)
    assert saved_step(RUN) == ("mlp", 8)
    return work / RUN


def trainer_settings(run):
    return yaml.safe_load((run / "config.yaml").read_text())["trainer"]


@pytest.mark.parametrize(
    ("method", "checkpoints"), [("network", 22), pytest.param("autoencoder", 30, marks=pytest.mark.soak)]
)
def test_a_run_stopped_at_every_step_ends_as_an_uninterrupted_one(
    work, irmanet, trained, method, checkpoints
):
    interrupt(irmanet, "train", *METHODS[method], EVERY_STEP, f"hydra.run.dir={RUN}", at=1)
    for _ in range(checkpoints - 1):
        interrupt(irmanet, "resume", RUN, at=1)
    assert mlflow_statuses(STORE) == ["KILLED"]
    irmanet("resume", RUN)
    assert_same_result(work / RUN, trained(method))
    assert curves_of(work / RUN) == pytest.approx(curves_of(trained(method)))
    assert_mirrored(work / RUN, STORE)


# For each method, the files whose appearance brings a signal. After each signal the run is resumed.
SIGNALS = {
    "network": {
        "stages/features-*": SIGKILL,
        "checkpoints/last.ckpt": SIGTERM,
        "stages/head-*": SIGKILL,
        "stages/finetune-*": SIGKILL,
    },
    "autoencoder": {
        "checkpoints/last.ckpt": SIGKILL,
        "checkpoints/previous.ckpt": SIGINT,
        "stages/autoencoder-*": SIGKILL,
        "stages/mlp-*": SIGINT,
    },
    "discriminant": {"stages/features-*": SIGTERM},
    "forest": {"stages/vocabulary-*": SIGKILL, "stages/trees-*": SIGKILL, "model": SIGKILL},
}


@pytest.mark.parametrize("method", SIGNALS)
@pytest.mark.slow
def test_resume_after_a_kill_gives_the_same_weights(work, irmanet, trained, method):
    command = ("train", *METHODS[method], EVERY_STEP, f"hydra.run.dir={RUN}")
    for written, sent in SIGNALS[method].items():
        kill(*command, once=f"{RUN}/{written}", sent=sent)
        assert mlflow_statuses(STORE) == ["RUNNING" if sent == SIGKILL else "KILLED"]
        command = ("resume", RUN)
    irmanet(*command)
    assert_same_result(work / RUN, trained(method))
    assert_mirrored(work / RUN, STORE)


@pytest.mark.slow
def test_a_killed_sweep_ends_with_one_finished_run_for_each_job(work, irmanet):
    sweep = ("train", "-m", *AUTOENCODER, "trainer.max_epochs=2", "scheme=technical,anatomical,irma")
    kill(*sweep, "hydra.sweep.dir=sweep", once="sweep/scheme=anatomical/checkpoints/last.ckpt")
    assert mlflow_statuses(STORE) == ["FINISHED", "RUNNING"]  # The third job has not begun.
    irmanet("resume", "sweep")
    assert mlflow_statuses(STORE) == ["FINISHED"] * 3


@pytest.mark.parametrize(
    ("function", "statuses"),
    [("irmanet.training.stages.read_tensors", ["KILLED"]), ("irmanet.data.dataset.make_splits", [])],
    ids=["in a job", "before any job"],
)
def test_a_signal_that_a_library_turns_into_another_error_is_still_a_stop(
    work, irmanet, monkeypatch, function, statuses
):
    def as_when_reading_tensors(*arguments, **options):
        try:
            raise_signal(SIGINT)
        except BaseException:
            raise ValueError("could not determine the shape of object") from None

    monkeypatch.setattr(function, as_when_reading_tensors)
    with pytest.raises(SystemExit) as stop:
        irmanet("train", *AUTOENCODER, "trainer.max_epochs=1")
    assert (stop.value.code, mlflow_statuses(STORE)) == (130, statuses)


@pytest.mark.slow
def test_a_run_goes_on_in_the_right_fold_and_stops_early_at_the_same_epoch(work, irmanet):
    command = ("train", *MLP, "split.folds=2", "trainer.max_epochs=12", "model.mlp.lr=0.02")
    irmanet(*command, "model.mlp.patience=2", "hydra.run.dir=whole")
    epochs = [name for name, _ in curves_of(work / "whole") if name.endswith("val_loss")]
    assert epochs.count("fold2/mlp/val_loss") < 12
    last = len(epochs) - 2  # A fold's last epoch saves no checkpoint.
    interrupt(irmanet, *command, "model.mlp.patience=2", f"hydra.run.dir={RUN}", at=last)
    assert saved_step(RUN)[0] == "fold2/mlp"
    irmanet("resume", RUN)
    assert_same_result(work / RUN, work / "whole")
    assert curves_of(work / RUN) == pytest.approx(curves_of(work / "whole"))


def test_a_run_is_found_by_its_checkpoint(irmanet, half_done):
    interrupt(irmanet, "resume", half_done / "checkpoints/last.ckpt", at=1)
    assert saved_step(half_done) == ("finetune", 7)


def test_a_run_is_found_by_its_mlflow_id(irmanet, half_done):
    interrupt(irmanet, "resume", state_of(half_done)["mlflow_run_id"], at=1)
    assert saved_step(half_done) == ("finetune", 7)


def test_launching_a_run_again_resumes_it_with_the_new_checkpoint_interval(irmanet, half_done, trained):
    irmanet("train", *NETWORK, f"hydra.run.dir={RUN}", "trainer.checkpoint_seconds=77")
    assert trainer_settings(half_done)["checkpoint_seconds"] == 77
    assert_same_result(half_done, trained("network"))


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (f"{RUN}/checkpoints/previous.ckpt", "not the newest checkpoint"),
        (f"{RUN}/checkpoints/epoch=3.ckpt", "does not exist"),
        ("elsewhere.ckpt", "lies in no run"),
    ],
)
def test_a_checkpoint_that_would_not_be_used_is_refused(irmanet, half_done, path, message):
    shutil.copy(half_done / "checkpoints/last.ckpt", "elsewhere.ckpt")
    assert message in irmanet("resume", path, expect=1).err


def test_the_previous_checkpoint_is_accepted_when_the_last_is_cut_short(irmanet, half_done):
    last = half_done / "checkpoints/last.ckpt"
    last.write_bytes(last.read_bytes()[: last.stat().st_size // 2])
    interrupt(irmanet, "resume", half_done / "checkpoints/previous.ckpt", at=1)
    assert saved_step(half_done) == ("finetune", 6)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(irmanet, half_done, trained):
    with (last := half_done / "checkpoints/last.ckpt").open("r+b") as file:
        file.seek(last.stat().st_size // 2)
        file.write(b"x" * 999)
    assert "last.ckpt is damaged" in irmanet("resume", half_done).err
    assert_same_result(half_done, trained("network"))


def test_a_checkpoint_that_cannot_be_read_just_now_is_kept(irmanet, half_done, monkeypatch):
    monkeypatch.setattr(torch, "load", Mock(side_effect=MemoryError))
    irmanet("resume", half_done, expect=1)
    assert {path.name for path in (half_done / "checkpoints").iterdir()} == {"last.ckpt", "previous.ckpt"}


def test_a_write_that_fails_is_explained_and_leaves_the_checkpoint_whole(irmanet, half_done, trained):
    last = half_done / "checkpoints/last.ckpt"
    before, limits = last.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with before_checkpoint(
            1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
        ):
            ended = irmanet("resume", half_done, expect=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "last.ckpt cannot be written: File too large" in ended.out
    assert "Traceback" not in ended.err
    assert last.read_bytes() == before
    irmanet("resume", half_done)
    assert_same_result(half_done, trained("network"))


def test_resuming_works_after_all_outputs_were_moved(
    work, irmanet, stopped_autoencoder, trained, monkeypatch
):
    (work / "other").mkdir()
    moved = (work / "outputs").rename(work / "moved")
    monkeypatch.chdir(work / "other")
    irmanet("resume", "../moved/runs/run")
    assert_same_result(moved / "runs/run", trained("autoencoder"))
    assert_mirrored(moved / "runs/run", moved / "mlflow.db")
    assert any(moved.glob("artifacts/**/metrics.json"))
    assert sorted(path.name for path in work.iterdir()) == ["moved", "other"]


@pytest.mark.slow
def test_resuming_works_after_the_run_was_moved_and_the_cache_cleared(work, irmanet, trained):
    # A network, since its augmentation is seeded by the keys of the cache.
    interrupt(irmanet, "train", *NETWORK, f"hydra.run.dir={RUN}", at=3)
    assert saved_step(RUN) == ("finetune", 4)
    moved = (work / RUN).rename(work / "moved")
    shutil.rmtree("outputs/cache")
    irmanet("resume", "moved")
    assert_same_result(moved, trained("network"))
    assert_mirrored(moved, STORE)


@pytest.fixture
def stopped_on_table(irmanet, archive):
    table = ("data=table", "data.file=archive/labels.csv")
    interrupt(irmanet, "train", *MLP[1:], *table, f"hydra.run.dir={RUN}", at=2)


def test_changed_data_is_refused_by_name(irmanet, archive, stopped_on_table):
    archive.write_text(archive.read_text().replace("0002.png,1121-127", "0002.png,1121-120"))
    assert "changed: images/synthetic-0002.png" in irmanet("resume", RUN, expect=1).err


def test_moved_data_is_followed(work, irmanet, archive, stopped_on_table):
    archive.parent.rename("moved (1)")
    irmanet("resume", RUN, "data.file=moved (1)/labels.csv")
    assert_mirrored(work / RUN, STORE)


def test_a_run_keeps_its_folds_and_its_step_when_the_splitter_and_the_reader_change(
    work, irmanet, monkeypatch
):
    command = ("train", *MLP, EVERY_STEP, "trainer.max_epochs=2", "split.folds=2", f"hydra.run.dir={RUN}")
    interrupt(irmanet, *command, at=2)
    folds, read = read_csv(work / RUN / "splits.csv"), image_store.Copier.copy
    monkeypatch.setattr("irmanet.data.dataset.make_splits", None)
    monkeypatch.setattr(image_store, "VERSION", "next")
    monkeypatch.setenv("IRMANET_READERS", "0")
    monkeypatch.setattr(
        image_store.Copier, "copy", lambda c, r: Decoded(read(c, r)[0] // (1 + ("0007" in c._image.name)))
    )
    interrupt(irmanet, "resume", RUN, at=1)
    assert saved_step(RUN) == ("fold1/mlp", 3)
    assert "now read differently" not in irmanet("resume", RUN).err  # It was said once.
    assert read_csv(work / RUN / "splits.csv") == folds


def test_a_run_from_initial_weights_resumes_when_more_copies_are_recognised(
    work, irmanet, trained, monkeypatch
):
    init = f"model.init={trained('network')}"
    interrupt(irmanet, "train", *NETWORK, EVERY_STEP, init, f"hydra.run.dir={RUN}", at=1)
    monkeypatch.setattr(SeenImages, "among", lambda _, records: [LeftOut(records[0], "a copy")])
    interrupt(irmanet, "resume", RUN, at=1)
    assert saved_step(RUN) == ("head", 2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("recipe.lr=0.5", "recipe.lr cannot change"),
        ("model.lr=0.5", "model.lr would have no effect"),
        ("scheme=technical", "scheme would have no effect"),
        ("trainer.max_epochs=1", "trainer.max_epochs can only grow"),
        ("trainer.devices=1,2", "one value"),
        ("hydra/launcher=joblib", "hydra/launcher would have no effect"),
    ],
)
def test_an_override_that_would_not_take_effect_is_refused_by_name(irmanet, half_done, override, message):
    stored = (half_done / "config.yaml").read_text()
    assert message in irmanet("resume", half_done, override, expect=1).err
    assert (half_done / "config.yaml").read_text() == stored


@pytest.fixture
def finished(work, trained):
    return shutil.copytree(trained("network"), work / RUN)


def test_other_hardware_is_refused_for_a_finished_run(irmanet, finished):
    assert "nothing left to train" in irmanet("resume", finished, "trainer.devices=2", expect=1).err


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("recipe.loss={_target_:focal,gamma:3}", "recipe.loss"),
        ("+recipe.loss.gamma=3", "recipe.loss.gamma"),
        ("recipe.optimiser._target_=sgd", "recipe.optimiser"),
        ("model.backbone={_target_:lab.Net}", "model.backbone"),
        ("recipe={lr:0.5}", "recipe.lr"),
        ("trainer.callbacks.a._target_=lab.Hook", "trainer.callbacks.a"),
    ],
)
def test_resuming_with_another_plugin_is_refused_by_name(irmanet, finished, override, key):
    assert f"{key} cannot change" in irmanet("resume", finished, override, expect=1).err


def test_resuming_takes_another_spelling_of_the_same_plugin(irmanet, finished):
    assert "FINISHED" in irmanet("resume", finished, "recipe.loss={_target_:cross_entropy}").out


def test_an_unfinished_run_is_extended_in_place_on_other_hardware(irmanet, half_done):
    irmanet("resume", half_done, "trainer.max_epochs=4", "trainer.precision=bf16-mixed")
    assert [step for name, step in curves_of(half_done) if name == "finetune/val_loss"] == [4, 8, 12, 16]
    assert trainer_settings(half_done)["max_epochs"] == 4
    assert_mirrored(half_done, STORE)


def test_a_run_is_not_extended_once_one_of_its_folds_has_finished(work, irmanet):
    interrupt(irmanet, "train", *MLP, "trainer.max_epochs=2", "split.folds=2", f"hydra.run.dir={RUN}", at=2)
    assert saved_step(RUN)[0] == "fold2/mlp"
    assert "would undo the stages" in irmanet("resume", RUN, "trainer.max_epochs=20", expect=1).err


@pytest.mark.slow
def test_a_stage_that_was_resumed_on_other_hardware_is_not_shared(tmp_path, monkeypatch, irmanet):
    def save_and_fail(self, trainer, save=StageCheckpoint._save):
        save(self, trainer)
        raise IrmanetError("A node was killed.")

    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(StageCheckpoint, "_save", save_and_fail)
        irmanet("train", *AUTOENCODER, "trainer.precision=bf16-mixed", "hydra.run.dir=mixed", expect=1)
    irmanet("resume", "mixed", "trainer.precision=32-true")
    irmanet("train", *AUTOENCODER, "hydra.run.dir=after")
    irmanet("train", *AUTOENCODER, "output_root=elsewhere", "hydra.run.dir=clean")
    assert_same_result(tmp_path / "after", tmp_path / "clean")
