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


def test_autocast_keeps_its_own_kernels(backbone):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert not run(backbone, torch.rand(1, 1, 128, 128))[1]
