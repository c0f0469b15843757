"""The files that irmanet writes into a run, an ensemble or a sweep.

A user's files may lie among them. In a run without a record, as those of earlier releases are, a file counts
as the run's if the run had a use for its name, and it is no newer than the run's end.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from irmanet.core.files import Record, has_digest
from irmanet.core.outputs import RECORD

JOB_LOG = "job.log"
# Placeholder in a record for the digest of a log that a job is still writing.
GROWING = "growing"
MODEL_FILES = ("annotator.json", "weights.safetensors", "MLmodel")
_PICTURES = ("classes.html", "mistakes.png", "matches.png", "reconstructions.png")
# Patterns for the files of runs without a record, and for what a kill leaves under a temporary name.
RESULT_FILES = (
    *(f"model/{name}" for name in MODEL_FILES),
    *(f"{folder}/{name}" for folder in ("pictures", "pictures/unnamed") for name in _PICTURES),
    *("index/index.safetensors", "index/seen.json", "metrics.json", "predictions.csv", "probabilities.csv"),
    *("validation.csv", "matches.csv", "classes.csv", "classes.html", "patient_groups.csv"),
    *("confusion.png", "label_errors.png", "roc_pr.png", "reliability.png", "index/seen.bin"),
)
TRAINING_FILES = (
    *(f"{folder}/{name}" for folder in ("start/model", "folds/fold*") for name in MODEL_FILES),
    *("checkpoints/last.ckpt", "checkpoints/previous.ckpt", "start/last.ckpt", "curves.csv"),
    *("stages/*-*.safetensors", "stages/fold*/*-*.safetensors"),
)
SETUP_FILES = ("config.yaml", "hydra.json", "fingerprints.json", "splits.csv", "split.csv")
RUN_FILES = (
    *(*RESULT_FILES, *TRAINING_FILES, *SETUP_FILES),
    *("folds.csv", "skipped.csv", "traceback.txt", JOB_LOG),
)
# A run renames its unreadable checkpoints to these names.
_DAMAGED = ("checkpoints/last.damaged", "checkpoints/previous.damaged")
SWEEP_FILES = (".submitit/*/*", ".share-*.lock", ".partial-search.json", ".partial-sweep.json")

_NOT_IN_FORMAT_1 = (
    *("hydra.json", "splits.csv", "probabilities.csv", "patient_groups.csv"),
    *("classes.html", "label_errors.png", "roc_pr.png"),
)


def recorded_files(record: Record, within: tuple[str, ...]) -> list[Path]:
    """List a run's files that match their recorded digests, even if the run has renamed them since."""
    home, digests = record.path.parent.resolve(), record.digests()
    digests.setdefault("checkpoints/previous.ckpt", []).extend(digests.get("checkpoints/last.ckpt", []))
    for name in [name for name in digests if name.startswith("stages/")]:  # Migration renames format 1's.
        digests.setdefault(f"{name.rpartition('-')[0]}-trained.safetensors", []).extend(digests[name])
    return [
        path
        for name, known in digests.items()
        if name.startswith(within)
        and (path := home / name).resolve() == path
        and path.is_file()
        and (GROWING in known or has_digest(path, known))
    ]


