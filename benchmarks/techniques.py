"""What each fine-tuning technique changes on IRMA's sample and on graded knees, as Markdown.

Every run trains on two thirds of the training images. It is scored on the other third and on the test
images, and compared with the first row's run on the same images.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import bootstrap
from sklearn.metrics import cohen_kappa_score

from benchmarks.measuring import irmanet
from irmanet.core.files import read_csv
from irmanet.irma import irma_error
from irmanet.launch.hydra.internals import quoted

COMMON = ("model=timm", "recipe=resnet", "input=original", "split.validation=0.33")
IRMA = ("data=irma", "input.size=64")
KNEES = ("data=table", "scheme=column", "scheme.column=grade", "augment.flip=true")
KNEES += ("input.size=96", "trainer.max_epochs=4")
TECHNIQUES = (
    "seed=1",  # No technique: it shows how much two runs differ by chance.
    "recipe=default",
    "recipe.layer_decay=0.8",
    "recipe.freeze=2",
    "recipe.lora_rank=8",
    "recipe.ema=0.98",
    "recipe.mixup=0.2",
    "recipe.cutmix=1.0",
    "model.args.drop_path_rate=0.1",
    "recipe.lr=auto",
)


def answers(name, overrides, source, home):
    """Return the rows of the images that a run did not train on. A finished run is not repeated."""
    run = home / "runs" / "techniques" / name
    places = {**source, "output_root": home, "hydra.run.dir": run}
    overrides = {override.partition("=")[0]: override for override in (*COMMON, *overrides)}.values()
    irmanet("train", *overrides, *(f"{key}={quoted(str(path))}" for key, path in places.items()))
    rows = read_csv(run / "validation.csv") + read_csv(run / "predictions.csv")
    return sorted(rows, key=lambda row: row["image_id"])


def share_right(rows):
    right = np.array([row["truth"] == row["prediction"] for row in rows])
    return lambda images: 100 * right[images].mean()


def mean_error(rows):
    errors = np.array([irma_error(row["truth"], row["prediction"]) for row in rows])
    return lambda images: errors[images].mean()


def kappa(rows):
    truth, prediction = (np.array([int(row[key]) for row in rows]) for key in ("truth", "prediction"))
    return lambda images: cohen_kappa_score(truth[images], prediction[images], weights="quadratic")


def cell(metric, rows, baseline, patients, digits):
    """Return the metric of the baseline itself, or its change with a bootstrap interval over patients."""
    ours, theirs, images = metric(rows), metric(baseline), np.arange(len(rows))
    if rows is baseline:
        return f"{ours(images):.{digits}f}"
    groups = [images[patients == patient] for patient in np.unique(patients)]

    def change(drawn):
        chosen = np.concatenate([groups[at] for at in drawn])
        return ours(chosen) - theirs(chosen)

    everyone = np.arange(len(groups))
    drawn = bootstrap([everyone], change, n_resamples=1000, method="percentile", rng=0)
    low, high = drawn.confidence_interval
    return f"{change(everyone):+.{digits}f} [{low:+.{digits}f}, {high:+.{digits}f}]"


def main(data, home):
    table = data / "knees" / "labels.csv"
    patient_of = {Path(row["image"]).stem: row["patient"] for row in read_csv(table)}
    print("| | IRMA: exact codes, % | IRMA: mean error | Knees: quadratic kappa |\n|---|---|---|---|")
    baselines = None
    for changes in [(), *zip(TECHNIQUES)]:
        name = "".join(changes) or "recipe=resnet"
        irma = answers(f"irma/{name}", IRMA + changes, {"data.root": data / "irma-sample"}, home)
        knees = answers(f"knees/{name}", KNEES + changes, {"data.file": table}, home)
        baselines = baselines or (irma, knees)
        patients = np.array([patient_of[Path(row["image_id"]).stem] for row in knees])
        cells = (
            cell(share_right, irma, baselines[0], np.arange(len(irma)), 1),
            cell(mean_error, irma, baselines[0], np.arange(len(irma)), 3),
            cell(kappa, knees, baselines[1], patients, 2),
        )
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with irma-sample and knees")
    parser.add_argument("--output-root", type=Path, default=Path("outputs"))
    arguments = parser.parse_args()
    main(arguments.data, arguments.output_root)
