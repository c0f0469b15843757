"""A run's folder, which is the whole truth about the run. MLflow only mirrors it."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import yaml
from filelock import FileLock, Timeout
from pydantic import Field

from irmanet.core.files import (
    RUN_RECORD,
    Record,
    has_digest,
    read_json,
    recorded_digest,
    write_json,
    write_text,
)
from irmanet.core.settings import Settings
from irmanet.errors import IrmanetError
from irmanet.runs.migration import migrated
from irmanet.runs.own_files import (
    GROWING,
    JOB_LOG,
    RUN_FILES,
    UnrecordedRun,
    delete,
    leftovers,
    recorded_files,
)

if TYPE_CHECKING:
    from irmanet.training.stages import StagePaths

FORMAT = 2
ENSEMBLE_FILE, ENSEMBLE_FORMAT = "ensemble.json", 1
Status = Literal["SCHEDULED", "RUNNING", "KILLED", "FAILED", "FINISHED"]
# What a finished or failed run has to show, apart from pictures of radiographs.
RESULTS = (
    "config.yaml",
    "metrics.json",
    "predictions.csv",
    "probabilities.csv",
    "validation.csv",
    "matches.csv",
    "split.csv",
    "classes.csv",
    "classes.html",
    "confusion.png",
    "label_errors.png",
    "roc_pr.png",
    "reliability.png",
    "folds.csv",
    "skipped.csv",
    "traceback.txt",
    "model",
)
RESERVED_NAMES = (
    *RESULTS,
    "index",
    "pictures",
    "checkpoints",
    "stages",
    "folds",
    "start",
    "curves.csv",
    "fingerprints.json",
    "splits.csv",
    "patient_groups.csv",
    "hydra.json",
)


class DataSummary(Settings):
    """What a run was trained and tested on.

    Attributes:
        test_set: Equal for runs that are scored on the same images and labels.
        official: Whether the split is all of ImageCLEF 2009's, so that published figures compare.
    """

    name: str
    fingerprint: str
    test_set: str
    official: bool
    images: int
    left_out: int


class RunState(Settings):
    """``run.json``.

    Attributes:
        job: The fingerprint of the config that the run was launched with.
        choices: The option of each config group that the run uses.
        swept: The run's value of each key that its sweep varied.
        to_output_root: The relative path from the run's folder, in case both are moved together.
        server: The MLflow tracking URI, unless the embedded store is used.
        published: The status that MLflow is known to show.
    """

    format: int = FORMAT
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    name: str
    job: str
    choices: dict[str, str]
    swept: dict[str, str] = Field(default_factory=dict)
    sweep: str | None = None
    to_output_root: str
    data: DataSummary
    status: Status = "SCHEDULED"
    error: str | None = None
    started: int | None = None
    ended: int | None = None
    versions: dict[str, str] = Field(default_factory=dict)
    server: str | None = None
    mlflow_run_id: str | None = None
    published: Status | None = None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder against other processes. The system releases the lock when this process ends."""
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise FolderInUseError(f"{folder} is in use by a running irmanet. Wait for it, or stop it.") from None
    try:
        yield
    finally:
        lock.release()


