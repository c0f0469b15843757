"""``recipe.ema``: validation, the best epoch and the saved model have the average of the weights."""

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import WeightAveraging
from torch import nn

from irmanet.errors import IrmanetError
from tests.harness import NETWORK, assert_same_result, curves_of, metrics_of
from tests.launch.stopping import EVERY_STEP, interrupt
from tests.training.stages import callback, curve, train_stage, validation_loss
from tests.training.test_validated_weights import StopOnce


class NoteWeights(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        weights = {name: value.clone() for name, value in module.state_dict().items()}
        vars(module).setdefault("history", []).append(weights)


def frozen_body():
    torch.manual_seed(1)
    body = nn.Linear(8, 8).requires_grad_(False)
    body.register_buffer("mask", torch.tensor(-torch.inf))  # Averaged, it would become NaN.
    return body


@pytest.mark.parametrize("decay", [0.5, 0.999])
def test_the_stage_ends_on_the_warmed_up_average_of_a_plain_stages_weights(tmp_path, decay):
    noting = {"note": callback(NoteWeights)}
    expected, *later = train_stage(tmp_path / "plain", frozen_body(), epochs=3, callbacks=noting).history
    for step, weights in enumerate(later, start=2):
        kept = min(decay, 1 - step ** (-2 / 3))
        for name, value in weights.items():
            averaged = name.startswith("head.") and value.is_floating_point()
            expected[name] = kept * expected[name] + (1 - kept) * value if averaged else value
    module = train_stage(tmp_path, frozen_body(), epochs=3, ema=decay)
    torch.testing.assert_close(dict(module.state_dict()), expected)
    assert validation_loss(module) == pytest.approx(curve(tmp_path)[-1], rel=1e-5)


@pytest.mark.parametrize("keep", ["last", "best"])
def test_a_resumed_stage_ends_on_the_same_average(tmp_path, keep):
    whole = train_stage(tmp_path / "whole", ema=0.9, keep=keep)
    options = {"ema": 0.9, "keep": keep, "callbacks": {"stop": callback(StopOnce)}}
    with pytest.raises(SystemExit):
        train_stage(tmp_path, **options)
    module, losses = train_stage(tmp_path, **options), curve(tmp_path)
    torch.testing.assert_close(module.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert validation_loss(module) == pytest.approx(min(losses) if keep == "best" else losses[-1], rel=1e-5)


def test_a_second_average_is_refused(tmp_path):
    with pytest.raises(IrmanetError, match=r"recipe\.ema and the callback WeightAveraging"):
        train_stage(tmp_path, ema=0.9, callbacks={"average": callback(WeightAveraging)})


@pytest.mark.soak
def test_the_average_that_was_validated_is_kept_under_ddp(tmp_path):
    module = train_stage(tmp_path, ema=0.9, keep="best", devices=2)
    assert validation_loss(module) == pytest.approx(min(curve(tmp_path)), rel=1e-5)


@pytest.mark.soak
def test_an_average_of_lora_is_saved_as_it_was_validated_and_resumes_exactly(work, irmanet):
    command = (
        "train",
        *NETWORK,
        "recipe.head.epochs=0",
        "recipe.ema=0.99",
        "recipe.lora_rank=2",
        "recipe.lr=0.01",
    )
    irmanet(*command, "hydra.run.dir=whole")
    interrupt(irmanet, *command, EVERY_STEP, "hydra.run.dir=stopped", at=6)
    irmanet("resume", "stopped")
    assert_same_result(work / "stopped", work / "whole")
    error = curves_of(work / "whole")["finetune/val_irma_error_mean", 12]
    assert metrics_of(work / "whole")["val/irma_error_mean"] == pytest.approx(error)
