"""What a callback or a LightningModule logs reaches the curves, metrics.json, MLflow and tuning."""

import math
import signal

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import EarlyStopping
from torchmetrics import MeanMetric

from irmanet.core.files import read_csv
from irmanet.core.signals import Interrupted
from irmanet.training.curves import logged_metrics
from irmanet.training.modules import MLPHead
from tests.harness import AUTOENCODER, assert_mirrored, curves_of, metrics_of
from tests.training.stages import callback, curve, train_stage

SHORT = (*AUTOENCODER, "trainer.max_epochs=1")
TUNING = ("train", "-m", "hydra/sweeper=optuna", *SHORT, "model.reduction=0", "model.mlp.lr=0.001,0.01")
STEPS = f"trainer.callbacks.a._target_={__name__}.Steps"


class Steps(Callback):
    def on_validation_epoch_end(self, trainer, module):
        self.log("validated_at", float(trainer.global_step))
        self.log("lr", trainer.optimizers[0].param_groups[0]["initial_lr"])

    def on_train_epoch_end(self, trainer, module):
        self.log("test/images", float(trainer.global_step))
        self.log("nan", math.nan)


class Everywhere(Callback):
    """Logs in each kind of hook, with each kind of reduction."""

    def setup(self, trainer, module, stage):
        module.mean = MeanMetric()

    def on_train_start(self, trainer, module):
        self.log("started", float(trainer.global_step), sync_dist=True)

    def on_train_epoch_start(self, trainer, module):
        self.log("began", float(trainer.global_step), sync_dist=True)

    def on_before_optimizer_step(self, trainer, module, _):
        self.log("steps_before", float(trainer.global_step))
        if trainer.global_step == 4:
            self.log("once", 1.0)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.log("both", outputs["loss"], on_epoch=True, sync_dist=True)
        for reduction in ("sum", "min"):
            value = float(trainer.global_step + trainer.global_rank)
            self.log(reduction, value, on_step=False, on_epoch=True, reduce_fx=reduction, sync_dist=True)
        module.mean.update(outputs["loss"])
        self.log("metric", module.mean, on_step=False, on_epoch=True)
        self.log("hidden", 1.0, logger=False)

    def on_validation_batch_end(self, trainer, *_):
        self.log("last_batch", 2.0, on_step=True, on_epoch=False)


class Spread(MLPHead):
    def shared_step(self, inputs, targets):
        step = super().shared_step(inputs, targets)
        return step | {"spread": step["logits"].std()}


