import os
import resource
import shutil
import signal
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch
import yaml

from irmanet.core.files import read_csv
from irmanet.data import image_store
from irmanet.training.checkpoints import Checkpoints
from tests.harness import (
    AUTOENCODER,
    FOREST,
    METHODS,
    NETWORK,
    SCHEMES,
    assert_mirrored,
    assert_same_result,
    curves_of,
    finish,
    metrics_of,
    mlflow_statuses,
    start,
    state_of,
    wait_until,
)

RUN = "outputs/runs/run"
EVERY_STEP = "trainer.checkpoint_seconds=0"


@contextmanager
def stopped_at_checkpoint(number, before=lambda: os.kill(os.getpid(), signal.SIGTERM)):
    """A real SIGTERM at an exact step, which another process could not time."""
    save, saves = Checkpoints.save_checkpoint, []

    def counting(self, *arguments, **options):
        saves.append(self)
        if len(saves) == number:
            before()
        save(self, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoints, "save_checkpoint", counting)
        yield


def interrupt(irmanet, *arguments, at):
    with stopped_at_checkpoint(at), pytest.raises(SystemExit) as stop:
        irmanet(*arguments)
    assert stop.value.code == 143


@pytest.fixture
def half_done(work, irmanet):
    """A network's run that was stopped in the middle of its second epoch of fine-tuning."""
    interrupt(irmanet, "train", *NETWORK, EVERY_STEP, f"hydra.run.dir={RUN}", at=17)
    assert torch.load(work / RUN / "checkpoints/last.ckpt", weights_only=True)["global_step"] == 6
    return work / RUN


@pytest.mark.parametrize(
    ("method", "checkpoints"), [("network", 22), pytest.param("autoencoder", 30, marks=pytest.mark.soak)]
)
def test_a_run_stopped_at_every_step_ends_as_an_uninterrupted_one(
    work, irmanet, trained, method, checkpoints
):
    interrupt(irmanet, "train", *METHODS[method], EVERY_STEP, f"hydra.run.dir={RUN}", at=1)
    for _ in range(checkpoints - 1):
        interrupt(irmanet, "resume", RUN, at=1)
    assert mlflow_statuses(work / "outputs/mlflow.db") == ["KILLED"]
    irmanet("resume", RUN)
    assert_same_result(work / RUN, trained(method))
    assert curves_of(work / RUN) == pytest.approx(curves_of(trained(method)))
    assert_mirrored(work / RUN, work / "outputs/mlflow.db")


def stage_done(name):
    return lambda run: any(run.glob(f"stages/{name}-*"))


MOMENTS = [
    ("network", signal.SIGKILL, [stage_done("features"), stage_done("head"), stage_done("finetune")]),
    ("network", signal.SIGTERM, [lambda run: (run / "checkpoints/last.ckpt").exists(), stage_done("head")]),
    (
        "autoencoder",
        signal.SIGKILL,
        [lambda run: (run / "checkpoints/last.ckpt").exists(), stage_done("autoencoder")],
    ),
    ("autoencoder", signal.SIGINT, [stage_done("autoencoder"), stage_done("mlp")]),
    ("discriminant", signal.SIGTERM, [stage_done("features")]),
    (
        "forest",
        signal.SIGKILL,
        [stage_done("vocabulary"), stage_done("trees"), lambda run: (run / "model").exists()],
    ),
]


@pytest.mark.parametrize(("method", "sent", "moments"), MOMENTS)
def test_resume_after_a_kill_gives_the_same_weights(work, irmanet, trained, method, sent, moments):
    command = ("train", *METHODS[method], EVERY_STEP, f"hydra.run.dir={RUN}")
    for reached in moments:
        process = start(*command, cwd=work)
        wait_until(lambda: reached(work / RUN) or not process.is_alive())  # noqa: B023
        os.kill(process.pid, sent)
        assert finish(process) == (-9 if sent == signal.SIGKILL else 128 + sent), (work / "log").read_text()
        assert mlflow_statuses(work / "outputs/mlflow.db") == [
            "RUNNING" if sent == signal.SIGKILL else "KILLED"
        ]
        command = ("resume", RUN)
    irmanet(*command)
    assert_same_result(work / RUN, trained(method))
    assert_mirrored(work / RUN, work / "outputs/mlflow.db")


@pytest.mark.parametrize(
    ("function", "statuses"),
    [("irmanet.training.stages.read_tensors", ["KILLED"]), ("irmanet.data.dataset.make_splits", [])],
)
def test_a_signal_that_a_library_turns_into_its_own_error_is_still_a_stop(
    work, irmanet, monkeypatch, function, statuses
):
    def as_when_reading_tensors(*arguments, **options):
        try:
            signal.raise_signal(signal.SIGINT)
        except BaseException:
            raise ValueError("could not determine the shape of object") from None

    monkeypatch.setattr(function, as_when_reading_tensors)
    with pytest.raises(SystemExit) as stop:
        irmanet("train", *AUTOENCODER)
    assert (stop.value.code, mlflow_statuses(work / "outputs/mlflow.db")) == (130, statuses)


