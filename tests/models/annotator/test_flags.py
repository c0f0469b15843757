import numpy as np
import pytest
from PIL import Image

from irmanet.core.files import read_csv
from irmanet.models.flags import Limits
from tests.harness import DISCRIMINANT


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
