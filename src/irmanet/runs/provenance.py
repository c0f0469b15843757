"""``environment.json``: the packages, the hardware and the git commit that a run was trained with.

It holds no path, URL, branch, user or host name. Those can name a patient or carry a password, and the file
goes to MLflow servers and wherever its run is shared.
"""

import json
import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import Distribution, distributions
from typing import Any

import torch

from irmanet.core.environment import usable_cores, usable_memory
from irmanet.core.files import has_digest, read_json, write_json
from irmanet.runs.folder import Run
from irmanet.runs.layout import File
from irmanet.training.settings import TrainerSettings

FORMAT = 1
_SECONDS_FOR_GIT = 1  # A repository of a million images on a network drive must not hold up a run.


def record_environment(run: Run, trainer: TrainerSettings) -> None:
    """Record what the run computes with from now on. A resumed run keeps what it had under ``earlier``."""
    now = {
        "python": platform.python_version(),
        "system": platform.platform(),
        "hardware": _hardware(trainer),
        "git": _git_state(),
        "packages": _packages(),
    }
    stored = read_environment(run)
    every = [*stored.get("earlier", []), {key: stored.get(key) for key in now}] if stored else []
    earlier = [before for before in every if before != now]
    write_json(run.path / File.ENVIRONMENT, {"format": FORMAT, **now, "earlier": earlier})


def read_environment(run: Run) -> dict[str, Any]:
    """Read a run's record. It is empty if the run wrote none, or if the file has changed since."""
    file = run.path / File.ENVIRONMENT
    return read_json(file, FORMAT) if has_digest(file, run.record.digests().get(file.name, [])) else {}


def _hardware(trainer: TrainerSettings) -> dict[str, object]:
    """Describe this machine, which is the first of a run's nodes. Memory is in bytes."""
    name = trainer.gpu_name
    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name"),
        "cores": usable_cores(),
        "threads": torch.get_num_threads(),
        "memory": usable_memory(),
        "gpu": name and {"name": name, "memory": trainer.memory, "cuda": torch.version.cuda},
        "devices": trainer.processes,
        "nodes": trainer.num_nodes,
    }


def _git_state() -> dict[str, object] | None:
    """Return the working folder's commit, if it has one, and whether all tracked files are as committed."""
    if not (commit := _git("rev-parse", "--verify", "HEAD")):
        return None
    # Untracked files do not count, since every run adds some.
    changes = _git("status", "--porcelain", "--untracked-files=no")
    return {"commit": commit.decode().strip(), "clean": None if changes is None else not changes}


def _git(*arguments: str) -> bytes | None:
    """Return git's output, or None if git is missing, fails or takes too long."""
    command = ["git", "--no-optional-locks", *arguments]  # Then a user's own git never finds a lock of ours.
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, check=True, timeout=_SECONDS_FOR_GIT).stdout
    return None


@cache
def _packages() -> dict[str, str]:
    """Map each installed package to its version. Of two with one name, Python imports the first."""
    versions: dict[str, str] = {}
    for package in distributions():
        with suppress(OSError, ValueError, KeyError, TypeError):  # A broken installation stops no run.
            metadata = package.metadata
            if "Name" in metadata:
                versions.setdefault(metadata["Name"].lower(), metadata["Version"] + _origin(package))
    return dict(sorted(versions.items()))


def _origin(package: Distribution) -> str:
    """Mark a package that came from no index, since its version then does not identify it."""
    if not (origin := json.loads(package.read_text("direct_url.json") or "{}")):
        return ""
    if "vcs_info" in origin:
        return f" (commit {origin['vcs_info']['commit_id']})"
    return " (editable)" if origin.get("dir_info", {}).get("editable") else " (from a file)"
