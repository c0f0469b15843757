"""What each ingredient of `experiment=best` gives, as Markdown.

Each run is scored on the IRMA images that three folds hold out, and on the other hospitals' tuning halves.
"""

import argparse
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.other_hospitals import HOSPITALS, accuracy_by_part
from benchmarks.transfer import row, trained
from irmanet import Annotator
from irmanet.core.files import read_csv, read_json
from irmanet.evaluation.intervals import mean_interval
from irmanet.irma import irma_error

# Each row changes the first row of its group. Without variants, other features cost a quarter of the time.
GROUPS = {
    (): (
        "model.rank=0",
        "model.hierarchy=0",
        "model.upright=false",
        "prior=null",
        "decode=most_likely",
        "input=padded",
    ),
    ("model.variants=0", "model.upright=false"): (
        "model.mirror=false",
        "model.grid=1",
        "model.taps=null",
    ),
    ("split.train_fraction=0.25",): ("decode=most_likely",),
}


def scored(data, home, overrides):
    """Return each held-out image's error, and the table's other cells."""
    run = trained(
        data, home, ",".join(("ablation", *overrides)), "experiment=best", "split.folds=3", *overrides
    )
    rows = sorted(read_csv(run / "validation.csv"), key=lambda one: one["image_id"])
    errors = np.array([irma_error(one["truth"], one["prediction"]) for one in rows])
    model, away = Annotator.load(run), []
    for _, cases_of in HOSPITALS.values():
        cases = list(cases_of(data, "tuning"))
        away.append(fmean(accuracy_by_part(model.predict(case.path for case in cases), cases).values()))
    return errors, [f"{share:.1%}" for share in (read_json(run / "metrics.json")["val/accuracy"], *away)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with irma-sample, unifesp and fracatlas")
    parser.add_argument("--output-root", type=Path, default=Path("outputs"))
    arguments = parser.parse_args()
    places = arguments.data.resolve(), arguments.output_root.resolve()
    print("| | Mean error | Change | Exact codes | UNIFESP | FracAtlas |\n|---|---|---|---|---|---|")
    for common, changes in GROUPS.items():
        baseline, cells = scored(*places, common)
        row(f"**`{' '.join(common) or 'experiment=best'}`**", f"{baseline.mean():.4f}", "", *cells)
        for override in changes:
            errors, cells = scored(*places, (*common, override))
            change = "{0.mean:+.4f} [{0.low:+.4f}, {0.high:+.4f}]".format(mean_interval(errors - baseline))
            row(f"`{override}`", f"{errors.mean():.4f}", change, *cells)
