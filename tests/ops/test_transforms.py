"""The ops as modules."""

import inspect
import pickle
from pathlib import Path

import kornia.augmentation as K
import pytest
import torch
import yaml
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from irmanet import ops
from irmanet.models.inputs.features import FeatureVectors
from irmanet.models.inputs.prepare import InputSettings, SquareImages

# Each module, the functions that it stands for, and the shape that it makes of one 32x32 image.
MODULES = {
    "CLAHE": (ops.CLAHE(0.03, 4), lambda images: ops.clahe(images, 0.03, 4), (1, 32, 32)),
    "NLMeans": (ops.NLMeans(0.3), lambda images: ops.nl_means(images, 0.3), (1, 32, 32)),
    "Layered": (
        ops.Layered(["clahe", "original", "nlmeans"], 0.03, 0.3),
        lambda images: torch.cat([ops.clahe(images, 0.03), images, ops.nl_means(images, 0.3)], 1),
        (3, 32, 32),
    ),
    "PadToSquare": (ops.PadToSquare(size=24), lambda images: ops.resize(images, 24), (1, 24, 24)),
    "Radon": (ops.Radon(4), lambda images: ops.radon(images, 4)[:, None], (1, 4, 46)),
}
FILTERS = [ops.CLAHE, ops.NLMeans, ops.Layered]


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def packaged(name):
    return yaml.safe_load((Path(__file__).parents[2] / f"conf/{name}.yaml").read_text("utf-8"))


BYTES = random_bytes(2, 1, 32, 32)
FLOATS = BYTES / 255


