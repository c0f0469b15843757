"""Writing to ``--out``: replace only what the same command wrote and nobody has changed since.

A hidden record holds the digest of each file as it was written: beside a file, or inside a folder.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from irmanet.core.files import Record, has_digest, recorded_digest, sync, writing
from irmanet.core.fingerprints import digest
from irmanet.errors import IrmanetError

RECORD, _STAGING = ".irmanet", ".partial-"


@contextmanager
def output_file(path: Path, command: str, force: bool, inputs: Iterable[Path | None] = ()) -> Iterator[Path]:
    """Yield a path to write to, and put that file at ``path`` if the block ends without an error.

    Enter before the long work, since that is when most refusals come. ``inputs`` are never replaced.
    """
    target = _resolved(path, inputs)
    if target.exists() and not target.is_file():
        raise IrmanetError(f"{path} is {'a folder' if target.is_dir() else 'no plain file'}. Name a file.")
    record = _Record(target.with_name(f".{target.name}{RECORD}"), command)

    def check() -> None:
        if not force and target.exists() and target.stat().st_size:
            record.require_untouched(target.name, path, "file")

    with _staging(path, target.parent, target.name) as partial:
        check()
        yield partial
        with writing(path):
            sync(partial)
            check()
            record.replace({target.name: partial}, {target.name: record.digests().get(target.name, [])})


@contextmanager
def output_folder(
    path: Path, command: str, force: bool, inputs: Iterable[Path | None] = ()
) -> Iterator[Path]:
    """Like ``output_file``, for a folder. Files that irmanet did not write stay, even with ``force``."""
    target = _resolved(path, inputs)
    if target.exists() and not target.is_dir():
        raise IrmanetError(f"{path} is a file. Name a folder.")
    record = _Record(target / RECORD, command)

    def check() -> None:
        if force or not target.exists():
            return
        if not record.digests() and any(not entry.name.startswith(_STAGING) for entry in target.iterdir()):
            raise IrmanetError(
                f"{path} is not empty, and irmanet has no record of writing it. "
                "Name a new folder, or add --force to write beside its files."
            )
        for name in record.digests():
            if (target / name).exists():
                record.require_untouched(name, path / name, "folder")

    # A folder that exists is filled rather than swapped: it may be a mount point, or the working directory.
    with _staging(path, target if target.exists() else target.parent, target.name) as partial:
        check()
        partial.mkdir()
        yield partial
        with writing(path):
            sync(partial)
            check()
            files = {new.relative_to(partial).as_posix(): new for new in partial.rglob("*") if new.is_file()}
            if not target.exists():
                digests = {name: [recorded_digest(file)] for name, file in files.items()}
                Record(partial / RECORD).write(digests, command=command)
                partial.rename(target)
                return
            for name in sorted(files.keys() - record.digests().keys()):
                if os.path.lexists(target / name):
                    raise IrmanetError(
                        f"{path / name} would be lost, and irmanet has no record of writing it. "
                        "Name another folder, or move that file away."
                    )
            record.replace(files, record.digests())


@dataclass(frozen=True)
class _Record(Record):
    """The record of an output that this command is about to write."""

    command: str

    def require_untouched(self, name: str, shown: Path, kind: str) -> None:
        command, digests = self.read().get("command"), self.digests()
        if name not in digests:
            cause = "exists, and irmanet has no record of writing it"
        elif not has_digest(self.path.parent / name, digests[name]):
            cause = "was changed after irmanet wrote it"
        elif command != self.command:
            cause = f"was written by `irmanet {command}`"
        else:
            return
        raise IrmanetError(f"{shown} {cause}. Name another {kind}, or add --force to replace it.")

    def replace(self, files: Mapping[str, Path], old: dict[str, list[str]]) -> None:
        """Move ``files`` into place, and delete the ``old`` files that they do not replace."""
        home = self.path.parent
        new = {name: [recorded_digest(file)] for name, file in files.items()}
        # Both versions count until the moves are done, so that a kill among them blocks no rerun.
        both = {name: [*old.get(name, []), *new.get(name, [])] for name in old | new}
        self.write(both, command=self.command)
        for name, file in files.items():
            _keep_access(home / name, file)
        if len(old | new) > 1:  # A kill may leave a part of one result, but never parts of two.
            for name in old:
                (home / name).unlink(missing_ok=True)
        # Deepest first: the file that marks a folder as done is at the top.
        for name in sorted(files, key=lambda name: -name.count("/")):
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            files[name].replace(home / name)
        for folder in {(home / name).parent for name in old} - {home}:
            with suppress(OSError):
                folder.rmdir()
        self.write(new, command=self.command)


def _keep_access(old: Path, new: Path) -> None:
    if old.exists():
        if hasattr(os, "chown"):
            with suppress(OSError):  # Only a member may give a file to a group.
                os.chown(new, -1, old.stat().st_gid)
        shutil.copymode(old, new)


def _resolved(path: Path, inputs: Iterable[Path | None]) -> Path:
    """The real path to write to, so that a symlink stays. Raise if it is or holds an input."""
    target = Path(os.path.realpath(path))
    if target.exists():
        for source in (source for source in inputs if source and source.exists()):
            if source.samefile(target) or target in source.resolve().parents:
                relation = "is" if source.samefile(target) else f"holds {source},"
                raise IrmanetError(f"{path} {relation} an input of this command. Name another --out.")
    return target


@contextmanager
def _staging(shown: Path, folder: Path, name: str) -> Iterator[Path]:
    """Yield a path in a private staging folder, whose lock keeps other commands from this output.

    Each command locks its staging folder before it looks for others, so two commands never both go on.
    """
    prefix = f"{_STAGING}{digest(os.fsencode(name))[:8]}-"
    with writing(shown):
        created = [parent for parent in (folder, *folder.parents) if not parent.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=prefix, dir=folder))
    partial = staging / f"new{shown.suffix}"
    try:
        with FileLock(staging / ".lock"):
            (staging / ".started").touch()
            for other in set(folder.glob(f"{prefix}*")) - {staging}:
                _clear_if_abandoned(other, shown)
            yield partial
    except IrmanetError as error:
        error.args = (str(error).replace(str(partial), str(shown)),)
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        with suppress(OSError):  # They are empty only if the command has failed.
            for parent in created:
                parent.rmdir()


def _clear_if_abandoned(staging: Path, shown: Path) -> None:
    try:
        if not (staging / ".started").exists():  # Its command is about to take the lock, and will see ours.
            return
        with suppress(FileNotFoundError, FileExistsError), FileLock(staging / ".lock", timeout=0):
            pass
    except Timeout:
        raise IrmanetError(
            f"{shown} is being written by a running irmanet. Wait for it, or stop it."
        ) from None
    except PermissionError:
        raise IrmanetError(
            f"Another user's irmanet is writing {shown}. If it was stopped, have {staging} deleted."
        ) from None
    shutil.rmtree(staging, ignore_errors=True)