def test_a_killed_sweep_ends_with_exactly_five_finished_runs(work, irmanet):
    process = start("train", "-m", *AUTOENCODER, f"scheme={SCHEMES}", "hydra.sweep.dir=sweep", cwd=work)
    wait_until((work / "sweep/scheme=anatomical/checkpoints/last.ckpt").exists)
    process.kill()
    finish(process)
    irmanet("resume", "sweep")
    assert mlflow_statuses(work / "outputs/mlflow.db") == ["FINISHED"] * 5


def test_a_run_goes_on_in_the_right_fold_and_stops_early_at_the_same_epoch(work, irmanet):
    command = (
        "train",
        *AUTOENCODER,
        "split.folds=2",
        "trainer.max_epochs=12",
        "model.mlp.lr=0.2",
        "model.mlp.patience=2",
    )
    irmanet(*command, "output_root=elsewhere", "hydra.run.dir=whole")
    epochs = [name for name, _ in curves_of(work / "whole") if name.endswith("val_loss")]
    assert epochs.count("fold2/mlp/val_loss") < 12
    interrupt(
        irmanet, *command, f"hydra.run.dir={RUN}", at=len(epochs) - 4
    )  # Four stages' last epochs save none.
    assert "would undo the stages" in irmanet("resume", RUN, "trainer.max_epochs=20", expect=1).err
    irmanet("resume", RUN)
    assert_same_result(work / RUN, work / "whole")


def test_a_run_is_found_by_checkpoint_by_mlflow_id_and_by_launching_it_again(irmanet, half_done, trained):
    interrupt(irmanet, "resume", half_done / "checkpoints/last.ckpt", at=1)
    interrupt(irmanet, "resume", state_of(half_done)["mlflow_run_id"], at=1)
    irmanet("train", *NETWORK, f"hydra.run.dir={RUN}", "trainer.checkpoint_seconds=77")
    assert yaml.safe_load((half_done / "config.yaml").read_text())["trainer"]["checkpoint_seconds"] == 77
    assert_same_result(half_done, trained("network"))


def test_resuming_works_after_all_outputs_were_moved(work, irmanet, half_done, trained, monkeypatch):
    (work / "other").mkdir()
    moved = (work / "outputs").rename(work / "moved")
    monkeypatch.chdir(work / "other")
    irmanet("resume", "../moved/runs/run")
    assert_same_result(moved / "runs/run", trained("network"))
    assert_mirrored(moved / "runs/run", moved / "mlflow.db")
    assert any(moved.glob("artifacts/**/metrics.json"))
    assert sorted(path.name for path in work.iterdir()) == ["moved", "other"]


