"""What the commands do with the altered copies that an augmenting export holds."""

from pathlib import Path

import pytest
from PIL import Image, ImageOps

from irmanet.core.files import read_csv, write_csv

ALTERATIONS = {
    "rotated": lambda image: image.rotate(90, expand=True),
    "slanted": lambda image: image.rotate(10, Image.Resampling.BILINEAR),
    "mirrored": ImageOps.mirror,
    "inverted": ImageOps.invert,
    "cropped": lambda image: image.crop((3, 3, image.width, image.height)),
    "windowed": lambda image: ImageOps.autocontrast(image, cutoff=25),
}


@pytest.fixture
def sources(archive):
    """Adds a test image of each kind, and returns the training image that each is a copy of."""
    rows = read_csv(archive)
    chosen = dict(zip(ALTERATIONS, (row for row in rows if row["split"] == "train"), strict=False))
    for kind, row in chosen.items():
        ALTERATIONS[kind](Image.open(archive.parent / row["image"])).save(archive.parent / f"{kind}.jpg")
        rows.append({**row, "image": f"{kind}.jpg", "split": "test"})
    write_csv(archive, list(rows[0]), (list(row.values()) for row in rows))
    return {f"{kind}.jpg": row["image"] for kind, row in chosen.items()}


def test_check_names_each_altered_copy_with_its_original(irmanet, archive, sources):
    printed = irmanet("check", archive, expect=1).out
    for copy, original in sources.items():
        assert f"{Path(original).name}: in train, but the same picture as {copy} in test" in printed
    assert "6 across the split" in printed


def test_evaluate_leaves_out_altered_copies_of_training_images(irmanet, trained, archive, sources, work):
    irmanet("evaluate", trained("network"), archive, "--out", "scores")
    assert {row["image_id"] for row in read_csv(work / "scores/skipped.csv")} == set(sources)
