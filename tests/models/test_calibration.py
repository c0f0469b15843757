import numpy as np
import pytest
import torch

from irmanet.evaluation.metrics import calibration_error, reliability
from irmanet.models.heads import Calibration
from irmanet.models.novelty import Novelty


def held_out(prior, images=6000):
    """Classes drawn from ``prior``, and the exact probabilities under it of a noisy sign of each."""
    torch.manual_seed(0)
    targets = torch.multinomial(prior, images, replacement=True)
    signs = 2 * torch.eye(len(prior))[targets] + torch.randn(images, len(prior))
    return (2 * signs + prior.log()).softmax(1), targets.numpy()


def error_of(probabilities, targets):
    confidences, answers = probabilities.max(1)
    return calibration_error(reliability(zip(confidences.tolist(), answers.numpy() == targets, strict=True)))


def test_the_temperature_undoes_overconfidence_and_keeps_the_answers():
    exact, targets = held_out(torch.ones(5))
    sharp, calibration = (2 * exact.log()).softmax(1), Calibration(5)
    calibration.fit_temperature(sharp, targets)
    assert calibration.temperature == pytest.approx(2, rel=0.05)
    assert error_of(calibration(sharp), targets) < 0.02 < 0.08 < error_of(sharp, targets)
    assert calibration(sharp).argmax(1).equal(sharp.argmax(1))


def test_a_few_right_answers_do_not_make_a_model_certain():
    calibration = Calibration(2)
    calibration.fit_temperature(torch.tensor([[0.8, 0.2]] * 6), np.zeros(6, int))
    assert 0.7 < calibration.temperature < 1


@pytest.mark.parametrize(("power", "tau"), [(1, 0), (0, -1)])
def test_the_declared_prior_is_reached_from_a_wrong_guess_and_without_rare_classes(power, tau):
    counts = torch.tensor([100.0, 30, 10, 5, 1])
    exact, targets = held_out(counts, 20_000)
    common, calibration = targets < 4, Calibration(5)
    calibration.fit_to_prior(exact[common], targets[common], counts.numpy(), counts.numpy() ** power, -0.5)
    assert calibration.bias[0] / counts[0].log() == pytest.approx(tau, abs=0.06)


def test_without_validation_the_prior_is_taken_out_in_theory():
    counts, calibration = np.array([9.0, 1]), Calibration(2)
    calibration.fit_to_prior(torch.empty(0, 2), np.empty(0, int), counts, np.ones(2), -1)
    assert calibration(torch.tensor([[0.9, 0.1]]))[0].tolist() == pytest.approx([0.5, 0.5])


def test_calibration_error_weighs_each_bands_gap_by_its_images():
    outcomes = [(1.0, True), (0.9, True), (0.95, False), (0.25, True)]
    assert calibration_error(reliability(outcomes)) == pytest.approx((3 * (0.95 - 2 / 3) + 0.75) / 4)


def test_novelty_sees_an_embedding_off_the_training_flat_however_short():
    torch.manual_seed(0)
    embeddings = torch.randn(300, 4) @ torch.randn(4, 40) + 0.01 * torch.randn(300, 40)
    novelty = Novelty.of(embeddings, torch.arange(200))
    assert novelty(embeddings[200:]).max() < novelty(0.1 * torch.randn(20, 40)).min()
