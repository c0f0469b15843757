"""``Run``: a run's folder, which is the whole truth about the run. MLflow only mirrors it.

A user's files may lie among the run's files. The run's record of digests tells them apart.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from filelock import FileLock, Timeout

from irmanet.core.files import (
    RUN_RECORD,
    Record,
    has_digest,
    read_json,
    recorded_digest,
    write_json,
    write_text,
)
from irmanet.core.outputs import RECORD
from irmanet.core.terminal import log
from irmanet.errors import IrmanetError
from irmanet.runs.layout import (
    BATCH_PICTURE,
    CLAIM_FILE,
    DAMAGED_CHECKPOINTS,
    DATABASE,
    FORMAT,
    LOCK_FILE,
    RESERVED_NAMES,
    RUN_FILE,
    RUN_FILES,
    File,
    Phase,
    RunState,
    leftovers,
    matching,
    patterns,
)
from irmanet.runs.migration import UnrecordedRun, migrated

if TYPE_CHECKING:  # These load torch, which listing and comparing runs must not.
    from irmanet.runs.config import RunConfig
    from irmanet.training.stages import StagePaths

# Placeholder in a record for the digest of a log that a job is still writing.
_GROWING = "growing"
_LAST_CHECKPOINT, _PREVIOUS_CHECKPOINT = patterns([File.CHECKPOINTS])
# The errors from reading a file that is not as irmanet wrote it.
DAMAGE = (IrmanetError, OSError, ValueError, KeyError, TypeError, AttributeError)


@dataclass(frozen=True)
class Run:
    """A run's folder. ``layout.File`` names what it holds, and every property reads what is there now."""

    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / RUN_FILE).is_file()

    @property
    def finished(self) -> bool:
        """Whether the run has written its metrics. A user's file of that name does not finish it."""
        if not (self.path / File.METRICS).is_file():
            return False
        return not (recorded := self.record.read()) or File.METRICS in recorded["files"]

    @property
    def pruned(self) -> bool:
        """Whether the run is a tuning's trial that was stopped for good, without a model."""
        return self.state.status == "PRUNED"

    @property
    def is_over(self) -> bool:
        """Whether there is nothing left to train."""
        return self.finished or self.pruned

    @property
    def state(self) -> RunState:
        state = RunState(**read_json(self.path / RUN_FILE, FORMAT))
        return state.model_copy(update={"status": "FINISHED"}) if self.finished else state

    @property
    def config(self) -> "RunConfig":
        """The run's config, checked and typed. This loads torch, and ``stored_config`` does not."""
        return _typed_config(*self._read_config())

    @property
    def stored_config(self) -> dict[str, Any]:
        """The run's config as nested dicts, migrated but not checked."""
        text, output_root = self._read_config()
        return deepcopy(_migrated_config(text)) | {"output_root": output_root}

    def _read_config(self) -> tuple[str, str]:
        """Return the config's text, and its ``output_root``, followed if that moved along with the run."""
        text = (self.path / File.CONFIG).read_text(encoding="utf-8")
        try:
            recorded = _migrated_config(text)["output_root"]
            is_there = Path(recorded).exists()
        except (yaml.YAMLError, TypeError, ValueError, KeyError, AttributeError) as error:
            raise IrmanetError(f"{self.path / File.CONFIG} is damaged.") from error
        nearby = (self.path / self.state.to_output_root).resolve()
        if (nearby / DATABASE).exists() or (not is_there and (nearby / "cache").is_dir()):
            return text, str(nearby)
        return text, recorded if is_there else str(Path("outputs").resolve())

    def metrics(self) -> dict[str, float]:
        return read_json(self.path / File.METRICS) if self.finished else {}

    @property
    def stage_paths(self) -> "StagePaths":
        from irmanet.training.stages import StagePaths

        names = (File.STAGES, File.CHECKPOINTS, File.FOLD_MODELS, File.CURVES, "logs", BATCH_PICTURE)
        return StagePaths(*(self.path / name for name in names))

    def has_stage(self, name: str) -> bool:
        """Whether a stage of this name has finished, in any fold."""
        return any((self.path / File.STAGES).rglob(f"{name}-*"))

    def way_to(self, output_root: Path) -> str:
        return os.path.relpath(output_root, self.path)

    def claim(self) -> None:
        """Mark the folder as a run being created. Refuse it if it holds files that a run would overwrite."""
        mark = self.path / CLAIM_FILE
        if not mark.exists() and (taken := [name for name in RESERVED_NAMES if (self.path / name).exists()]):
            raise IrmanetError(f"{self.path} is no run, but holds {taken[0]}, which a run would overwrite.")
        written = self.record.digests() if mark.exists() else {}
        write_text(mark, "")
        self.record.write(written, names=RESERVED_NAMES)

    def create(self, state: RunState, config: Mapping[str, Any]) -> None:
        """Write the config and then ``run.json``, which makes the claimed folder a run."""
        self._write_config(config)
        write_json(self.path / RUN_FILE, state.model_dump())
        (self.path / CLAIM_FILE).unlink()

    def update(self, **changes: object) -> None:
        self._keep_record()
        # A run of an earlier format gets no later format's fields, which its release would refuse.
        write_json(self.path / RUN_FILE, self.state.model_copy(update=changes).model_dump(exclude_unset=True))

    def note_hardware(self, device: str, gpu: str | None, precision: str) -> None:
        """Record and print what the run computes on from now on."""
        before, used = self.state, {"device": device, "gpu": gpu, "precision": precision}
        now = before.model_copy(update=used).hardware
        earlier = [old for old in (*before.earlier_hardware, before.hardware) if old and old != now]
        self.update(**used, earlier_hardware=earlier)
        log(f"Running on {now}." + (f" Earlier it ran on {' and '.join(earlier)}." if earlier else ""))

    def reconfigure(self, config: Mapping[str, Any], held: bool) -> None:
        """Store a changed config. ``held`` says whether the caller has locked this folder already."""
        way = self.way_to(Path(config["output_root"]))
        changed = (config, way) != (self.stored_config, self.state.to_output_root)
        if changed or not self.record.read():
            with nullcontext() if held else locked(self.path):
                self._keep_record()
                if changed:
                    self._write_config(config)
                    self.update(to_output_root=way)

    def _write_config(self, config: Mapping[str, Any]) -> None:
        # An output root that does not exist would be taken to have moved.
        Path(config["output_root"]).mkdir(parents=True, exist_ok=True)
        write_text(self.path / File.CONFIG, yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))

    @property
    def record(self) -> Record:
        """The digests of the files that the run wrote. Every write into its folder adds to them."""
        return Record(self.path / RUN_RECORD)

    def unrecorded(self) -> UnrecordedRun | None:
        """Return the fallback that identifies the files of a run without a record, or else None."""
        if self.record.read():
            return None
        has_folds = (self.path / File.FOLD_MODELS).exists()
        with suppress(IrmanetError, OSError, KeyError, TypeError):
            config = self.stored_config
            has_folds = config["split"]["folds"] > 1 and not config.get("continues")
        return UnrecordedRun(self.path, self.state, has_folds)

    def written_files(self, within: tuple[str, ...] = ("",)) -> list[Path]:
        """List the unchanged files that the run wrote, if their names start with a prefix in ``within``.

        ``run.json`` and the record are not among them.
        """
        home, unrecorded = self.path.resolve(), self.unrecorded()
        files = unrecorded.files() if unrecorded else self._recorded_files(within)
        files += leftovers(home, [*RUN_FILES, RUN_FILE, RUN_RECORD])
        return [path for path in files if path.relative_to(home).as_posix().startswith(within)]

    def _recorded_files(self, within: tuple[str, ...]) -> list[Path]:
        """List the files that match their recorded digests, even if the run has renamed them since."""
        home, digests = self.path.resolve(), self.record.digests()
        digests.setdefault(_PREVIOUS_CHECKPOINT, []).extend(digests.get(_LAST_CHECKPOINT, []))
        for name in [name for name in digests if name.startswith(f"{File.STAGES}/")]:
            # Migration renames format 1's stages.
            digests.setdefault(f"{name.rpartition('-')[0]}-trained.safetensors", []).extend(digests[name])
        return [
            path
            for name, known in digests.items()
            if name.startswith(within)
            and (path := home / name).resolve() == path
            and path.is_file()
            and (_GROWING in known or has_digest(path, known))
        ]

    def _keep_record(self) -> None:
        """Bring the record of a run of an earlier release up to date before that run resumes.

        A run without a record gets one while its end time is known.
        """
        if self.finished:
            return
        if recorded := self.record.read():
            if recorded.get("names") != list(RESERVED_NAMES):  # Or a new kind of file would not be recorded.
                self.record.write(recorded["files"], names=RESERVED_NAMES)
        elif unrecorded := self.unrecorded():
            home = self.path.resolve()
            files = {path.relative_to(home).as_posix(): path for path in unrecorded.files()}
            digests = {name: [recorded_digest(path)] for name, path in files.items()}
            self.record.write(digests, names=RESERVED_NAMES)

    def open_log(self) -> None:
        """Note that a job is about to write to ``job.log``, unless that holds a user's text."""
        self._keep_record()
        file, known = self.path / File.LOG, self.record.digests().get(File.LOG, [])
        if not file.exists() or has_digest(file, known):
            self._record_log(_GROWING)

    def close_log(self) -> None:
        """Record ``job.log`` as its job left it."""
        if self.record.digests().get(File.LOG) == [_GROWING] and (self.path / File.LOG).is_file():
            self._record_log(recorded_digest(self.path / File.LOG))

    def _record_log(self, digest: str) -> None:
        if recorded := self.record.read():
            self.record.write(recorded["files"] | {File.LOG: [digest]}, names=RESERVED_NAMES)

    def tidy(self) -> None:
        """Delete what only a run that goes on training needs."""
        names = (File.STAGES, File.START, *[File.CHECKPOINTS] * self.pruned)
        folders = tuple(f"{name}/" for name in names)
        with suppress(OSError):
            files = self.written_files((*folders, File.TRACEBACK, _PREVIOUS_CHECKPOINT, *DAMAGED_CHECKPOINTS))
            delete(self.path, files, [*folders, *(f"{folder}*" for folder in folders)])


