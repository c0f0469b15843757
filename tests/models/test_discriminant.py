import pytest
import torch
from torch.nn import functional as F

from irmanet.errors import IrmanetError
from irmanet.models.backbone import Backbone
from irmanet.models.discriminant.prototypes import NearestPrototype, Whitening, prototypes


def test_the_whitening_uses_the_shrunk_covariance_within_classes():
    torch.manual_seed(0)
    classes = torch.arange(60) % 3
    features, whitening = torch.randn(60, 6) @ torch.randn(6, 6) + torch.randn(3, 6)[classes], Whitening(6, 6)
    whitening.fit(features, classes, shrinkage=0.3)
    scaled = whitening.scale(features)
    means = torch.stack([scaled[classes == number].mean(0) for number in range(3)])
    scatter = (scaled - means[classes]).T @ (scaled - means[classes])
    centred = scaled - means.mean(0)
    products = centred @ (scatter + 0.3 * scatter.trace() / 6 * torch.eye(6)).inverse() @ centred.T
    lengths = products.diag().sqrt()
    torch.testing.assert_close(
        whitening(features) @ whitening(features).T, products / lengths / lengths[:, None], atol=1e-4, rtol=0
    )


def test_a_row_of_weight_two_counts_like_two_rows():
    torch.manual_seed(0)
    features, classes, twice = torch.randn(30, 5), torch.arange(30) % 3, torch.arange(8)
    rows, weights = torch.cat([torch.arange(30), twice]), torch.ones(30).index_fill(0, twice, 2)
    # Without shrinkage a full whitening undoes the scaling of the features, which ignores weights.
    weighted = NearestPrototype.fit(features, classes, 5, 1e-6, weights=weights)
    repeated = NearestPrototype.fit(features[rows], classes[rows], 5, 1e-6)
    torch.testing.assert_close(weighted.cosines(features), repeated.cosines(features), atol=1e-2, rtol=0)


def test_classes_of_one_image_each_still_give_a_finite_whitening():
    features, whitening = torch.eye(3), Whitening(3, 3)
    assert whitening.fit(features, torch.arange(3), shrinkage=0.3).isfinite().all()


def test_prototypes_of_some_rows_are_those_of_a_copy_of_the_rows_and_zero_for_an_absent_class():
    torch.manual_seed(0)
    features, classes = torch.randn(30, 4), torch.arange(30) % 3
    rows = (classes < 2).nonzero()[:, 0]
    of_rows = NearestPrototype.fit(features, classes, 4, 0.3, rows=(rows, rows)).cosines(features)
    of_copy = NearestPrototype.fit(features[rows], classes[rows], 4, 0.3).cosines(features)
    torch.testing.assert_close(of_rows, F.pad(of_copy, (0, 1)), atol=1e-4, rtol=0)


def test_a_rare_class_leans_on_its_relative_and_a_common_one_stays():
    means, counts, nodes = torch.eye(3), torch.tensor([1000, 1, 1]), torch.tensor([[0, 0, 1]])
    common, rare, stranger = prototypes(means, counts, nodes, hierarchy=1, noise_variance=4)
    assert common[0] > 0.999
    assert rare[0] > 0.5 > rare[2] == 0
    assert stranger.tolist() == [0, 0, 1]
    torch.testing.assert_close(
        prototypes(means, counts, nodes, hierarchy=0, noise_variance=4), F.normalize(means)
    )


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit", "test_convnext"])
def test_a_tapped_backbone_has_its_stated_width_and_no_weights_past_its_last_tap(architecture):
    tapped, whole = (Backbone(architecture, 64, grid=2, taps=taps).eval() for taps in ([1, 2], None))
    assert tapped(torch.zeros(2, 1, 64, 64)).shape == (2, tapped.width)
    assert len(tapped.state_dict()) < len(whole.state_dict())


def test_a_tap_that_the_network_lacks_is_named():
    with pytest.raises(IrmanetError, match="offers 0 to 4"):
        Backbone("test_resnet", 64, grid=2, taps=[5, 7])
