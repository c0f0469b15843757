"""Runs a launch's jobs to their end, and prints their results and what to do next."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from irmanet.core.files import read_json, write_json
from irmanet.core.signals import stop_request
from irmanet.core.terminal import as_typed, log, print_table
from irmanet.errors import would_repeat
from irmanet.evaluation.one_vs_rest import is_of_finding
from irmanet.evaluation.stored_answers import read_classes
from irmanet.irma import Scheme
from irmanet.irma.schemes import positive_class
from irmanet.launch.hydra.job import Callbacks, around_launch
from irmanet.launch.job import run_job
from irmanet.launch.launchers import close_if_abandoned, is_sequential, run_with_launcher
from irmanet.launch.preflight import Preflight
from irmanet.launch.trust import remember_launcher
from irmanet.launch.worker import needs_own_process, run_in_own_process
from irmanet.runs.folder import FolderInUseError, RunFolder, RunState, locked

_METRICS = {
    "val accuracy": ("val/accuracy", "{:.1%}"),
    "test accuracy": ("test/accuracy", "{:.1%}"),
    "majority class": ("test/majority_accuracy", "{:.1%}"),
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

FORMAT = 1


def print_closing_table(folders: Sequence[RunFolder], states: Sequence[RunState]) -> None:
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
    errors = " Errors are test means." if any("error" in title for title in columns) else ""
    print_table(
        ["run", "status", *columns],
        (
            [state.name, state.status, *(row.get(title, "") for title in columns)]
            for state, row in zip(states, rows, strict=True)
        ),
        title=f"Data: {', '.join(sorted({state.data.name for state in states}))}.{errors}",
        note=" ".join(notes),
    )


def _row(folder: RunFolder, metrics: Mapping[str, float]) -> dict[str, str]:
    if not metrics:
        return {}
    config = folder.config()
    row = {title: _figure(metrics, name, form) for title, (name, form) in _METRICS.items()}
    if is_of_finding(metrics, "test/sensitivity"):
        row[_FINDING] = positive_class(Scheme(**config["scheme"]), read_classes(folder.path)) or ""
    else:
        row = {title: text for title, text in row.items() if title not in _ONLY_OF_A_FINDING}
    folds = config["split"]["folds"]
    if "cv/chosen_fold" in metrics:
        tested = f", test accuracy {metrics['test/accuracy']:.1%}" if "test/accuracy" in metrics else ""
        row[_MODEL] = f"fold {metrics['cv/chosen_fold']:.0f} of {folds}{tested}"
    elif _is_refitted(metrics):
        row[_MODEL] = f"refitted after {folds} folds"
    elif folds > 1 and config.get("continues"):
        row[_MODEL] = f"fold {config['continues']['fold'] + 1} of {folds} alone, which had validated best"
    return row


def _figure(metrics: Mapping[str, float], name: str, form: str) -> str:
    """Format a metric. Cross-validation shows the mean over folds, since the best fold is optimistic."""
    names = [f"cv_mean/{name}", f"cv_std/{name}"] if "cv/chosen_fold" in metrics else [name]
    return " ± ".join(form.format(metrics[name]) for name in names if name in metrics)


def _is_refitted(metrics: Mapping[str, float]) -> bool:
    return "cv/folds" in metrics and "cv/chosen_fold" not in metrics


@dataclass(frozen=True)
class Sweep:
    """A folder of runs, and the config of the launcher that runs them."""

    path: Path
    launcher: dict[str, Any]

    @classmethod
    def at(cls, path: Path) -> "Sweep | None":
        file = path / "sweep.json"
        return cls(path, read_json(file, FORMAT)["launcher"]) if file.is_file() else None

    def save(self) -> None:
        write_json(self.path / "sweep.json", {"format": FORMAT, "launcher": self.launcher})
        remember_launcher(self.launcher)


def run_all(home: Path, folders: Sequence[RunFolder], sweep: Sweep | None, preflight: Preflight) -> bool:
    """Run the unfinished runs, and return whether all have finished. The caller has locked ``home``."""
    failures: dict[RunFolder, str] = {}  # On a full disk, a run cannot record its failure.
    callbacks, left = Callbacks(), [folder for folder in folders if not folder.finished]
    try:
        with around_launch(left[0], sweep is not None, callbacks) if left else nullcontext():
            failures = run_batch(home, folders, sweep, preflight, callbacks)
    finally:
        _print_results(home, folders, failures)
    return all(folder.finished for folder in folders)


def run_batch(
    home: Path, folders: Sequence[RunFolder], sweep: Sweep | None, preflight: Preflight, callbacks: Callbacks
) -> dict[RunFolder, str]:
    """Run folders with the sweep's launcher. Return the errors of runs that failed in this process."""
    failures = {}
    if sweep and not is_sequential(sweep.launcher):
        run_with_launcher(sweep.path, sweep.launcher, [folder for folder in folders if not folder.finished])
        folders = [folder for folder in folders if folder.finished]
    for number, folder in enumerate(folders, start=1):
        stop_request.raise_if_stopped()
        if folder.state.published == "FINISHED":
            continue
        if not folder.finished:
            log(f"[{number}/{len(folders)}] {folder.state.name}" if folders[1:] else folder.state.name)
        try:
            with nullcontext() if folder.path == home else locked(folder.path):
                if not folder.finished and needs_own_process(folder):
                    run_in_own_process(folder)
                    close_if_abandoned(folder)
                    stop_request.raise_if_stopped()
                elif reason := run_job(folder, preflight, callbacks):
                    failures[folder] = reason
        except FolderInUseError as error:
            log(str(error))
    return failures


def _print_results(home: Path, folders: Sequence[RunFolder], failures: Mapping[RunFolder, str]) -> None:
    states = [
        folder.state.model_copy(
            update={"status": "FAILED", "error": failures[folder]} if folder in failures else {}
        )
        for folder in folders
    ]
    print_closing_table(folders, states)
    for state in states:
        if state.status == "FAILED":
            print(f"{state.name} failed: {state.error}")
    print_next_step(home, folders, all(folder.finished for folder in folders))


def print_next_step(
    home: Path, folders: Sequence[RunFolder], complete: bool, is_tuning: bool = False
) -> None:
    """Print what to do next. An incomplete tuning can always be resumed, since it has trials to come."""
    place = as_typed(home)
    print(f"Results: {place}")
    left = [folder for folder in folders if not folder.finished]
    if not complete and left and all(would_repeat(folder.state.error) for folder in left) and not is_tuning:
        print(f"Train anew, with other settings, by: irmanet train --like {as_typed(left[0].path)} KEY=VALUE")
    elif not complete:
        print(f"Continue with: irmanet resume {place}")
    elif any(folder.state.published != folder.state.status for folder in folders):
        print(f"MLflow is not up to date. When it can be reached, run: irmanet resume {place}")
    else:
        print("Compare runs with: irmanet ui")
