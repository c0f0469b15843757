"""A stage that ends far worse than guessing fails, and one that recovers does not."""

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback
from torch import nn

from irmanet.errors import IrmanetError
from irmanet.models.losses import build_label_loss
from tests.harness import AUTOENCODER, NETWORK, state_of
from tests.training.stages import CLASSES, ROWS, VAL, callback, curve, train_stage, validation_loss


class ScaleWeights(Callback):
    """Multiplies the last layer by a factor, after each step that ``factors`` names."""

    def __init__(self, factors):
        self._factors = factors

    def on_train_batch_end(self, trainer, module, *_):
        module.head[-1].weight.data *= self._factors.get(trainer.global_step, 1)


def scaling(factors):
    return {"scale": callback(ScaleWeights, factors=factors)}


def test_a_run_with_a_huge_finite_loss_fails_and_names_its_rate(work, irmanet):
    ended = irmanet("train", *NETWORK, "recipe.lr=10", "hydra.run.dir=run", expect=1)
    state = state_of(work / "run")
    assert state["status"] == "FAILED"
    assert state["error"].startswith("Training diverged in the stage finetune")
    assert "recipe.lr far below 10" in ended.out
    assert not (work / "run/model").exists()
    irmanet("resume", "run", expect=1)
    assert "diverged" in irmanet("resume", "run", "trainer.max_epochs=9", expect=1).err


@pytest.mark.parametrize(
    ("method", "key"),
    [
        (NETWORK, "recipe.head.lr"),
        (AUTOENCODER, "model.autoencoder.lr"),
        ((*AUTOENCODER, "model.fine_tune=true"), "model.joint.lr"),
    ],
)
def test_every_stage_fails_when_it_diverges(work, irmanet, method, key):
    assert f"{key} far below 30" in irmanet("train", *method, f"{key}=30", expect=1).out


@pytest.mark.slow
def test_a_diverged_trial_fails_and_tuning_goes_on(work, irmanet):
    tuning = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweep.dir=tuning")
    ended = irmanet("train", "-m", *AUTOENCODER, "model.mlp.lr=30,0.001", *tuning)
    assert "1 of 2 trials finished" in ended.out
    assert sorted(state_of(run)["status"] for run in work.glob("tuning/trial*")) == ["FAILED", "FINISHED"]


def test_divergence_is_found_without_validation_images(tmp_path):
    with pytest.raises(IrmanetError, match="diverged"):
        train_stage(tmp_path, val=VAL[:0], callbacks=scaling({32: -100}))


def test_divergence_is_found_with_several_labels(tmp_path):
    targets = np.stack([CLASSES, np.where(np.arange(64) % 3, 1 - CLASSES, -1)], axis=1)
    options = {"targets": targets, "loss": build_label_loss("cross_entropy", torch.from_numpy(targets))}
    train_stage(tmp_path / "sound", **options)
    with pytest.raises(IrmanetError, match="diverged"):
        train_stage(tmp_path / "diverged", **options, callbacks=scaling({32: -100}))


def test_weights_that_the_last_step_made_nan_are_not_kept(tmp_path):
    with pytest.raises(IrmanetError, match="not finite"):
        train_stage(tmp_path, callbacks=scaling({32: float("nan")}))


def test_a_passing_spike_is_no_divergence(tmp_path):
    train_stage(tmp_path, callbacks=scaling({12: -1e3, 13: -1e-3}))
    assert max(curve(tmp_path)) > 100 > 2 > curve(tmp_path)[-1]


@pytest.mark.parametrize("factor", [-1e6, float("nan")])
def test_keep_best_ends_on_a_good_epoch_before_the_divergence(tmp_path, factor):
    module = train_stage(tmp_path, keep="best", callbacks=scaling({10: factor}))
    assert validation_loss(module) == pytest.approx(min(curve(tmp_path)[:2]), rel=1e-5)


def test_keep_best_fails_without_a_good_epoch(tmp_path):
    with pytest.raises(IrmanetError, match="diverged"):
        train_stage(tmp_path, keep="best", lr=1e-4, callbacks=scaling({1: 1e6}))


def test_a_few_steps_that_leave_batch_normalisation_unsettled_end_with_measured_statistics(tmp_path, capsys):
    module = train_stage(tmp_path, rows=ROWS * 10 + 1e3, epochs=1)
    assert validation_loss(module, ROWS * 10 + 1e3) < 2 < curve(tmp_path)[-1]
    assert "too short for batch normalisation" in capsys.readouterr().err


def test_the_scale_of_a_users_loss_is_no_divergence(tmp_path):
    class Huge(nn.CrossEntropyLoss):
        def forward(self, logits, classes):
            return 1e9 * super().forward(logits, classes)

    assert validation_loss(train_stage(tmp_path, loss=Huge())) < 2
