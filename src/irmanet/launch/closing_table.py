"""The table of main results that closes a launch."""

from collections.abc import Mapping, Sequence

from irmanet.evaluation.positive_class import is_of_finding, positive_class
from irmanet.irma import Scheme
from irmanet.reports.findings.score_files import read_classes
from irmanet.runs.folder import RunFolder, RunState
from irmanet.terminal import print_table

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


def print_closing_table(folders: Sequence[RunFolder], states: Sequence[RunState]) -> None:
    """A row for each run, and the columns that any run has."""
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
    """Of a cross-validation, the mean over its folds, since the best fold's figures flatter."""
    names = [f"cv_mean/{name}", f"cv_std/{name}"] if "cv/chosen_fold" in metrics else [name]
    return " ± ".join(form.format(metrics[name]) for name in names if name in metrics)


def _is_refitted(metrics: Mapping[str, float]) -> bool:
    return "cv/folds" in metrics and "cv/chosen_fold" not in metrics
