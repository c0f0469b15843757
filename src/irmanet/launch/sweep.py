"""Runs a launch's jobs to their end, and prints their results and what to do next."""

from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from irmanet.core.files import read_json, write_json
from irmanet.core.nodes import nodes
from irmanet.core.signals import stop_request
from irmanet.core.terminal import as_typed, log, print_table
from irmanet.errors import IrmanetError, would_repeat
from irmanet.evaluation.answers import OUT_OF_FOLD, read_classes
from irmanet.evaluation.metrics import is_of_finding
from irmanet.irma.schemes import positive_class
from irmanet.launch.hydra.internals import check_launcher
from irmanet.launch.hydra.job import Callbacks, around_launch
from irmanet.launch.hydra.launcher import for_each_run, lacks_gpu_request
from irmanet.launch.job import close, run_job
from irmanet.launch.launchers import hand_over, is_sequential, may_use_other_machines, runs_here, with_nodes
from irmanet.launch.preflight import Preflight
from irmanet.launch.trust import remember_launcher
from irmanet.launch.worker import RunTask, needs_subprocess, run_in_subprocess
from irmanet.runs.folder import FolderInUseError, Run, locked
from irmanet.runs.layout import SWEEP_FILE, File, RunState
from irmanet.runs.mlflow.store import is_file
from irmanet.runs.mlflow.tracker import Tracker

FORMAT = 1
_METRICS = {
    "val accuracy": ("val/accuracy", "{:.1%}"),
    "test accuracy": ("test/accuracy", "{:.1%}"),
    "majority class": ("test/majority_accuracy", "{:.1%}"),
    "val kappa": ("val/kappa", "{:.3f}"),
    "test kappa": ("test/kappa", "{:.3f}"),
    "val MAE": ("val/mae", "{:.3g}"),
    "test MAE": ("test/mae", "{:.3g}"),
    "RMSE": ("test/rmse", "{:.3g}"),
    "R²": ("test/r2", "{:.3f}"),
    "coverage": ("test/coverage", "{:.1%}"),
    "AUROC": ("test/auroc", "{:.3f}"),
    "sensitivity": ("test/sensitivity", "{:.1%}"),
    "specificity": ("test/specificity", "{:.1%}"),
    "sample F1": ("test/sample_f1", "{:.3f}"),
    "IRMA error": ("test/irma_error_mean", "{:.4f}"),
    "axis error": ("test/axis_error_mean", "{:.4f}"),
    "error with wildcards": ("test/wildcard_error_mean", "{:.4f}"),
    "axis error with wildcards": ("test/wildcard_axis_error_mean", "{:.4f}"),
    "retrieval error": ("test/retrieval_irma_error_mean", "{:.4f}"),
}
_ONLY_OF_A_FINDING = ("sensitivity", "specificity")
_FINDING, _MODEL = "finding", "saved model"


@dataclass(frozen=True)
class Sweep:
    """A folder of runs, and the config of the launcher that runs them."""

    path: Path
    launcher: dict[str, Any]

    @classmethod
    def at(cls, path: Path) -> "Sweep | None":
        file = path / SWEEP_FILE
        return cls(path, read_json(file, FORMAT)["launcher"]) if file.is_file() else None

    def save(self) -> None:
        write_json(self.path / SWEEP_FILE, {"format": FORMAT, "launcher": self.launcher})
        remember_launcher(self.launcher)


class Jobs:
    """The jobs of a launch: one run, or a sweep's runs. Tuning is a subclass that adds runs as it goes.

    Attributes:
        home: The launch's folder, which the caller has locked.
        best: A tuning's best trial.
    """

    best: Run | None = None

    def __init__(self, home: Path, runs: Sequence[Run], sweep: Sweep | None, preflight: Preflight) -> None:
        self.home, self.runs, self.sweep, self.preflight = home, runs, sweep, preflight

    def batches(self) -> Generator[Sequence[Run], None, None]:
        """Yield the runs that may go side by side. A batch has ended before the next is asked for."""
        yield self.runs

    @property
    def succeeded(self) -> bool:
        return all(run.is_over for run in self.runs)

    def print_results(self, failures: Mapping[Run, str]) -> None:
        """Print the closing table and the next step. On a full disk, only ``failures`` knows of a failure."""
        states = [
            run.state.model_copy(
                update={"status": "FAILED", "error": failures[run]} if run in failures else {}
            )
            for run in self.runs
        ]
        _print_closing_table(self.runs, states)
        left = [run for run in self.runs if not run.is_over]
        hopeless = all(would_repeat(run.state.error) or lost_its_metrics(run) for run in left)
        self.print_next_step(states, left[0] if left and hopeless else None, complete=not left)

    def print_next_step(self, states: Sequence[RunState], hopeless: Run | None, complete: bool) -> None:
        """Print each failure, and what to do next. ``hopeless`` is a run that resuming cannot finish."""
        for run, state in zip(self.runs, states, strict=True):
            if state.status == "FAILED":
                print(f"{state.name} failed: {state.error}")
            elif lost_its_metrics(run):
                print(f"{as_typed(run.path)} has finished, but its metrics.json is gone. Put it back.")
        place = as_typed(self.home)
        print(f"Results: {place}")
        if hopeless and lost_its_metrics(hopeless):
            print(f"Or train anew with: irmanet train --like {as_typed(hopeless.path)}")
        elif self.runs and self.runs[0].path == self.home and self.runs[0].pruned:
            print(f"It was pruned. Train it in full with: irmanet train --like {place}")
        elif hopeless:
            command = f"irmanet train --like {as_typed(hopeless.path)} KEY=VALUE"
            print(f"Train anew, with other settings, by: {command}")
        elif not complete:
            print(f"Continue with: irmanet resume {place}")
        elif any(run.state.published != run.state.status for run in self.runs):
            print(f"MLflow is not up to date. When it can be reached, run: irmanet resume {place}")
        else:
            print("Compare runs with: irmanet ui")


