import pytest
import torch

from irmanet.models import onednn
from irmanet.models.backbone import Backbone

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")


def run(backbone, images):
    """The features, and whether oneDNN computed a linear layer."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        features = backbone(images)
    return features, any(event.name == "aten::mkldnn_linear" for event in profile.events())


@pytest.fixture
def backbone(monkeypatch):
    monkeypatch.setattr(onednn, "onednn_is_faster", lambda: True)
    torch.manual_seed(0)
    return Backbone({"timm": "vit_tiny_patch16_224", "options": {"depth": 2}}, 128, 2).eval()


def test_inference_gives_the_same_features_through_onednn(backbone):
    images = torch.rand(2, 1, 128, 128)
    usual, with_gradients = run(backbone, images)
    with torch.no_grad():
        fast, without_gradients = run(backbone, images)
    assert (with_gradients, without_gradients) == (False, True)
    torch.testing.assert_close(fast, usual, atol=1e-4, rtol=0)


def test_windows_of_any_shape_and_layout_are_taken(backbone):
    windows, layer = torch.rand(256, 2, 3, 4, 5, 2).permute(5, 1, 2, 3, 4, 0), torch.nn.Linear(256, 256)
    with torch.no_grad(), onednn.fast_linear_layers(windows):
        fast, used = run(layer, windows)
    assert used
    torch.testing.assert_close(fast, layer(windows), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "setting",
    [lambda: torch.autocast("cpu", torch.bfloat16), lambda: torch.backends.mkldnn.flags(enabled=False)],
)
def test_torchs_own_settings_come_first(backbone, setting):
    with torch.no_grad(), setting():
        assert not run(backbone, torch.rand(1, 1, 128, 128))[1]
