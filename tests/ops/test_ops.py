import itertools
from functools import partial

import cv2
import numpy as np
import pytest
import skimage
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from irmanet import ops
from irmanet.data import read_radiograph

OPS = {
    "clahe": ops.clahe,
    "nl_means": ops.nl_means,
    "radon": ops.radon,
    "hog": ops.hog,
    "dense_sift": ops.dense_sift,
}
GEOMETRY = {
    **{
        padding: lambda images, padding=padding: ops.pad_to_square(images[..., :20], padding)
        for padding in ("repeat", "constant", "noise", "squash")
    },
    "resize": partial(ops.resize, size=17),
}


def picture(height, width, seed=0):
    """Smooth shapes with grain, in 8-bit levels."""
    rng = np.random.default_rng(seed)
    smooth = ndimage.gaussian_filter(rng.random((height, width)), 3)
    grainy = (smooth - smooth.min()) / np.ptp(smooth) + rng.normal(0, 0.03, smooth.shape)
    return ((grainy.clip(0, 1) * 255).round() / 255).astype(np.float32)


def batch(*images):
    return torch.tensor(np.stack(images))[:, None]


@pytest.mark.parametrize("name", [*OPS, *GEOMETRY])
class TestEveryOp:
    @pytest.fixture
    def op(self, name):
        return {**OPS, **GEOMETRY}[name]

    def test_treats_each_image_of_a_batch_alone(self, op):
        images = batch(picture(48, 48, 1), picture(48, 48, 2))
        torch.testing.assert_close(op(images)[1:], op(images[1:]))

    def test_is_finite_on_blank_images_and_leaves_them_alone(self, op):
        images = torch.cat([torch.zeros(1, 1, 48, 48), torch.ones(1, 1, 48, 48)])
        before = images.clone()
        assert op(images).isfinite().all()
        assert torch.equal(images, before)

    def test_creates_nothing_on_another_device(self, op, name):
        if name in ("radon", "clahe"):
            pytest.skip("the meta device has no sparse products or histograms")
        assert op(torch.empty(2, 1, 48, 48, device="meta")).is_meta

    @pytest.mark.gpu
    def test_gives_the_same_on_a_gpu(self, op):
        images = batch(picture(64, 64, 1), picture(64, 64, 2))
        torch.testing.assert_close(op(images.cuda()).cpu(), op(images), atol=2e-5, rtol=1e-5)