class StopAt(Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step in self.steps:
            signal.raise_signal(signal.SIGTERM)


class Watchful(Callback):
    """Logs tensors, and forbids waiting for the GPU from the tenth step's start to the next one's."""

    def on_train_batch_start(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step == 9 else "default")

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.log("loss", outputs["loss"], on_epoch=True)


def final(folder):
    metrics = logged_metrics(folder / "curves.csv", ["stage"])
    return {name.removeprefix("logged/stage/"): value for name, value in metrics.items()}


def train_with_stops(folder, steps, callbacks, **options):
    options["callbacks"] = {**callbacks, "stop": callback(StopAt, steps=steps)}
    for _ in steps:
        with pytest.raises(Interrupted):
            train_stage(folder, **options)
    train_stage(folder, **options)


def test_values_from_each_kind_of_hook_have_a_curve_and_a_final_value(tmp_path):
    train_stage(tmp_path, epochs=3, callbacks={"a": callback(Everywhere)})
    mean = pytest.approx(curve(tmp_path, "train_loss")[-1])
    assert final(tmp_path) == {
        "started": 0,
        "began": 8,
        "steps_before": 11,
        "once": 1,
        "sum": 42,
        "min": 9,
        "last_batch": 2,
        "both": mean,
        "both_epoch": mean,
        "metric": mean,
        "both_step": curve(tmp_path, "both_step")[-1],
    }
    assert curve(tmp_path, "steps_before") == [3, 7, 9, 11]
    assert [step for name, step in curves_of(tmp_path) if name in ("stage/once", "stage/started")] == [4, 5]


@pytest.mark.parametrize("interval", [1.0, 3])
def test_stops_change_no_curve(tmp_path, interval):
    options = {"callbacks": {"a": callback(Everywhere)}, "epochs": 3, "val_check_interval": interval}
    train_stage(tmp_path / "whole", **options)
    train_with_stops(tmp_path / "stopped", [1, 4, 5, 7], **options)
    assert curves_of(tmp_path / "stopped") == curves_of(tmp_path / "whole")


@pytest.mark.soak
def test_a_stop_under_ddp_forgets_the_values_of_no_process(tmp_path):
    train_with_stops(tmp_path, [2], {"a": callback(Everywhere)}, epochs=1, devices=2)
    values = final(tmp_path)
    assert (values["sum"], values["min"], values["began"]) == (10 + 14, 1, 0)
    assert values["metric"] == pytest.approx(values["both"])
    assert curve(tmp_path, "train_loss") == [pytest.approx(values["both"])]


@pytest.mark.gpu
def test_a_logged_tensor_makes_no_step_wait_for_the_gpu_also_after_a_stop(tmp_path):
    try:
        train_with_stops(tmp_path, [9], {"a": callback(Watchful)}, epochs=3, accelerator="gpu")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert final(tmp_path)["loss"] == pytest.approx(curve(tmp_path, "train_loss")[-1])


def test_the_modules_last_hook_is_in_a_checkpoint(tmp_path, monkeypatch):
    def on_train_batch_end(self, *_):
        self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")

    monkeypatch.setattr(MLPHead, "on_train_batch_end", on_train_batch_end)
    train_with_stops(tmp_path, [2], {}, epochs=1)
    assert final(tmp_path) == {"batches": 4}


def test_a_monitored_metric_of_the_last_epoch_outlasts_a_stop(tmp_path):
    stopper = callback(EarlyStopping, monitor="train_loss", patience=1, min_delta=9)
    train_with_stops(tmp_path, [6], {"a": stopper}, check_val_every_n_epoch=2)
    assert len(curve(tmp_path)) == 2


def test_the_final_value_is_that_of_the_weights_that_are_kept(tmp_path):
    train_with_stops(tmp_path, [30], {"a": callback(Steps)}, keep="best")
    best = 4 * (int(torch.tensor(curve(tmp_path)).argmin()) + 1)
    assert best < 30
    assert final(tmp_path) == {"validated_at": best, "test/images": best, "lr": pytest.approx(0.02)}


@pytest.mark.slow
def test_what_a_subclass_logs_is_reported_and_can_be_monitored(work, irmanet):
    top = "{_target_:pytorch_lightning.callbacks.ModelCheckpoint,monitor:val_spread,_stages_:mlp}"
    top = f"trainer.callbacks.a={top}"
    irmanet("train", *SHORT, f"model.module._target_={__name__}.Spread", top, "hydra.run.dir=run")
    logged = [name for name in metrics_of(work / "run") if name.startswith("logged/")]
    assert logged == ["logged/mlp/train_spread", "logged/mlp/val_spread"]
    assert len(list(work.glob("run/logs/mlp/a/*.ckpt"))) == 1


@pytest.mark.slow
def test_folds_and_a_shared_stage_report_their_values(work, irmanet):
    command = ("train", *SHORT, STEPS, "split.folds=2")
    irmanet(*command, "hydra.run.dir=first")
    irmanet(*command, "hydra.run.dir=second")
    assert len(list(work.glob("outputs/cache/stages*/autoencoder-*.safetensors"))) == 2
    metrics = metrics_of(work / "second")
    assert metrics == metrics_of(work / "first")
    name = "logged/autoencoder/test/images"
    folds = [float(row[name]) for row in read_csv(work / "second/folds.csv")]
    assert metrics[name] == folds[metrics["cv/chosen_fold"] - 1] > 0
    assert metrics[f"cv_mean/{name}"] == sum(folds) / 2
    assert_mirrored(work / "second", work / "outputs/mlflow.db")


@pytest.mark.slow
def test_tuning_ranks_by_a_logged_value_in_the_direction_given(work, irmanet):
    command = (*TUNING, STEPS, "hydra.sweeper.n_trials=2", "hydra.sweep.dir=tuning")
    printed = irmanet(
        *command, "hydra.sweeper.metric=logged/mlp/rl", "hydra.sweeper.direction=maximize", expect=1
    )
    assert "has no finite logged/mlp/rl to be ranked by. Your code logged logged/mlp/lr" in printed.err
    table = irmanet(*command, "hydra.sweeper.metric=logged/mlp/lr", "hydra.sweeper.direction=minimize").out
    assert "Lower is better" in table
    assert table.index("0.0010") < table.index("0.0100")


@pytest.mark.parametrize(
    ("metric", "others", "message"),
    [
        ("logged/mlp/lr", [STEPS], "Add hydra.sweeper.direction"),
        ("logged/finetune/lr", [STEPS, "hydra.sweeper.direction=minimize"], "its stages are mlp"),
        ("logged/mlp/lr", ["hydra.sweeper.direction=minimize"], "no callback or module of yours"),
    ],
)
def test_a_logged_value_that_cannot_rank_is_refused_before_any_trial(work, irmanet, metric, others, message):
    assert message in irmanet(*TUNING, f"hydra.sweeper.metric={metric}", *others, expect=1).err
    assert not list(work.glob("outputs/**/run.json"))