class FolderInUseError(IrmanetError):
    """A live process has locked the folder."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def stages(self) -> Path:
        return self.path / "stages"

    @property
    def folds(self) -> Path:
        """Each fold's model."""
        return self.path / "folds"

    @property
    def start(self) -> Path:
        """A copy of the finished run that this run extends."""
        return self.path / "start"

    @property
    def curves(self) -> Path:
        return self.path / "curves.csv"

    @property
    def hydra(self) -> Path:
        """Hydra's part of the config, which format 1 did not keep."""
        return self.path / "hydra.json"

    @property
    def traceback(self) -> Path:
        return self.path / "traceback.txt"

    @property
    def image_fingerprints(self) -> Path:
        return self.path / "fingerprints.json"

    @property
    def splits(self) -> Path:
        """Each image's split in each fold."""
        return self.path / "splits.csv"

    @property
    def stage_paths(self) -> "StagePaths":
        from irmanet.training.stages import StagePaths  # It loads torch, which listing runs must not.

        return StagePaths(self.stages, self.checkpoints, self.folds, self.curves, self.path / "logs")

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def finished(self) -> bool:
        """Whether the run has written its metrics. A user's file of that name does not finish it."""
        if not (self.path / "metrics.json").is_file():
            return False
        return not (recorded := self.record.read()) or "metrics.json" in recorded["files"]

    @property
    def record(self) -> Record:
        """The digests of the files that the run wrote. Every write into its folder adds to them."""
        return Record(self.path / RUN_RECORD)

    def unrecorded(self) -> UnrecordedRun | None:
        """Return the fallback that identifies the files of a run without a record, or else None."""
        if self.record.read():
            return None
        state, has_folds = self.state, self.folds.exists()
        with suppress(IrmanetError, OSError, KeyError, TypeError):
            config = self.config()
            has_folds = config["split"]["folds"] > 1 and not config.get("continues")
        used = {
            "folds.csv": has_folds,
            "skipped.csv": state.data.left_out,
            "traceback.txt": state.status != "FINISHED" or not state.ended,
            JOB_LOG: state.sweep,
        }
        unused = [name for name, is_used in used.items() if not is_used]
        return UnrecordedRun(self.path, state.format, state.started, state.ended, unused)

    def own_files(self, within: tuple[str, ...] = ("",)) -> list[Path]:
        """List the unchanged files that the run wrote, if their names start with a prefix in ``within``.

        ``run.json`` and the record are not among them.
        """
        home, unrecorded = self.path.resolve(), self.unrecorded()
        files = unrecorded.files() if unrecorded else recorded_files(self.record, within)
        files += leftovers(home, [*RUN_FILES, "run.json", RUN_RECORD])
        return [path for path in files if path.relative_to(home).as_posix().startswith(within)]

    def _keep_record(self) -> None:
        """Write a record for a run of an earlier release before it resumes, while its end time is known."""
        if not self.finished and (unrecorded := self.unrecorded()):
            home = self.path.resolve()
            files = {path.relative_to(home).as_posix(): path for path in unrecorded.files()}
            digests = {name: [recorded_digest(path)] for name, path in files.items()}
            self.record.write(digests, names=RESERVED_NAMES)

    def open_log(self) -> None:
        """Note that a job is about to write to ``job.log``, unless that holds a user's text."""
        self._keep_record()
        log, known = self.path / JOB_LOG, self.record.digests().get(JOB_LOG, [])
        if not log.exists() or has_digest(log, known):
            self._record_log(GROWING)

    def close_log(self) -> None:
        """Record ``job.log`` as its job left it."""
        if self.record.digests().get(JOB_LOG) == [GROWING] and (self.path / JOB_LOG).is_file():
            self._record_log(recorded_digest(self.path / JOB_LOG))

    def _record_log(self, digest: str) -> None:
        if recorded := self.record.read():
            self.record.write(recorded["files"] | {JOB_LOG: [digest]}, names=RESERVED_NAMES)

    @property
    def state(self) -> RunState:
        state = RunState(**read_json(self.path / "run.json", FORMAT))
        return state.model_copy(update={"status": "FINISHED"}) if self.finished else state

    def update(self, **changes: object) -> None:
        self._keep_record()
        write_json(self.path / "run.json", self.state.model_copy(update=changes).model_dump())

    def claim(self) -> None:
        """Mark the folder as a run being created. Refuse it if it holds files that a run would overwrite."""
        mark = self.path / ".claimed"
        if not mark.exists() and (taken := [name for name in RESERVED_NAMES if (self.path / name).exists()]):
            raise IrmanetError(f"{self.path} is no run, but holds {taken[0]}, which a run would overwrite.")
        written = self.record.digests() if mark.exists() else {}
        write_text(mark, "")
        self.record.write(written, names=RESERVED_NAMES)

    def create(self, state: RunState, config: Mapping[str, Any]) -> None:
        """Write the config and then ``run.json``, which makes the claimed folder a run."""
        self._write_config(config)
        write_json(self.path / "run.json", state.model_dump())
        (self.path / ".claimed").unlink()

    def config(self) -> dict[str, Any]:
        """The stored config, migrated, with ``output_root`` followed if it was moved along with the run."""
        try:
            config = yaml.safe_load((self.path / "config.yaml").read_text(encoding="utf-8"))
            recorded = Path(config["output_root"])
        except (yaml.YAMLError, TypeError, KeyError) as error:
            raise IrmanetError(f"{self.path / 'config.yaml'} is damaged.") from error
        nearby = (self.path / self.state.to_output_root).resolve()
        if (nearby / "mlflow.db").exists():
            config["output_root"] = str(nearby)
        elif not recorded.exists():
            config["output_root"] = str(nearby if (nearby / "cache").is_dir() else Path("outputs").resolve())
        return migrated(config)

    def reconfigure(self, config: Mapping[str, Any], held: bool) -> None:
        """Store a changed config. ``held`` says whether the caller has locked this folder already."""
        way = self.way_to(Path(config["output_root"]))
        changed = (config, way) != (self.config(), self.state.to_output_root)
        if changed or not self.record.read():
            with nullcontext() if held else locked(self.path):
                self._keep_record()
                if changed:
                    self._write_config(config)
                    self.update(to_output_root=way)

    def has_stage(self, name: str) -> bool:
        """Whether a stage of this name has finished, in any fold."""
        return any(self.stages.rglob(f"{name}-*"))

    def _write_config(self, config: Mapping[str, Any]) -> None:
        Path(config["output_root"]).mkdir(
            parents=True, exist_ok=True
        )  # A missing one is taken to have moved.
        write_text(
            self.path / "config.yaml", yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)
        )

    def way_to(self, output_root: Path) -> str:
        return os.path.relpath(output_root, self.path)

    def metrics(self) -> dict[str, float]:
        return read_json(self.path / "metrics.json") if self.finished else {}

    def tidy(self) -> None:
        """Delete what only an unfinished run needs."""
        with suppress(OSError):
            older_checkpoints = ("checkpoints/previous.", "checkpoints/last.damaged")
            files = self.own_files(within=("stages/", "start/", "traceback.txt", *older_checkpoints))
            delete(self.path, files, ("stages", "stages/*", "start", "start/*"))


def runs_in(folder: Path) -> list[RunFolder]:
    """Return the folder itself if it is a run, and otherwise the runs that are its direct subfolders."""
    if RunFolder(folder).exists:
        return [RunFolder(folder)]
    return [RunFolder(path.parent) for path in sorted(folder.glob("*/run.json"))]
