"""A run's curves, and the final values of those that the user's code logged.

The curves are a CSV file, with one row per curve and step even if a step was repeated.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from irmanet.core.files import read_csv, write_csv

# What irmanet's LightningModules log.
BUILT_IN = ("val_loss", "val_accuracy", "train_loss", "train_accuracy")
# What a stage logs beside these, unless the user's code logs the same name.
AUROC = "val_auroc"
SCORES = (AUROC, "val_irma_error_mean", "val_axis_error_mean", "val_mae")
# The step whose weights a stage ended on, if it kept its best.
KEPT_STEP = "kept_step"
GRAD_NORM = "grad_norm"
# irmanet writes these curves itself, so a value that is logged under such a name gets another curve.
RENAMED = {name: f"logged/{name}" for name in ("batch_loss", "lr", GRAD_NORM, KEPT_STEP)}
LOGGED = "logged/"
# Comes before the stage in curves that depend on the machine, so that a stage's result does not hold them.
# MLflow shows such names as system metrics.
SYSTEM = "system/"


class Point(NamedTuple):
    name: str
    step: int
    value: float
    milliseconds: int


def read_curves(path: Path) -> list[Point]:
    rows = read_csv(path) if path.exists() else []
    return [
        Point(row["name"], int(row["step"]), float(row["value"]), int(row["milliseconds"])) for row in rows
    ]


def extend_curves(path: Path, points: Iterable[Point]) -> None:
    known = {(point.name, point.step): point for point in read_curves(path)}
    count = len(known)
    for point in points:
        known.setdefault((point.name, point.step), point)
    if len(known) > count:
        write_csv(path, Point._fields, known.values())


def logged_metrics(path: Path, stages: Iterable[str], fold: str = "") -> dict[str, float]:
    """Return the final values of what the user's code logged, as ``logged/STAGE/NAME``.

    A final value describes the weights that its stage ended on, so it is the last one up to their step.
    If there is none, it is the first one after. A value that is not finite is left out, as JSON has none.

    Args:
        fold: The prefix of a fold's curves.
    """
    points, metrics = read_curves(path), {}
    as_logged = {f"{LOGGED}{name}": name for name in (*RENAMED, *SCORES)}
    for stage in stages:
        prefix = f"{fold}{stage}/"
        curves: dict[str, dict[int, float]] = defaultdict(dict)
        for point in points:
            if point.name.startswith(prefix):
                curves[point.name.removeprefix(prefix)][point.step] = point.value
        kept = steps[max(steps)] if (steps := curves.get(KEPT_STEP)) else math.inf
        for name in sorted(curves.keys() - {*BUILT_IN, *SCORES, *RENAMED}):
            curve = curves[name]
            value = curve[max((step for step in curve if step <= kept), default=min(curve))]
            if math.isfinite(value):
                metrics[f"{LOGGED}{stage}/{as_logged.get(name, name)}"] = value
    return metrics


def stage_and_name(metric: str) -> tuple[str, str] | None:
    """Split ``logged/STAGE/NAME``, or its mean over folds. Return None for any other metric."""
    if not (metric := metric.removeprefix("cv_mean/")).startswith(LOGGED):
        return None
    stage, _, name = metric.removeprefix(LOGGED).partition("/")
    return stage, name
