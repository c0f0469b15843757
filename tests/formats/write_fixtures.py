"""Write what a release stores, from synthetic demo data, for every later release to open.

With that release on ``PYTHONPATH``: ``python tests/formats/write_fixtures.py tests/formats/format-N``.
It uses commands alone, so that it runs on any release.
"""

import csv
import os
import shutil
import signal
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from irmanet.cli import main

DEMO = "data.images=48"
EXACT = ("trainer.precision=32-true", "trainer.checkpoint_seconds=0")
BACKBONE = ("model.name=test_efficientnet", "model.pretrained=false", "input.size=48")
NETWORK = (
    *("model=timm", *BACKBONE, *EXACT, "recipe.batch_size=8", "trainer.max_epochs=3"),
    *("recipe.head.epochs=3", "recipe.head.steps=0", "recipe.head.lr=3e-3"),
)
AUTOENCODER = (
    *("model=autoencoder", "features.size=16", "features.angles=4", "model.hidden=[32]"),
    *("model.batch_size=8", "model.mlp.lr=0.01", "trainer.max_epochs=4", *EXACT),
)
FOREST = (
    *("model=forest", "input=original", "model.height=56", "model.words=24", "model.descriptors=2000"),
    *("model.components=12", "model.trees=20"),
)
DISCRIMINANT = ("experiment=best", *BACKBONE, "model.taps=[1,2]", "model.rank=16", "split.folds=3")
TABLE = ("data=table", "data.file=archive/labels.csv")


def irmanet(*arguments):
    assert main(list(map(str, arguments))) == 0


def stop(*arguments, at, how=lambda: os.kill(os.getpid(), signal.SIGTERM)):
    """Stop a command while it writes this checkpoint, counted from 1."""
    save, saves = torch.save, []

    def counting(*given, **options):
        saves.append(given)
        if len(saves) == at:
            how()
        save(*given, **options)

    with patch.object(torch, "save", counting), suppress(SystemExit):
        irmanet(*arguments)
    assert len(saves) == at


def write_archive(demo):
    """A table with what format 1 got wrong: a column of patients, a JPEG copy and a hot pixel."""
    Path("archive").mkdir()
    with (demo / "labels.csv").open() as listed, Path("archive/labels.csv").open("w") as table:
        print("image,irma_code,MRN", file=table)
        for number, row in enumerate(list(csv.DictReader(listed))[:36]):
            pixels, name = np.asarray(Image.open(demo / row["image"]).reduce(2)), f"{number:02}.png"
            if number == 5:
                pixels = pixels.astype(np.uint16) * 16
                pixels[0, 0] = 60_000
            for copy in [name, *(["copy.jpg"] if number == 7 else [])]:
                Image.fromarray(pixels).save(Path("archive", copy), quality=95)
                print(f"{copy},{row['irma_code']},{number // 3}", file=table)


def write_all():
    methods = {"network": NETWORK, "autoencoder": AUTOENCODER, "forest": FOREST, "discriminant": DISCRIMINANT}
    for name, settings in methods.items():
        folds = ["split.folds=2"] if name == "autoencoder" else []
        irmanet("train", DEMO, *settings, *folds, f"hydra.run.dir=outputs/runs/{name}")
    irmanet("ensemble", "outputs/runs/forest", "outputs/runs/autoencoder", "--out", "outputs/runs/ensemble")
    (demo,) = Path("outputs/cache/demo").glob("*/")
    images = sorted(demo.glob("images/*"))
    for name in (*methods, "ensemble"):
        irmanet("predict", f"outputs/runs/{name}", *images[:16], "--out", f"expected/{name}.csv")
    irmanet("index", "outputs/runs/network", *images[:16], "--out", "index")
    irmanet(
        "search", "outputs/runs/network", *images[12:20], "--index", "index", "--out", "expected/found.csv"
    )

    write_archive(demo)
    stop("train", DEMO, *NETWORK, "hydra.run.dir=outputs/stopped/run", at=17)
    sweep = ("-m", DEMO, *AUTOENCODER, "split.folds=2", "seed=0,1,2")
    stop("train", *sweep, "hydra.sweep.dir=outputs/stopped/sweep", at=47)
    stop("train", *TABLE, *AUTOENCODER, "split.folds=3", "hydra.run.dir=outputs/stopped/table", at=30)
    # As if killed just after a stage, whose checkpoint is then still the newest.
    between = (DEMO, *AUTOENCODER, "seed=5", "hydra.run.dir=outputs/stopped/between")
    stop("train", *between, at=16, how=sys.exit)

    # What this release makes of the stopped runs, in a copy that is then dropped.
    shutil.copytree("outputs", "kept")
    for name in ("run", "sweep", "table", "between"):
        irmanet("resume", f"outputs/stopped/{name}")
    for name in ("predictions.csv", "curves.csv", "folds.csv", "validation.csv"):
        for file in Path("outputs/stopped").rglob(name):
            target = Path("expected", file.relative_to("outputs"))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)
    shutil.rmtree("outputs")
    Path("kept").rename("outputs")

    for bulky in [*Path("outputs/cache").glob("[!d]*/"), Path("outputs/artifacts")]:
        shutil.rmtree(bulky)
    for spare in [*Path().rglob("*.lock"), *Path().glob("outputs/stopped/run/*/previous.ckpt")]:
        spare.unlink()
    for picture in [*Path().glob("outputs/runs/*/**/*.png"), *Path().glob("outputs/stopped/**/*.png")]:
        picture.unlink()


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory(prefix="irmanet-") as folder, chdir(folder):
        write_all()
        shutil.make_archive(str(target), "xztar")
