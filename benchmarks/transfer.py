"""How models that were trained on IRMA's sample do on it, on turned copies and at two other hospitals."""

import argparse
import time
from collections import defaultdict
from importlib.resources import files
from pathlib import Path
from statistics import fmean

import matplotlib
import numpy as np

from benchmarks.measuring import irmanet
from benchmarks.other_hospitals import HALVES, fracatlas, unifesp
from irmanet import Annotator
from irmanet.core.files import read_json
from irmanet.data.irma_files import read_irma
from irmanet.data.readers.images import read_working_copy
from irmanet.launch.hydra.internals import quoted

SHARES = (1.0, 0.9, 0.75, 0.5)
ALTERED = {
    "turned left": np.rot90,
    "upside down": lambda pixels: np.rot90(pixels, 2),
    "turned right": lambda pixels: np.rot90(pixels, 3),
    "negative": np.invert,
}


def trained(data, home, name, *overrides):
    """A run that is there already is not repeated."""
    places = {
        "data.root": data / "irma-sample",
        "output_root": home,
        "hydra.run.dir": home / "transfer" / name,
    }
    irmanet("train", "data=irma", *overrides, *(f"{key}={quoted(str(path))}" for key, path in places.items()))
    return places["hydra.run.dir"]


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def at_home(title, runs):
    def mean(name):
        return fmean(read_json(run / "metrics.json")[f"test/{name}"] for run in runs)

    row(f"{title}: exact codes; mean error", f"{mean('accuracy'):.1%}; {mean('irma_error_mean'):.4f}")
    row(f"{title}: mean retrieval error", f"{mean('retrieval_irma_error_mean'):.4f}")


def turned(model, data):
    tests = [record for record in read_irma(data / "irma-sample") if record.split == "test"]
    names = [list(ALTERED)[at % len(ALTERED)] for at in range(len(tests))]
    pairs = zip(tests, names, strict=True)
    found = model.predict(np.ascontiguousarray(ALTERED[name](read_working_copy(r.path))) for r, name in pairs)
    exact = fmean(one.label == record.code for one, record in zip(found, tests, strict=True))
    told = fmean(one.undone == name for one, name in zip(found, names, strict=True))
    row("IRMA test images, turned or negative: exact codes; rightly undone", f"{exact:.1%}; {told:.1%}")


def elsewhere(model, title, cases):
    began, found = time.perf_counter(), model.predict(case.path for case in cases)
    each = (time.perf_counter() - began) / len(cases)
    right = np.array(
        [one.label.split("-")[2][0] == case.region for one, case in zip(found, cases, strict=True)]
    )
    by_part = defaultdict(list)
    for case, own in zip(cases, right, strict=True):
        by_part[case.part].append(own)
    row(f"{title}: regions right, mean of the parts", f"{fmean(map(fmean, by_part.values())):.1%}")
    if len(by_part) == 2:
        row(f"{title}: {'; '.join(by_part)}", "; ".join(f"{fmean(own):.1%}" for own in by_part.values()))
    undone = fmean(one.undone is not None for one in found)
    row(f"{title}: images; undone; seconds an image", f"{len(cases)}; {undone:.0%}; {each:.2f}")
    flags = np.array([one.flag or "none" for one in found])
    for flag in np.unique(flags):
        own = flags == flag
        row(f"{title}, flag {flag}: share; regions right", f"{own.mean():.0%}; {right[own].mean():.1%}")
    surest = right[np.argsort([-one.confidence for one in found], kind="stable")]
    row(
        f"{title}: regions right in the most confident {', '.join(f'{share:.0%}' for share in SHARES)}",
        "; ".join(f"{surest[: round(share * len(cases))].mean():.1%}" for share in SHARES),
    )


def no_radiographs():
    """The pictures that come with three libraries, noise, and plain greys."""
    folders = (
        files("skimage.data"),
        files("sklearn.datasets.images"),
        Path(matplotlib.get_data_path(), "sample_data"),
    )
    yield from (path for own in folders for path in sorted(own.iterdir()) if path.suffix in (".png", ".jpg"))
    random = np.random.default_rng(0)
    yield from (random.integers(128 - spread, 128 + spread, (400, 320), np.uint8) for spread in (4, 32, 128))
    yield from (np.full((400, 320), grey, np.uint8) for grey in (0, 128, 255))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with irma-sample, unifesp and fracatlas")
    parser.add_argument("--output-root", type=Path, default=Path("outputs"))
    parser.add_argument("--half", choices=HALVES, default="reported", help="tuning scores no IRMA test image")
    parser.add_argument("--run", type=Path, help="score this run alone, and train nothing")
    arguments = parser.parse_args()
    data, home = arguments.data, arguments.output_root
    best = arguments.run or trained(data, home, "best", "experiment=best")
    model = Annotator.load(best)
    print("| Figure | Value |\n|---|---|")
    elsewhere(model, "UNIFESP", list(unifesp(data, arguments.half)))
    elsewhere(model, "FracAtlas", list(fracatlas(data, arguments.half)))
    flags = [one.flag for one in model.predict(no_radiographs())]
    row("Photographs, drawings and noise: unfamiliar", f"{flags.count('unfamiliar')} of {len(flags)}")
    if arguments.half == "reported":
        turned(model, data)
        at_home("IRMA test images", [best])
    if arguments.half == "reported" and not arguments.run:
        seeds = [trained(data, home, f"v3-{seed}", "model=inception_v3", f"seed={seed}") for seed in (0, 1)]
        at_home("Inception-v3, two seeds", seeds)
        at_home("Inception-ResNet-v2", [trained(data, home, "resnet-v2", "model=inception_resnet_v2")])
