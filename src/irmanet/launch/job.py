"""Runs one job: trains whatever is left of a run, and records how it ended."""

import gc
import sys
import time
import traceback
from contextlib import nullcontext
from pathlib import Path

from irmanet.core.files import write_csv, write_json, write_text
from irmanet.core.plugins.instantiate import importing_from, packages_named
from irmanet.core.signals import Interrupted, stop_request, stop_with_parent
from irmanet.core.terminal import log
from irmanet.errors import NO_USE_RESUMING, IrmanetError, explain, out_of_memory
from irmanet.evaluation.evaluator import SplitScores
from irmanet.evaluation.reporting import draw_reconstructions
from irmanet.irma import Terms
from irmanet.launch.checks import require_same_sources, seen_before
from irmanet.launch.hydra.job import Callbacks, run_as_hydra_would
from irmanet.launch.preflight import Preflight
from irmanet.methods.method import Fitted
from irmanet.models.annotator import Annotator
from irmanet.models.inputs.cache import InputCache
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import RunFolder, Status, locked
from irmanet.runs.mlflow.tracker import Tracker
from irmanet.runs.products import write_model, write_scores, write_seen, write_split
from irmanet.runs.run_data import RunData, versions
from irmanet.training.checkpoints import Checkpoints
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
_SIZE_KEYS = ("recipe.batch_size", "model.batch_size", "input.size", "features.size", "model.max_width")


def run_job(folder: RunFolder, preflight: Preflight, callbacks: Callbacks) -> str | None:
    """Train what is left to train, in a folder that the caller has locked. Return any failure's reason."""
    config = RunConfig.parse(folder.config())
    tracker = Tracker(folder, config)
    try:
        if not folder.finished:
            started = folder.state.started or _now()
            folder.update(status="RUNNING", error=None, started=started, ended=None, versions=versions())
            tracker.publish()
            with stop_request.undisguised():
                data = preflight.bring_up_to_date(folder, config)
                run_as_hydra_would(folder, lambda *_: _train(folder, config, data, tracker), callbacks)
    except Interrupted:
        close(folder, "KILLED")
        log(f"{folder.state.name} was stopped.")
        raise
    except Exception as error:
        message = _lack_of_memory(error, config) or explain(error)
        log(message or traceback.format_exc())
        reason = message or f"{type(error).__name__}: {error}"
        if isinstance(error, _MISTAKES_IN_CODE) and not message:
            reason = f"{reason.rstrip('.')}. {NO_USE_RESUMING}"
        close(folder, "FAILED", reason, traceback.format_exc())
    else:
        close(folder, "FINISHED")
        return None
    gc.collect()  # Lightning's cycles still hold the failed job's memory, which the next job needs.
    return reason


def close(folder: RunFolder, status: Status, error: str | None = None, details: str | None = None) -> None:
    """Record how a run ended, in its folder and in MLflow."""
    status = "FINISHED" if folder.finished else status
    with stop_request.deferred():
        try:
            folder.update(status=status, error=error, ended=folder.state.ended or _now())
            if details:
                write_text(folder.traceback, details)
        except IrmanetError as failure:  # The disk may be why the run failed, and other jobs must go on.
            log(str(failure))
        if folder.finished:
            folder.tidy()
        Tracker(folder, RunConfig.parse(folder.config())).publish()


def _train(folder: RunFolder, config: RunConfig, data: RunData, tracker: Tracker) -> None:
    dataset, splits = data.dataset, data.splits
    config.trainer.require()
    config.method.check(dataset, config.trainer, config.trainer.memory)
    require_same_sources(config, has_model=bool(config.continues))
    write_split(folder.path, dataset, splits[0])
    cache = InputCache(config.cache_root, dataset, config.trainer.device)
    runner = StageRunner(folder.stage_paths, config.cache_root, config.trainer, tracker.publish_curves)
    plan = config.training_plan(dataset)
    if config.continues:
        trained = Annotator.load(folder.start, "cpu", trust=packages_named(config.as_dict()))
        start = Fitted(trained, spare=Checkpoints(folder.start).spare())
        fitted, scores = plan.run_fold(splits[config.continues.fold], cache, runner, start)
    else:
        fitted, scores = plan.run(splits, cache, runner)
    stop_request.raise_if_stopped()  # Python drops an exception that is raised in a finaliser.
    write_split(folder.path, dataset, scores.split)
    write_seen(folder.path, dataset, scores.split, seen_before(config.method.network))
    _write_results(folder, config, fitted, scores)


def _write_results(folder: RunFolder, config: RunConfig, fitted: Fitted, scores: SplitScores) -> None:
    path = folder.path
    with_images = config.method.feature_file is None
    write_model(path, fitted.annotator)
    write_scores(path, scores, config.scheme, Terms(config.code_table), with_images)
    if fitted.pictures:
        draw_reconstructions(fitted.pictures, path)
    if scores.folds:
        names = list(scores.folds[0])
        rows = ((number, *map(fold.get, names)) for number, fold in enumerate(scores.folds, start=1))
        write_csv(path / "folds.csv", ("fold", *names), rows)
    Checkpoints(folder.checkpoints).keep_only(fitted.spare)
    write_json(path / "metrics.json", scores.metrics)


def _lack_of_memory(error: Exception, config: RunConfig) -> str | None:
    """The message for a failed allocation, with this job's settings that take memory."""
    if not (device := out_of_memory(error)):
        return None
    settings = config.effective()
    sizes = [f"{key} (now {settings[key] or 'the default'})" for key in _SIZE_KEYS if key in settings]
    start = "The GPU's memory ran out" if device == "gpu" else "Memory ran out"
    smaller = f", or train a new run with a lower {' or '.join(sizes)}" if sizes else ""
    return f"{start}. Free some and resume{smaller}."


def _now() -> int:
    return time.time_ns() // 1_000_000


if __name__ == "__main__":  # A job in a process of its own, as worker.py starts it.
    job, held = RunFolder(Path(sys.argv[1])), sys.argv[2] == "held"
    with stop_request.listening(), importing_from(sys.argv[3:]), nullcontext() if held else locked(job.path):
        if held:  # The parent has locked the folder for this job, so the job must not outlive it.
            stop_with_parent()
        run_job(job, Preflight(), Callbacks())
