"""Rates by layer, freezing and timm's arguments, on tiny networks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from irmanet.errors import IrmanetError
from irmanet.methods.network import Network
from irmanet.models.backbone import Backbone
from irmanet.models.layers import freeze_first, layers_of, rate_scales, without_weight_decay
from irmanet.models.timm_arguments import check_argument
from irmanet.training.optimisation import Optimisation, Special

WITH_REGISTERS = {"timm": "test_vit", "options": {"reg_tokens": 2}}


class Unordered(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(2))
        self.norm, self.stem, self.unused = nn.BatchNorm2d(4), nn.Conv2d(3, 4, 3), nn.Linear(4, 4)

    def forward(self, images):
        return self.blocks[1](self.blocks[0](self.norm(self.stem(images))))


def network(name="test_resnet", **args):
    return Network(name=name, pretrained=False, args=args, backbone=None, init=None, allow_overlap=False)


@pytest.mark.parametrize(
    ("architecture", "depths"),
    [
        ("test_resnet", {"layer4.0.conv1.weight": 0, "layer3.0.bn1.bias": 1, "bn1.weight": 4}),
        ("test_convnext", {"stages.3.blocks.1.mlp.fc1.weight": 0, "stages.2.blocks.3.mlp.fc1.weight": 2}),
        (WITH_REGISTERS, {"norm.weight": 0, "blocks.5.attn.qkv.weight": 0, "pos_embed": 6, "reg_token": 6}),
    ],
)
def test_the_top_layer_has_the_full_rate_and_each_lower_one_a_share(architecture, depths):
    scales = rate_scales(Backbone(architecture, 32, 1), 0.5)
    assert {name: scales[f"network.{name}"] for name in depths} == {
        name: 0.5**depth for name, depth in depths.items()
    }


def test_tokens_and_position_embeddings_get_no_weight_decay():
    assert {"network.cls_token", "network.pos_embed"} <= set(
        without_weight_decay(Backbone("test_vit", 32, 1))
    )


def test_a_users_network_is_layered_in_the_order_of_its_calls():
    backbone = Backbone({"module": {"_target_": f"{__name__}.Unordered"}}, 8, 1)
    owners = [{name.split(".", 1)[1].rpartition(".")[0] for name in one} for one in layers_of(backbone, True)]
    assert owners == [{"stem", "norm"}, {"blocks.0"}, {"blocks.1"}]


@pytest.mark.parametrize(
    ("architecture", "last", "first_free"),
    [("test_resnet", "layer2.0", "layer3.0"), (WITH_REGISTERS, "blocks.1", "blocks.2")],
)
def test_frozen_layers_keep_their_statistics_and_need_no_backward_pass(architecture, last, first_free):
    backbone, needs_gradient = Backbone(architecture, 32, 1), []
    freeze_first(backbone, 2, "freeze")
    backbone.requires_grad_().eval().train()
    for name in (last, first_free):
        block = backbone.network.get_submodule(name)
        block.register_forward_hook(lambda *call: needs_gradient.append(call[-1].requires_grad))
    backbone(torch.rand(2, 3, 32, 32))
    assert needs_gradient == [False, True]
    for name, counter in backbone.network.named_buffers():
        assert "num_batches" not in name or counter == name.startswith(("layer3", "layer4"))


def test_freezing_too_much_names_the_number_of_stages():
    with pytest.raises(IrmanetError, match=r"recipe\.freeze=5: this network has 4 blocks or stages"):
        freeze_first(Backbone("test_resnet", 32, 1), 5, "recipe.freeze")


@settings(max_examples=12)
@given(
    st.lists(st.floats(0.01, 10), min_size=1, max_size=4),
    st.sampled_from(
        [
            "one_cycle",
            {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 0.5, "cycle_momentum": False},
            {"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "eta_min": 0.05},
        ]
    ),
)
def test_every_schedule_keeps_the_ratios_of_the_rates(scales, schedule):
    top, *others = weights = [nn.Parameter(torch.zeros(1, 1)) for _ in range(len(scales) + 1)]
    plan = Optimisation(0.1, 6, optimiser="sgd", schedule=schedule)
    optimiser = plan.build(weights, special=Special(dict(zip(others, scales, strict=True)), set()))
    scheduler = plan.scheduler(optimiser)
    for _ in range(plan.steps):
        for weight in weights:
            weight.grad = torch.ones(1, 1)
        optimiser.step()
        scheduler.step()
    assert [(weight / top).item() for weight in others] == pytest.approx(scales, rel=1e-4)


def test_an_optimiser_gets_no_empty_group_beside_those_of_other_rates():
    adapter, bias = nn.Parameter(torch.ones(1, 1)), nn.Parameter(torch.ones(1))
    optimiser = Optimisation(0.1, 1).build([adapter, bias], special=Special({bias: 5}, set()))
    assert [len(group["params"]) for group in optimiser.param_groups] == [1, 1]
    optimiser.param_groups[1]["lr"] = 0.1
    optimiser.step()
    assert [group["lr"] for group in optimiser.param_groups] == [0.1, 0.5]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("num_classes", 3), ("checkpoint_path", "file"), ("pretrained_cfg_overlay", "x")),
        *(("features_only", True), ("drop_path_rate", 1.5), ("act_layer", {"_target_": "torch.nn.ReLU"})),
    ],
)
def test_arguments_that_do_not_only_shape_the_network_are_refused(name, value):
    with pytest.raises(ValueError, match=name):
        check_argument(name, value)


@pytest.mark.parametrize("name", ["checkpoint_path", "pretrained", "pruned", "feature_cfg"])
def test_a_stored_model_cannot_tell_timm_to_load_anything(name):
    with pytest.raises(IrmanetError, match=f"cannot have the arguments {name}"):
        Backbone({"timm": "test_resnet", "options": {name: "file"}}, 32, 1)


def test_an_unknown_argument_is_named():
    with pytest.raises(IrmanetError, match=r"test_resnet does not work with model\.args\.drop_pth=0\.1"):
        network(drop_pth=0.1).check(32)


def test_only_arguments_that_change_features_are_in_their_key():
    plain, dropping, other = (
        network(**args).build(32) for args in ({}, {"drop_path_rate": 0.2}, {"act_layer": "gelu"})
    )
    assert dropping.network.layer4[0].drop_path.drop_prob == pytest.approx(0.2)
    assert plain.arguments == dropping.inference_arguments != other.inference_arguments
