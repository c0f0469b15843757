import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from irmanet import Annotator
from irmanet.core.files import read_csv
from irmanet.irma import Scheme
from irmanet.models.flags import Limits
from irmanet.models.novelty import Neighbours
from tests.harness import DISCRIMINANT

COLUMN = Scheme(name="column", column="part")


def test_limits_flag_few_validation_images_and_never_a_clear_winner():
    tops, novelties = np.random.default_rng(0).random((2, 1000))
    flags = list(map(Limits.of(tops, novelties, 99).flag, tops, novelties, [99] * len(tops)))
    assert (flags.count("unsure"), flags.count("unfamiliar")) == pytest.approx((30, 10), abs=2)
    assert Limits.of(0.99 + tops / 100, novelties, 99).flag(0.6, 0, 99) is None


@pytest.mark.parametrize("least_sure", [0.5, 0.6, 0.999])
def test_a_model_of_two_classes_is_unsure_of_a_coin_toss(least_sure):
    limits = Limits.of(np.repeat([least_sure, 1.0], 10), np.ones(20), classes=2)
    assert [limits.flag(top, 0, classes=2) for top in (0.52, 0.8)] == ["unsure", None]


def test_predict_flags_noise_and_still_names_a_code(work, irmanet, trained, demo_table):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 70), dtype=np.uint8)).save("noise.png")
    known = demo_table.parent / "images/synthetic-0000.png"
    irmanet("predict", trained("discriminant"), "noise.png", known, "--out", "out.csv")
    rows = read_csv(work / "out.csv")
    assert [(row["flag"], len(row["prediction"])) for row in rows] == [("unfamiliar", 16), ("", 16)]
    assert "UNFAMILIAR" in irmanet("predict", trained("discriminant"), "noise.png").out


def test_a_model_without_validation_images_says_that_it_checked_nothing(work, irmanet, demo_table):
    irmanet("train", *DISCRIMINANT, "split.validation=0", "hydra.run.dir=run")
    irmanet("predict", "run", demo_table.parent / "images/synthetic-0000.png", "--out", "out.csv")
    assert read_csv(work / "out.csv")[0]["flag"] == "unchecked"


def test_neighbours_contradict_another_region_but_not_another_code_of_the_region():
    hand, other_hand, foot = codes = ["1121-110-411-700", "1121-120-421-700", "1121-120-914-700"]
    targets = np.arange(200) % 3
    rows = torch.eye(32)[targets] + 0.05 * torch.randn(200, 32, generator=torch.Generator().manual_seed(0))
    neighbours = Neighbours.fitted(rows, np.arange(100), targets, Scheme(name="irma"), codes, last=32)
    agreements = neighbours.agreement(rows[150].expand(3, -1), torch.eye(3))
    assert dict(zip(codes, agreements.round().tolist(), strict=True)) == {hand: 1, other_hand: 1, foot: 0}


def test_neighbours_are_bounded_keep_a_rare_class_and_hold_no_images_embedding():
    rows = torch.randn(20_000, 8, generator=torch.Generator().manual_seed(0))
    targets = np.isin(np.arange(len(rows)), [1, 2, 3]).astype(int)
    neighbours = Neighbours.fitted(rows, np.arange(len(rows)), targets, COLUMN, ["common", "rare"])
    assert len(neighbours.anchors) <= 4096
    assert neighbours.anchor_groups.sum() == 3
    rare = neighbours.anchors[neighbours.anchor_groups == 1]
    assert torch.cdist(rare, (rows[1:4] - neighbours.mean) @ neighbours.anchor_basis.T).min() > 0.01


def test_a_confident_answer_that_the_neighbours_contradict_is_unsure_unless_they_often_do():
    random = np.random.default_rng(0)
    tops, novelties = 1 - 0.2 * random.random(500), random.random(500)
    flags = [
        Limits.of(tops, novelties, 2, agreements=agreements).flag(0.99, 0.1, 2, agreement=0.1)
        for agreements in (1 - 0.2 * random.random(500), random.random(500))
    ]
    assert flags == ["unsure", None]


@given(st.floats(0, 3), st.floats(0, 3), st.floats(0, 1), st.floats(0, 1))
def test_confidence_never_rises_with_novelty_or_disagreement(novelty, more, agreement, share):
    values = np.linspace(0.6, 1, 101)
    limits = Limits.of(values, values, 9, agreements=values)
    usual = limits.discount(novelty, agreement)
    assert 0 <= limits.discount(novelty + more, agreement * share) <= usual + 1e-9 <= 1 + 1e-9
    assert limits.discount(0.8, agreement) == limits.discount(0.99, 1) == 1
    assert Limits(least_probability=0.5, most_novelty=1).discount(novelty, agreement) == 1


def test_an_unfamiliar_image_keeps_its_label_and_probabilities_but_not_its_confidence(trained):
    model = Annotator.load(trained("discriminant"))
    noise = np.random.default_rng(0).integers(256, size=(90, 70), dtype=np.uint8)
    (found,) = model.predict(noise)
    model.limits = None
    (unchecked,) = model.predict(noise)
    assert (found.label, found.probabilities) == (unchecked.label, unchecked.probabilities)
    assert found.confidence < unchecked.confidence
    assert found.runners_up[0][1] < unchecked.runners_up[0][1]


def test_a_novel_image_needs_more_agreement_than_a_usual_one():
    limits = Limits.of(np.linspace(0.01, 1, 100), np.linspace(0, 1, 100), 50, agreements=np.ones(100))
    assert [limits.flag(1, novelty, 50, agreement=0.55) for novelty in (0.5, 0.9)] == [None, "unsure"]
    assert limits.flag(1, 0.9, 50, agreement=0.7) is None