@pytest.mark.parametrize("name", MODULES)
class TestEveryModule:
    @pytest.fixture
    def op(self, name):
        return MODULES[name][0]

    def test_gives_what_its_function_gives(self, op, name):
        _, function, shape = MODULES[name]
        assert op(FLOATS).shape == (2, *shape)
        assert torch.equal(op(FLOATS), function(FLOATS))

    def test_takes_a_single_image(self, op):
        torch.testing.assert_close(op(FLOATS[1]), op(FLOATS)[1])

    def test_gives_bytes_for_bytes_unless_it_sums_them(self, op, name):
        assert torch.equal(op(BYTES), op(FLOATS) if name == "Radon" else ops.to_bytes(op(FLOATS)))

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
    def test_keeps_the_type_of_floats(self, op, dtype):
        images = FLOATS.to(dtype)
        torch.testing.assert_close(op(images), op(images.float()).to(dtype), atol=1e-4, rtol=1e-2)

    @pytest.mark.parametrize("container", [K.AugmentationSequential, K.ImageSequential, nn.Sequential])
    def test_composes_with_kornia(self, op, container):
        flip = K.RandomHorizontalFlip(p=1)
        torch.testing.assert_close(container(flip, op)(FLOATS), op(FLOATS.flip(-1)))
        torch.testing.assert_close(nn.Sequential(op, container(flip))(FLOATS), op(FLOATS).flip(-1))

    @pytest.mark.parametrize("version", [transforms, v2])
    def test_composes_with_torchvision(self, op, version):
        steps = version.Compose([version.PILToTensor(), op, version.RandomVerticalFlip(p=1)])
        assert torch.equal(steps(Image.fromarray(BYTES[0, 0].numpy())), op(BYTES[0]).flip(-2))

    def test_keeps_torchvisions_image_class(self, op):
        sample = v2.Lambda(op, tv_tensors.Image)({"image": tv_tensors.Image(BYTES[0]), "label": 3})
        assert type(sample["image"]) is tv_tensors.Image
        assert torch.equal(sample["image"], op(BYTES[0]))

    def test_can_be_pickled_and_adds_nothing_to_a_state_dict(self, op):
        assert torch.equal(pickle.loads(pickle.dumps(op))(FLOATS), op(FLOATS))
        assert not op.state_dict()

    @pytest.mark.parametrize(
        ("images", "error", "message"),
        [
            (FLOATS[0, 0], ValueError, r"got \(32, 32\). Add the channel"),
            (FLOATS[None], ValueError, r"got \(1, 2, 1, 32, 32\)"),
            (FLOATS[..., :0], ValueError, r"got \(2, 1, 32, 0\)"),
            (BYTES.long(), TypeError, "uint8, or floats in .* got torch.int64"),
            (BYTES.numpy(), TypeError, "got ndarray. Convert"),
        ],
    )
    def test_names_itself_and_what_is_wrong_with_its_input(self, op, name, images, error, message):
        with pytest.raises(error, match=f"^{name} takes .*{message}"):
            op(images)

    @pytest.mark.gpu
    def test_gives_the_same_on_a_gpu(self, op):
        torch.testing.assert_close(op(FLOATS.cuda()).cpu(), op(FLOATS), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", [*FILTERS, ops.Radon])
def test_colour_is_refused(kind):
    with pytest.raises(ValueError, match=r"\(B, 1, H, W\), got \(3, 32, 32\).*Grayscale"):
        kind()(FLOATS[0].expand(3, -1, -1))


@pytest.mark.parametrize("kind", FILTERS)
def test_filters_refuse_floats_outside_the_unit_range(kind):
    for images in (BYTES.float(), FLOATS - 0.5, FLOATS * torch.nan):
        with pytest.raises(ValueError, match=r"floats in \[0, 1\], got values from"):
            kind()(images)
    assert kind()(FLOATS + 1e-6).isfinite().all()


def test_radon_refuses_other_shapes_than_squares():
    with pytest.raises(ValueError, match=r"got 32x20\. Put PadToSquare"):
        ops.Radon()(FLOATS[..., :20])


@pytest.mark.parametrize(
    ("kind", "argument", "value"),
    [
        (ops.CLAHE, "limit", 2.0),
        (ops.CLAHE, "tiles", (8, 8)),
        (ops.NLMeans, "strength", 0),
        (ops.NLMeans, "search_radius", -1),
        (ops.Layered, "layers", ["sobel"]),
        (ops.Layered, "layers", []),
        (ops.PadToSquare, "padding", "reflect"),
        (ops.PadToSquare, "size", 0),
        (ops.Radon, "angles", 0),
    ],
)
def test_a_wrong_argument_is_refused_at_once(kind, argument, value):
    with pytest.raises(ValueError, match=f"^{kind.__name__}: {argument} must be"):
        kind(**{argument: value})


def test_known_values():
    row = torch.tensor([[[10, 20, 30]]], dtype=torch.uint8)
    assert ops.PadToSquare("constant")(row).tolist() == [[[0, 0, 0], [10, 20, 30], [0, 0, 0]]]
    assert ops.PadToSquare()(row).tolist() == [[[10, 20, 30]] * 3]
    assert ops.Radon(1)(torch.ones(1, 3, 3)).tolist() == [[[0, 3, 3, 3, 0]]]
    assert ops.Radon(1, normalise=True)(torch.ones(1, 3, 3)).tolist() == [[[0, 1, 1, 1, 0]]]
    grey = torch.full((1, 16, 16), 77, dtype=torch.uint8)
    assert ops.NLMeans()(grey).unique().tolist() == [77]
    assert ops.Layered(clahe_limit=1)(grey)[:, 0, 0].tolist() == [77, 77, 255]


def test_repr_shows_the_settings():
    assert repr(ops.PadToSquare(size=9)) == "PadToSquare(padding='repeat', size=9)"
    assert " ".join(repr(ops.Layered(["original", "clahe"])).split()) == (
        "Layered( layers=('original', 'clahe') (clahe): CLAHE(limit=0.01, tiles=8) )"
    )


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        (ops.CLAHE, ops.clahe),
        (ops.NLMeans, ops.nl_means),
        (ops.PadToSquare, ops.pad_to_square),
        (ops.Radon, ops.radon),
    ],
)
def test_a_module_has_its_functions_defaults(kind, function):
    for name, parameter in list(inspect.signature(function).parameters.items())[1:]:
        assert getattr(kind(), name) == parameter.default


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("original", [ops.PadToSquare("squash", 235)]),
        ("clahe", [ops.CLAHE(), ops.PadToSquare("squash", 235)]),
        ("nlmeans", [ops.NLMeans(), ops.PadToSquare("squash", 235)]),
        ("layered", [ops.Layered(), ops.PadToSquare("squash", 235)]),
        ("padded", [ops.PadToSquare(size=235)]),
        ("padded_layered", [ops.Layered(), ops.PadToSquare(size=235)]),
    ],
)
def test_the_defaults_give_irmanets_inputs_byte_for_byte(name, steps):
    keys = packaged("input/original") | packaged(f"input/{name}")
    settings = InputSettings(**{key: value for key, value in keys.items() if key != "defaults"})
    image = random_bytes(1, 61, 40) // 8  # Faint enough for NL-means to change it.
    (expected,) = SquareImages(settings.channels(), settings.paddings, settings.size)([image])
    assert torch.equal(nn.Sequential(*steps)(image), expected)


def test_the_defaults_give_irmanets_radon_features():
    image, features = random_bytes(1, 61, 40), packaged("features/radon") | {"size": 32}
    steps = nn.Sequential(ops.PadToSquare("constant", 32), ops.Radon(normalise=True), nn.Flatten())
    assert torch.equal(steps(ops.to_unit(image)), FeatureVectors(features)([image]))


def test_gradients_pass_through():
    images = FLOATS.clone().requires_grad_()
    nn.Sequential(ops.PadToSquare(size=24), ops.Radon(4))(images).sum().backward()
    assert images.grad.min() > 0


def test_a_loaders_workers_give_the_same_as_its_own_process(tmp_path):
    (tmp_path / "hand").mkdir()
    for width in (20, 40):
        Image.fromarray(random_bytes(32, width).numpy()).save(tmp_path / f"hand/{width}.png")
    steps = v2.Compose([v2.ToImage(), v2.Grayscale(), ops.Layered(), ops.PadToSquare(size=32)])
    (here, _), (there, _) = (
        next(iter(DataLoader(ImageFolder(tmp_path, steps), 2, num_workers=workers))) for workers in (0, 1)
    )
    assert here.shape == (2, 3, 32, 32)
    assert torch.equal(here, there)
