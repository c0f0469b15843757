"""What a GPU needs of a training step. The tests that need no GPU watch torch's `meta` device instead."""

import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from irmanet import Annotator
from irmanet.launch.hydra.overrides import packaged
from irmanet.models.backbone import Backbone
from irmanet.models.heads import LinearHead
from irmanet.models.inputs.augmentation import AugmentSettings
from irmanet.models.inputs.prepare import Layer
from irmanet.models.losses import ClassLoss, build_loss
from irmanet.models.pretrained import AuxiliaryHead
from irmanet.training.datamodule import RadiographDataModule
from irmanet.training.ddp import WholeBatchNorm
from irmanet.training.modules import TrainingModule
from irmanet.training.optimisation import Optimisation
from tests.harness import AUTOENCODER, METHODS, NETWORK, curves_of, finish, metrics_of, start, wait_until
from tests.training.stages import classifier


class Reads(TorchDispatchMode):
    """Notes each op that would have to wait for a device's values. On `meta`, most of them also fail."""

    def __init__(self):
        super().__init__()
        self.ops, self.waiting = 0, []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        self.ops += 1
        on_device = any(isinstance(value, torch.Tensor) and value.is_meta for value in arguments)
        if on_device and any(name in str(op) for name in ("local_scalar", "check_errors", "nonzero")):
            self.waiting.append(op)
        return op(*arguments, **options or {})


@pytest.mark.parametrize(
    ("changes", "loss", "network"),
    [
        ({}, "cross_entropy", "test_resnet"),
        ({"crop": 0.9, "flip": True, "brightness": 0.1, "saturation": 0.5}, "focal", "test_resnet"),
        ({}, "weighted", {"module": {"_target_": "torch.nn.Conv2d", "_args_": [3, 4, 3]}}),
    ],
)
def test_a_step_reads_nothing_back_from_its_device(changes, loss, network):
    positions, meta = np.arange(8), torch.device("meta")
    augment = AugmentSettings(**{**packaged("augment"), **changes}).build(32, 3)
    rows, classes = np.zeros((8, 3, 32, 32), np.uint8), positions % 2
    data = RadiographDataModule.for_stage(
        rows,
        classes,
        positions,
        positions[:0],
        batch_size=8,
        seed=0,
        augment=augment,
        mirror_targets=1 - classes,
    )
    backbone = Backbone(network, 32, grid=2)
    loss = build_loss(loss, torch.ones(2), lineages=torch.tensor([[0, 1]]), hierarchy=1)
    head = LinearHead(backbone.width, 2, 0.2, batch_norm=True).layers
    module = classifier(backbone, head, loss, Optimisation(0.1, 1)).to(meta)
    module.on_fit_start()
    with Reads() as reads:
        batch = data.load(next(data.draws(0)), meta)
        module.training_step(batch, 0).backward()
    assert (reads.waiting, reads.ops > 100) == ([], True)


@pytest.mark.soak
def test_a_compiled_step_trains_as_a_plain_one_and_saves_a_plain_model(work, irmanet):
    for name, mode in (("plain", "null"), ("compiled", "default")):
        irmanet("train", *AUTOENCODER, "model.dropout=0", f"trainer.compile={mode}", f"hydra.run.dir={name}")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 2
    assert curves_of(work / "compiled") == pytest.approx(curves_of(work / "plain"), rel=0.02)
    assert Annotator.load("compiled").state_dict().keys() == Annotator.load("plain").state_dict().keys()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "auto"])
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


@pytest.mark.parametrize(
    ("method", "accelerator"),
    [
        pytest.param("network", "cpu", marks=pytest.mark.slow),  # Keeps this test working without a GPU.
        *(pytest.param(method, "gpu", marks=pytest.mark.gpu) for method in METHODS),
    ],
)
def test_each_method_trains_and_resumes(work, irmanet, trained, method, accelerator):
    process = start(
        "train", *METHODS[method], f"trainer.accelerator={accelerator}", "hydra.run.dir=run", cwd=work
    )
    wait_until(lambda: any(work.glob("run/stages/[a-z]*")) or not process.is_alive())
    process.kill()
    assert finish(process) == -signal.SIGKILL
    irmanet("resume", "run")
    assert metrics_of(work / "run")["test/irma_error_mean"] == pytest.approx(
        metrics_of(trained(method))["test/irma_error_mean"], abs=0.1
    )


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


def test_a_device_denoises_many_sizes_with_hardly_more_kernels_than_one():
    def kernels(widths):
        images = [torch.empty(1, 40, width, dtype=torch.uint8, device="meta") for width in widths]
        with Reads() as reads:
            layers = Layer(name="nlmeans", strength=0.05).apply_to_each(images)
        assert [(one.shape, one.dtype) for one in layers] == [(one.shape, one.dtype) for one in images]
        return reads.ops

    assert kernels(range(30, 38)) < 1.2 * kernels([30])
