"""Reading many files in worker processes: on every core, in order, and with bounded prefetching."""

import atexit
import os
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any, Generic, TypeVar

from irmanet.core.environment import (
    READ_SECONDS,
    READERS,
    in_order,
    usable_cores,
    usable_memory,
    whole_number,
)
from irmanet.data.readers.decoding import BYTES_PER_PIXEL, MAX_PIXELS
from irmanet.data.readers.images import AnyImage, UnreadableImageError
from irmanet.data.readers.worker import Worker, WorkerLostError
from irmanet.errors import IrmanetError

T = TypeVar("T")

_SECONDS_FOR_A_FILE = 60  # The largest allowed image takes a quarter of that as JPEG 2000.
_AHEAD = 32  # Images to prefetch beyond two per worker, which keeps the workers busy during a batch.

# Unused workers by the id of the process that started them, since a fork must not share them.
_idle: defaultdict[int, list[Worker]] = defaultdict(list)


def read_each(
    read: Callable[[Any], T], images: Iterable[AnyImage]
) -> Generator[T | UnreadableImageError, None, None]:
    """Yield, in order, the result of ``read`` for each image, or the error if the image is unreadable.

    Args:
        read: A module-level function, or a ``partial`` of it, that a worker can import quickly.
    """
    count = whole_number(READERS, most_workers(), least=0)
    if not count:
        yield from (_read_here(read, image) for image in images)
        return
    reading = _Reading(read, count)
    try:
        yield from in_order(map(reading.start, images), ahead=_AHEAD + 2 * count)
    finally:
        reading.stop()


def most_workers() -> int:
    """One worker per core, but no more than can each decode the largest image in half of the memory."""
    return max(1, min(usable_cores(), usable_memory() // 2 // (MAX_PIXELS * BYTES_PER_PIXEL)))


def _read_here(read: Callable[[Any], T], image: AnyImage) -> T | UnreadableImageError:
    try:
        return read(image)
    except UnreadableImageError as error:
        return error


class _Reading(Generic[T]):
    """A thread pool in which each thread hands a file to a worker process and waits for the answer."""

    def __init__(self, read: Callable[[Any], T], count: int) -> None:
        self._read, self._seconds = read, whole_number(READ_SECONDS, _SECONDS_FOR_A_FILE, least=1)
        self._threads, self._lock = ThreadPoolExecutor(count), Lock()
        self._busy: set[Worker] = set()
        self._stopped = False

    def start(self, image: AnyImage) -> Future[T | UnreadableImageError]:
        if isinstance(image, str | os.PathLike):
            with suppress(ValueError):  # No file can have this name, which the reader will say.
                # Resolved here, since the worker has another working folder and another /dev/stdin.
                return self._threads.submit(self._answer, Path(image), Path(os.path.realpath(image)))
        done: Future[T | UnreadableImageError] = Future()
        done.set_result(_read_here(self._read, image))
        return done

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for worker in self._busy:
                worker.kill()
        self._threads.shutdown(cancel_futures=True)

    def _answer(self, named: Path, path: Path) -> T | UnreadableImageError:
        # A file is blamed only after a new worker has failed too. The first worker may have timed out while
        # unused, been killed, or been suspended with its machine.
        for must_be_new in (False, True):
            worker, began = self._take(must_be_new), time.monotonic()
            try:
                answer = worker.ask(self._read, path, self._seconds)
            except WorkerLostError:
                self._release(worker, works=False)
                continue
            self._release(worker, works=True)
            if isinstance(answer, UnreadableImageError):
                return UnreadableImageError(named, answer.reason)
            if isinstance(answer, Exception):
                raise answer
            return answer
        if not worker.is_ready:
            raise IrmanetError(
                f"No process for reading images would start. With {READERS}=0, none is needed."
            )
        if time.monotonic() - began >= self._seconds:
            return UnreadableImageError(named, f"reading it took over {self._seconds} s ({READ_SECONDS})")
        return UnreadableImageError(named, "its decoder crashed, or was killed for lack of memory")

    def _take(self, must_be_new: bool) -> Worker:
        with self._lock:
            if self._stopped:
                raise WorkerLostError
            try:
                worker = Worker() if must_be_new else _idle[os.getpid()].pop()
            except IndexError:
                worker = Worker()
            self._busy.add(worker)
        return worker

    def _release(self, worker: Worker, works: bool) -> None:
        with self._lock:
            self._busy.remove(worker)
            if works and not self._stopped:
                _idle[os.getpid()].append(worker)
                return
        worker.close()


@atexit.register
def _close_idle_workers() -> None:
    for worker in _idle.pop(os.getpid(), []):
        worker.close()
