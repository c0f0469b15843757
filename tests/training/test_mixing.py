"""Mixup and CutMix: the images, the targets that a step gets, and the loss."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from irmanet import Annotator
from irmanet.errors import IrmanetError
from irmanet.models.inputs.mixing import Mixing, major_targets, mixed_loss
from irmanet.models.losses import build_label_loss, build_loss
from irmanet.training import RadiographDataModule
from irmanet.training.optimisation import Optimisation
from tests.harness import NETWORK, assert_same_result, curves_of
from tests.launch.stopping import EVERY_STEP, interrupt, saved_step
from tests.training.stages import classifier

ALPHAS = st.sampled_from([(0.2, 0), (4, 0), (0, 1), (1, 1), (0.001, 0)])
COUNTS = torch.tensor([9.0, 3.0, 1.0])
RECIPE = {"smoothing": 0.2, "balance": 0.5, "hierarchy": 1.0, "lineages": torch.tensor([[0, 0, 1]])}
LABELS = np.array([[1, 0, -1], [-1, 1, 0], [0, -1, -1], [1, 1, 0], [-1, -1, 1]])
CLASSES = np.array([0, 1, 2, 0, 1])


def mix(targets, alphas, seed):
    """Return the drawn targets, and each image's share in each result, as measured in the pixels."""
    torch.manual_seed(seed)
    images = torch.eye(len(targets))[..., None, None].repeat(1, 1, 8, 8)  # Each fills a channel of its own.
    mixed, drawn = Mixing(*alphas)(images, targets, torch.from_numpy)
    return drawn, mixed.mean((2, 3))


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        *((build_loss(name, COUNTS, **RECIPE), CLASSES) for name in ("cross_entropy", "focal", "weighted")),
        (partial(F.multi_margin_loss, reduction="none"), CLASSES),
        (build_label_loss("weighted", torch.from_numpy(LABELS), 0.1), LABELS),
    ],
)
@pytest.mark.parametrize("alphas", [(1, 0), (0, 1)])
def test_the_loss_weighs_each_source_by_its_share_of_the_pixels(loss, targets, alphas):
    for seed in range(4):
        drawn, shares = mix(targets, alphas, seed)
        logits = torch.randn(5, 3)
        by_source = [loss(logits, torch.from_numpy(targets[[source] * 5])) for source in range(5)]
        torch.testing.assert_close(
            mixed_loss(loss, logits, drawn), (shares * torch.stack(by_source, 1)).sum(1)
        )


@given(st.integers(1, 7), ALPHAS, st.integers(0, 999))
def test_targets_come_from_an_images_sources_and_metrics_get_the_larger(images, alphas, seed):
    drawn, shares = mix(np.arange(images), alphas, seed)
    assert (shares[range(images), drawn] > 0).all()
    torch.testing.assert_close(shares[range(images), major_targets(drawn)], shares.amax(1))


def test_a_step_that_knows_nothing_of_mixing_is_right_on_average():
    for seed in range(3):
        drawn, shares = mix(np.arange(300), (4, 0), seed)
        assert abs((drawn == torch.arange(300)).float().mean() - shares[0, 0]) < 0.08
        logits = torch.randn(7, 300)
        assert mixed_loss(F.cross_entropy, logits, drawn[:7]) == F.cross_entropy(logits, drawn[:7])


def test_a_module_weighs_both_targets_in_each_loss_and_counts_the_larger_source_as_right():
    body, auxiliary = nn.Sequential(nn.Identity()), nn.Module()
    auxiliary.tapped, auxiliary.weight, auxiliary.layers = "0", 0.5, nn.Identity()
    module = classifier(body, nn.Identity(), nn.CrossEntropyLoss(), Optimisation(1, 1), auxiliary)
    batches = (mix(np.arange(2), (8, 0), seed) for seed in range(20))
    drawn, shares = next(batch for batch in batches if not torch.equal(batch[0], major_targets(batch[0])))
    torch.testing.assert_close(
        module.training_step((shares, drawn), 0), 1.5 * F.cross_entropy(shares, shares)
    )
    assert module.train_metrics.compute()["train_accuracy"] == 1


@pytest.mark.slow
def test_a_new_share_compiles_nothing_anew():
    module, graphs = classifier(nn.Identity(), nn.Identity(), nn.CrossEntropyLoss(), Optimisation(1, 1)), []
    step = torch.compile(module.shared_step, backend=lambda graph, _: graphs.append(graph) or graph)
    for seed in range(4):
        drawn, shares = mix(np.arange(2), (1, 1), seed)
        torch.testing.assert_close(step(shares, drawn)["loss"], F.cross_entropy(shares, shares))
    assert len(graphs) == 1


def test_mirrored_targets_are_mixed_and_validation_is_not():
    rows = np.tile(np.array([0, 255], np.uint8), (8, 1, 2, 1))  # Bright on the left only when mirrored.
    parts = np.zeros(8, int), np.arange(6), np.arange(6, 8)
    data = RadiographDataModule.for_stage(
        rows, *parts, batch_size=6, seed=0, mirror_targets=np.ones(8, int), mixup=4
    )
    ((images, targets),) = data.train_dataloader()
    mirrored = images[:, 0, 0, 0]
    assert ((mirrored > 0.01) & (mirrored < 0.99)).any()
    torch.testing.assert_close(mixed_loss(lambda _, target: target, images, targets), mirrored)
    assert not hasattr(next(iter(data.val_dataloader()))[1], "mix")


def test_a_datamodule_for_an_own_trainer_mixes_only_images(work):
    data = RadiographDataModule.from_overrides(*NETWORK, "recipe.cutmix=1")
    _, targets = next(iter(data.train_dataloader()))
    assert major_targets(targets) is not targets
    with pytest.raises(IrmanetError, match="mixup=1 needs images"):
        RadiographDataModule.from_overrides("data.images=48", "model=autoencoder", mixup=1)


@pytest.mark.slow
def test_a_run_with_mixing_resumes_exactly(work, irmanet, trained):
    arguments = *NETWORK, "recipe.mixup=0.4", "recipe.cutmix=1", EVERY_STEP
    irmanet("train", *arguments, "hydra.run.dir=whole")
    interrupt(irmanet, "train", *arguments, "hydra.run.dir=run", at=18)
    assert saved_step("run")[0] == "finetune"
    irmanet("resume", "run")
    assert_same_result(work / "run", work / "whole")
    assert curves_of(work / "run") == pytest.approx(curves_of(work / "whole"))
    assert Annotator.load("run").fingerprint() != Annotator.load(trained("network")).fingerprint()
