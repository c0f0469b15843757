"""What a process gets from its machine: environment variables, cores and memory."""

import gc
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TypeVar

from irmanet.errors import IrmanetError

READERS, READ_SECONDS = "IRMANET_READERS", "IRMANET_READ_SECONDS"
# Telemetry is off, so that nothing leaves the machine unasked.
TRAINING = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # torch puts large tensors in huge pages: far fewer page faults.
}

T = TypeVar("T")

_is_command = False


def whole_number(name: str, default: int, least: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not text.isdecimal() or int(text) < least:
        raise IrmanetError(f"{name}={text} is not a whole number of at least {least}.")
    return int(text)


def set_defaults(variables: Mapping[str, str]) -> None:
    """Set the variables that are unset. Call this before importing the library that reads them."""
    for name, value in variables.items():
        os.environ.setdefault(name, value)


@contextmanager
def restored(changes: Mapping[str, str] | None = None) -> Iterator[None]:
    """Apply ``changes`` to the environment, and restore the whole environment on exit."""
    before = dict(os.environ)
    os.environ.update(changes or {})
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def mark_as_command() -> None:
    """Note that this process is the ``irmanet`` command, and not a user's program that imports irmanet."""
    global _is_command
    _is_command = True


@contextmanager
def paused_gc() -> Iterator[None]:
    """Pause the garbage collector while large libraries load, and then exempt their objects from it.

    torch and timm make a million objects that live until the process ends. Collections would go through
    them again and again, and once more on exit, which takes a quarter of a short command's time.
    A user's program gets no exemption, since its own objects could then never be collected.
    """
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if _is_command and len(sys.modules) > modules:
            gc.freeze()
        if was_enabled:
            gc.enable()


def in_order(work: Iterable[Future[T]], ahead: int) -> Iterator[T]:
    """Yield results in order, starting ``ahead`` futures in advance. ``Executor.map`` would start all."""
    started: deque[Future[T]] = deque()
    for future in work:
        started.append(future)
        if len(started) > ahead:
            yield started.popleft().result()
    while started:
        yield started.popleft().result()


def may_load_faiss() -> bool:
    """Whether FAISS is safe here. On macOS, it and torch each bring an OpenMP runtime, and two abort."""
    return sys.platform != "darwin"


def usable_cores() -> int:
    """The number of cores within the process's affinity and its container's quota."""
    import joblib

    return joblib.cpu_count()


def usable_memory() -> int:
    import psutil

    return min([psutil.virtual_memory().total, *cgroup_limits()])


def cgroup_limits(system: Path = Path("/")) -> list[int]:
    """The memory limits of this process's control groups and their parents, as Slurm and Docker set them."""
    membership, limits = system / "proc/self/cgroup", []
    for line in membership.read_text(errors="surrogateescape").splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # Version 2 names no controller.
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # A container sees only one level, and "max" is no limit.
                limits.append(int((system / "sys/fs/cgroup" / controllers / level / name).read_text()))
    return limits
