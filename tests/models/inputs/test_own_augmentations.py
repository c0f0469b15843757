"""A step of ``augment.extra`` is refused if the labels would be wrong after it."""

import numpy as np
import pytest
import torch
from torch import nn

from irmanet.errors import IrmanetError
from irmanet.launch.hydra.overrides import packaged
from irmanet.models.inputs.augmentation import AugmentSettings
from tests.harness import AUTOENCODER, NETWORK, state_of

MIXUP = "augment.extra=[{_target_:kornia.augmentation.RandomMixUpV2}]"


class RareBlend(nn.Module):
    def forward(self, images):
        return images.lerp(images.roll(1, 0), 0.1) if np.random.rand() < 0.1 else images


class UnseededBlend(nn.Module):
    def forward(self, images):
        return images.lerp(images.flip(0), np.random.default_rng().uniform(0.2, 0.4))


class BlendWithLastBatch(nn.Module):
    last = None

    def forward(self, images):
        last, self.last = self.last, images
        return images if last is None else images.lerp(last, 0.3)


class UnseededNoise(nn.Module):
    def forward(self, images):
        return images + torch.from_numpy(np.random.default_rng().normal(0, 0.1, images.shape)).float()


class ScaleByBatch(nn.Module):
    def forward(self, images):
        return (images - images.mean()) / images.max()


def kornia(name, *arguments, **named):
    return {"_target_": f"kornia.augmentation.{name}", "_args_": list(arguments), **named}


def users(kind):
    return {"_target_": f"{__name__}.{kind.__name__}"}


def check(step, **options):
    AugmentSettings(**packaged("augment") | {"extra": [step]}).require_true_labels(48, 1, **options)


@pytest.mark.parametrize("method", [NETWORK, (*AUTOENCODER, "model.augmented_copies=1")])
def test_mixup_is_refused_before_the_first_job(work, irmanet, method):
    message = irmanet("train", *method, MIXUP, expect=1).err
    assert "augment.extra.0: kornia.augmentation.RandomMixUpV2 mixes the images of a batch" in message
    assert not (work / "outputs/runs").exists()


@pytest.mark.parametrize(
    "step",
    [
        kornia("RandomMixUpV2", p=0.001),
        kornia("RandomCutMixV2", use_correct_lambda=True),
        kornia("RandomMosaic"),
        kornia("ImageSequential", kornia("RandomInvert"), kornia("RandomMixUpV2"), random_apply=1),
        users(RareBlend),
        users(UnseededBlend),
        users(BlendWithLastBatch),
    ],
    ids=lambda step: step["_target_"].rpartition(".")[2],
)
def test_a_step_that_mixes_images_is_refused(step):
    with pytest.raises(IrmanetError, match="mixes the images"):
        check(step)


@pytest.mark.parametrize(
    "step",
    [kornia("RandomJigsaw"), kornia("RandomCrop", [40, 40]), users(UnseededNoise), users(ScaleByBatch)],
    ids=lambda step: step["_target_"].rpartition(".")[2],
)
def test_a_step_that_changes_each_image_by_itself_is_accepted(step):
    assert check(step) is None


def test_a_run_that_began_with_mixup_can_still_be_resumed(work, irmanet, monkeypatch):
    command = (
        "train",
        *AUTOENCODER,
        "model.augmented_copies=1",
        MIXUP,
        "trainer.max_epochs=1",
        "hydra.run.dir=run",
    )
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(AugmentSettings, "require_true_labels", lambda *_: None)
        irmanet(*command)
    irmanet("resume", "run", "trainer.max_epochs=2")
    assert state_of(work / "run,max_epochs=2")["status"] == "FINISHED"


def test_an_extra_flip_is_refused_where_mirror_images_have_mirrored_codes(work, irmanet):
    flip = "augment.extra=[{_target_:kornia.augmentation.RandomHorizontalFlip}]"
    message = irmanet("train", *NETWORK, "recipe.mirror=true", flip, expect=1).err
    assert "contradicts recipe.mirror" in message


def test_a_flip_is_found_behind_a_rotation():
    step = kornia("ImageSequential", kornia("RandomVerticalFlip"), kornia("RandomRotation", 20, p=1.0))
    with pytest.raises(IrmanetError, match="mirrors an image"):
        check(step, mirrors=True)


@pytest.mark.parametrize("step", [kornia("RandomRotation", 180), kornia("RandomInvert")], ids=str)
def test_a_rotation_or_an_inversion_is_no_flip(step):
    assert check(step, mirrors=True) is None


def test_the_hierarchical_recipe_takes_flips_where_labels_are_no_codes(work, irmanet):
    labels = ("scheme=column", "scheme.column=irma_code")
    recipe = ("recipe=hierarchical", "recipe.head.epochs=0", "trainer.max_epochs=1")
    irmanet("train", *NETWORK, *recipe, *labels, "augment.flip=true", "hydra.run.dir=run")
    assert state_of(work / "run")["status"] == "FINISHED"
