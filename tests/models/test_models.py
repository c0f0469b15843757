from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier

from irmanet.models.backbone import Backbone
from irmanet.models.forest import Forest, flatten
from irmanet.models.heads import Standardise
from irmanet.models.losses import ClassLoss, build_loss
from irmanet.training.optimisation import Optimisation
from tests.harness import rates_of


@pytest.mark.parametrize(
    ("architecture", "size"),
    [
        ("test_resnet", 64),
        ("test_vit", 96),
        ("test_convnext", 64),
        ("test_mambaout", 64),
        ("inception_v3", 96),
        ("crossvit_tiny_240", 120),
        ("coat_tiny", 64),
        ("efficientvim_m1", 128),
    ],
)
def test_any_kind_of_timm_network_gives_embeddings_of_its_stated_width(architecture, size):
    backbone = Backbone(architecture, size, grid=2).eval()
    assert backbone(torch.zeros(2, 1, size, size, dtype=torch.uint8)).shape == (2, backbone.width)


def test_the_backbone_creates_nothing_on_another_device():
    backbone = Backbone("test_resnet", 32, grid=2, centre=0.875).to("meta").eval()
    assert backbone(torch.empty(2, 3, 64, 64, device="meta")).is_meta


def test_evaluation_sees_only_the_centre():
    backbone = Backbone("test_resnet", 32, grid=1, centre=0.875).eval()
    images = torch.rand(1, 1, 64, 64)
    framed = torch.nn.functional.pad(images[..., 4:-4, 4:-4], (4, 4, 4, 4), value=1)
    assert torch.equal(backbone(images), backbone(framed))


def test_rmsprop_takes_tensorflows_steps_and_decays_only_weights():
    weight, bias = torch.nn.Parameter(torch.tensor([[2.0]])), torch.nn.Parameter(torch.tensor([2.0]))
    optimiser = Optimisation(0.01, 3, weight_decay=0.1, optimiser="rmsprop").build([weight, bias])
    expected = {weight: [2.0, 1.0, 0.0], bias: [2.0, 1.0, 0.0]}  # Value, mean square and momentum.
    for gradient, rate in ((3.0, 0.01), (-1.0, 0.01), (0.5, 0.0094)):
        for parameter, (value, square, momentum) in expected.items():
            parameter.grad = torch.full_like(parameter, gradient)
            total = gradient + (0.1 * value if parameter is weight else 0)
            square = 0.9 * square + 0.1 * total**2
            momentum = 0.9 * momentum + rate * total / (square + 1.0) ** 0.5
            expected[parameter] = [value - momentum, square, momentum]
        for group in optimiser.param_groups:
            group["lr"] = rate
        optimiser.step()
    assert [weight.item(), bias.item()] == pytest.approx([expected[weight][0], expected[bias][0]], rel=1e-6)


def test_an_optimisers_own_weight_decay_counts_instead_of_the_recipes():
    plan = Optimisation(0.5, 1, 0.1, {"_target_": "sgd", "weight_decay": 0.3})
    groups = plan.build(torch.nn.Linear(2, 2).parameters()).param_groups
    assert [(g["lr"], g["momentum"], g["weight_decay"]) for g in groups] == [(0.5, 0.9, 0.3), (0.5, 0.9, 0)]


def test_focal_and_weighted_losses_follow_their_definitions():
    logits, classes = torch.tensor([[0.8, 0.2], [0.6, 0.4]]).log(), torch.tensor([0, 1])
    counts, plain = torch.tensor([3.0, 1.0]), -torch.tensor([0.8, 0.4]).log()
    for name, weights in {"focal": [0.2**2, 0.6**2], "weighted": [4 / 6, 4 / 2]}.items():
        torch.testing.assert_close(build_loss(name, counts)(logits, classes), torch.tensor(weights) * plain)
    assert build_loss("weighted", counts, balance=0.5).prior_power == 0


@given(st.integers(1, 400), st.sampled_from(["one_cycle", "cosine"]))
def test_a_cosine_rises_to_its_rate_falls_again_and_wastes_no_step(steps, schedule):
    rates = np.array(rates_of(Optimisation(0.5, steps, schedule=schedule)))
    peak = rates.argmax()
    assert rates[peak] == pytest.approx(0.5)
    assert (rates > 0).all()
    assert (np.diff(rates[: peak + 1]) > 0).all()
    assert (np.diff(rates[peak:]) < 0).all()


def test_the_loss_is_plain_cross_entropy_unless_asked_to_smooth_or_balance():
    logits, classes, counts = torch.randn(5, 3), torch.tensor([0, 1, 2, 0, 1]), torch.tensor([100, 10, 1])
    plain = partial(torch.nn.functional.cross_entropy, target=classes, reduction="none")
    torch.testing.assert_close(ClassLoss(counts)(logits, classes), plain(logits))
    torch.testing.assert_close(ClassLoss(counts, 0.2)(logits, classes), plain(logits, label_smoothing=0.2))
    torch.testing.assert_close(ClassLoss(counts, balance=1)(logits, classes), plain(logits + counts.log()))


def test_the_hierarchys_loss_is_the_cross_entropy_of_each_levels_nodes():
    loss = ClassLoss(torch.ones(3), lineages=torch.tensor([[0, 0, 0], [0, 0, 1]]), hierarchy=2)
    value = loss(torch.tensor([[0.5, 0.3, 0.2]]).log(), torch.tensor([0]))
    assert value.item() == pytest.approx(-np.log(0.5) - 2 * (np.log(1) + np.log(0.8)) / 2)


def test_smoothing_goes_to_relatives():
    errors = torch.tensor([[0, 0.05, 1], [0.05, 0, 1], [1, 1, 0]])
    itself, relative, stranger = ClassLoss(torch.ones(3), 0.2, errors).targets[0].tolist()
    assert (itself + relative + stranger, stranger) == pytest.approx((1, 0), abs=1e-4)
    assert 0.05 < relative < 0.1


def test_standardising_survives_values_that_never_vary():
    scale = Standardise(3)
    scale.fit(torch.tensor([[1.0, 5, 0], [3, 5, 1e-9]]))
    assert scale(torch.tensor([[3.0, 6, 1]]))[0].tolist() == pytest.approx([1, 1, 300], rel=1e-3)


def test_the_flat_forest_votes_as_scikit_learns():
    rng = np.random.default_rng(0)
    embeddings, targets = rng.normal(size=(200, 6)).astype(np.float32), rng.choice([0, 1, 3, 4], 200)
    groves = [RandomForestClassifier(7, random_state=seed).fit(embeddings, targets) for seed in (0, 1)]
    forest = Forest.of([flatten(grove) for grove in groves], classes=5)
    on_thresholds = groves[0].estimators_[0].tree_.threshold.astype(np.float32)[:, None].repeat(6, 1)
    queries = np.concatenate([embeddings, on_thresholds])
    expected = np.mean([grove.predict_proba(queries) for grove in groves], axis=0)
    np.testing.assert_allclose(forest(torch.from_numpy(queries))[:, [0, 1, 3, 4]], expected, atol=1e-6)
