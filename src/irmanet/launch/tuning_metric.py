"""The metric that a tuning ranks its trials by: its default, and the check that every trial will have it."""

import difflib
from collections.abc import Sequence

from irmanet.errors import IrmanetError, first_few
from irmanet.evaluation.metrics import MACRO_MEANS, PRECISION_RANKS, annotation_metrics
from irmanet.evaluation.ordered import GRADE_METRICS, NUMBER_METRICS
from irmanet.irma.error import error_name
from irmanet.irma.schemes import positive_class
from irmanet.launch.hydra.composing import Job
from irmanet.launch.hydra.search_space import Sweeper
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import Run
from irmanet.runs.ranking import is_minimised
from irmanet.runs.run_data import RunData
from irmanet.training.curves import BUILT_IN, stage_and_name
from irmanet.training.extensions import for_stage, has_users_callbacks

_RETRIEVAL = ("accuracy", "map", *(f"precision_at_{rank}" for rank in PRECISION_RANKS))


def choose_metric(sweeper: Sweeper, jobs: Sequence[Job], checked: Sequence[RunData]) -> str:
    """Return the metric that the user named, or else the default. Refuse a metric that any job will lack."""
    metric = sweeper.metric or _usual_metric([job.config for job in jobs])
    if logged := stage_and_name(metric):
        for job in jobs:
            if problem := _why_never_logged(job.config, metric, *logged):
                raise IrmanetError(f"A trial with {job.label} has no {metric} to be ranked by: {problem}.")
        return metric
    for job, data in zip(jobs, checked, strict=True):
        if metric not in (known := _metrics(job.config, data)):
            close = difflib.get_close_matches(metric, known, n=1, cutoff=0)[0]
            raise IrmanetError(
                f"A trial with {job.label} has no {metric} to be ranked by. "
                f"Did you mean hydra.sweeper.metric={close}?"
            )
    if sweeper.direction not in (None, direction := "minimize" if is_minimised(metric) else "maximize"):
        raise IrmanetError(
            f"hydra.sweeper.direction={sweeper.direction} would seek the worst {metric}. "
            f"Leave it out, or say {direction}."
        )
    return metric


def _why_never_logged(config: RunConfig, metric: str, stage: str, name: str) -> str | None:
    stages = [known for known, is_used in config.method.trained_stages(config.trainer).items() if is_used]
    if not stages:
        return "its model has no stage that Lightning trains. Name a metric that begins with val/"
    if stage not in stages or not name:
        return f"the form is logged/STAGE/NAME, and its stages are {', '.join(stages)}"
    if name in BUILT_IN:
        return f"irmanet logs {name} itself, for the curves. Name a metric that begins with val/"
    if not ("model.module" in config.code_digests() or has_users_callbacks(for_stage(config.trainer, stage))):
        return f"the stage {stage} has no callback or module of yours that could log it"
    if metric.startswith("cv_mean/") and config.split.folds == 1:
        return "it has no folds. Leave out cv_mean/"
    return None


def _usual_metric(configs: Sequence[RunConfig]) -> str:
    first = configs[0]
    error = error_name(first.scheme, first.decode == "wildcards")
    # Without the mean over folds, the metric would be that of the luckiest fold.
    prefix = "cv_mean/val/" if first.split.folds > 1 else "val/"
    if first.scheme.is_ordered:
        return prefix + ("mae" if first.scheme.is_regression else "kappa")
    balanced = "balanced_" if all(config.prior == "uniform" for config in configs) else ""
    return f"{prefix}{balanced}{f'{error}_mean' if error else 'accuracy'}"


def _metrics(config: RunConfig, data: RunData) -> list[str]:
    label = [next(filter(None, data.dataset.labels(config.scheme)))]
    names = [*annotation_metrics(config.scheme, label, label, config.decode == "wildcards")]
    names = ["accuracy", "sample_f1"] if config.scheme.is_multilabel else names
    names = [*(name for name in names if name != "images"), *MACRO_MEANS, "calibration_error"]
    if positive_class(config.scheme, config.training_plan(data.dataset).classes(data.splits[0])):
        names += ["ppv", "npv", *(f"macro_{name}" for name in MACRO_MEANS)]
    if config.scheme.is_ordered:
        names = [*NUMBER_METRICS] if config.scheme.is_regression else [*names, *GRADE_METRICS]
    if any(record.group for record in data.dataset.records):
        names += [f"group_{name}" for name in names]
    coded = any(record.code for record in data.dataset.records)
    retrieval = [f"retrieval_{name}" for name in (*_RETRIEVAL, *["irma_error", "irma_error_mean"] * coded)]
    if config.scheme.is_ordered and not coded:
        retrieval = [*([] if config.scheme.is_regression else retrieval), "retrieval_mae"]
    if config.split.folds == 1:
        return [f"val/{name}" for name in names + retrieval]
    val_names = names if config.split.refit else names + retrieval
    return [*(f"val/{name}" for name in val_names), *(f"cv_mean/val/{name}" for name in names + retrieval)]


def lack_of_metric(run: Run, metric: str) -> str:
    if not stage_and_name(metric):
        return f"{run.path} has no {metric}. Name another hydra.sweeper.metric."
    logged = first_few([name for name in run.metrics() if stage_and_name(name)]) or "nothing"
    return (
        f"{run.path} has no finite {metric} to be ranked by. Your code logged {logged}. "
        "Name another hydra.sweeper.metric, or log this one with self.log."
    )
