"""``export --format timm``."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from irmanet import Annotator, ops
from irmanet.irma import Scheme
from irmanet.models.annotator.ensemble import Ensemble
from irmanet.models.backbone import Backbone
from irmanet.models.heads import LinearHead
from irmanet.models.inputs.prepare import SquareImages
from irmanet.models.novelty import Novelty
from irmanet.models.pretrained import look_up
from irmanet.models.retrieval import Ranking

CLASSES = ["foot", "hand", "knee"]
ORIGINAL = [{"name": "original"}]


class Plain(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, 3)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def save():
    """Saves a model of a backbone, in which no weight of the head or the calibration is neutral."""
    ranking = Ranking(top_classes=None, weighted=False, distance="cosine")

    @torch.no_grad()
    def saved(backbone, scheme=None, prepare=None):
        scheme, generator = scheme or Scheme(name="column", column="part"), torch.Generator().manual_seed(0)
        head = LinearHead(backbone.width, len(CLASSES), 0.2, True, scheme.is_multilabel)
        prepare = prepare or SquareImages(ORIGINAL, ["squash"], backbone.size)
        model = Annotator(prepare, backbone, head, scheme, CLASSES, ranking)
        model.novelty = Novelty(backbone.width)
        for tensor in (*head.state_dict().values(), *model.calibration.buffers(), *backbone.buffers(False)):
            if tensor.is_floating_point():
                tensor.uniform_(0.3, 0.7, generator=generator)
        head.layers[2].weight.normal_(0, 1 / backbone.width, generator=generator)
        model.save(Path("model"))
        return model

    torch.manual_seed(0)
    return saved


@pytest.fixture
def export(irmanet):
    return lambda run="model", *flags, out="folder", expect=0: irmanet(
        "export", run, "--format", "timm", "--out", out, *flags, expect=expect
    )


def in_timm(picture, **arguments):
    """The exported network, and its input for a picture by timm's own data config."""
    network = timm.create_model("local-dir:folder", pretrained=True, **arguments).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    return network.requires_grad_(False), transform(picture.convert("RGB"))[None]


def smooth_picture(width, height):
    coarse = torch.randint(256, (5, 5), dtype=torch.uint8, generator=torch.Generator().manual_seed(1))
    return Image.fromarray(coarse.numpy()).resize((width, height), Image.Resampling.BILINEAR)


