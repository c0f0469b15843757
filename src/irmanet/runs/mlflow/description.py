"""A run's name in MLflow, and the description on its page, which says where it is and what to do next."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from irmanet.errors import would_repeat
from irmanet.runs.folder import RunState

DESCRIPTION_TAG, FOLDER_TAG = "mlflow.note.content", "irmanet.folder"
_NEXT_STEPS = {
    "predict": ("Annotate images with its model:", "irmanet predict {run} IMAGE"),
    # A run that is killed outright cannot say so, so a running run already says how to resume it.
    "resume": ("If this run has stopped, continue it with:", "irmanet resume {run}"),
    "train": ("Train anew, with other settings, by:", "irmanet train --like {folder} KEY=VALUE"),
}


def run_name(state: RunState, folder: Path | None, output_root: Path) -> str:
    """Name a run by what was swept, or else by folder and model. The id replaces a withheld folder."""
    if state.sweep and state.swept:
        return state.name
    place = state.id[:8]
    if folder:
        near = [home for home in (output_root / "runs", output_root.parent) if home in folder.parents]
        place = folder.relative_to(near[0]).as_posix() if near else folder.name
    return f"{place} {state.choices.get('model', '')}".strip()


def described(
    tags: Mapping[str, str], run_id: str, folder: str | None, finished: bool, error: str | None = None
) -> str:
    """The description of a run that has these tags so far. Whatever a user has written in it stays."""
    step = "predict" if finished else "train" if would_repeat(error) else "resume"
    new = _description(run_id, folder, step)
    if not (present := tags.get(DESCRIPTION_TAG)):
        return new
    for old_folder in (tags.get(FOLDER_TAG), None):
        for old_step in _NEXT_STEPS:
            if (old := _description(run_id, old_folder, old_step)) in present:
                return present.replace(old, new)
    return present


def _description(run_id: str, folder: str | None, step: str) -> str:
    # A line break would end Markdown's code span, and a browser would show several spaces as one.
    folder = folder if folder and folder.isprintable() and "  " not in folder else None
    run = shlex.quote(folder or run_id)
    advice, template = _NEXT_STEPS[step]
    command = template.format(run=run, folder=run if folder else "RUN")
    # MLflow folds away all but the first lines, so the command comes first.
    return f"{advice} {_as_code(command)}" + (f"\n\nIts folder: {_as_code(folder)}" if folder else "")


def _as_code(text: str) -> str:
    """Format text as inline code. A code block's long line would push the page out of the window."""
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{ticks} {text} {ticks}"
