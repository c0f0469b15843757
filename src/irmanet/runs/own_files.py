"""The files that irmanet writes into a run, an ensemble or a sweep. A user's own may lie among them."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from irmanet.files import read_json
from irmanet.runs.folder import ENSEMBLE_FILE, OWN_NAMES, RunFolder

MODEL_FILES = ("annotator.json", "weights.safetensors", "MLmodel")
_RECORD = ".irmanet"
_PICTURES = ("classes.html", "mistakes.png", "matches.png", "reconstructions.png")
_CHECKPOINTS = [f"{name}.{kind}" for name in ("last", "previous", "best") for kind in ("ckpt", "damaged")]
# What makes a folder a run comes last, so that a removal that is killed can be repeated.
RUN_FILES = (
    *(f"{folder}/{name}" for folder in ("model", "start/model", "folds/fold*") for name in MODEL_FILES),
    *(f"{folder}/{name}" for folder in ("pictures", "pictures/unnamed") for name in _PICTURES),
    *(f"{folder}/{name}" for folder in ("checkpoints", "start") for name in _CHECKPOINTS),
    *("stages/*.safetensors", "stages/*/*.safetensors", "index/index.safetensors", "index/seen.json"),
    *(name for name in OWN_NAMES if Path(name).suffix and name != "config.yaml"),
    *(".claimed", "config.yaml", "run.json"),
)
_ONLY_IN_RUNS = ("checkpoints/", "stages/", "start/", "folds", "curves", "hydra.", "config.", "run.")
_ENSEMBLE_FILES = (
    *(name for name in RUN_FILES if not name.startswith(_ONLY_IN_RUNS)),
    _RECORD,
    ENSEMBLE_FILE,
)
_NAMES_IN_FORMAT_1 = (
    *("curves.csv", "fingerprints.json"),
    *("config.yaml", "metrics.json", "predictions.csv", "validation.csv", "matches.csv", "split.csv"),
    *("classes.csv", "confusion.png", "reliability.png", "folds.csv", "skipped.csv", "traceback.txt"),
)
SWEEP_FILES = (".submitit/*/*", ".share-*.lock", "search.json", "sweep.json")


def files_of_run(run: RunFolder) -> list[Path]:
    """A name that the run had no use for, such as a job's log outside a sweep, may be a user's."""
    state = run.state
    later = set(OWN_NAMES) - set(_NAMES_IN_FORMAT_1) if state.format == 1 else set()
    patterns = [*(["job.log"] if state.sweep else []), *(name for name in RUN_FILES if name not in later)]
    return own_files(run.path, patterns)


def files_of_ensemble(folder: Path) -> list[Path]:
    """With ``--force``, an ensemble is written beside other files. Its record then says which are its own."""
    files, record = own_files(folder, _ENSEMBLE_FILES), folder / _RECORD
    if not record.is_file():
        return files
    listed = {folder.resolve() / name for name in [*read_json(record)["files"], _RECORD]}
    return [path for path in files if path in listed]


def own_files(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """The files that match, in the patterns' order. None is a link, or lies behind one."""
    folder = folder.resolve()
    found = (path for pattern in patterns for form in _forms(pattern) for path in folder.glob(form))
    return [path for path in dict.fromkeys(found) if path.resolve() == path and path.is_file()]


def _forms(pattern: str) -> Iterator[str]:
    """A kill may leave a file, or the folder that holds it, under its temporary name."""
    path = Path(pattern)
    yield str(path.with_name(f".partial-{path.name}"))
    if path.parent.name:
        partial = path.parent.with_name(f".partial-{path.parent.name}")
        yield from (str(partial / path.name), str(partial / f".partial-{path.name}"))
    yield pattern


def freed_by(files: Iterable[Path]) -> int:
    """The bytes that deleting these frees. A file with a hard link elsewhere stays on the disk."""
    statuses = [path.stat() for path in set(files)]
    links = Counter((status.st_dev, status.st_ino) for status in statuses)
    sizes = {(s.st_dev, s.st_ino): s.st_size for s in statuses if links[s.st_dev, s.st_ino] >= s.st_nlink}
    return sum(sizes.values())


def delete(folder: Path, files: Iterable[Path]) -> None:
    """Delete files below a folder, and then the subfolders that are left empty."""
    folder, below = folder.resolve(), set()
    for path in files:
        path.unlink(missing_ok=True)
        below |= {parent for parent in path.parents if folder in parent.parents}
    below |= {folder / name for name in ("pictures", "checkpoints", "stages", "folds")}
    for subfolder in sorted(below, reverse=True):
        remove_if_empty(subfolder)


def remove_if_empty(folder: Path) -> None:
    """The working folder stays, or the user's shell would be left nowhere."""
    with suppress(OSError):
        if folder != Path.cwd():
            folder.rmdir()


def folders_below(root: Path, deepest: int = 12) -> Iterator[Path]:
    """Every run and ensemble at or below a folder, in the order of their paths."""
    for name, subfolders, files in os.walk(root):
        folder = Path(name)
        if "run.json" in files or ENSEMBLE_FILE in files:
            yield folder
        is_output_root = "mlflow.db" in files or ".server-runs" in subfolders
        skipped = ("cache", "artifacts") if is_output_root else ()
        descends = len(folder.relative_to(root).parts) < deepest
        subfolders[:] = sorted(n for n in subfolders if descends and n not in skipped and n[0] != ".")
