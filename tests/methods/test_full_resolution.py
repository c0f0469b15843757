"""Classes that a copy of 512 pixels and 8 bits cannot tell apart are learnt, through the command."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from irmanet import Annotator
from irmanet.core.files import read_csv, write_csv
from tests.data.readers.image_files import save_dicom
from tests.harness import metrics_of

COMMAND = (
    *("train", "data=table", "data.file=labels.csv", "scheme=label", "hydra.run.dir=run"),
    *(
        "model=timm",
        "model.name=test_resnet",
        "model.pretrained=false",
        "split.validation=0",
        "split.test=0.4",
    ),
    *(
        "recipe.batch_size=8",
        "recipe.grid=1",
        "recipe.lr=5e-3",
        "recipe.head.steps=0",
        "recipe.head.epochs=0",
    ),
)


def write_table(count, draw):
    """Each image's class is whether its stripes are upright. ``draw`` saves it, and returns its name."""
    rows = [(draw(number, np.random.default_rng(number)), "ab"[number % 2]) for number in range(count)]
    write_csv(Path("labels.csv"), ("image", "label"), rows)


def stripes(side, width, number):
    across = np.broadcast_to(np.arange(side) // width % 2, (side, side))
    return across if number % 2 else across.T


def assert_learnt(run):
    assert metrics_of(run)["test/accuracy"] >= 0.9
    rows = read_csv(run / "predictions.csv")[:4]
    found = Annotator.load(run).predict([row["image_id"] for row in rows])
    assert [one.label for one in found] == [row["prediction"] for row in rows]


@pytest.mark.soak
def test_stripes_of_one_pixel_in_768_are_learnt(work, irmanet):
    def draw(number, rng):
        anatomy = Image.fromarray(rng.integers(60, 180, (12, 12), np.uint8)).resize((768, 768))
        pixels = np.asarray(anatomy) + rng.integers(8, size=(768, 768)) + 40 * stripes(768, 1, number)
        Image.fromarray(pixels.astype(np.uint8)).save(f"{number}.png", compress_level=1)
        return f"{number}.png"

    write_table(40, draw)
    irmanet(*COMMAND, "input=original", "input.size=768", "trainer.max_epochs=10")
    assert_learnt(work / "run")


@pytest.mark.slow
def test_stripes_of_two_levels_in_4096_are_learnt(work, irmanet):
    def draw(number, rng):
        angle, (y, x) = rng.uniform(0, 2 * np.pi), np.mgrid[:64, :64]
        ramp = x * np.cos(angle) + y * np.sin(angle)
        pixels = (4090 * (ramp - ramp.min()) / np.ptp(ramp) + 2 * stripes(64, 2, number)).astype(np.uint16)
        if number % 4 < 2:
            Image.fromarray(pixels).save(f"{number}.png")
            return f"{number}.png"
        save_dicom(f"{number}.dcm", pixels, BitsStored=12, HighBit=11, WindowCenter=2048, WindowWidth=4096)
        return f"{number}.dcm"

    write_table(60, draw)
    irmanet(*COMMAND, "input=highpass", "input.size=64", "trainer.max_epochs=10")
    assert_learnt(work / "run")