# A launch asks for a run's config dozens of times, and parsing YAML is slow. Another process may change
# the file, so the text is the key.
@lru_cache(maxsize=256)
def _migrated_config(text: str) -> dict[str, Any]:
    return migrated(yaml.safe_load(text))


@lru_cache(maxsize=256)
def _typed_config(text: str, output_root: str) -> "RunConfig":
    from irmanet.runs.config import RunConfig

    return RunConfig.parse(_migrated_config(text) | {"output_root": output_root})


def runs_in(folder: Path) -> list[Run]:
    """Return the folder itself if it is a run, and otherwise the runs that are its direct subfolders."""
    if Run(folder).exists:
        return [Run(folder)]
    return [Run(path.parent) for path in sorted(folder.glob(f"*/{RUN_FILE}"))]


class FolderInUseError(IrmanetError):
    """A live process has locked the folder."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder against other processes. The system releases the lock when this process ends."""
    lock = FileLock(folder / LOCK_FILE)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise FolderInUseError(f"{folder} is in use by a running irmanet. Wait for it, or stop it.") from None
    try:
        yield
    finally:
        lock.release()


def files_of_ensemble(description: Path, verified: bool = True) -> list[Path]:
    """An ensemble's files beside its ``ensemble.json``. With ``verified``, only the unchanged ones."""
    folder = description.parent
    record = Record(folder / RECORD)
    if record.read().get("command") == "ensemble":
        files = record.unchanged() if verified else matching(folder, record.digests())
        return [path for path in files if path.name != description.name]
    # Format 1 kept no record, and wrote the description last.
    end = description.stat().st_mtime_ns
    results = [file for file in File if file.phase is Phase.RESULT and file is not File.FOLD_METRICS]
    return [
        path for path in matching(folder, patterns([*results, File.SPLIT])) if path.stat().st_mtime_ns <= end
    ]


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
