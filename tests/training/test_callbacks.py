"""Each of Lightning's callbacks works or is refused, and a callback can be limited to stages."""

import signal

import pytest
import torch
from pytorch_lightning import Callback, callbacks

from irmanet.errors import IrmanetError
from irmanet.training.extensions import check_extensions, check_monitors
from irmanet.training.modules import MLPHead
from irmanet.training.settings import TrainerSettings
from tests.harness import AUTOENCODER, NETWORK, metrics_of
from tests.training.stages import callback, train_stage

STAGES = {"head": True, "finetune": True}
CSV = {"csv": {"_target_": "pytorch_lightning.loggers.CSVLogger"}}
WORKING = {
    "Callback": {},
    "Checkpoint": {},
    "DeviceStatsMonitor": {},
    "EarlyStopping": {"monitor": "val_loss", "patience": 1, "min_delta": 9},
    "EMAWeightAveraging": {"decay": 0.5},
    "LearningRateMonitor": {},
    "ModelCheckpoint": {"monitor": "val_loss", "save_top_k": 2, "save_last": True},
    "ModelSummary": {},
    "RichModelSummary": {},
    "RichProgressBar": {},
    "Timer": {},
    "TQDMProgressBar": {},
    "WeightAveraging": {},
}
# With the way out that the message names.
REFUSED = {
    "BackboneFinetuning": "recipe.head.epochs",
    "BaseFinetuning": "recipe.head.epochs",
    "BasePredictionWriter": "irmanet predict",
    "BatchSizeFinder": "recipe.batch_size",
    "GradientAccumulationScheduler": "trainer.accumulate_grad_batches",
    "LambdaCallback": "a subclass of Callback",
    "LearningRateFinder": "recipe.lr=auto",
    "ModelPruning": "your own Trainer",
    "OnExceptionCheckpoint": "checkpoints/last.ckpt",
    "ProgressBar": "TQDMProgressBar",
    "SpikeDetection": "trainer.gradient_clip_val",
    "StochasticWeightAveraging": "callbacks.WeightAveraging",
    "ThroughputMonitor": "batch_size_fn",
}


class StopOnce(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 6 and not trainer.ckpt_path:
            signal.raise_signal(signal.SIGTERM)


class Throughput(callbacks.ThroughputMonitor):
    def __init__(self):
        super().__init__(batch_size_fn=lambda batch: len(batch[0]), window_size=2)


class Lambdas(callbacks.LambdaCallback):
    def __init__(self):
        super().__init__(
            on_train_epoch_end=lambda _, module: module.log("epochs", module.current_epoch + 1.0)
        )


class Finder(callbacks.LearningRateFinder):
    pass


def lightning(name, **arguments):
    return {"_target_": f"pytorch_lightning.callbacks.{name}", **arguments}


def settings_with(*choices, **options):
    usual = {"accelerator": "cpu", "devices": 1, "precision": "32-true", "compile": None, "max_epochs": 1}
    usual |= {"gradient_clip_val": None, "checkpoint_seconds": 0}
    return TrainerSettings(**usual | options, callbacks=dict(zip("ab", choices, strict=False)))


def test_each_of_lightnings_callbacks_has_a_verdict():
    assert sorted([*WORKING, *REFUSED]) == sorted(callbacks.__all__)


@pytest.mark.filterwarnings("ignore:When using the `ThroughputMonitor`")
@pytest.mark.parametrize("name", [*WORKING, "Throughput", "Lambdas"])
def test_a_callback_that_is_accepted_resumes_exactly_and_stays_in_the_run(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    choice = lightning(name, **WORKING[name]) if name in WORKING else callback(globals()[name])
    loggers = CSV if "Monitor" in name or name == "Throughput" else {}
    check_extensions(settings_with(choice, loggers=loggers), STAGES, is_new=True)
    options = {"epochs": 3, "loggers": loggers, "log_every_n_steps": 4}
    whole = train_stage(tmp_path / "whole", callbacks={"a": choice}, **options)
    options["callbacks"] = {"a": choice, "stop": callback(StopOnce)}
    with pytest.raises(SystemExit):
        train_stage(tmp_path / "stopped", **options)
    resumed = train_stage(tmp_path / "stopped", **options)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["stopped", "whole"]
    saved = [
        sorted(path.name for path in (tmp_path / run).glob("logs/stage/a/*")) for run in ("whole", "stopped")
    ]
    assert saved[0] == saved[1]
    assert len(saved[0]) == (3 if name == "ModelCheckpoint" else 0)


@pytest.mark.parametrize("name", REFUSED)
def test_a_callback_that_cannot_work_is_refused_with_the_way_out(name):
    with pytest.raises(IrmanetError, match=rf"^trainer\.callbacks\.a: .*\.{name} .*{REFUSED[name]}"):
        check_extensions(settings_with(lightning(name)), STAGES, is_new=True)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ([callback(Finder)], "recipe.lr=auto"),
        ([callback(Throughput)], "needs a logger"),
        ([lightning("Timer", duration="00:00:01:00")], "the machine's speed"),
        ([lightning("ModelCheckpoint", dirpath="checkpoints")], "Leave out dirpath"),
        ([lightning("ModelCheckpoint", filename="../../../checkpoints/last")], "path in filename"),
        ([lightning("ModelCheckpoint", train_time_interval=60)], "every_n_train_steps"),
        ([lightning("TQDMProgressBar"), lightning("RichProgressBar")], "both progress bars"),
        ([lightning("WeightAveraging"), lightning("EMAWeightAveraging")], "both replace the weights"),
        ([lightning("Timer"), lightning("Timer", _stages_="head")], "share one place"),
        ([lightning("Timer", _stages_=["mlp"])], "no stage mlp. Its stages are head, finetune"),
        ([lightning("Timer", _stages_=[])], "names no stage"),
    ],
)
def test_arguments_and_pairs_that_cannot_work_are_refused(choices, message):
    with pytest.raises(IrmanetError, match=message):
        check_extensions(settings_with(*choices), STAGES, is_new=True)


