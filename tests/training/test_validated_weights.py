"""A stage ends on the weights that were validated, and validation measures them as they will be used."""

import signal

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import EMAWeightAveraging, WeightAveraging
from torch import nn

from tests.training.stages import ROWS, callback, curve, train_stage, validation_loss

EMA = callback(EMAWeightAveraging, decay=0.7)


class StopOnce(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 26 and not trainer.ckpt_path:
            signal.raise_signal(signal.SIGTERM)


class Reorder(nn.Module):
    """Has a buffer of indices, as Swin has."""

    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("order", torch.arange(8).flip(0), persistent=persistent)

    def forward(self, vectors):
        return vectors[:, self.order]


@pytest.mark.parametrize("patience", [None, 2])
@pytest.mark.parametrize("average", [EMA, callback(WeightAveraging)], ids=["ema", "equal"])
def test_keep_best_ends_on_the_average_that_was_validated(tmp_path, average, patience):
    module = train_stage(tmp_path, keep="best", patience=patience, callbacks={"average": average})
    assert validation_loss(module) == pytest.approx(min(curve(tmp_path)), rel=1e-5)


def test_keep_last_ends_on_the_average_that_was_validated_last(tmp_path):
    module = train_stage(tmp_path, patience=2, callbacks={"average": EMA})
    assert validation_loss(module) == pytest.approx(curve(tmp_path)[-1], rel=1e-5)


def stopped(folder, **options):
    options["callbacks"] = {"average": EMA, "stop": callback(StopOnce)}
    with pytest.raises(SystemExit):
        train_stage(folder, **options)
    return options


@pytest.mark.parametrize("keep", ["best", "last"])
def test_a_resumed_stage_ends_on_the_average_that_was_validated(tmp_path, keep):
    module = train_stage(tmp_path, **stopped(tmp_path, keep=keep))
    losses = curve(tmp_path)
    assert min(losses[:6]) < min(losses[6:])  # The best epoch lies before the stop.
    assert validation_loss(module) == pytest.approx(min(losses) if keep == "best" else losses[-1], rel=1e-5)


def test_the_raw_best_weights_in_a_checkpoint_of_format_2_are_not_kept(tmp_path):
    options, file = stopped(tmp_path, keep="best"), tmp_path / "checkpoints/last.ckpt"
    checkpoint = torch.load(file)
    state = checkpoint["callbacks"]["KeepBest{'monitor': 'val_loss', 'mode': 'min'}"]
    state["best_weights"], checkpoint["irmanet"]["format"] = checkpoint["current_model_state"], 2
    torch.save(checkpoint, file)
    module = train_stage(tmp_path, **options)
    assert validation_loss(module) == pytest.approx(min(curve(tmp_path)[6:]), rel=1e-5)


@pytest.mark.parametrize("persistent", [False, True])
def test_averaging_leaves_a_networks_indices_alone(tmp_path, persistent):
    average = callback(EMAWeightAveraging, decay=0.9)
    module = train_stage(tmp_path, Reorder(persistent), callbacks={"average": average})
    assert module.body.order.tolist() == [7, 6, 5, 4, 3, 2, 1, 0]
    assert validation_loss(module) == pytest.approx(curve(tmp_path)[-1], rel=1e-5)


def test_a_stage_that_ends_before_the_average_starts_keeps_what_it_learnt(tmp_path):
    late = train_stage(tmp_path / "late", callbacks={"average": EMA | {"update_starting_at_step": 500}})
    assert validation_loss(late) == validation_loss(train_stage(tmp_path / "plain"))
    assert curve(tmp_path / "late") == curve(tmp_path / "plain")


@pytest.mark.slow
def test_an_exponential_average_is_kept_under_ddp(tmp_path):
    module = train_stage(tmp_path, keep="best", devices=2, callbacks={"average": EMA})
    assert validation_loss(module) == pytest.approx(min(curve(tmp_path)), rel=1e-5)


def test_validation_is_in_float32_when_training_is_in_bfloat16(tmp_path):
    module = train_stage(tmp_path, rows=ROWS + 20, precision="bf16-mixed")
    assert validation_loss(module, ROWS + 20) == pytest.approx(curve(tmp_path)[-1], rel=1e-5)
