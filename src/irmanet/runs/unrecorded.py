"""Which files a run wrote that has no record of them, as those of earlier releases have none.

A file counts as the run's if the run had a use for its name, and it is no newer than the run's end.
"""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from irmanet.runs.own_files import JOB_LOG, RESULT_FILES, RUN_FILES, TRAINING_FILES, matching

_NOT_IN_FORMAT_1 = (
    *("hydra.json", "splits.csv", "probabilities.csv", "patient_groups.csv"),
    *("classes.html", "label_errors.png", "roc_pr.png"),
)
# A run writes these just after it has noted its end.
_LATER_MILLISECONDS = {"traceback.txt": 2000, JOB_LOG: 2000}


@dataclass(frozen=True)
class UnrecordedRun:
    """Times are in milliseconds since 1970.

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
            unused |= {*RESULT_FILES, "folds.csv"}  # Those come before any other result.
        return matching(self.path, (pattern for pattern in RUN_FILES if pattern not in unused))

    @property
    def lost_its_times(self) -> bool:
        """Whether even the files from its beginning are too new, as in a copy by ``cp -r``."""
        times, noted = [_modified(path) for path in self.candidates()], self.ended or self.started
        return bool(times and noted and min(times) > noted)

    @property
    def end(self) -> int:
        """When the run ended. One that could not say so ended with the last file that training wrote."""
        signs_of_life = [*TRAINING_FILES, "index/seen.json", "run.json"]
        return self.ended or max(map(_modified, matching(self.path, signs_of_life)))

    def files(self) -> list[Path]:
        """Of a run that has lost its times, only the files that resuming takes up and deletes."""
        if self.lost_its_times:
            return matching(self.path, TRAINING_FILES)
        end = self.end
        return [path for path in self.candidates() if is_older(path, end)]


def is_older(path: Path, end: int) -> bool:
    """Whether a run that ended then can have written this file."""
    return _modified(path) <= end + _LATER_MILLISECONDS.get(path.name, 0)


def _modified(path: Path) -> int:
    return path.stat().st_mtime_ns // 1_000_000
