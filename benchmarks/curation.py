"""Audit on planted faults beside its peers, and suggest beside random labels."""

import argparse
import io
import time
import warnings
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.measuring import irmanet
from benchmarks.other_hospitals import unifesp_records
from benchmarks.planting import by_audit, by_cleanlab, by_cleanvision, cells, plant
from benchmarks.transfer import row
from irmanet.core.files import read_csv, read_json, write_csv
from irmanet.data.dataset import read_images
from irmanet.data.image_store import identify
from irmanet.data.splits import related_groups
from irmanet.launch.hydra.internals import quoted

ROUNDS, COUNT = 5, 20


def planted_faults(records, home, seeds):
    print("| | Wrong labels | Copies | Inverted | Rotated | Outliers |\n|---|---|---|---|---|---|")
    for seed in seeds:
        folder = home / "curation" / f"planted-{seed}"
        planted = plant(records, folder, seed)
        for name, finder in (
            ("irmanet", by_audit),
            ("cleanlab", by_cleanlab),
            ("CleanVision", by_cleanvision),
        ):
            with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
                row(f"{name}, seed {seed}", *cells(planted, finder(folder / "labels.csv", home)))


def suggested(archive, truth, home, seed):
    """The images of five rounds, each of whose tables is filled in with the publisher's labels."""
    folder, labels = archive.with_name(f"rounds-{seed}"), []
    for number in range(ROUNDS):
        out, began = folder / f"round{number + 1}.csv", time.perf_counter()
        options = ("--count", COUNT, "--seed", seed, "--out", out, "--force", "--output-root", home)
        irmanet("suggest", archive, *labels, *options)
        names = [line["image"] for line in read_csv(out)]
        write_csv(out, ("image", "label"), ((name, truth[Path(name).name]) for name in names))
        labels = ["--labels", out]
    print(f"The last round took {time.perf_counter() - began:.1f} s.", flush=True)
    return {Path(name).name for name in names}


def accuracy(archive, truth, labelled, home, name, overrides):
    """Of experiment=best, trained on the labelled images, on all others."""
    table = archive.with_name("-".join([name, *overrides]) + ".csv")
    rows = (
        (archive / image, label, "train" if image in labelled else "test") for image, label in truth.items()
    )
    write_csv(table, ("image", "label", "split"), rows)
    places = {"data.file": table, "output_root": home, "hydra.run.dir": table.with_name(table.stem)}
    located = (f"{key}={quoted(str(path))}" for key, path in places.items())
    irmanet("train", "experiment=best", "data=table", "scheme=label", *located, *overrides)
    return read_json(places["hydra.run.dir"] / "metrics.json")["test/accuracy"]


def labelling(records, home, seeds, overrides):
    # One file of each image, since a copy of a labelled image would inflate the accuracy.
    hashed, _ = read_images([replace(record, patient=None) for record in records], identify)
    records = [hashed[first] for first, *_ in related_groups(hashed)]
    archive, truth = home / "curation" / "archive", {r.path.name: r.labels["target"] for r in records}
    if not archive.exists():
        archive.mkdir(parents=True)
        for record in records:
            (archive / record.path.name).symlink_to(record.path)
    results = []
    for seed in seeds:
        at_random = set(np.random.default_rng(seed).choice(list(truth), ROUNDS * COUNT, replace=False))
        choices = {"suggested": suggested(archive, truth, home, seed), "random": at_random}
        results.append(
            [accuracy(archive, truth, ids, home, f"{k}-{seed}", overrides) for k, ids in choices.items()]
        )
        print(f"Seed {seed}: suggested {results[-1][0]:.1%}, random {results[-1][1]:.1%}", flush=True)
    print("Mean: suggested {:.1%}, random {:.1%}".format(*map(fmean, zip(*results, strict=True))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds unifesp")
    parser.add_argument("overrides", nargs="*", help="for the models of the labelled images")
    parser.add_argument("--only", choices=("audit", "suggest"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--output-root", type=Path, default=Path("outputs"))
    arguments = parser.parse_intermixed_args()
    home = arguments.output_root.resolve()
    single = [r for r in unifesp_records(arguments.data.resolve()) if r.labels["target"].isdecimal()]
    if arguments.only != "suggest":
        planted_faults(single, home, arguments.seeds[:2])
    if arguments.only != "audit":
        labelling(single, home, arguments.seeds, arguments.overrides)