@pytest.mark.gpu
def test_a_gpu_scales_every_level_to_the_same_float():
    levels = torch.arange(256, dtype=torch.uint8)
    assert torch.equal(ops.to_unit(levels.cuda()).cpu(), levels / 255)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_images_of_mixed_sizes_are_denoised_together_as_each_alone(device):
    images = [batch(picture(*shape))[0].to(device) for shape in ((40, 31), (37, 33), (5, 20), (40, 2))]
    for image, denoised in zip(images, ops.nl_means_of_each(images), strict=True):
        torch.testing.assert_close(denoised, ops.nl_means(image[None])[0], atol=1e-6, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(
    st.lists(st.tuples(st.integers(16, 130), st.integers(16, 130)), min_size=1, max_size=4),
    st.floats(0.001, 1),
)
def test_clahe_of_mixed_sizes_in_one_batch_is_that_of_each(device, shapes, limit):
    torch.manual_seed(0)
    images = [ops.to_bytes(torch.rand(1, *shape) * torch.linspace(0, 1, shape[1])) for shape in shapes]
    for image, together in zip(
        images, ops.clahe_of_each([image.to(device) for image in images], limit), strict=True
    ):
        alone = 255 * ops.clahe(ops.to_unit(image)[None], limit)[0]
        assert (together.cpu() - alone).abs().max() < 0.501


@pytest.mark.parametrize("op", OPS.values())
@pytest.mark.parametrize(
    "wrong", [torch.zeros(48, 48), torch.zeros(1, 3, 48, 48), torch.zeros(1, 1, 48, 48).byte()]
)
def test_a_wrong_shape_or_type_is_named(op, wrong):
    with pytest.raises(ValueError, match=r"\(B, 1, H, W\)"):
        op(wrong)


def assert_clahe_is_opencvs(image):
    expected = cv2.createCLAHE(3.55, (8, 8)).apply((image * 255).round().astype(np.uint8))
    assert np.abs(ops.clahe(batch(image))[0, 0].numpy() * 255 - expected).max() <= 5


@pytest.mark.parametrize("shape", [(512, 512), (256, 400)])
def test_clahe_is_within_five_levels_of_opencv(shape):
    assert_clahe_is_opencvs(picture(*shape))


def test_clahe_is_within_five_levels_of_opencv_on_radiographs(real_data):
    for path in sorted((real_data / "irma-sample").rglob("*.png"))[::40]:
        image = read_radiograph(path)
        assert_clahe_is_opencvs(image[: image.shape[0] // 16 * 16, : image.shape[1] // 16 * 16])


def test_clahe_ignores_autocast():
    images = batch(picture(64, 64))
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = ops.clahe(images)
    assert torch.equal(under_autocast, ops.clahe(images))


def plain_nl_means(image, strength):
    offsets = np.arange(-4, 5)
    kernel = np.exp(-(offsets[:, None] ** 2 + offsets**2) / (2 * 2.25**2))
    kernel /= kernel.sum()
    padded = np.pad(image.astype(float), 8, "symmetric")
    result = np.empty(image.shape)
    for y, x in np.ndindex(image.shape):
        patches = {
            (v, u): padded[y + v + 4 : y + v + 13, x + u + 4 : x + u + 13] for v in offsets for u in offsets
        }
        middle = patches.pop((0, 0))
        weights = [
            np.exp(-(kernel * (patch - middle) ** 2).sum() / strength**2) for patch in patches.values()
        ]
        values = [patch[4, 4] for patch in (*patches.values(), middle)]
        result[y, x] = np.average(values, weights=[*weights, max(*weights, 1e-15)])
    return result


@pytest.mark.parametrize(
    ("image", "strength"),
    [
        (picture(18, 23), 0.05),
        (picture(5, 14), 0.1),
        (np.random.default_rng(0).random((12, 12), dtype=np.float32), 0.05),
    ],
    ids=["usual", "narrower than its window", "no patch alike"],
)
def test_nl_means_follows_its_definition(image, strength):
    assert (
        np.abs(ops.nl_means(batch(image), strength)[0, 0].numpy() - plain_nl_means(image, strength)).max()
        < 1e-4
    )


@given(
    st.integers(1, 70), st.integers(1, 40), st.sampled_from([1, 4]), st.integers(0, 4), st.floats(0.02, 0.5)
)
def test_nl_means_is_the_same_compiled_and_on_tensors(height, width, patch, search, strength):
    images = batch(picture(80, 80)[:height, :width])
    on_tensors = ops.nl_means(images.clone().requires_grad_(), strength, patch, search).detach()
    torch.testing.assert_close(ops.nl_means(images, strength, patch, search), on_tensors, atol=2e-5, rtol=0)


def test_padding_repeats_the_first_columns_before_and_the_last_after():
    row = torch.tensor([1.0, 2, 3]).expand(1, 1, 12, 3)
    assert ops.pad_to_square(row[:, :, :7])[0, 0, 0].tolist() == [1, 2, 1, 2, 3, 2, 3]
    assert ops.pad_to_square(row)[0, 0, 0].tolist() == [1, 2, 3, 1, 1, 2, 3, 2, 3, 1, 2, 3]


@given(st.integers(1, 30), st.integers(1, 30), st.sampled_from(["repeat", "constant", "noise"]))
def test_padding_keeps_the_image_in_the_centre_and_is_repeatable(height, width, padding):
    images = torch.rand(2, 3, height, width)
    square, side = ops.pad_to_square(images, padding), max(height, width)
    top, left = (side - height) // 2, (side - width) // 2
    assert square.shape == (2, 3, side, side)
    assert torch.equal(square[..., top : top + height, left : left + width], images)
    assert torch.equal(square, ops.pad_to_square(images, padding))


@pytest.mark.parametrize(
    ("side", "angles"), [(1, 2), (31, 8), (32, 10), (33, 7), (64, 20), (127, 16), (256, 16)]
)
def test_radon_matches_scikit_image_also_with_bright_borders(side, angles):
    image = np.random.default_rng(0).random((side, side), dtype=np.float32)
    image[[0, -1]] = image[:, [0, -1]] = 1
    expected = skimage.transform.radon(image, np.arange(angles) * 180 / angles, circle=False).T
    assert np.abs(ops.radon(batch(image), angles)[0].numpy() - expected).max() < 1e-4 * expected.max()


def test_radon_is_differentiable_even_after_inference():
    with torch.inference_mode():
        ops.radon(torch.rand(1, 1, 6, 6, dtype=torch.float64), 3)
    images = torch.rand(2, 1, 6, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(partial(ops.radon, angles=3), images)


@pytest.mark.parametrize(("side", "orientations"), [(32, 4), (64, 8), (100, 10), (128, 9), (256, 16)])
def test_hog_matches_scikit_image(side, orientations):
    image = picture(side, side)
    expected = skimage.feature.hog(image, orientations, (side // 8,) * 2, (1, 1), "L2-Hys")
    np.testing.assert_allclose(ops.hog(batch(image), orientations).flatten().numpy(), expected, atol=1e-4)


def plain_sift(image, size, y, x):
    """The descriptor whose first bin is centred on (y, x)."""
    down, right = np.gradient(
        ndimage.gaussian_filter(image.astype(float), size / 6, mode="nearest", truncate=4.5)
    )
    direction, length = np.arctan2(down, right) / (np.pi / 4), np.hypot(down, right)
    ys, xs = np.indices(image.shape)
    offsets = np.arange(1 - size, size)
    window = [np.exp(-0.5 * (((b - 1.5) * size + offsets) / (1.5 * size)) ** 2).mean() for b in range(4)]
    bins = []
    for row, column, turn in itertools.product(range(4), range(4), range(8)):
        near = (1 - abs(ys - y - row * size) / size).clip(0) * (1 - abs(xs - x - column * size) / size).clip(
            0
        )
        aligned = (1 - abs((direction - turn + 4) % 8 - 4)).clip(0)
        bins.append(window[row] * window[column] * (near * aligned * length).sum())
    clipped = np.minimum(bins / np.linalg.norm(bins), 0.2)
    return clipped / np.linalg.norm(clipped)


def test_dense_sift_follows_its_definition_at_every_scale():
    image = picture(72, 80)
    descriptors = ops.dense_sift(batch(image))[0].numpy()
    assert descriptors.shape == (4, 11, 13, 128)
    for scale, size in enumerate((4, 6, 8, 10)):
        first = 3 * (10 - size) // 2
        np.testing.assert_allclose(
            descriptors[scale, 4, 6], plain_sift(image, size, 16 + first, 24 + first), atol=1e-3
        )


def test_dense_sift_is_zero_where_there_is_little_contrast():
    assert not ops.dense_sift(batch(0.5 + picture(48, 48) / 100)).any()