def leftovers(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Damaged checkpoints, and the files of these names that a kill left half written."""
    return matching(folder, [*_DAMAGED, *(form for pattern in patterns for form in _temporary(pattern))])


def files_of_ensemble(description: Path, verified: bool = True) -> list[Path]:
    """An ensemble's files beside its ``ensemble.json``. With ``verified``, only the unchanged ones."""
    folder = description.parent
    record = Record(folder / RECORD)
    if record.read().get("command") == "ensemble":
        files = record.unchanged() if verified else matching(folder, record.digests())
        return [path for path in files if path.name != description.name]
    # Format 1 kept no record, and wrote the description last.
    end = description.stat().st_mtime_ns
    return [path for path in matching(folder, [*RESULT_FILES, "split.csv"]) if path.stat().st_mtime_ns <= end]


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """The files that match, in the patterns' order. None is a link, or lies behind one."""
    folder = folder.resolve()
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return [path for path in dict.fromkeys(found) if path.resolve() == path and path.is_file()]


def _temporary(pattern: str) -> Iterator[str]:
    """Yield the temporary names under which a kill may leave a file or its folder."""
    path = Path(pattern)
    yield str(path.with_name(f".partial-{path.name}"))
    if path.parent.name:
        partial = path.parent.with_name(f".partial-{path.parent.name}")
        yield from (str(partial / path.name), str(partial / f".partial-{path.name}"))


def freed_by(files: Iterable[Path]) -> int:
    """The bytes that deleting these frees. A file with a hard link elsewhere stays on the disk."""
    statuses = [path.stat() for path in set(files)]
    links = Counter((status.st_dev, status.st_ino) for status in statuses)
    sizes = {(s.st_dev, s.st_ino): s.st_size for s in statuses if links[s.st_dev, s.st_ino] >= s.st_nlink}
    return sum(sizes.values())


def delete(folder: Path, files: Iterable[Path], subfolders: Iterable[str] = ()) -> None:
    """Delete files below a folder, and then their folders and these ``subfolders``, if they are empty."""
    folder, below = folder.resolve(), set()
    for path in files:
        path.unlink(missing_ok=True)
        below |= {parent for parent in path.parents if folder in parent.parents}
    below |= {path for pattern in subfolders for path in folder.glob(pattern)}
    for subfolder in sorted(below, reverse=True):
        remove_if_empty(subfolder)


def remove_if_empty(folder: Path) -> None:
    """Remove an empty folder, unless it is the working folder, which the user's shell is in."""
    with suppress(OSError):
        if folder != Path.cwd():
            folder.rmdir()


# A run writes these just after it has noted its end.
_LATER_MILLISECONDS = {"traceback.txt": 2000, JOB_LOG: 2000}


@dataclass(frozen=True)
class UnrecordedRun:
    """Identifies the files of a run without a record by name and time (milliseconds since 1970).

    Attributes:
        ended: None for a run that has not begun, or was killed outright.
        unused: Names that this run had no use for, such as a job's log outside a sweep.
    """

    path: Path
    format: int
    started: int | None
    ended: int | None
    unused: Collection[str]

    def candidates(self) -> list[Path]:
        """The files with names that the run writes."""
        unused = {*self.unused, *(_NOT_IN_FORMAT_1 if self.format == 1 else ())}
        if not (self.path / "index").exists() and not (self.path / "model").exists():
            unused |= {*RESULT_FILES, "folds.csv"}  # A run writes index/ and model/ first.
        return matching(self.path, (pattern for pattern in RUN_FILES if pattern not in unused))

    @property
    def lost_its_times(self) -> bool:
        """Whether even the files from its beginning are too new, as in a copy by ``cp -r``."""
        times, noted = [_modified(path) for path in self.candidates()], self.ended or self.started
        return bool(times and noted and min(times) > noted)

    @property
    def end(self) -> int:
        """When the run ended. If it could not record that, the time of the last file that training wrote."""
        signs_of_life = [*TRAINING_FILES, "index/seen.json", "run.json"]
        return self.ended or max(map(_modified, matching(self.path, signs_of_life)))

    def files(self) -> list[Path]:
        """List the run's files. If their times are lost, list only what resuming reads and deletes."""
        if self.lost_its_times:
            return matching(self.path, TRAINING_FILES)
        end = self.end
        return [path for path in self.candidates() if is_older(path, end)]


def is_older(path: Path, end: int) -> bool:
    """Whether a run that ended at ``end`` can have written this file."""
    return _modified(path) <= end + _LATER_MILLISECONDS.get(path.name, 0)


def _modified(path: Path) -> int:
    return path.stat().st_mtime_ns // 1_000_000
