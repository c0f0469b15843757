"""Training on a GPU, compiled, and with batch normalisation over several GPUs."""

import pytest
import torch
from torch import nn

from irmanet import Annotator
from irmanet.models.backbone import Backbone
from irmanet.models.heads import LinearHead
from irmanet.models.losses import ClassLoss
from irmanet.models.pretrained import AuxiliaryHead
from irmanet.training.base import TrainingModule
from irmanet.training.ddp import WholeBatchNorm
from irmanet.training.optimisation import Optimisation
from tests.harness import AUTOENCODER, METHODS, NETWORK, assert_same_result, curves_of, metrics_of
from tests.launch.stopping import kill
from tests.training.stages import classifier


@pytest.mark.soak
def test_a_compiled_step_trains_as_a_plain_one_and_saves_a_plain_model(work, irmanet):
    for name, mode in (("plain", "null"), ("compiled", "default")):
        irmanet("train", *AUTOENCODER, "model.dropout=0", f"trainer.compile={mode}", f"hydra.run.dir={name}")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 2
    assert curves_of(work / "compiled") == pytest.approx(curves_of(work / "plain"), rel=0.02)
    assert Annotator.load("compiled").state_dict().keys() == Annotator.load("plain").state_dict().keys()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [pytest.param("32-true", marks=pytest.mark.soak), "auto"])
def test_no_step_waits_for_the_gpu(work, irmanet, monkeypatch, precision):
    start_step, guarded = TrainingModule.on_train_batch_start, []

    def guarding(module, batch, number):
        # From the start of an epoch's second step to that of its third: one whole step, with its batch.
        guarded.append(module.current_epoch > 0 and number == 1)
        torch.cuda.set_sync_debug_mode("error" if guarded[-1] else "default")
        start_step(module, batch, number)

    monkeypatch.setattr(TrainingModule, "on_train_batch_start", guarding)
    try:
        irmanet("train", *NETWORK, "trainer.accelerator=gpu", f"trainer.precision={precision}")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert any(guarded)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "method",
    # The soak marks keep these out of `make test-emulated`, for its time. `make test-gpu` runs them.
    [pytest.param(name, marks=[pytest.mark.soak] if name in ("forest", "best") else []) for name in METHODS],
)
def test_each_method_is_killed_and_resumes(work, irmanet, trained, method):
    written = "checkpoints/last.ckpt" if method in ("network", "autoencoder") else "stages/[a-z]*"
    kill("train", *METHODS[method], "trainer.accelerator=gpu", "hydra.run.dir=run", once=f"run/{written}")
    irmanet("resume", "run")
    assert metrics_of(work / "run")["test/irma_error_mean"] == pytest.approx(
        metrics_of(trained(method))["test/irma_error_mean"], abs=0.1
    )
    if torch.cuda.get_device_name() == "Emulated GPU":  # Its kernels repeat bit for bit, unlike a card's.
        assert_same_result(work / "run", trained(method))


@pytest.mark.parametrize("architecture", AuxiliaryHead.TAPS)
def test_normalising_over_all_gpus_keeps_the_network_and_the_names_of_its_weights(architecture):
    torch.manual_seed(0)
    backbone, auxiliary = Backbone(architecture, 75, grid=1), AuxiliaryHead(architecture, 2, 0.4)
    head = LinearHead(backbone.width, 2, 0.0, batch_norm=True).layers
    loss, plan = ClassLoss(torch.ones(2)), Optimisation(0.1, 1)
    module = classifier(backbone, head, loss, plan, auxiliary)
    images, maps = torch.rand(2, 3, 75, 75), torch.randn(2, AuxiliaryHead.TAPS[architecture][1], 17, 17)

    @torch.no_grad()
    def outputs():
        return module.head[0](module.body(images)), module.auxiliary.layers(maps)

    module.eval()
    names, before = list(module.state_dict()), outputs()
    assert WholeBatchNorm().apply(module) is module
    torch.testing.assert_close(outputs(), before)
    assert list(module.state_dict()) == names
    assert not any(isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d) for part in module.modules())