def run_all(jobs: Jobs) -> bool:
    """Run the unfinished jobs, bring MLflow up to date with the others, and return whether all went well."""
    failures: dict[Run, str] = {}
    callbacks = Callbacks()
    if jobs.sweep:
        jobs.sweep.save()
    try:
        with ExitStack() as launch:
            for run in _left_to_this_process(jobs, callbacks, launch):
                try:
                    with nullcontext() if run.path == jobs.home else locked(run.path):
                        if not run.is_over and needs_subprocess(run):
                            _require_one_node()
                            run_in_subprocess(run)
                            _close_if_abandoned(run)
                            stop_request.raise_if_stopped()
                        elif reason := run_job(run, jobs.preflight, callbacks):
                            failures[run] = reason
                except FolderInUseError as error:
                    log(str(error))
    finally:
        jobs.print_results(failures)
    return jobs.succeeded


def _require_one_node() -> None:
    if nodes.count > 1:
        raise IrmanetError(
            "Under torchrun, hydra.job.env_set would not reach the other nodes. Export those variables "
            "on each node before torchrun, and call irmanet from the main thread."
        )


def lost_its_metrics(run: Run) -> bool:
    """Whether a finished run's metrics.json was deleted. Training it again would overwrite its model."""
    return not run.finished and run.state.status == "FINISHED"


def _left_to_this_process(jobs: Jobs, callbacks: Callbacks, launch: ExitStack) -> Iterator[Run]:
    """Hand each batch to the sweep's launcher, if it has one, and yield the runs that still need work.

    Args:
        launch: Takes the contexts that last until the launch ends.
    """
    sweep, has_begun = jobs.sweep, False
    for batch in launch.enter_context(closing(jobs.batches())):
        runs = [run for run in batch if not lost_its_metrics(run)]
        unfinished = [run for run in runs if not run.is_over]
        if unfinished and not has_begun:
            launch.enter_context(around_launch(unfinished[0], sweep is not None, callbacks))
            has_begun = True
        if unfinished and sweep and not is_sequential(sweep.launcher):
            _run_with_launcher(sweep, unfinished)
            runs = [run for run in runs if run.is_over]
        for number, run in enumerate(runs, start=1):
            stop_request.raise_if_stopped()
            if not run.is_over:
                log(f"[{number}/{len(runs)}] {run.state.name}" if runs[1:] else run.state.name)
            if not run.is_over or run.state.published != run.state.status:
                yield run


def _run_with_launcher(sweep: Sweep, runs: Sequence[Run]) -> None:
    settings = for_each_run(sweep.launcher, sweep.path, runs)
    check_launcher(settings[0])
    pairs = zip(runs, settings, strict=True)
    if any(run.config.trainer.accelerator != "cpu" and lacks_gpu_request(job) for run, job in pairs):
        log(
            "The jobs ask Slurm for no GPU, and on most clusters then get none. "
            "Add hydra.launcher.gres=gpu:1, or trainer.accelerator=cpu if you mean the CPU."
        )
    # Jobs on this machine share out its devices, so those that need the same run together.
    groups: dict[tuple[bool, int], dict[Path, Mapping[str, Any]]] = {}
    for run, job in zip(runs, settings, strict=True):
        hardware = run.config.trainer
        needs = hardware.on_gpu, hardware.processes if run.config.method.main_stages else 1
        groups.setdefault(needs if runs_here(job) else (False, 1), {})[run.path] = with_nodes(job, run.config)
    log(f"Launching {len(runs)} jobs. Each writes its progress to job.log in its folder.")
    # SQLite cannot be trusted with writers on several machines.
    on_sqlite = any(is_file(run.state.server or "") for run in runs)
    if mirrors := on_sqlite and len(runs) > 1 and may_use_other_machines(sweep.launcher):
        log("This command adds each job to MLflow once it has ended. Live curves need an MLflow server.")
    for run in runs:  # A job that runs already, or whose disk is full, says so itself.
        with suppress(IrmanetError), locked(run.path):
            run.open_log()
    open_jobs = {run.path for run in runs}

    def close_job(folder: Path) -> None:
        if (run := Run(folder)).state.status != "SCHEDULED":
            with suppress(FolderInUseError), locked(folder):
                open_jobs.remove(folder)
                _close_if_abandoned(run)
                if mirrors:
                    Tracker(run, run.config).publish()
                with suppress(IrmanetError):
                    run.close_log()

    try:
        for (on_gpu, devices), jobs in groups.items():
            task = RunTask(sweep.path, list(jobs), launcher_mirrors=mirrors)
            hand_over(task, list(jobs.values()), on_gpu, devices, close_job)
            stop_request.raise_if_stopped()
    finally:
        for folder in sorted(open_jobs):
            close_job(folder)
    for used, count in Counter(filter(None, (run.state.hardware for run in runs))).items():
        log(f"{count} of {len(runs)} jobs ran on {used}.")
    stop_request.raise_if_stopped()


