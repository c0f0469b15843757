from itertools import product

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

from irmanet.irma import Scheme
from irmanet.models.annotator import Annotator
from irmanet.models.annotator.ensemble import Ensemble
from irmanet.models.annotator.thresholds import Thresholds
from irmanet.models.heads import LinearHead, Standardise
from irmanet.models.inputs.features import GivenVectors
from irmanet.models.novelty import Novelty
from irmanet.models.retrieval import Ranking


def test_a_threshold_gives_nearly_the_best_f1_on_other_images():
    random = np.random.default_rng(0)
    probabilities = random.beta(1, 6, (8000, 1))
    targets = (random.random(probabilities.shape) < probabilities).astype(np.int8)
    thresholds = Thresholds.of(probabilities[:4000], targets[:4000], at_least_one=False)
    best = max(f1_score(targets[4000:], probabilities[4000:] > at) for at in np.arange(0.05, 0.55, 0.05))
    assert f1_score(targets[4000:], thresholds.given(probabilities[4000:])) > best - 0.02


def test_a_rare_or_unknown_labels_threshold_stays_near_a_half():
    targets = np.zeros((200, 3), dtype=np.int8)
    targets[-1, 1], targets[:, 2] = 1, -1
    probabilities = np.linspace([0.4] * 3, [0.01] * 3, 200)
    assert Thresholds.of(probabilities, targets, False).values == pytest.approx((0.5, 5 / 11, 0.5))


@pytest.mark.parametrize("at_least_one", [False, True])
def test_a_confidence_is_the_probability_of_the_whole_answer(at_least_one):
    thresholds = Thresholds(values=(0.5, 0.3, 0.4), at_least_one=at_least_one)
    probabilities = np.random.default_rng(0).random((50, 3)) ** 2
    labels, confidences = thresholds.decode(probabilities, "abc")
    assert ("" in labels) != at_least_one
    for row, label, confidence in zip(probabilities, labels, confidences, strict=True):
        answers = [has for has in product([False, True], repeat=3) if any(has) or not at_least_one]
        chances = {has: np.where(has, row, 1 - row).prod() for has in answers}
        assert confidence == pytest.approx(chances[tuple(x in label for x in "abc")] / sum(chances.values()))


def member(classes, seed):
    random = torch.Generator().manual_seed(seed)
    head = LinearHead(4, len(classes), 0.0, batch_norm=False, multilabel=True)
    torch.nn.init.normal_(head.layers[2].weight, generator=random)
    scheme, ranking = (
        Scheme(name="multilabel", column="x"),
        Ranking(top_classes=1, weighted=True, distance="cosine"),
    )
    annotator = Annotator(GivenVectors(), Standardise(4), head, scheme, classes, ranking)
    annotator.novelty = Novelty(4)
    values = (0.1 + 0.4 * torch.rand(len(classes), generator=random)).tolist()
    annotator.thresholds = Thresholds(values=values, at_least_one=False)
    return annotator


@torch.no_grad()
@pytest.mark.parametrize("combine", ["mean", "vote"])
def test_an_ensemble_combines_a_label_among_the_members_that_know_it(combine):
    members = [member(list(classes), seed) for seed, classes in enumerate(["ab", "abc", "ab"])]
    ensemble, inputs = (
        Annotator.of_ensemble(Ensemble(members, combine)),
        torch.randn(200, 4, generator=torch.manual_seed(0)),
    )
    alone, combined = [one(inputs)[1].numpy() for one in members], ensemble(inputs.repeat(1, 3))[1].numpy()
    assert combined[:, 2] == pytest.approx(alone[1][:, 2], abs=1e-5)
    if combine == "mean":
        assert combined[:, :2] == pytest.approx(np.mean([rows[:, :2] for rows in alone], 0), abs=1e-5)
    else:
        votes = sum(one.thresholds.given(rows)[:, :2] for one, rows in zip(members, alone, strict=True))
        assert np.array_equal(ensemble.thresholds.given(combined)[:, :2], votes >= 2)
