"""How models that were trained on IRMA's sample do on it, on rotated copies and at two other hospitals."""

import argparse
import time
from importlib.resources import files
from pathlib import Path
from statistics import fmean

import matplotlib
import numpy as np

from benchmarks.measuring import irmanet
from benchmarks.other_hospitals import (
    HALVES,
    HOSPITALS,
    accuracy_by_part,
    fracatlas_records,
    half_of,
    is_right,
)
from irmanet import Annotator
from irmanet.core.files import read_json, write_csv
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


def train(run, home, *overrides, **places):
    """Train into the folder ``run``, unless it is there already. ``places`` are paths under ``data``."""
    paths = {"output_root": home, "hydra.run.dir": run} | {f"data.{key}": at for key, at in places.items()}
    irmanet("train", *overrides, *(f"{key}={quoted(str(path))}" for key, path in paths.items()))
    return run


def trained(data, home, name, *overrides, **places):
    return train(home / "transfer" / name, home, "data=irma", *overrides, root=data / "irma-sample", **places)


def write_table(path, records, column=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = ((record.path, record.labels.get(column, "")) for record in records)
    write_csv(path, ("image", "label"), rows)
    return path


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def at_home(title, runs):
    def mean(name):
        return fmean(read_json(run / "metrics.json")[f"test/{name}"] for run in runs)

    row(f"{title}: exact codes; mean error", f"{mean('accuracy'):.1%}; {mean('irma_error_mean'):.4f}")
    row(f"{title}: mean retrieval error", f"{mean('retrieval_irma_error_mean'):.4f}")


def rotated(model, data):
    tests = [record for record in read_irma(data / "irma-sample") if record.split == "test"]
    names = [list(ALTERED)[at % len(ALTERED)] for at in range(len(tests))]
    pairs = zip(tests, names, strict=True)
    found = model.predict(np.ascontiguousarray(ALTERED[name](read_working_copy(r.path))) for r, name in pairs)
    exact = fmean(one.label == record.code for one, record in zip(found, tests, strict=True))
    told = fmean(one.undone == name for one, name in zip(found, names, strict=True))
    row("IRMA test images, rotated or inverted: exact codes; rightly undone", f"{exact:.1%}; {told:.1%}")


def elsewhere(model, title, cases):
    began, found = time.perf_counter(), model.predict(case.path for case in cases)
    each = (time.perf_counter() - began) / len(cases)
    right, by_part = np.array(is_right(found, cases)), accuracy_by_part(found, cases)
    row(f"{title}: regions right, mean of the parts", f"{fmean(by_part.values()):.1%}")
    if len(by_part) == 2:
        row(f"{title}: {'; '.join(by_part)}", "; ".join(f"{share:.1%}" for share in by_part.values()))
    undone = fmean(one.undone is not None for one in found)
    row(f"{title}: images; undone; seconds an image", f"{len(cases)}; {undone:.0%}; {each:.2f}")
    flags = np.array([one.flag or "none" for one in found])
    for flag in np.unique(flags):
        flagged = flags == flag
        row(
            f"{title}, flag {flag}: share; regions right",
            f"{flagged.mean():.0%}; {right[flagged].mean():.1%}",
        )
    surest = right[np.argsort([-one.confidence for one in found], kind="stable")]
    row(
        f"{title}: regions right in the most confident {', '.join(f'{share:.0%}' for share in SHARES)}",
        "; ".join(f"{surest[: round(share * len(cases))].mean():.1%}" for share in SHARES),
    )


def adapted(data, home, half):
    """Adapt to all images of each hospital's other half, without their labels, and score this half."""
    for title, (records, cases) in HOSPITALS.items():
        name, others = f"{title}-{half}", [one for one in records(data) if half_of(one) != half]
        table = write_table(home / "transfer" / f"{name}.csv", others)
        run = trained(data, home, name, "experiment=best", unlabelled=table)
        metrics = read_json(run / "metrics.json")
        changed, kept = metrics["adaptation/changed"], bool(metrics["adaptation/kept"])
        row(f"{title}: images adapted on; changed; kept", f"{len(others)}; {changed:.0%}; {kept}")
        elsewhere(Annotator.load(run), f"{title}, adapted", list(cases(data, half)))


def hips(data, home, half):
    """Train on FracAtlas's hands and legs of the other half, and predict this half's."""
    records = fracatlas_records(data)
    limbs = [one for one in records if one.labels["part"] in ("hand", "leg") and half_of(one) != half]
    table = write_table(home / "transfer" / f"limbs-{half}.csv", limbs, "part")
    overrides = ("experiment=best", "data=table", "scheme=label", "split.test=0")
    model = Annotator.load(train(table.with_suffix(""), home, *overrides, file=table))
    for part in ("hip", "shoulder", "hand", "leg"):
        paths = [one.path for one in records if one.labels["part"] == part and half_of(one) == half]
        flagged = sum(bool(one.flag) for one in model.predict(paths))
        row(f"A model of hands and legs: {part}s flagged", f"{flagged} of {len(paths)}")


def no_radiographs():
    """The pictures that come with three libraries, noise, and plain greys."""
    folders = (
        files("skimage.data"),
        files("sklearn.datasets.images"),
        Path(matplotlib.get_data_path(), "sample_data"),
    )
    yield from (path for one in folders for path in sorted(one.iterdir()) if path.suffix in (".png", ".jpg"))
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
    data, home = arguments.data.resolve(), arguments.output_root.resolve()
    half, is_reported = arguments.half, arguments.half == "reported"
    best = arguments.run or trained(data, home, "best", "experiment=best")
    model = Annotator.load(best)
    print("| Figure | Value |\n|---|---|")
    for title, (_, cases) in HOSPITALS.items():
        elsewhere(model, title, list(cases(data, half)))
    flags = [one.flag for one in model.predict(no_radiographs())]
    row("Photographs, drawings and noise: unfamiliar", f"{flags.count('unfamiliar')} of {len(flags)}")
    if is_reported:
        rotated(model, data)
        at_home("IRMA test images", [best])
    if not arguments.run:
        adapted(data, home, half)
        hips(data, home, half)
