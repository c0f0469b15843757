import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from irmanet import ops
from irmanet.models.inputs.field import SquareFields, ViewsAndField, variants


def plate(top, left, height, width, border, size=256):
    """A synthetic exposure with texture, on a blank plate."""
    texture = gaussian_filter(np.random.default_rng(top).normal(size=(height, width)), 2)
    pixels = np.full((size, size), border, np.float32)
    pixels[top : top + height, left : left + width] = 0.5 + 0.1 * texture / texture.std()
    return torch.from_numpy(pixels.clip(0, 1))[None, None]


places, lengths = st.integers(20, 110), st.integers(70, 120)


@given(places, places, lengths, lengths, st.sampled_from([0.0, 0.15, 1.0]))
def test_the_field_is_found_inside_bright_and_dark_borders(top, left, height, width, border):
    box = 256 * ops.exposed_field(plate(top, left, height, width, border))[0]
    assert box.tolist() == pytest.approx([top, top + height, left, left + width], abs=12)


def test_a_bright_strip_and_a_side_marker_stay_outside():
    image = plate(60, 100, 130, 80, border=0.1)
    image[..., 238:, :] = image[..., 30:38, 24:32] = 1
    assert (256 * ops.exposed_field(image)[0]).tolist() == pytest.approx([60, 190, 100, 180], abs=12)


def test_a_smooth_shaft_stays_inside():
    image = plate(150, 100, 80, 70, border=0.0)
    image[..., :150, 120:150] = 0.6
    assert ops.exposed_field(image)[0, 0] == 0


def test_the_input_keeps_faint_soft_tissue_beside_the_detail():
    image = plate(130, 60, 100, 130, border=0.0)
    image[..., 30:130, 60:190] = 0.5 + 0.012 * torch.sin(torch.arange(130) / 3)
    assert 256 * ops.exposed_field(image)[0, 0] > 100
    assert 256 * ops.exposed_field(image, SquareFields.field_search)[0, 0] == pytest.approx(25, abs=12)


@given(places, places, lengths, lengths)
def test_the_box_turns_with_the_image_and_is_that_of_its_negative(top, left, height, width):
    image = plate(top, left, height, width, border=0.1)
    top, bottom, left, right = ops.exposed_field(image)[0].tolist()
    turned = ops.exposed_field(1 - image.rot90(1, (2, 3)))[0].tolist()
    assert turned == pytest.approx([1 - right, 1 - left, top, bottom], abs=0.01)


def test_the_fields_contrast_is_set_inside_it_and_its_shape_is_kept():
    faint = ops.to_bytes(0.4 + plate(40, 90, 180, 70, border=0.5) / 4)[0]
    whole, field, _, negative = ViewsAndField([{"name": "original"}], ["squash"], 128, True)([faint])[0].int()
    assert whole.max() - whole.min() < 64
    assert field.max() > 240
    assert not field[:, :30].any()
    assert not negative[:, :30].any()
    assert (field + negative)[:, 50:78].float().sub(255).abs().max() <= 1


@pytest.mark.parametrize("layer", [{"name": "original"}, {"name": "clahe", "strength": 0.01}])
def test_the_field_input_drops_the_border_and_is_differentiable(layer):
    prepare, image = (
        SquareFields([layer], ["squash"], 64),
        ops.to_bytes(plate(40, 90, 180, 70, border=1.0))[0],
    )
    field = prepare([image])
    assert (field == 255).float().mean() < 0.4 < (image == 255).float().mean()
    layers = ops.to_unit(prepare.layers[0].apply(image[None])).requires_grad_()
    unrounded = prepare.unrounded(layers, image)
    assert unrounded.requires_grad
    assert torch.equal(ops.to_bytes(unrounded), field)


@pytest.mark.parametrize("shape", [(16, 16), (16, 512), (300, 200)])
def test_a_blank_image_has_a_field_too(shape):
    blank = torch.full((1, *shape), 77, dtype=torch.uint8)
    assert not ViewsAndField([], [], 32, False)([blank]).any()


def test_variants_follow_their_seed_alone():
    fields = plate(30, 90, 200, 60, 0.0).expand(4, -1, -1, -1)
    first, again, other = (variants(fields, torch.Generator().manual_seed(seed)) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert len(first.unique(dim=0)) == 4
