"""The annotation paper's two networks, from random weights."""

import pytest
import timm
import torch
import yaml

from irmanet.launch.hydra.internals import CONF
from irmanet.models.backbone import Backbone
from irmanet.training.classifier import Classifier

# Each with a weight before the auxiliary head's place, and one after it.
NETWORKS = {
    "inception_v3": ("Conv2d_1a_3x3.conv.weight", "Mixed_7c.branch1x1.conv.weight"),
    "inception_resnet_v2": ("conv2d_1a.conv.weight", "conv2d_7b.conv.weight"),
}
SLIM = (
    *("data.images=24", "model.pretrained=false", "recipe=slim", "recipe.batch_size=2"),
    *("recipe.head.steps=1", "trainer.max_steps=1", "trainer.precision=32-true", "hydra.run.dir=run"),
)


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORKS)
def test_slim_trains_the_auxiliary_head_and_through_it_the_early_layers(work, irmanet, monkeypatch, network):
    heads, gradients = [], {}

    def look(module, batch, batch_idx):
        on_train_batch_start(module, batch, batch_idx)
        heads.append(module.auxiliary.layers.fc.weight.detach().clone())
        weights = [module.body.network.get_parameter(name) for name in NETWORKS[network]]
        if weights[0].requires_grad:
            for share in (0.0, module.auxiliary.weight):
                module.auxiliary.weight = share
                torch.manual_seed(0)
                gradients[share] = torch.autograd.grad(module.shared_step(*batch)["loss"], weights)

    on_train_batch_start = Classifier.on_train_batch_start
    monkeypatch.setattr(Classifier, "on_train_batch_start", look)
    irmanet("train", f"model={network}", *SLIM)

    (early, late), (early_without, late_without) = gradients[0.4], gradients[0.0]
    assert not torch.allclose(early, early_without)
    torch.testing.assert_close(late, late_without)
    saved = torch.load(work / "run/checkpoints/last.ckpt", weights_only=True)["state_dict"]
    first, second = heads
    assert not torch.equal(first, second)
    assert not torch.equal(second, saved["layers.fc.weight"])


@pytest.mark.parametrize("network", NETWORKS)
def test_the_input_is_normalised_as_the_pretrained_weights_expect(network, monkeypatch):
    name = yaml.safe_load((CONF / "model" / f"{network}.yaml").read_text())["model"]["name"]
    create = timm.create_model  # Asked for the real weights, but left with random ones.
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **rest: create(name, **rest))
    backbone = Backbone(network, 299, 1, weights=name).eval()
    seen = []
    monkeypatch.setattr(backbone.network, "forward_features", lambda images: seen.append(images) or images)
    images = torch.randint(256, (1, 3, 299, 299), dtype=torch.uint8, generator=torch.manual_seed(0))
    backbone(images)

    config = timm.get_pretrained_cfg(name)
    mean, std = (torch.tensor(values).reshape(3, 1, 1) for values in (config.mean, config.std))
    assert config.input_size == (3, 299, 299)
    torch.testing.assert_close(seen[0], (images / 255 - mean) / std)