def test_callbacks_that_exclude_each_other_can_take_different_stages():
    pair = [lightning("WeightAveraging", _stages_=[stage]) for stage in STAGES]
    assert check_extensions(settings_with(*pair), STAGES, is_new=True) is None


def test_a_run_that_has_begun_keeps_a_callback_that_is_refused_now():
    timer = lightning("Timer", duration="00:00:01:00")
    assert check_extensions(settings_with(timer), STAGES, is_new=False) is None


@pytest.mark.parametrize(
    ("monitor", "stage", "validates", "flags", "message"),
    [
        ("val_accuracy", "autoencoder", True, {}, r"_stages_=\[mlp,joint\]"),
        ("val_loss", "head", False, {}, "needs validation images"),
        ("train_loss", "head", True, {"val_check_interval": 2}, "logged at an epoch's end"),
        ("step", "head", True, {}, "is none of val_loss"),
    ],
)
def test_a_metric_that_will_be_missing_is_no_monitor(monitor, stage, validates, flags, message):
    settings = settings_with(lightning("EarlyStopping", monitor=monitor), **flags)
    with pytest.raises(IrmanetError, match=message):
        check_monitors(settings, {stage: True}, validates, has_users_module=False)
    check_monitors(settings, {stage: False}, validates, has_users_module=False)


def test_a_callback_from_the_module_is_refused_before_the_first_step(tmp_path, monkeypatch):
    monkeypatch.setattr(MLPHead, "configure_callbacks", lambda _: [Finder()])
    with pytest.raises(IrmanetError, match="configure_callbacks: Finder rewinds the Trainer"):
        train_stage(tmp_path)


def test_the_command_refuses_a_stage_of_another_method(work, irmanet):
    timer = "trainer.callbacks.a={_target_:pytorch_lightning.callbacks.Timer,_stages_:[mlp]}"
    assert "Its stages are head, finetune." in irmanet("train", *NETWORK, timer, expect=1).err
    assert not (work / "outputs/runs").exists()


@pytest.mark.slow
def test_a_stage_without_the_callback_is_shared_as_if_there_were_none(work, irmanet):
    short = ("train", *AUTOENCODER, "trainer.max_epochs=1")
    irmanet(*short, "hydra.run.dir=plain")
    limited = (f"trainer.callbacks.a._target_={__name__}.Lambdas", "trainer.callbacks.a._stages_=[mlp]")
    irmanet(*short, *limited, "hydra.run.dir=limited")
    assert len(list(work.glob("outputs/cache/stages*/autoencoder-*.safetensors"))) == 1
    assert metrics_of(work / "limited") == metrics_of(work / "plain") | {"logged/mlp/epochs": 1}
