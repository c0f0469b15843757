"""The cores and memory that a process may use, and a bounded queue for parallel work."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TypeVar

import psutil

T = TypeVar("T")


def in_order(work: Iterable[Future[T]], ahead: int) -> Iterator[T]:
    """Yield results in order, starting ``ahead`` futures in advance. ``Executor.map`` would start all."""
    started: deque[Future[T]] = deque()
    for future in work:
        started.append(future)
        if len(started) > ahead:
            yield started.popleft().result()
    while started:
        yield started.popleft().result()


def usable_cores() -> int:
    """The number of cores within the process's affinity and its container's quota."""
    import joblib

    return joblib.cpu_count()


def usable_memory() -> int:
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
            with suppress(OSError, ValueError):  # A container sees only its own level, and "max" is no limit.
                limits.append(int((system / "sys/fs/cgroup" / controllers / level / name).read_text()))
    return limits
