import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from irmanet import Annotator
from irmanet.errors import IrmanetError
from irmanet.irma import Scheme
from irmanet.irma.schemes import AXIS_SCHEMES
from irmanet.models.annotator.ensemble import Ensemble
from irmanet.models.backbone import Backbone
from irmanet.models.heads import LinearHead
from irmanet.models.inputs.features import FeatureVectors, GivenVectors
from irmanet.models.inputs.prepare import SquareImages
from irmanet.models.retrieval import Ranking
from irmanet.ops import to_bytes, to_unit
from irmanet.ops.geometry import to_square
from tests.marks import marked_images, peak_is_on, write_marked_table

PADDINGS = ("repeat", "constant", "noise", "squash")
ORIGINAL = {"name": "original"}
RANKING = Ranking(top_classes=None, weighted=False, distance="cosine")
COLUMN = Scheme(name="column", column="mark")


class Glare(nn.Module):
    """A backbone whose answer is known, and that gives no map: it measures what is nearly white."""

    def forward(self, inputs):
        return (to_unit(inputs) - 0.6).relu().flatten(1).mean(1, keepdim=True)


def glare_model(padding="repeat", scheme=COLUMN, classes=("glare", "none"), embed=None):
    head = LinearHead.of(torch.tensor([[100.0], [-100.0]]))
    return Annotator(
        SquareImages([ORIGINAL], [padding], 64), embed or Glare(), head, scheme, classes, RANKING
    )


def spotted(shape, *corners):
    pixels = np.full(shape, 60, np.uint8)
    for top, left in corners:
        pixels[top : top + 6, left : left + 6] = 255
    return pixels


@pytest.mark.slow
def test_the_peak_is_on_a_small_mark_that_a_network_learnt_in_padded_images(work, irmanet):
    data = write_marked_table(work / "marks", seed=2, count=160, side=96)
    network = (
        "model=timm",
        "model.name=test_resnet",
        "model.pretrained=false",
        "input=padded",
        "input.size=96",
    )
    recipe = ("recipe.head.epochs=0", "recipe.head.steps=0", "recipe.lr=1e-2", "recipe.grid=1")
    trainer = ("trainer.max_epochs=12", "trainer.precision=32-true")
    irmanet("train", *data, *network, *recipe, *trainer, "hydra.run.dir=outputs/runs/marks")
    kinds, images, boxes = zip(*marked_images(seed=202, count=20, side=96), strict=True)
    found = Annotator.load(work / "outputs/runs/marks").explain(images)
    assert sum(one.label == kind for one, kind in zip(found, kinds, strict=True)) >= 18
    assert sum(peak_is_on(one.heat, box) for one, box in zip(found, boxes, strict=True)) >= 18


@given(st.sampled_from(PADDINGS), st.integers(24, 110), st.integers(24, 110), st.data())
def test_heat_lies_on_the_original_whatever_the_padding(padding, height, width, data):
    top, left = data.draw(st.integers(0, height - 6)), data.draw(st.integers(0, width - 6))
    (found,) = glare_model(padding).explain(spotted((height, width), (top, left)), "glare")
    assert found.heat.shape == found.pixels.shape == (height, width)
    assert found.heat.max() == 1
    assert peak_is_on(found.heat, (slice(top, top + 6), slice(left, left + 6)))


def test_a_place_that_padding_repeats_gets_the_heat_of_each_copy():
    # Of 64 rows in a square of 96, the first and the last 16 are repeated.
    heat = glare_model().explain(spotted((64, 96), (7, 20), (29, 70)), "glare")[0].heat
    assert heat[:, :48].sum() / heat[:, 48:].sum() == pytest.approx(2, rel=0.1)


@given(st.sampled_from(PADDINGS), st.integers(16, 80), st.integers(16, 80))
def test_gradients_pass_through_the_geometry_that_predicting_uses(padding, height, width):
    pixels = to_bytes(torch.rand(1, height, width, generator=torch.Generator().manual_seed(0)))
    unrounded = to_square(to_unit(pixels[None]), padding, 32)
    assert torch.equal(to_bytes(unrounded), SquareImages([ORIGINAL], [padding], 32)([pixels]))


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_what_the_centre_crop_cuts_away_gets_no_heat(architecture):
    torch.manual_seed(0)
    backbone = Backbone(architecture, 64, grid=2, centre=0.5)
    head = LinearHead.of(torch.randn(2, backbone.width))
    model = Annotator(SquareImages([ORIGINAL], ["squash"], 64), backbone, head, COLUMN, ["a", "b"], RANKING)
    model.novelty.forward = lambda embeddings: embeddings[:, 0]
    heat = model.explain(np.random.default_rng(0).integers(256, size=(60, 100), dtype=np.uint8))[0].heat
    assert heat[15:45, 25:75].max() == 1
    assert heat[:, :14].max() == heat[:5].max() == 0
    assert all(weight.grad is None for weight in model.parameters())


def test_a_classs_heat_comes_from_its_logit_alone():
    model, pixels = glare_model(), spotted((40, 64), (10, 10))
    glare, none = (model.explain(pixels, label)[0].heat for label in model.classes)
    assert glare[13, 13] > 0.5
    assert none[13, 13] == 0
    # Now glare lowers the first one's probability.
    model.head.get_parameter("layers.2.weight").data[1] = 1000
    assert np.allclose(model.explain(pixels, "glare")[0].heat, glare)


def test_an_image_without_details_has_no_heat_and_any_grad_mode_gives_the_same():
    model, pixels = glare_model(), spotted((40, 64), (10, 10))
    assert not model.explain(spotted((40, 64)))[0].heat.any()
    with torch.inference_mode():
        heat = model.explain(pixels)[0].heat
    assert np.array_equal(heat, model.explain(pixels)[0].heat)


def test_an_ensemble_adds_the_heat_of_the_members_that_know_the_class():
    members = [glare_model("repeat"), glare_model("squash"), glare_model(classes=("other", "none"))]
    model, pixels = Annotator.of_ensemble(Ensemble(members, "vote")), spotted((64, 96), (7, 20), (29, 70))
    assert np.allclose(model.explain(pixels, "other")[0].heat, members[2].explain(pixels, "other")[0].heat)
    heat = model.explain(pixels, "glare")[0].heat
    assert 1.2 < heat[:, :48].sum() / heat[:, 48:].sum() < 1.6  # Between squash's 1 and repeat's 2.


def test_joined_axes_explain_their_parts_of_a_code():
    codes = ["1121-127-700-500", "1123-211-500-000"]
    members = [
        glare_model(scheme=Scheme(name=name), classes=[code.split("-")[at] for code in codes])
        for at, name in enumerate(AXIS_SCHEMES)
    ]
    model, pixels = Annotator.of_ensemble(Ensemble(members, "mean", codes)), spotted((40, 64), (10, 10))
    assert model.explain(pixels, codes[0])[0].heat[13, 13] > 0.5
    assert model.explain(pixels, codes[1])[0].heat[13, 13] == 0


def test_a_backbone_without_gradients_is_refused():
    class Detached(Glare):
        forward = torch.no_grad()(Glare.forward)

    with pytest.raises(IrmanetError, match="needs gradients"):
        glare_model(embed=Detached()).explain(spotted((40, 64), (10, 10)))


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (FeatureVectors({"name": "hog", "size": 32, "orientations": 4, "cells": 4}), "HOG"),
        (GivenVectors(), "precomputed"),
    ],
)
def test_features_without_gradients_are_refused(prepare, cause):
    model = glare_model()
    model.prepare = prepare
    with pytest.raises(IrmanetError, match=cause):
        model.explain(spotted((40, 64)))
