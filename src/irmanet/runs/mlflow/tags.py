"""The text that irmanet gives MLflow: tags, a run's name and description, in a form that MLflow accepts."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from irmanet.core.fingerprints import digest
from irmanet.errors import would_repeat
from irmanet.runs.folder import Run
from irmanet.runs.layout import SWEEP_FILE, TUNING_FILE, RunState
from irmanet.runs.ranking import Ranking

ID_TAG, FOLDER_TAG, DESCRIPTION_TAG = "irmanet.id", "irmanet.folder", "mlflow.note.content"
# The experiment that a run was created in, which is not its present experiment if it was moved.
EXPERIMENT_TAG = "irmanet.experiment"
# On a tuning's trials: the metric that ranks them, "minimize" or "maximize", and "true" on the winner.
METRIC_TAG, DIRECTION_TAG, BEST_TAG = "tuning.metric", "tuning.direction", "tuning.best"
TUNING_TAG = "tuning.id"  # Tells tunings apart, whose folders may have the same name.
EXPERIMENT_KIND = ("mlflow.experimentKind", "custom_model_development")

# MLflow's limits, in characters.
LONGEST_NAME, LONGEST_PARAM, LONGEST_TAG, LONGEST_DATASET_NAME = 250, 6000, 8000, 500
_REFUSED = re.compile(r"[^/\w.\- ]" if os.name == "nt" else r"[^/\w.\- :]")
_DIGITS = 6

_NEXT_STEPS = {
    "predict": ("Annotate images with its model:", "irmanet predict {run} IMAGE"),
    # A run that is killed outright cannot say so, so a running run already says how to resume it.
    "resume": ("If this run has stopped, continue it with:", "irmanet resume {run}"),
    "sweep": ("If this sweep has stopped, continue all its jobs with:", "irmanet resume {sweep}"),
    "tuning": ("If this tuning has stopped, continue all its trials with:", "irmanet resume {sweep}"),
    "train": ("Train anew, with other settings, by:", "irmanet train --like {folder} KEY=VALUE"),
    "retrain": ("This trial was pruned. Train it in full with:", "irmanet train --like {folder}"),
}


def accepted_name(name: str) -> str:
    """The name of a metric, a parameter or a tag, changed only if MLflow would refuse it.

    A changed name ends in a hash of the original, so ``recall@5`` never equals ``recall#5`` or ``recall_5``.
    """
    # MLflow treats a name as a relative path, which must be in its shortest form.
    parts = [part if part.strip(".") or len(part) > 2 else "_" for part in _REFUSED.sub("_", name).split("/")]
    cleaned = re.sub(r"^\.\.", "_", "/".join(parts))
    if cleaned == name and len(name) <= LONGEST_NAME:
        return name
    suffix = f"-{digest(name.encode(errors='surrogatepass'))[:_DIGITS]}"
    return cleaned[: LONGEST_NAME - len(suffix)] + suffix


def accepted_text(text: str, longest: int) -> str:
    """A value, cut to MLflow's limit, with escapes for the characters that databases cannot store."""
    return text.replace("\0", r"\x00").encode(errors="backslashreplace").decode()[:longest]


def accepted(values: Mapping[str, str], longest: int) -> dict[str, str]:
    return {accepted_name(name): accepted_text(value, longest) for name, value in values.items()}


def run_name(state: RunState, folder: Path | None, output_root: Path) -> str:
    """Name a run by what was swept, or else by folder and model. The id replaces a withheld folder."""
    if state.sweep and state.swept:
        return state.name
    place = state.id[:8]
    if folder:
        near = [home for home in (output_root / "runs", output_root.parent) if home in folder.parents]
        place = folder.relative_to(near[0]).as_posix() if near else folder.name
    return f"{place} {state.choices.get('model', '')}".strip()


def model_name(run_name: str) -> str:
    """Name a logged model after its run, without the characters that MLflow refuses there."""
    return re.sub("[.%\"']", "_", re.sub("[/:]", "-", run_name)) or "model"


def next_step(run: Run, with_folder: bool) -> str:
    """Choose the command that a run's description gives. Without its folder, no sweep can be named."""
    if run.is_over:
        return "predict" if run.finished else "retrain"
    if would_repeat(run.state.error):
        return "train"
    if Ranking.of_trial(run):
        return "tuning"
    home = run.path.parent
    in_grid = run.state.sweep and (home / SWEEP_FILE).is_file() and not (home / TUNING_FILE).exists()
    return "sweep" if in_grid and with_folder and _can_be_shown(str(run.path)) else "resume"


def described(tags: Mapping[str, str], run_id: str, folder: str | None, step: str) -> str:
    """Describe where a run is and what to do next. Whatever a user has added to the description stays."""
    new = _description(run_id, folder, step)
    if not (present := tags.get(DESCRIPTION_TAG)):
        return new
    for old_folder in (tags.get(FOLDER_TAG), None):
        for old_step in _NEXT_STEPS:
            if (old := _description(run_id, old_folder, old_step)) in present:
                return present.replace(old, new)
    return present


def _can_be_shown(folder: str) -> bool:
    """A line break would end Markdown's code span, and a browser would show several spaces as one."""
    return folder.isprintable() and "  " not in folder


def _description(run_id: str, folder: str | None, step: str) -> str:
    folder = folder if folder and _can_be_shown(folder) else None
    run, sweep = shlex.quote(folder or run_id), shlex.quote(str(Path(folder).parent) if folder else run_id)
    advice, template = _NEXT_STEPS[step]
    command = template.format(run=run, sweep=sweep, folder=run if folder else "RUN")
    # MLflow folds away all but the first lines, so the command comes first.
    return f"{advice} {_as_code(command)}" + (f"\n\nIts folder: {_as_code(folder)}" if folder else "")


def _as_code(text: str) -> str:
    """Format text as inline code. A code block's long line would push the page out of the window."""
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{ticks} {text} {ticks}"