def test_resuming_works_after_the_run_was_moved_and_the_cache_cleared(work, irmanet, half_done, trained):
    moved = half_done.rename(work / "moved")
    shutil.rmtree(work / "outputs/cache")
    irmanet("resume", "moved")
    assert_same_result(moved, trained("network"))
    assert_mirrored(moved, work / "outputs/mlflow.db")


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[: len(b) // 2] + b"x" * 999 + b[len(b) // 2 + 999 :]]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(irmanet, half_done, trained, damage):
    last = half_done / "checkpoints/last.ckpt"
    last.write_bytes(damage(last.read_bytes()))
    assert "last.ckpt is damaged" in irmanet("resume", half_done).err
    assert_same_result(half_done, trained("network"))


def test_a_checkpoint_that_cannot_be_read_just_now_is_kept(irmanet, half_done, monkeypatch):
    monkeypatch.setattr(torch, "load", Mock(side_effect=MemoryError))
    irmanet("resume", half_done, expect=1)
    assert sorted(path.name for path in (half_done / "checkpoints").iterdir()) == [
        "last.ckpt",
        "previous.ckpt",
    ]


def test_a_write_that_fails_is_explained_and_leaves_the_checkpoint_whole(irmanet, half_done, trained):
    last = half_done / "checkpoints/last.ckpt"
    before, limits = last.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with stopped_at_checkpoint(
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


def test_an_override_that_would_not_take_effect_is_refused_by_name(irmanet, half_done, trained):
    stored = (half_done / "config.yaml").read_text()
    refusals = {
        "recipe.lr=0.5": "recipe.lr cannot change",
        "model.lr=0.5": "model.lr would have no effect",
        "scheme=technical": "scheme would have no effect",
        "trainer.max_epochs=1": "trainer.max_epochs can only grow",
        "trainer.devices=1,2": "one value",
        "hydra/launcher=joblib": "hydra/launcher would have no effect",
    }
    for override, message in refusals.items():
        assert message in irmanet("resume", half_done, override, expect=1).err
    assert (half_done / "config.yaml").read_text() == stored
    assert "nothing left to train" in irmanet("resume", trained("network"), "trainer.devices=2", expect=1).err


def test_changed_data_is_refused_by_name_and_moved_data_is_followed(work, irmanet, archive):
    table = ("data=table", "data.file=archive/labels.csv")
    interrupt(irmanet, "train", *AUTOENCODER[1:], *table, f"hydra.run.dir={RUN}", at=2)
    labels = archive.read_text()
    archive.write_text(labels.replace("0002.png,1121-127", "0002.png,1121-120"))
    assert "changed: images/synthetic-0002.png" in irmanet("resume", RUN, expect=1).err
    archive.write_text(labels)
    archive.parent.rename(work / "moved (1)")
    irmanet("resume", RUN, "data.file=moved (1)/labels.csv")
    assert_mirrored(work / RUN, work / "outputs/mlflow.db")


def test_an_unfinished_run_is_extended_in_place_on_other_hardware(work, irmanet, half_done):
    irmanet("resume", half_done, "trainer.max_epochs=5", "trainer.precision=bf16-mixed")
    assert [step for name, step in curves_of(half_done) if name == "finetune/val_loss"] == [4, 8, 12, 16, 20]
    assert yaml.safe_load((half_done / "config.yaml").read_text())["trainer"]["max_epochs"] == 5
    assert_mirrored(half_done, work / "outputs/mlflow.db")


@pytest.mark.parametrize(("arguments", "stage"), [(NETWORK, "finetune"), (AUTOENCODER, "autoencoder")])
def test_a_finished_run_stays_as_it_is_and_a_new_one_starts_from_its_weights(work, irmanet, arguments, stage):
    irmanet("train", *arguments, "trainer.max_epochs=6", f"hydra.run.dir={RUN}")
    before = {path: path.read_bytes() for path in (work / RUN).rglob("[!.]*") if path.is_file()}
    for _ in range(2):
        irmanet("resume", RUN, "trainer.max_epochs=8")
    assert before == {path: path.read_bytes() for path in (work / RUN).rglob("[!.]*") if path.is_file()}
    first, longer = (
        [value for (name, _), value in curves_of(run).items() if name == f"{stage}/train_loss"]
        for run in (work / RUN, work / f"{RUN},max_epochs=8")
    )
    assert len(longer) == 2
    assert longer[0] < (first[0] + first[-1]) / 2
    assert mlflow_statuses(work / "outputs/mlflow.db") == ["FINISHED"] * 2


def test_a_sweep_is_extended_where_that_means_something(work, irmanet):
    irmanet(
        "train",
        "-m",
        *FOREST,
        *AUTOENCODER,
        "model=forest,autoencoder",
        "split.folds=2",
        "hydra.sweep.dir=sweep",
    )
    irmanet("resume", "sweep", "trainer.max_epochs=5")
    assert sorted(path.name for path in (work / "sweep").glob("*/")) == [
        "model=autoencoder",
        "model=autoencoder,max_epochs=5",
        "model=forest",
    ]
    first, longer = work / "sweep/model=autoencoder", work / "sweep/model=autoencoder,max_epochs=5"
    assert read_csv(longer / "split.csv") == read_csv(first / "split.csv")
    assert "cv/folds" not in metrics_of(longer)


def test_only_the_checkpoint_that_would_be_used_is_accepted(work, irmanet, half_done):
    shutil.copy(half_done / "checkpoints/last.ckpt", work / "elsewhere.ckpt")
    refusals = {
        half_done / "checkpoints/previous.ckpt": "not the newest checkpoint",
        half_done / "checkpoints/epoch=3.ckpt": "does not exist",
        work / "elsewhere.ckpt": "lies in no run",
    }
    for path, message in refusals.items():
        assert message in irmanet("resume", path, expect=1).err
    (half_done / "checkpoints/last.ckpt").write_bytes(b"cut short")
    interrupt(irmanet, "resume", half_done / "checkpoints/previous.ckpt", at=1)


def test_a_run_keeps_its_folds_and_its_step_when_the_splitter_and_the_reader_change(
    work, irmanet, monkeypatch
):
    interrupt(irmanet, "train", *AUTOENCODER, EVERY_STEP, "split.folds=2", f"hydra.run.dir={RUN}", at=4)
    folds, read = read_csv(work / RUN / "splits.csv"), image_store.working_copy
    monkeypatch.setattr("irmanet.data.dataset.make_splits", None)
    monkeypatch.setattr(image_store, "VERSION", "next")
    monkeypatch.setenv("IRMANET_READERS", "0")
    monkeypatch.setattr(
        image_store, "working_copy", lambda p, r: (read(p, r)[0] // (1 + ("0007" in p.name)), None)
    )
    interrupt(irmanet, "resume", RUN, at=1)
    assert torch.load(work / RUN / "checkpoints/last.ckpt", weights_only=True)["global_step"] == 5
    assert "now read differently" not in irmanet("resume", RUN).err  # It was said once.
    assert read_csv(work / RUN / "splits.csv") == folds
