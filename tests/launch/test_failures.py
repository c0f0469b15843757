"""Failures get their true cause and a way out that works."""

import shutil

import pytest
import torch
from pytorch_lightning import Callback

from irmanet.errors import explain
from irmanet.models.annotator import annotator
from irmanet.models.backbone import Backbone
from tests.harness import AUTOENCODER, NETWORK, finish, start, state_of


def allocate_too_much(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


class Greedy(Callback):
    on_train_batch_start = allocate_too_much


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
def test_resuming_with_another_part_is_refused_by_name(irmanet, trained, override, key):
    assert f"{key} cannot change" in irmanet("resume", trained("network"), override, expect=1).err


def test_resuming_takes_another_spelling_of_the_same_part(work, irmanet, trained):
    run = shutil.copytree(trained("network"), work / "outputs/runs/run")
    assert "FINISHED" in irmanet("resume", run, "recipe.loss={_target_:cross_entropy}").out
