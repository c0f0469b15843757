"""Failures get their true cause and a way out that works."""

import pytest
import torch
from pytorch_lightning import Callback

from irmanet.errors import explain
from irmanet.models.annotator import annotator
from irmanet.models.backbone import Backbone
from tests.harness import AUTOENCODER, NETWORK, finish, query, start, state_of


def allocate_too_much(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


class Greedy(Callback):
    on_train_batch_start = allocate_too_much


class Mistaken(Callback):
    def on_train_start(self, trainer, module):
        raise KeyError("weihgt")


GREEDY = f"trainer.callbacks.greedy._target_={__name__}.Greedy"


def test_training_out_of_memory_names_the_batch_size(work, irmanet):
    ended = irmanet("train", *AUTOENCODER, GREEDY, expect=1)
    assert "Memory ran out" in ended.out
    assert "a lower model.batch_size (now 8)" in ended.out
    assert "Traceback" not in ended.err


@pytest.mark.slow
def test_training_out_of_memory_under_ddp_is_one_message(work):
    (work / "greedy.py").write_text(
        "import torch\nfrom pytorch_lightning import Callback\nclass Greedy(Callback):\n"
        "    def on_train_batch_start(self, *_):\n        torch.empty(2**60, dtype=torch.uint8)\n"
    )
    ddp = ("trainer.accelerator=cpu", "trainer.devices=2", "trainer.callbacks.a._target_=greedy.Greedy")
    assert finish(start("train", *AUTOENCODER, *ddp, "hydra.run.dir=run", cwd=work)) == 1
    assert state_of(work / "run")["error"].startswith("Memory ran out")


def test_a_network_too_large_for_the_memory_is_not_called_broken(work, irmanet, monkeypatch):
    monkeypatch.setattr(Backbone, "forward", allocate_too_much)
    assert "Memory ran out" in irmanet("train", *NETWORK, "input.size=47", expect=1).err


@pytest.mark.parametrize("place", [(Backbone, "forward"), (annotator, "read_weights")], ids=["use", "load"])
@pytest.mark.parametrize("command", ["predict", "search"])
def test_a_command_out_of_memory_says_so(work, irmanet, trained, demo_table, monkeypatch, command, place):
    run, image = trained("network"), next(demo_table.parent.rglob("*.png"))
    monkeypatch.setattr(*place, allocate_too_much)
    assert "irmanet: Memory ran out" in irmanet(command, run, image, expect=1).err


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_a_full_gpu_is_explained(error):
    assert explain(error).startswith("The GPU's memory ran out")


def test_another_error_of_torch_keeps_its_traceback():
    assert explain(RuntimeError("mat1 and mat2 shapes cannot be multiplied")) is None


@pytest.mark.parametrize(
    "cause",
    ["model.mlp.lr=30", "model.mlp.lr=1e30", f"trainer.callbacks.a._target_={__name__}.Mistaken"],
    ids=["diverged", "not finite", "mistake in code"],
)
def test_resuming_is_not_advised_where_it_would_repeat_the_failure(work, irmanet, cause):
    out = irmanet("train", *AUTOENCODER, "model.reduction=0", cause, "hydra.run.dir=run", expect=1).out
    ((page,),) = query(work / "outputs/mlflow.db", "SELECT value FROM tags WHERE key = 'mlflow.note.content'")
    assert "irmanet train --like run" in out
    assert "irmanet resume" not in out + page
