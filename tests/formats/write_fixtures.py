"""Write what a release stores, from synthetic demo data, for every later release to open.

With that release on ``PYTHONPATH``: ``python tests/formats/write_fixtures.py tests/formats/format-N``.
Each format has a function in ``WRITERS``, which uses only the commands of its release.
"""

import csv
import os
import shutil
import signal
import sys
import tempfile
from contextlib import chdir, suppress
from itertools import count, cycle
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from irmanet import Annotator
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
SMALL_BEST = ("experiment=best", "model.rank=8", "model.variants=2", "split.folds=2")
BEST = (*SMALL_BEST, *BACKBONE, "model.taps=[1]", "model.grid=3")
# A backbone of one layer, since the weights of timm's smallest network take 0.4 MB each time.
ONE_LAYER = (
    "model.backbone={_target_:torch.nn.Conv2d,in_channels:3,out_channels:8,kernel_size:5,stride:4}",
    *BACKBONE[1:],
)
ONE_LAYER_NETWORK = (*(setting for setting in NETWORK if setting not in BACKBONE), *ONE_LAYER)
SEVERAL_LABELS = ("data=table", "data.file=findings.csv", "scheme=multilabel", "scheme.columns=[side,limb]")
TUNING = (
    *("-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.sampler.n_startup_trials=2"),
    *(setting for setting in AUTOENCODER if not setting.startswith(("model.mlp.lr", "model.hidden"))),
    *("model.hidden=[8]", "model.mlp.lr=tag(log,interval(1e-3,1e-1))"),
)
STOPPED_PREDICT = ("predict", "outputs/runs/best", "new", "--probabilities", "--out", "stopped.csv")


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


def interrupt(*arguments, method, at):
    """Press Ctrl-C when a command calls this method of ``Annotator`` for the ``at``-th time."""
    original, calls = getattr(Annotator, method), count(1)

    def counting(*given):
        if next(calls) == at:
            raise KeyboardInterrupt
        return original(*given)

    with patch.object(Annotator, method, counting):
        assert main(list(map(str, arguments))) != 0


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


def write_format_1():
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

    write_endings("run", "sweep", "table", "between")
    prune(*Path().glob("outputs/stopped/run/*/previous.ckpt"))


def write_new_images(demo):
    """Test images, each as it is, rotated, inverted, or small on a collimated plate."""
    Path("new").mkdir()
    changes = {
        "plain": np.asarray,
        "left": np.rot90,
        "inverted": np.invert,
        "down": np.flip,
        "collimated": lambda pixels: np.pad(pixels, ((8, 40), (36, 12))),
        "inverted-right": lambda pixels: np.rot90(np.invert(pixels), 3),
    }
    for number, name in zip(range(12, 24), cycle(changes)):
        pixels = np.asarray(Image.open(demo / f"images/synthetic-{number:04}.png").reduce(2))
        Image.fromarray(changes[name](pixels)).save(f"new/{number}-{name}.png")


def write_findings(demo):
    """The demo images with two labels, read from their codes."""
    with (demo / "labels.csv").open() as listed, Path("findings.csv").open("w") as table:
        print("image,side,limb,split", file=table)
        for row in csv.DictReader(listed):
            _, direction, anatomy, _ = row["irma_code"].split("-")
            cells = int(direction[0] == "2"), int(anatomy[0] in "49"), row["split"]
            print(demo / row["image"], *cells, sep=",", file=table)


def write_format_2():
    irmanet("train", DEMO, *BEST, "hydra.run.dir=outputs/runs/best")
    (demo,) = Path("outputs/cache/demo").glob("*/")
    write_new_images(demo)
    write_findings(demo)
    irmanet("train", *SEVERAL_LABELS, *SMALL_BEST, *ONE_LAYER, "hydra.run.dir=outputs/runs/label_sets")
    irmanet("train", *SEVERAL_LABELS, *AUTOENCODER, "hydra.run.dir=outputs/runs/labels")
    for name in ("best", "label_sets", "labels"):
        outs = "--out", f"expected/{name}.csv", "--embeddings", f"expected/{name}.npz"
        irmanet("predict", f"outputs/runs/{name}", "new", "--probabilities", "--trust", "torch", *outs)
    irmanet("index", "outputs/runs/best", "new", "--out", "index")
    queries = sorted(demo.glob("images/*"))[:4]
    irmanet("search", "outputs/runs/best", *queries, "--index", "index", "--out", "expected/found.csv")
    irmanet("evaluate", "outputs/runs/best", demo / "labels.csv", "--out", "evaluation")

    stop("train", DEMO, *ONE_LAYER_NETWORK, "hydra.run.dir=outputs/stopped/run", at=25)
    stop("train", DEMO, *TUNING, "hydra.sweep.dir=outputs/stopped/tuning", at=56)
    interrupt(
        "train", DEMO, *SMALL_BEST, *ONE_LAYER, "hydra.run.dir=outputs/stopped/best", method="save", at=1
    )
    interrupt(*STOPPED_PREDICT, method="outputs", at=9)
    write_endings("run", "tuning", "best")
    prune(*Path().rglob("previous.ckpt"), *Path().glob("evaluation/**/*.png"), *Path().rglob("*.html"))


def write_endings(*stopped):
    """Note what this release makes of the stopped runs, in a copy that is then dropped."""
    shutil.copytree("outputs", "kept")
    for name in stopped:
        irmanet("resume", f"outputs/stopped/{name}")
    for name in ("predictions.csv", "curves.csv", "folds.csv", "validation.csv"):
        for file in Path("outputs/stopped").rglob(name):
            target = Path("expected", file.relative_to("outputs"))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)
    shutil.rmtree("outputs")
    Path("kept").rename("outputs")


def prune(*spares):
    """Delete these files, and all else that no later release reads."""
    for bulky in [*Path("outputs/cache").glob("[!d]*/"), Path("outputs/artifacts")]:
        shutil.rmtree(bulky)
    pictures = [*Path().glob("outputs/runs/*/**/*.png"), *Path().glob("outputs/stopped/**/*.png")]
    for spare in [*spares, *Path().rglob("*.lock"), *pictures]:
        spare.unlink(missing_ok=True)


WRITERS = {"format-1": write_format_1, "format-2": write_format_2}

if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory(prefix="irmanet-") as folder, chdir(folder):
        os.environ["XDG_STATE_HOME"] = f"{folder}/state"
        WRITERS[target.name]()
        shutil.rmtree("state", ignore_errors=True)
        shutil.make_archive(str(target), "xztar")
