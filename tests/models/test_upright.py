import pytest
import torch

from irmanet.models.backbone import Backbone
from irmanet.models.discriminant.packing import can_pack, packed_features
from irmanet.models.discriminant.upright import ALTERATIONS, Upright, corrected, corrections_of, inverted


def altered_features(states, seed=0):
    """Synthetic features of images of three classes that lie in these states, in each further alteration."""
    torch.manual_seed(seed)
    centres, classes, further = torch.randn(3, 8, 64), torch.arange(len(states)) % 3, torch.arange(8)
    results = (states[:, None] + further) % 4 + 4 * (states[:, None] // 4 ^ further // 4)
    return centres[classes[:, None], results] + 0.5 * torch.randn(len(states), 8, 64), classes


def fitted(features, classes):
    return Upright.of(features, classes, torch.arange(len(classes)), features[:0, 0])


def test_inverting_a_padded_view_keeps_its_padding_black():
    view = torch.zeros(1, 1, 12, 12)
    view[..., 3:9] = 0.25
    view[..., 5] = 0  # A black line inside the field.
    expected = [0, 0, 0, 0, 0.75, 1, 0.75, 0.75, 0, 0, 0, 0]
    assert inverted(view, padded=True)[0, 0].tolist() == [expected] * 12
    assert torch.equal(inverted(view, padded=False), 1 - view)


def test_each_correction_leads_back_to_upright():
    altered = torch.arange(8)
    further = corrections_of(altered)
    assert not ((altered + further) % 4).any()
    assert torch.equal(altered // 4, further // 4)


def test_patients_are_held_out_whole_to_see_whether_the_images_lie_upright():
    torch.manual_seed(0)
    # Each patient's six pictures are alike, and would vouch for each other's orientation.
    patients = torch.arange(48).repeat_interleave(6)
    features, none = torch.randn(48, 8, 64)[patients], torch.empty(0, 64)
    assert Upright.of(features, patients, torch.arange(len(patients)), none).allowed.all()
    assert not getattr(Upright.of(features, patients, patients, none), "allowed", torch.zeros(8))[1:4].any()


def test_a_sample_of_one_image_a_class_is_judged_by_the_other_training_images():
    torch.manual_seed(0)
    centres, classes = torch.randn(40, 8, 64), torch.arange(40)
    others = centres[:, 0] + 0.3 * torch.randn(40, 64)
    assert Upright.of(centres, classes, classes, others).allowed.all()
    rotated = centres[classes, classes % 4] + 0.3 * torch.randn(40, 64)
    assert Upright.of(centres, classes, classes, rotated).allowed.tolist() == [True, False, False, False] * 2


def test_every_alteration_is_corrected_exactly_and_so_none_mirrors():
    image = torch.arange(18, dtype=torch.uint8).view(2, 3, 3)
    given = [(255 - image if number >= 4 else image).rot90(number % 4, (1, 2)) for number in range(8)]
    views = torch.stack([torch.cat([one, 255 - one]) for one in given])
    assert (corrected(views, torch.arange(8)) == image).all()
    assert ALTERATIONS[1] == "turned left"
    assert ALTERATIONS[6] == "negative, upside down"


def test_alterations_of_new_images_are_recognised_despite_a_few_among_the_training_images():
    features, classes = altered_features(torch.tensor([1, 2, 4] + [0] * 87))
    alterations, margins = fitted(features[:60], classes[:60])(features[60:].flatten(0, 1))
    assert alterations.tolist() == list(range(8)) * 30
    assert (margins > 1).tolist() == ([False] + [True] * 7) * 30


@pytest.mark.parametrize("seed", range(3))
def test_rotations_are_left_alone_where_the_training_images_lie_in_any(seed):
    upright = fitted(*altered_features(torch.arange(96) % 4, seed))
    assert upright.allowed.tolist() == [True, False, False, False] * 2
    assert fitted(*altered_features(torch.arange(96) % 8, seed)) is None


def test_too_few_images_teach_no_alteration():
    assert fitted(*altered_features(torch.zeros(9, dtype=torch.long))) is None


@pytest.mark.parametrize(("name", "taps"), [("test_vit", [1, 3]), ("test_resnet", [2]), ("test_vit", None)])
def test_field_features_are_as_wide_at_any_size_and_leave_the_taps_as_they_were(name, taps):
    whole, pruned = (Backbone(name, 64, 2, taps=taps, overviews=keep).eval() for keep in (True, False))
    pruned.load_state_dict(whole.state_dict(), strict=False)
    images = torch.rand(2, 1, 64, 64)
    assert torch.allclose(whole(images), pruned(images), atol=1e-5)
    assert {whole.field_features(images, size).shape for size in (40, 64, 200)} == {(2, whole.field_width)}


@pytest.mark.parametrize("views", ["none", "two", "the same twice"])
def test_views_packed_into_one_pass_give_what_timm_gives_for_each(views):
    torch.manual_seed(0)
    backbone = Backbone("vit_small_patch14_dinov2", 56, 2, taps=[7, 5], overviews=True).eval()
    for name, weight in backbone.named_parameters():
        if name.endswith(
            ("gamma", "bias", "cls_token")
        ):  # They start at nearly zero, which would hide a mistake.
            torch.nn.init.normal_(weight, std=0.3)
    field, one, other = torch.rand(3, 2, 1, 56, 56)
    whole = {"none": [], "two": [one, other], "the same twice": [one, one]}[views]
    assert not can_pack(backbone)
    with torch.no_grad():
        assert can_pack(backbone)
        expected = torch.cat([*map(backbone, whole), backbone.field_features(field, 40)], dim=1)
        torch.testing.assert_close(packed_features(backbone, whole, field, 40), expected, atol=1e-4, rtol=0)
