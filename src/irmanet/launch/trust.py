"""Decides whether the code that a stored run or sweep names may run.

A folder can come from anyone, so it cannot vouch for itself. A launch that names code leaves the
fingerprint of what it stored in the user's home, and anything else needs ``--trust``.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from irmanet.core.fingerprints import fingerprint
from irmanet.core.plugins import instantiate
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.internals import check_launcher
from irmanet.launch.hydra.job import JobConfig, read_record
from irmanet.runs.folder import Run

# Hydra's settings that can start a program or write a file, apart from callbacks, which name their package.
_POWERFUL = ("job.env_set", "job_logging.root", "hydra_logging.root", "output_subdir")
# Slurm's script takes these as commands.
_COMMANDS = ("setup", "python", "srun_args", "additional_parameters")


def remember(run: Run) -> None:
    """Note that this user launched the run."""
    if packages := _packages(run):
        _leave(_mark(read_record(run), sorted(packages)))


def trusted_folders(runs: Sequence[Run], trust: Collection[str], with_hydra: bool = True) -> list[str]:
    """Return the folders to import the runs' code from. The user must have launched or trust each.

    Args:
        with_hydra: False where only the runs' configs are used, and nothing of ``hydra.json``.
    """
    folders: list[str] = []
    for run in runs:
        record, packages = read_record(run), _packages(run)
        needed = packages if with_hydra else instantiate.packages_named(run.stored_config)
        if needed and _mark(record, sorted(packages)).exists():
            folders += record.import_folders
        else:
            _require(run.path, needed, trust)
        folders += [str(Path.cwd())] if needed else []
    return folders


def _require(place: Path, packages: Collection[str], trust: Collection[str]) -> None:
    if untrusted := sorted(set(packages) - set(trust)):
        note = " (hydra stands for settings such as hydra.job.env_set)" if "hydra" in untrusted else ""
        raise IrmanetError(
            f"{place} would run code of {', '.join(untrusted)}{note}, and is not as you launched it on this "
            f"machine. If you trust it, add {' '.join(f'--trust {name}' for name in untrusted)}."
        )


def remember_launcher(launcher: Mapping[str, Any]) -> None:
    if any(map(launcher.get, _COMMANDS)):
        _leave(_mark(launcher))


def require_launcher(sweep: Path, launcher: Mapping[str, Any], trust: Collection[str]) -> None:
    check_launcher(launcher)
    if any(map(launcher.get, _COMMANDS)) and not _mark(launcher).exists():
        _require(sweep, ["hydra"], trust)


def remember_tuning(command: Mapping[str, Any]) -> None:
    _leave(_mark(command))


def require_tuning(home: Path, command: Mapping[str, Any], trust: Collection[str]) -> None:
    """Require trust in a tuning's stored command, since its overrides can name any code for new trials."""
    if not _mark(command).exists():
        _require(home, ["hydra"], trust)


def _packages(run: Run) -> set[str]:
    job = JobConfig.of(run)
    named = instantiate.packages_named([job.values, job.setting("callbacks")])
    return named | ({"hydra"} if any(map(job.setting, _POWERFUL)) else set())


def _mark(*stored: object) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state / "irmanet" / "launched" / fingerprint(*stored)


def _leave(mark: Path) -> None:
    with suppress(OSError):  # Without a home to write in, resuming asks for --trust.
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
