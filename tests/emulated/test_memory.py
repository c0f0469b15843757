"""A GPU whose memory runs out while it holds the inputs."""

import gc

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback, Trainer
from torch import nn

from irmanet.errors import out_of_memory
from irmanet.training import RadiographDataModule
from tests.harness import NETWORK, assert_same_result
from tests.training.stages import ROWS, STEPS_PER_EPOCH, curve, train_stage
from tests.training.user_code import TINY, Recorder

MIB = 2**20
# The rows that no batch uses make the inputs 3 MiB, which is under 40% of the card's 10 MiB.
PADDED = np.concatenate([ROWS, np.zeros((3 * MIB // ROWS[0].nbytes, 8), np.float32)])


class Hungry(nn.Module):
    """Takes some MiB for a moment, from a number of training steps on."""

    def __init__(self, mib, after):
        super().__init__()
        self.mib, self.after, self.dropout = mib, after, nn.Dropout(0.2)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, inputs):
        if self.training:
            self.steps += 1
            if self.steps > self.after:
                torch.zeros(self.mib * MIB, dtype=torch.uint8, device=inputs.device)
        return self.dropout(inputs)


class Squeeze(Callback):
    """Runs out of memory in the third step: only while the card holds the inputs, or always."""

    def __init__(self, always=False):
        self.always = always

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2 and (self.always or trainer.datamodule.storage.keep_on_gpu):
            raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.fixture
def train(tmp_path, card):
    gc.collect()
    card.memory = card.used + 10 * MIB

    def run(name, mib, after=0, rows=PADDED):
        module = train_stage(tmp_path / name, Hungry(mib, after), epochs=2, rows=rows, accelerator="gpu")
        return module.state_dict(), curve(tmp_path / name, "train_loss")

    return run


def test_a_stage_goes_on_with_streamed_inputs_to_the_same_result(train, capsys):
    weights, points = train("roomy", 1)
    assert "memory ran out" not in capsys.readouterr().err
    for name, after in {"from its start": 2, "from its checkpoint": STEPS_PER_EPOCH + 2}.items():
        streamed, streamed_points = train(name, 8, after)
        assert capsys.readouterr().err.count("3.0 MiB of inputs sent batch by batch") == 1
        torch.testing.assert_close(streamed, weights, rtol=0, atol=0)
        assert streamed_points == points


@pytest.mark.parametrize(("copies", "attempts"), [(1, 2), (2, 1)])
def test_the_error_stands_if_streaming_is_not_enough_or_is_in_use(train, capsys, copies, attempts):
    with pytest.raises(torch.OutOfMemoryError) as raised:
        train("full", 11, rows=np.concatenate([PADDED] * copies))
    assert out_of_memory(raised.value) == "gpu"
    assert capsys.readouterr().err.count("batch by batch") == attempts - 1


def test_a_run_falls_back_to_the_same_model_and_only_then_fails_with_advice(irmanet, work):
    short = (*NETWORK, "recipe.head.epochs=0", "trainer.max_epochs=1")
    squeeze = f"+trainer.callbacks.squeeze._target_={__name__}.Squeeze"
    irmanet("train", *short, "hydra.run.dir=roomy")
    assert "batch by batch" in irmanet("train", *short, squeeze, "hydra.run.dir=tight").err
    assert_same_result(work / "tight", work / "roomy")
    said = irmanet("train", *short, squeeze, "+trainer.callbacks.squeeze.always=true", expect=1).err
    assert said.index("batch by batch") < said.index("with a lower recipe.batch_size")
    assert "Traceback" not in said


def test_under_a_users_trainer_inputs_are_augmented_on_the_card_and_kept_there_on_request(work, card):
    seen = []
    for keep in (False, True):
        data, module = RadiographDataModule.from_overrides(*TINY, keep_on_gpu=keep), Recorder()
        torch.manual_seed(1)
        state = torch.cuda.get_rng_state()
        with card.watching() as watched:
            Trainer(accelerator="gpu", max_epochs=1, barebones=True).fit(module, data)
        assert torch.equal(torch.cuda.get_rng_state(), state)
        assert any("grid_sampler" in op for op in watched.ops)
        assert data.storage.were_on_gpu == keep
        assert next(iter(data.train_dataloader()))[0].is_cpu
        seen.append(torch.cat([images for images, _ in module.batches["train", 0]]))
    assert torch.equal(*seen)