def _close_if_abandoned(run: Run) -> None:
    """Record the end of a run whose process was killed outright. The caller has locked the folder."""
    if run.state.status != "RUNNING":
        return
    if stop_request.received:
        close(run, "KILLED")
    else:
        hint = " See job.log." if (run.path / File.LOG).exists() else ""
        close(run, "FAILED", f"Its process was killed, perhaps for lack of memory.{hint}")


def _print_closing_table(folders: Sequence[Run], states: Sequence[RunState]) -> None:
    """Print a row for each run, in the columns that any run has a value for."""
    metrics = [folder.metrics() for folder in folders]
    rows = [_row(*run) for run in zip(folders, metrics, strict=True)]
    columns = [title for title in (*_METRICS, _FINDING, _MODEL) if any(row.get(title) for row in rows)]
    notes = []
    if any(row.get("AUROC") and not row.get(_FINDING) for row in rows):
        notes.append(
            "AUROC is a macro mean" + (" where there is no finding." if _FINDING in columns else ".")
        )
    if any("cv/chosen_fold" in run for run in metrics):
        notes.append("±: mean and standard deviation over the folds. The fold that validated best is saved.")
    if any(map(_is_refitted, metrics)):
        notes.append("A refitted model's validation is that of all its folds together.")
    if out_of_fold := any(map(_is_out_of_fold, metrics)):
        notes.append("Without test images, the other metrics are those of out_of_fold.csv.")
    errors = (
        f" Errors are {'' if out_of_fold else 'test '}means."
        if any("error" in title for title in columns)
        else ""
    )
    print_table(
        ["run", "status", *columns],
        (
            [state.name, state.status, *(row.get(title, "") for title in columns)]
            for state, row in zip(states, rows, strict=True)
        ),
        title=f"Data: {', '.join(sorted({state.data.name for state in states}))}.{errors}",
        note=" ".join(notes),
    )


def _row(folder: Run, metrics: Mapping[str, float]) -> dict[str, str]:
    if not metrics:
        return {}
    config = folder.config
    split = OUT_OF_FOLD if _is_out_of_fold(metrics) else "test"
    row = {
        title: _formatted(metrics, name if title.startswith("test") else name.replace("test", split), form)
        for title, (name, form) in _METRICS.items()
    }
    if is_of_finding(metrics, f"{split}/sensitivity"):
        row[_FINDING] = positive_class(config.scheme, read_classes(folder.path)) or ""
    else:
        row = {title: text for title, text in row.items() if title not in _ONLY_OF_A_FINDING}
    folds = config.split.folds
    if "cv/chosen_fold" in metrics:
        tested = f", test accuracy {metrics['test/accuracy']:.1%}" if "test/accuracy" in metrics else ""
        row[_MODEL] = f"fold {metrics['cv/chosen_fold']:.0f} of {folds}{tested}"
    elif _is_refitted(metrics):
        row[_MODEL] = f"refitted after {folds} folds"
    elif folds > 1 and config.continues:
        row[_MODEL] = f"fold {config.continues.fold + 1} of {folds} alone, which had validated best"
    return row


def _formatted(metrics: Mapping[str, float], name: str, form: str) -> str:
    """Format a metric. Cross-validation shows the mean over folds, since the best fold is optimistic."""
    by_fold = "cv/chosen_fold" in metrics and not name.startswith(OUT_OF_FOLD)
    names = [f"cv_mean/{name}", f"cv_std/{name}"] if by_fold else [name]
    return " ± ".join(form.format(metrics[name]) for name in names if name in metrics)


def _is_out_of_fold(metrics: Mapping[str, float]) -> bool:
    return f"{OUT_OF_FOLD}/images" in metrics and "test/images" not in metrics


def _is_refitted(metrics: Mapping[str, float]) -> bool:
    return "cv/folds" in metrics and "cv/chosen_fold" not in metrics
