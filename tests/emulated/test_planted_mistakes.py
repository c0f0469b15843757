"""Mistakes that a CPU forgives, planted in a user's backbone, must fail the tests on the emulated card."""

import sys

import pytest

from tests.emulated.steps import watching
from tests.harness import NETWORK

BACKBONE = """
import os
from torch import nn

class Net(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, 4, 4)

    def forward(self, images):
        maps = super().forward(images)
        if os.environ["MISTAKE"] == ("numpy in training" if self.training else "numpy in prediction"):
            maps.detach().numpy()
        if os.environ["MISTAKE"] == "item in training" and self.training:
            maps.max().item()
        return maps
"""
TRAIN = (
    *("train", *NETWORK[:2], "+model.backbone._target_=planted.Net", "input.size=48", "recipe.batch_size=8"),
    *("recipe.loss=weighted", "recipe.head.epochs=0", "recipe.head.steps=0", "trainer.max_epochs=1"),
    "hydra.run.dir=run",
)
REFUSAL = "can't convert cuda:0 device type tensor to numpy"


@pytest.fixture
def plant(work, monkeypatch):
    (work / "planted.py").write_text(BACKBONE)
    monkeypatch.setenv("XDG_STATE_HOME", str(work / "state"))
    yield lambda mistake: monkeypatch.setenv("MISTAKE", mistake)
    sys.modules.pop("planted", None)


def failure_of(irmanet, *arguments):
    """What a command says or raises, where a test that expects it to succeed would fail."""
    with pytest.raises((AssertionError, TypeError)) as failure:
        irmanet(*arguments)
    return str(failure.value)


def test_numpy_in_a_training_step_fails(irmanet, plant):
    plant("numpy in training")
    assert REFUSAL in failure_of(irmanet, *TRAIN)


def test_a_wait_in_a_step_is_seen_and_numpy_in_a_prediction_fails(irmanet, plant, demo_table, monkeypatch):
    plant("item in training")
    with watching() as seen:
        irmanet(*TRAIN)
    line = BACKBONE.splitlines().index("            maps.max().item()") + 1
    steps = len(seen.stages["finetune"])
    assert seen.syncs_in_steps() == {("_local_scalar_dense", f"planted.py:{line}"): steps}

    plant("numpy in prediction")
    predict = "predict", "run", next(demo_table.parent.rglob("*.png")), "--trust=planted"
    assert REFUSAL in failure_of(irmanet, *predict)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    irmanet(*predict)