def assert_agrees(values, expected, tolerance=1e-4):
    expected = torch.as_tensor(expected)
    torch.testing.assert_close(values, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def real(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    ("name", "size", "has_classifier"),
    [
        ("test_resnet", 48, True),
        ("test_vit", 64, True),
        ("test_convnext", 64, False),
        real("resnet18", 96, True),
        real("inception_v3", 107, True),
        real("inception_resnet_v2", 107, True),
        real("vit_small_patch14_dinov2", 98, True),
        real("vit_small_patch14_reg4_dinov2", 70, True),
        real("swin_tiny_patch4_window7_224", 224, True),
        real("convnext_atto", 64, False),
        real("mobilenetv2_050", 64, True),
        real("mobilenetv3_small_050", 64, False),
    ],
)
def test_timm_computes_what_irmanet_does(save, export, name, size, has_classifier):
    picture = smooth_picture(size, size)
    (expected,) = save(Backbone(name, size, grid=1)).predict(picture)
    note = export().out
    network, inputs = in_timm(picture)
    assert ("There is no classifier" not in note) == bool(network.num_classes) == has_classifier
    if has_classifier:
        labels = network.pretrained_cfg["label_names"]
        assert_agrees(network(inputs).softmax(1)[0], [expected.probabilities[label] for label in labels])
        assert_agrees(in_timm(picture, num_classes=0)[0](inputs)[0], expected.embedding)
    else:
        assert_agrees(network.forward_features(inputs).mean((2, 3))[0], expected.embedding)


def test_timms_transform_squashes_and_crops_as_irmanet_does(save, export):
    model = save(Backbone("test_resnet", 48, 1, 0.75), prepare=SquareImages(ORIGINAL, ["squash"], 96))
    export()
    picture = smooth_picture(200, 120)
    expected = model.embed.normalised(model.inputs(picture)[..., 12:-12, 12:-12])
    assert_agrees(in_timm(picture)[1], expected, tolerance=0.02)


def test_several_labels_keep_their_sigmoid_and_thresholds(save, export):
    model = save(Backbone("test_resnet", 48, 1), Scheme(name="multilabel", columns=CLASSES))
    assert "above its threshold: [0.5, 0.5, 0.5]" in export().out
    network, inputs = in_timm(picture := smooth_picture(48, 48))
    assert_agrees(network(inputs).sigmoid()[0], list(model.predict(picture)[0].probabilities.values()))


def test_a_run_on_a_grid_has_no_classifier_and_its_note_gives_its_input(export, trained):
    note = export(trained("network")).out
    assert "There is no classifier" in note
    assert "recipe.grid=1" in note
    assert Path("folder/README.md").read_text() in note
    steps = [eval(line.replace("irmanet.", ""), {"ops": ops}) for line in note.splitlines() if "ops." in line]
    assert len(steps) == 2
    picture = smooth_picture(48, 30)
    image = nn.Sequential(*steps)(torch.tensor(bytearray(picture.tobytes())).byte().view(1, 30, 48))
    network, inputs = in_timm(Image.fromarray(image.movedim(0, -1).numpy()))
    model = Annotator.load(trained("network"))
    assert_agrees(inputs, model.embed.normalised(model.inputs(picture)), tolerance=0.1)
    maps = network.forward_features(model.embed.normalised(model.inputs(picture)))
    assert_agrees(F.adaptive_avg_pool2d(maps, 2).flatten(), model.predict(picture)[0].embedding)


def test_the_folder_names_no_path_and_no_image(export, trained, tmp_path):
    export(trained("network"), out=tmp_path / "folder")
    files = {file.name: file.read_bytes() for file in Path("folder").iterdir()}
    assert files.keys() == {".irmanet", "README.md", "config.json", "model.safetensors"}
    for content in files.values():
        assert not any(word in content for word in (b"synthetic", b"outputs", bytes(tmp_path.parent)))


def test_irmanet_starts_from_the_folder_at_another_size(save, export):
    save(Backbone("test_vit", 64, grid=1))
    export()
    spec = look_up("local-dir:folder")
    architecture = {"timm": spec.architecture, "options": spec.options}
    backbone = Backbone(architecture, 96, grid=2, weights="local-dir:folder")
    assert spec.size == 64
    assert backbone(torch.zeros(1, 1, 96, 96)).shape == (1, backbone.width)


def test_a_whole_frozen_backbone_is_exported_and_says_that_it_learnt_nothing(export, trained):
    assert "stayed frozen" in export(trained("best")).out
    network, inputs = in_timm(smooth_picture(48, 48))
    assert network(inputs).shape == (1, network.num_features)


def test_a_cut_backbone_is_refused(export, save):
    save(Backbone("test_resnet", 48, 2, taps=[2, 3]))
    assert "only up to its last tap" in export(expect=1).err
    assert not Path("folder").exists()


@pytest.mark.parametrize(("method", "ending"), [("forest", ""), ("autoencoder", " Use --format onnx.")])
def test_a_model_without_a_backbone_is_refused(export, trained, method, ending):
    assert export(trained(method), expect=1).err.strip().endswith(f"has no backbone.{ending}")


def test_a_users_class_is_refused(save, export):
    save(Backbone({"module": {"_target_": f"{__name__}.Plain"}, "sources": {}}, 32, grid=1))
    assert "your own class" in export("model", "--trust", "tests", expect=1).err


def test_an_ensemble_is_refused(export, trained):
    members = [Annotator.load(trained("network")) for _ in range(2)]
    Annotator.of_ensemble(Ensemble(members, "mean")).save(Path("model"))
    assert "Export each member's run" in export(expect=1).err


def test_only_an_untouched_export_is_replaced(save, export):
    save(Backbone("test_resnet", 48, grid=1))
    export()
    export()
    Path("folder/README.md").write_text("My model card")
    assert "README.md was changed" in export(expect=1).err
    export("model", "--force")
    assert "an input of this command" in export("model", "--force", out="model", expect=1).err


def test_an_out_of_the_other_format_is_refused(irmanet, export, trained):
    assert "writes a folder" in export(trained("network"), out="model.onnx", expect=1).err
    assert "needs --format timm" in irmanet("export", trained("network"), "--out", "folder", expect=1).err


@pytest.mark.slow
def test_the_folder_loads_without_irmanet(save, export):
    save(Backbone("test_vit", 64, grid=1))
    usage = [line.strip() for line in export(out="DIR").out.splitlines() if line.startswith("    ")]
    script = [
        "import json, sys; sys.modules['irmanet'] = None",
        "import PIL.Image, timm",
        *usage,
        "logits = model(transform(PIL.Image.new('RGB', (90, 70)))[None])[0]",
        "print(json.dumps(dict(zip(model.pretrained_cfg['label_names'], logits.softmax(0).tolist()))))",
    ]
    printed = subprocess.run([sys.executable, "-c", "\n".join(script)], capture_output=True, check=True)
    (expected,) = Annotator.load("model").predict(torch.zeros(70, 90, dtype=torch.uint8))
    assert json.loads(printed.stdout) == pytest.approx(expected.probabilities, abs=1e-4)
    assert not printed.stderr
