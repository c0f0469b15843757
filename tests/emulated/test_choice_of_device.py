"""Choosing and recording the device, deterministic training, and the work that must stay on the card."""

import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from irmanet import Annotator
from irmanet.core import hardware
from irmanet.errors import IrmanetError, explain
from irmanet.models.backbone import pool_on_grid
from irmanet.models.discriminant.prototypes import NearestPrototype
from irmanet.models.inputs.field import ViewsAndField
from irmanet.models.inputs.prepare import SquareImages
from irmanet.ops.geometry import to_square, to_square_of_each
from tests.emulated.emulator import NAME, NO_KERNELS, OLD_DRIVER
from tests.harness import AUTOENCODER, NETWORK, query, state_of
from tests.launch.stopping import EVERY_STEP, interrupt

CUDA = torch.device("cuda")
FAULTS = {"driver is too old": OLD_DRIVER, "no kernels for this card": NO_KERNELS}
SHORT = (*AUTOENCODER, "trainer.max_epochs=1", "hydra.run.dir=run")


@pytest.fixture(autouse=True)
def _nothing_is_tried_yet(monkeypatch):
    monkeypatch.setattr(hardware, "_faults", {})


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def settings(accelerator):
    return hardware.Hardware(accelerator=accelerator, devices=1, precision="auto", compile=None)


def mixed_sizes(channels):
    random = torch.Generator().manual_seed(0)
    shapes = [(40, 90), (90, 7), (33, 33), (21, 30), (64, 51), (1, 5)]
    return [torch.randint(256, (channels, *shape), generator=random, dtype=torch.uint8) for shape in shapes]


@pytest.mark.parametrize("reason", FAULTS)
def test_a_card_that_cannot_compute_is_refused_if_named_and_otherwise_explained_once(
    irmanet, work, card, reason
):
    card.fault = FAULTS[reason]
    said = irmanet("train", *SHORT).err
    assert said.count(reason) == said.count("Running on cpu in 32-true.") == 1
    assert state_of(work / "run")["device"] == Annotator.load("run").device.type == "cpu"
    assert "CUDA_VISIBLE_DEVICES" not in os.environ
    with pytest.raises(IrmanetError, match=reason):
        Annotator.load("run", "cuda")
    assert reason in irmanet("train", *AUTOENCODER, "trainer.accelerator=gpu", expect=1).err


def test_a_full_card_is_an_error_and_is_tried_again(card):
    card.memory = card.used
    with pytest.raises(IrmanetError, match="busy or full"):
        hardware.choose_device()
    card.reset()
    assert hardware.choose_device() == CUDA


def test_checking_jobs_computes_nothing_on_the_card(card):
    auto = settings("auto")
    assert auto.on_gpu
    assert auto.processes == 1
    assert not card.initialised
    auto.require()
    assert auto.memory == card.memory
    assert not card.ops


def test_a_run_leaves_a_broken_card_for_the_cpu_and_records_both(irmanet, work, card):
    interrupt(irmanet, "train", *SHORT, "trainer.precision=auto", EVERY_STEP, at=2)
    on_card = f"cuda ({NAME}) in bf16-mixed"
    assert [state_of(work / "run")[key] for key in ("device", "precision")] == ["cuda", "bf16-mixed"]
    card.fault = OLD_DRIVER
    said = irmanet("resume", "run", "trainer.accelerator=cpu", "trainer.precision=32-true").err
    assert f"Running on cpu in 32-true. Earlier it ran on {on_card}." in said
    tags = "SELECT key, value FROM tags WHERE key LIKE 'device%' AND key != 'device.cpu' OR key = 'precision'"
    expected = {"device": "cpu", "precision": "32-true", "device.earlier": on_card}
    assert dict(query(Path("outputs/mlflow.db"), tags)) == expected


def test_a_network_with_every_augmentation_trains_deterministically(irmanet, work, card):
    changes = [
        f"augment.{name}=0.1" for name in ("shift", "zoom", "brightness", "contrast", "saturation", "crop")
    ]
    short = ("trainer.max_epochs=1", "recipe.head.epochs=0", "input=padded_layered", "recipe.grid=2")
    irmanet("train", *NETWORK, *short, *changes, "augment.rotation=5", "trainer.deterministic=true")
    assert card.ops["convolution_backward"]


@pytest.mark.parametrize(("shape", "grid"), [((8, 8), 1), ((7, 5), 2), ((2, 2), 3)])
def test_deterministic_pooling_has_the_values_and_gradients_of_torchs(deterministic, shape, grid):
    maps = torch.rand(2, 3, *shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    pooled, expected = pool_on_grid(maps.cuda(), grid).cpu(), F.adaptive_avg_pool2d(maps, grid).flatten(1)
    torch.testing.assert_close(pooled, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one.square().sum(), maps) for one in (pooled, expected)))


def test_an_op_that_cannot_be_deterministic_is_named_with_the_way_out(deterministic):
    with pytest.raises(RuntimeError) as failure:
        F.adaptive_avg_pool2d(torch.ones(1, 1, 5, 5, device=CUDA, requires_grad=True), 2).sum().backward()
    assert "adaptive_avg_pool2d" in (message := explain(failure.value))
    assert "trainer.deterministic=warn" in message


@pytest.mark.parametrize("padding", ["repeat", "constant", "noise", "squash"])
def test_mixed_sizes_are_padded_together_as_each_would_be_alone(card, padding):
    images = mixed_sizes(2)
    alone = torch.cat([to_square(image[None] / 255, padding, 32) for image in images])
    on_card = [image.cuda() for image in images]
    with card.watching() as seen:
        together = to_square_of_each(on_card, padding, 32)
    torch.testing.assert_close(together.cpu(), alone, atol=1e-5, rtol=0)
    assert seen.ops["bmm"] == 2
    assert not seen.syncs


@pytest.mark.parametrize("kind", [SquareImages, ViewsAndField])
def test_an_input_on_the_card_is_the_cpus_within_a_grey_level(card, kind):
    has_field = kind is ViewsAndField
    prepare = kind([{"name": "original"}] * 2, ["repeat", "noise"], 32, *[True] * has_field)
    stacks = mixed_sizes(2 + has_field)
    on_card = prepare.assemble([stack.cuda() for stack in stacks]).cpu()
    assert (on_card.int() - prepare.assemble(stacks)).abs().max() <= 1
    assert card.ops["_upsample_bilinear2d_aa"] < len(stacks)


def test_a_whitening_is_fitted_on_the_card_unless_that_is_too_small(card, capsys):
    features = torch.randn(40, 12, generator=torch.Generator().manual_seed(0))

    def cosines(device):  # At full rank, the random start of the SVD does not matter.
        return NearestPrototype.fit(features, torch.arange(40) % 4, 12, 0.3, device=device).cosines(features)

    torch.testing.assert_close(cosines(CUDA), cosines(None), atol=1e-4, rtol=0)
    assert card.ops["linalg_qr"]
    card.memory = card.used + features.nbytes
    torch.testing.assert_close(cosines(CUDA), cosines(None), atol=1e-4, rtol=0)
    assert "the CPU fits" in capsys.readouterr().err
