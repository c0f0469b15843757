"""Runs one job: trains whatever is left of a run, and records how it ended."""

import gc
import os
import platform
import sys
import time
import traceback
from contextlib import nullcontext
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from irmanet.core.files import write_csv, write_json, write_text
from irmanet.core.nodes import nodes
from irmanet.core.plugins.instantiate import importing_from, packages_named
from irmanet.core.signals import Interrupted, stop_request, stop_with_parent
from irmanet.core.terminal import log
from irmanet.data.seen import SeenImages
from irmanet.data.unlabelled import read_unlabelled
from irmanet.errors import NO_USE_RESUMING, IrmanetError, explain, out_of_memory
from irmanet.evaluation.evaluator import SplitScores
from irmanet.evaluation.plots import draw_range_test
from irmanet.evaluation.reporting import draw_reconstructions
from irmanet.irma import Terms
from irmanet.launch.hydra.job import Callbacks, around_job
from irmanet.launch.initial_weights import seen_before
from irmanet.launch.preflight import Preflight, require_same_sources
from irmanet.launch.worker import LAUNCHER_MIRRORS
from irmanet.methods.learning_rate import lr_metrics
from irmanet.methods.method import Fitted
from irmanet.models.annotator import Annotator
from irmanet.models.discriminant.adaptation import KEPT
from irmanet.models.inputs.cache import InputCache
from irmanet.runs.config import RunConfig
from irmanet.runs.evaluation import write_scores
from irmanet.runs.folder import Run, locked
from irmanet.runs.layout import TUNING_FILE, File, Status
from irmanet.runs.mlflow.tracker import Tracker
from irmanet.runs.provenance import record_environment
from irmanet.runs.run_data import RunData, write_seen, write_split
from irmanet.runs.serving import write_model
from irmanet.training.checkpoints import Checkpoints
from irmanet.training.pruning import Pruning, TrialPruned
from irmanet.training.stages import StageRunner

# Errors that resuming would repeat, since it runs the same code. Other errors can come from the machine.
_MISTAKES_IN_CODE = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    NameError,
    TypeError,
    ValueError,
)
_PACKAGES = "irmanet torch torchvision pytorch-lightning timm kornia scikit-learn mlflow"
_SIZE_KEYS = ("recipe.batch_size", "model.batch_size", "input.size", "features.size", "model.max_width")


def run_job(run: Run, preflight: Preflight, callbacks: Callbacks) -> str | None:
    """Train what is left to train, in a folder that the caller has locked. Return any failure's reason."""
    config = run.config
    if not run.is_over and config.trainer.num_nodes != nodes.count and config.method.main_stages:
        # A tuning that was resumed on other nodes still adds trials with the number that it began with.
        config = config.changed({"trainer.num_nodes": nodes.count})
        run.reconfigure(config.as_dict(), held=True)
    tracker = _tracker(run)
    try:
        if not run.is_over:
            started = run.state.started or _now()
            run.update(status="RUNNING", error=None, started=started, ended=None, versions=_versions())
            with stop_request.undisguised(), config.trainer.in_use():
                _note_hardware(run, config)
                record_environment(run, config.trainer)
                tracker.publish()
                data = preflight.reader.bring_up_to_date(run, config)
                with around_job(run, _train, callbacks):
                    try:
                        _train(run, config, data, tracker)
                    except TrialPruned as verdict:
                        run.update(status="PRUNED")
                        log(f"{run.state.name} was pruned: {verdict}.")
    except Interrupted:
        close(run, "KILLED")
        log(f"{run.state.name} was stopped.")
        raise
    except Exception as error:
        message = _lack_of_memory(error, config) or explain(error)
        log(message or traceback.format_exc())
        reason = message or f"{type(error).__name__}: {error}"
        if isinstance(error, _MISTAKES_IN_CODE) and not message:
            reason = f"{reason.rstrip('.')}. {NO_USE_RESUMING}"
        close(run, "FAILED", reason, traceback.format_exc())
    else:
        close(run, "FINISHED")
        return None
    gc.collect()  # Lightning's cycles still hold the failed job's memory, which the next job needs.
    return reason


def close(run: Run, status: Status, error: str | None = None, details: str | None = None) -> None:
    """Record how a run ended, in its folder and in MLflow."""
    status = run.state.status if run.is_over else status
    with stop_request.deferred():
        try:
            run.update(status=status, error=error, ended=run.state.ended or _now())
            if details:
                write_text(run.path / File.TRACEBACK, details)
        except IrmanetError as failure:  # The disk may be why the run failed, and other jobs must go on.
            log(str(failure))
        if run.is_over:
            run.tidy()
        _tracker(run).publish()


