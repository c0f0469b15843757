"""The audit's and the suggestions' logic, on synthetic embeddings."""

import numpy as np
import pytest
import torch

from irmanet.archive.curation.audit import LEAST_OUTLYING, outlyingness
from irmanet.archive.curation.features import Classes, Fits, folds_of
from irmanet.archive.curation.suggest import suggest
from irmanet.irma import LabelSet


def clusters(sizes, seed=0, spread=0.5):
    torch.manual_seed(seed)
    classes = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return torch.randn(len(sizes), 48)[classes] + spread * torch.randn(len(classes), 48), classes.tolist()


def single(labels):
    return Classes.of([LabelSet(frozenset([str(label)])) for label in labels], multilabel=False)


@pytest.mark.parametrize("seed", range(3))
def test_wrong_labels_are_found_with_the_right_one(seed):
    embeddings, truth = clusters([40, 30, 20, 10], seed)
    wrong = np.random.default_rng(seed).choice(100, 5, replace=False)
    classes = single([(label + (at in wrong)) % 4 for at, label in enumerate(truth)])
    fits = Fits.of(embeddings, classes, np.arange(100) % 10)
    assert set(np.flatnonzero(fits.contradicted(classes))) == set(wrong)
    assert fits.nearest.tolist() == truth


def test_a_patients_other_images_do_not_vouch_for_a_wrong_label():
    embeddings, labels = clusters([20, 20])
    embeddings[:8] = embeddings[0]
    labels[:8] = [2] * 8
    groups = [list(range(8)), *([at] for at in range(8, 40))]
    classes = single(labels)
    fits = Fits.of(embeddings, classes, folds_of(groups, list(map(str, labels)), 10))
    assert fits.contradicted(classes)[:8].all()


def test_of_several_labels_a_missing_one_is_found_and_an_unknown_one_is_not():
    embeddings, truth = clusters([20, 20, 20])
    sets = [LabelSet(frozenset(["a", "ab", "c"][label])) for label in truth]
    sets[20], sets[21] = LabelSet(frozenset("a")), LabelSet(frozenset("a"), frozenset("b"))
    classes = Classes.of(sets, multilabel=True)
    fits = Fits.of(embeddings, classes, np.arange(60) % 10)
    assert np.flatnonzero(fits.contradicted(classes)).tolist() == [20]
    assert classes.names[fits.nearest[20]] == "a|b"


def test_outliers_of_one_kind_do_not_vouch_for_each_other():
    embeddings, _ = clusters([50, 50, 5], spread=0.2)
    embeddings[:100] += 2 * torch.randn(48)
    scores = outlyingness(embeddings, np.arange(105) % 10)
    assert np.flatnonzero(scores > LEAST_OUTLYING).tolist() == list(range(100, 105))


@pytest.mark.parametrize("seed", range(3))
def test_rounds_cover_the_archive_and_reach_its_rare_classes(seed):
    embeddings, truth = clusters([200, 100, 50, 20, 6, 5, 4], seed)
    listed = {}
    for _ in range(2):
        chosen = suggest(embeddings, listed, 7, seed).positions
        assert len(set(chosen) - set(listed)) == 7
        listed |= {at: str(truth[at]) for at in chosen}
    assert len(set(listed.values())) == 7


def test_the_accuracy_estimate_is_near_the_truth_or_says_that_it_cannot_tell():
    embeddings, truth = clusters([100] * 4, spread=2.5)
    assert (
        "cannot tell yet"
        in suggest(embeddings, {at: str(truth[at]) for at in range(0, 400, 20)}, 1, 0).verdict
    )
    labelled = {at: str(truth[at]) for at in range(0, 400, 4)}
    found = suggest(embeddings, labelled, 400, 0)
    accuracy = np.mean(
        [guess == str(truth[at]) for at, guess in zip(found.positions, found.guesses, strict=True)]
    )
    assert accuracy < 0.95
    assert found.estimate.accuracy == pytest.approx(accuracy, abs=0.08)


def test_a_lone_other_label_among_images_of_one_class_is_found():
    classes = single(["hand"] * 19 + ["hnad"])
    fits = Fits.of(clusters([20])[0], classes, np.arange(20) % 10)
    assert fits.contradicted(classes)[19]


def test_a_label_that_is_known_of_one_image_leaves_no_fold_unjudged():
    embeddings, truth = clusters([20, 20])
    sets = [LabelSet(frozenset("ab"[label]), frozenset("z")) for label in truth]
    sets[0], sets[10] = LabelSet(frozenset("az")), sets[-1]
    classes = Classes.of(sets, multilabel=True)
    assert Fits.of(embeddings, classes, np.arange(40) % 10).contradicted(classes)[10]
