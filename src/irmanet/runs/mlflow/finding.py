"""Finds a run's folder, even after a move, from the run id or the artifact path that MLflow shows."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from irmanet.core.files import read_json, write_json
from irmanet.core.terminal import as_relative, as_typed, log
from irmanet.errors import IrmanetError, first_few
from irmanet.runs.folder import DAMAGE, Run
from irmanet.runs.layout import SERVER_RUNS
from irmanet.runs.listing import folders_below, id_of
from irmanet.runs.mlflow.store import local_path, source_run, stored_runs, stored_tags
from irmanet.runs.mlflow.tags import FOLDER_TAG, ID_TAG

_RUN_ID = "[0-9a-f]{32}"
_ARTIFACTS = re.compile(
    rf"(?P<root>.*)/artifacts/(?:(?P<run>{_RUN_ID})|models/(?P<model>m-{_RUN_ID}))/artifacts(?P<inner>/model)?"
)


def shown_folder(text: str) -> tuple[Path, bool]:
    """Return the folder that a path, a ``file://`` URI or a run id means, and whether it named the model.

    A path of artifacts leads to the run's folder, since the artifacts lack the index and the checkpoints.
    """
    path = local_path(text) if text.startswith("file:/") else Path(text)
    if re.fullmatch(_RUN_ID, text) and not path.exists():
        with suppress(IrmanetError):
            return find_run(text, None), False
        raise IrmanetError(f"No run with the MLflow id {text} is known here. Name the run's folder.")
    if shown := _ARTIFACTS.fullmatch(path.absolute().as_posix()):
        root = Path(shown["root"]).resolve()
        if run_id := shown["run"] or source_run(shown["model"], root):
            with suppress(IrmanetError):
                return find_run(run_id, root), bool(shown["model"] or shown["inner"])
    return path, False


def find_run(mlflow_run_id: str, output_root: Path | None) -> Path:
    """The run's folder. Without an ``output_root``, the working folder and its parents are tried."""
    parents = [Path.cwd(), *Path.cwd().parents]
    roots = [output_root] if output_root else [at for one in parents for at in (one / "outputs", one)]
    known = {root: tags for root in roots if ID_TAG in (tags := _tags_below(root, mlflow_run_id))}
    if not known and ID_TAG in (tags := _tags_on_server(mlflow_run_id)):
        known = {roots[0]: tags}
    if not known:
        place = f"in {output_root}" if output_root else "here or in a parent folder"
        raise IrmanetError(
            f"No run with the MLflow id {mlflow_run_id} is known {place}. "
            "Add output_root=FOLDER with the one that it was trained with, or name the run's folder."
        )
    for root, tags in known.items():
        if folder := _follow(tags, root):
            return folder
    raise IrmanetError(
        f"The run {mlflow_run_id} is neither where it was last seen nor below {next(iter(known))}. "
        "Name its folder, or add output_root=FOLDER."
    )


def _follow(tags: Mapping[str, str], root: Path) -> Path | None:
    """Locate a run. Folders near the root precede the recorded path, so a copy never resumes its original."""

    def is_it(folder: Path) -> bool:
        return id_of(folder) == tags[ID_TAG]

    near, far = _likely_places(tags, root)
    if moved := next(filter(is_it, near), None):
        return moved
    found = sorted(filter(is_it, folders_below(root)))
    if len(found) > 1:
        raise IrmanetError(f"There are copies of this run: {first_few(list(map(str, found)))}. Name one.")
    return next(filter(is_it, [*found, *far]), None)


def _likely_places(tags: Mapping[str, str], root: Path) -> tuple[list[Path], list[Path]]:
    """Return where a run would be if it stayed or moved with the root: below the root, and outside it."""
    recorded = Path(tags.get(FOLDER_TAG, root))
    endings = [Path(*recorded.parts[start:]) for start in range(1, len(recorded.parts))]
    near = [recorded] * recorded.is_relative_to(root) + [root / ending for ending in endings]
    return near, [*(root.parent / ending for ending in endings), recorded]


def runs_to_list(folder: Path | None) -> list[Path]:
    """Find the runs and ensembles at or below a folder or, without one, all that ``outputs`` knows of."""
    root = folder or Path("outputs")
    below = list(folders_below(root))
    elsewhere = _runs_elsewhere(root.resolve(), set(map(id_of, below)))
    if folder and elsewhere:
        log(f"{folder} also tracks runs in other folders: {first_few(list(map(as_typed, elsewhere)))}.")
    if not (found := below if folder else [*below, *map(as_relative, elsewhere)]):
        raise IrmanetError(f"{root} holds no runs. Train one, or name the folder that they are in.")
    return found


def _runs_elsewhere(root: Path, below: Collection[str | None]) -> list[Path]:
    """Find the runs that an output root's store or server tracks, apart from those with these ids."""
    known = stored_runs(root)
    for record in (root / SERVER_RUNS).glob("*.json"):
        with suppress(*DAMAGE):
            known.append(read_json(record))
    found: set[Path] = set()
    for tags in (tags for tags in known if tags[ID_TAG] not in below):
        places = _likely_places(tags, root)[1]
        found.update([place for place in places if id_of(place) == tags[ID_TAG]][:1])
    return sorted(found)


def _tags_below(root: Path, mlflow_run_id: str) -> dict[str, str]:
    with suppress(OSError):
        return remembered(mlflow_run_id, root) or stored_tags(mlflow_run_id, root)
    return {}


def _tags_on_server(mlflow_run_id: str) -> dict[str, str]:
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        from mlflow import MlflowClient, MlflowException  # A plain path must not wait for this import.

        with suppress(MlflowException):
            return MlflowClient(uri).get_run(mlflow_run_id).data.tags
    return {}


def remember(mlflow_run_id: str, run: Run, output_root: Path) -> None:
    """Record a run's folder below ``output_root``, since a server is not given the path."""
    record, tags = _record(mlflow_run_id, output_root), {ID_TAG: run.state.id, FOLDER_TAG: str(run.path)}
    if not record.exists() or read_json(record) != tags:
        write_json(record, tags)


def remembered(mlflow_run_id: str, output_root: Path) -> dict[str, str]:
    record = _record(mlflow_run_id, output_root)
    return read_json(record) if record.is_file() else {}


def forget(mlflow_run_id: str, output_root: Path) -> None:
    _record(mlflow_run_id, output_root).unlink(missing_ok=True)


def _record(mlflow_run_id: str, root: Path) -> Path:
    return root / SERVER_RUNS / f"{mlflow_run_id}.json"