class _MirroredLater(Tracker):
    """Leaves MLflow to the process that has submitted the job."""

    def publish(self) -> None:
        pass


def _tracker(run: Run) -> Tracker:
    return (_MirroredLater if os.environ.get(LAUNCHER_MIRRORS) else Tracker)(run, run.config)


def _note_hardware(run: Run, config: RunConfig) -> None:
    trainer = config.trainer
    # Of training steps. The model stores the precision of its predictions.
    precision = trainer.chosen_precision if config.method.main_stages else "32-true"
    run.note_hardware(trainer.device.type, trainer.gpu_name, precision)


def _train(run: Run, config: RunConfig, data: RunData, tracker: Tracker) -> None:
    dataset, splits = data.dataset, data.splits
    config.method.check(dataset, config.trainer, config.trainer.memory)
    require_same_sources(config, has_model=bool(config.continues))
    write_split(run.path, dataset, splits[0])
    cache = InputCache(config.cache_root, dataset, config.trainer.device)
    runner = StageRunner(
        run.stage_paths, config.cache_root, config.trainer, tracker.publish_curves, pruning=_pruning(run)
    )
    unlabelled = read_unlabelled(
        config.data, dataset, config.scheme, splits, config.cache_root, config.read_reduced
    )
    plan = replace(config.training_plan(dataset), unlabelled=unlabelled)
    if config.continues:
        earlier = run.path / File.START
        trained = Annotator.load(earlier, "cpu", trust=packages_named(config.as_dict()))
        start = Fitted(trained, spare=Checkpoints(earlier).spare())
        fitted, scores = plan.run_fold(splits[config.continues.fold], cache, runner, start)
    else:
        fitted, scores = plan.run_folds(splits, cache, runner)
    stop_request.raise_if_stopped()  # Python drops an exception that is raised in a finaliser.
    write_split(run.path, dataset, scores.split)
    adapted_on = [SeenImages.of_unlabelled(unlabelled)] if fitted.metrics.get(KEPT) else []
    write_seen(run.path, config, dataset, scores.split, [*seen_before(config.method.network), *adapted_on])
    _write_results(run, config, fitted, scores)


def _pruning(run: Run) -> Pruning | None:
    if not (run.state.sweep and (run.path.parent / TUNING_FILE).is_file()):
        return None
    from irmanet.launch.pruning import pruning_of  # It loads Optuna.

    return pruning_of(run)


def _write_results(run: Run, config: RunConfig, fitted: Fitted, scores: SplitScores) -> None:
    path = run.path
    with_images = config.method.feature_file is None
    write_model(path, fitted.annotator)
    write_scores(path, scores, config.scheme, Terms(config.code_table), with_images)
    if fitted.pictures:
        draw_reconstructions(fitted.pictures, path)
    if test := fitted.range_test:
        draw_range_test(test, path / File.LR_FIND)
    if scores.folds:
        names = list(scores.folds[0])
        rows = ((number, *map(fold.get, names)) for number, fold in enumerate(scores.folds, start=1))
        write_csv(path / File.FOLD_METRICS, ("fold", *names), rows)
    Checkpoints(path / File.CHECKPOINTS).keep_only(fitted.spare)
    write_json(path / File.METRICS, scores.metrics | lr_metrics(test))


def _lack_of_memory(error: Exception, config: RunConfig) -> str | None:
    """The message for a failed allocation, with this job's settings that take memory."""
    if not (device := out_of_memory(error)):
        return None
    settings = config.effective()
    sizes = [f"{key} (now {settings[key] or 'the default'})" for key in _SIZE_KEYS if key in settings]
    start = "The GPU's memory ran out" if device == "gpu" else "Memory ran out"
    smaller = f", or train a new run with a lower {' or '.join(sizes)}" if sizes else ""
    return f"{start}. Free some and resume{smaller}."


def _versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES.split()}}


def _now() -> int:
    return time.time_ns() // 1_000_000


def _run_alone(job: Run, held: bool) -> bool:
    with nullcontext() if held else locked(job.path):
        if held:  # The parent has locked the folder for this job, so the job must not outlive it.
            stop_with_parent()
        return run_job(job, Preflight(), Callbacks()) is None


if __name__ == "__main__":  # A job in a process of its own, as worker.py starts it on each node.
    with stop_request.listening(), importing_from(sys.argv[3:]):
        try:
            nodes.lead(lambda: _run_alone(Run(Path(sys.argv[1])), held=sys.argv[2] == "held"))
        except IrmanetError as refusal:
            sys.exit(str(refusal))
