"""What each ingredient of `experiment=best` gives, on the images that its folds hold out, as Markdown."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.measuring import irmanet
from irmanet.core.files import read_csv, read_json
from irmanet.evaluation.intervals import mean_interval
from irmanet.irma import irma_error
from irmanet.launch.hydra.internals import quoted

WHOLE = ("model.field=null", "input=views")
ONE_VIEW = ("model.field=null", "input=original", "input.size=224")
# Each row changes the first row of its group. One view needs a third of the features.
GROUPS = {
    ("`experiment=best`", ()): {
        "No variants": ("model.variants=0",),
        "Nothing undone": ("model.upright=null",),
    },
    ("Three whole views", WHOLE): {
        "No mirror images": ("model.mirror=false",),
        "No whitening": ("model.rank=0",),
        "No hierarchy": ("model.hierarchy=0",),
        "No declared prior": ("prior=null",),
        "The most likely code": ("decode=most_likely",),
        "One view": ONE_VIEW[1:],
    },
    ("With one view", ONE_VIEW): {
        "No coarse position": ("model.grid=1",),
        "DINOv2's last block": ("model.taps=null",),
        "ConvNeXt-tiny's third stage": ("model.name=convnext_tiny.fb_in22k", "model.taps=[2]"),
    },
}


def held_out(root, home, overrides):
    """Each held-out image's error, and the run's metrics. A run that is there already is not repeated."""
    overrides = list({own.partition("=")[0]: own for own in overrides}.values())
    run = home / "runs" / "ablation" / (",".join(overrides).replace("[", "").replace("]", "") or "best")
    places = {"data.root": root, "output_root": home, "hydra.run.dir": run}
    irmanet(
        "train",
        "experiment=best",
        "data=irma",
        *overrides,
        *(f"{k}={quoted(str(v))}" for k, v in places.items()),
    )
    rows = sorted(read_csv(run / "validation.csv"), key=lambda row: row["image_id"])
    return np.array([irma_error(row["truth"], row["prediction"]) for row in rows]), read_json(
        run / "metrics.json"
    )


def interval(values, form):
    estimate = mean_interval(values)
    return f"{estimate.mean:{form}} [{estimate.low:{form}}, {estimate.high:{form}}]"


def print_row(name, errors, metrics, change=""):
    retrieval = metrics["cv_mean/val/retrieval_irma_error_mean"]
    cells = (name, f"{metrics['val/accuracy']:.1%}", interval(errors, ".4f"), change, f"{retrieval:.4f}")
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="an IRMA folder")
    parser.add_argument("--output-root", type=Path, default=Path("outputs"))
    arguments = parser.parse_args()
    print("| | Exact codes | Mean error | Change | Retrieval error |\n|---|---|---|---|---|")
    for (title, common), rows in GROUPS.items():
        baseline, metrics = held_out(arguments.root, arguments.output_root, common)
        print_row(f"**{title}**", baseline, metrics)
        for name, changes in rows.items():
            errors, metrics = held_out(arguments.root, arguments.output_root, (*common, *changes))
            print_row(name, errors, metrics, interval(errors - baseline, "+.4f"))
