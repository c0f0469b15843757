import numpy as np
import pytest
import torch
from scipy.special import expit
from torch.nn import functional as F

from irmanet.models.heads import LabelCalibration
from irmanet.models.losses import build_label_loss

TARGETS = torch.tensor([[1, 0, -1], [0, -1, 1], [0, 0, 0], [0, 1, 0]], dtype=torch.int8)
LOGITS = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
OWN = [{"_target_": f"torch.nn.{name}"} for name in ("BCEWithLogitsLoss", "MultiLabelSoftMarginLoss")]


@pytest.mark.parametrize("choice", ["cross_entropy", "focal", "weighted", *OWN])
def test_an_unknown_label_has_no_part_in_a_loss(choice):
    loss, logits = build_label_loss(choice, TARGETS, smoothing=0.2), LOGITS.clone().requires_grad_()
    value = loss(logits, TARGETS).mean()
    value.backward()
    assert torch.equal(logits.grad == 0, TARGETS < 0)
    assert loss(LOGITS + 5 * (TARGETS < 0), TARGETS).mean() == value
    assert loss(LOGITS, torch.full_like(TARGETS, -1)).mean() < 1e-6


def test_the_plain_loss_is_binary_cross_entropy_over_the_known_labels():
    known = TARGETS >= 0
    expected = F.binary_cross_entropy_with_logits(LOGITS[known], TARGETS[known].float(), reduction="sum")
    assert build_label_loss("cross_entropy", TARGETS)(LOGITS, TARGETS).sum() == pytest.approx(expected)


def test_the_weighted_loss_makes_a_rare_label_as_likely_as_not():
    targets, logit = (torch.arange(1000) < 50).long()[:, None], torch.zeros(1, requires_grad=True)
    build_label_loss("weighted", targets)(logit.expand(1000, 1), targets).mean().backward()
    assert abs(logit.grad) < 0.005


def test_calibration_recovers_each_labels_probabilities_from_its_known_cells():
    random = np.random.default_rng(0)
    logits = random.normal(-1, 2, (30000, 3))
    targets = (random.random(logits.shape) < expit(logits)).astype(np.int8)
    targets[:15000, 0] = -1
    distorted = torch.tensor(expit(logits * (2, 1.5, 1) + (1, -1, 0))).float()
    distorted[:1000, 1] = 0  # As from a fold that lacked the label.
    calibration = LabelCalibration(3)
    calibration.fit(distorted, targets, np.zeros(3))
    assert np.abs(calibration(distorted).numpy() - expit(logits))[1000:].max() < 0.05


def test_without_held_out_images_calibration_adds_the_expected_bias():
    calibration = LabelCalibration(2)
    calibration.fit(torch.empty(0, 2), np.empty((0, 2)), np.array([-2.0, 0.0]))
    assert calibration(torch.full((1, 2), 0.5))[0].tolist() == pytest.approx([expit(-2), 0.5])
