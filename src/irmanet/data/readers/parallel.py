"""Reading many files in worker processes: on every core, in order, and with bounded prefetching.

A worker reads one file at a time, so a decoder's crash or hang costs only that file. Workers run this module.
``multiprocessing`` is not used: its processes import a user's script again or inherit its threads, cannot
be started from a DataLoader's worker, and take their whole pool with them when they crash.
"""

import atexit
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import IO, Any, Generic, TypeVar, cast

from irmanet.core import environment
from irmanet.core.environment import READ_SECONDS, READERS, usable_cores, usable_memory, whole_number
from irmanet.data.readers.decoding import BYTES_PER_PIXEL, MAX_PIXELS
from irmanet.data.readers.images import AnyImage, UnreadableImageError
from irmanet.errors import IrmanetError

T = TypeVar("T")

_SECONDS_FOR_A_FILE = 60  # The largest allowed image takes a quarter of that as JPEG 2000.
_AHEAD = 32  # Images to prefetch beyond two per worker, which keeps the workers busy during a batch.
_SECONDS_WITHOUT_WORK = 30  # After which a worker ends.
_MOST_SECONDS = 10**6  # Within what every system's timer holds.

# By the id of the process that started them, since a fork must not share them.
_unused_workers: defaultdict[int, list["_Worker"]] = defaultdict(list)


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
    pool = _Pool(read, count)
    try:
        yield from environment.in_order(map(pool.start, images), ahead=_AHEAD + 2 * count)
    finally:
        pool.stop()


def most_workers() -> int:
    """One worker per core, but no more than can each decode the largest image in half of the memory."""
    return max(1, min(usable_cores(), usable_memory() // 2 // (MAX_PIXELS * BYTES_PER_PIXEL)))


def _read_here(read: Callable[[Any], T], image: AnyImage) -> T | UnreadableImageError:
    try:
        return read(image)
    except UnreadableImageError as error:
        return error


class _WorkerLostError(Exception):
    """The process ended without an answer."""


class _Worker:
    """The parent's handle on a worker process, which ends with its parent or after a while without work.

    Attributes:
        asked_at: When it was last given a file. None until it has started up.
    """

    def __init__(self) -> None:
        variables = {
            "PYTHONPATH": os.pathsep.join(os.path.realpath(entry) for entry in sys.path if entry),
            **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables,
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._answers = cast(IO[bytes], self._process.stdout)
        self.asked_at: float | None = None

    def ask(self, read: Callable[[Path], Any], path: Path, seconds: float) -> Any:
        """Call ``read(path)`` in the worker, and return its result or the error that it raised."""
        try:
            if self.asked_at is None:
                pickle.load(self._answers)  # Its first message says that it has started up.
            self.asked_at = time.monotonic()
            _send(self._requests, pickle.dumps((read, path, seconds)))  # So a failed import is reported.
            return pickle.load(self._answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise _WorkerLostError from None

    def kill(self) -> None:
        """Kill the process. This is safe while another thread waits in ``ask``, which then fails."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        with suppress(OSError):  # A request may be left in the pipe's buffer.
            self._requests.close()
        self._answers.close()
        self._process.wait()


class _Pool(Generic[T]):
    """A pool in which each thread hands a file to a worker process and waits for the answer."""

    def __init__(self, read: Callable[[Any], T], count: int) -> None:
        self._read, self._seconds = read, whole_number(READ_SECONDS, _SECONDS_FOR_A_FILE, least=1)
        self._threads, self._lock = ThreadPoolExecutor(count), Lock()
        self._busy: set[_Worker] = set()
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
            worker = self._take(must_be_new)
            try:
                answer = worker.ask(self._read, path, self._seconds)
            except _WorkerLostError:
                self._release(worker, works=False)
                continue
            self._release(worker, works=True)
            if isinstance(answer, UnreadableImageError):
                return UnreadableImageError(named, answer.reason)
            if isinstance(answer, Exception):
                raise answer
            return answer
        if worker.asked_at is None:
            raise IrmanetError(f"No process for reading images would start. Set {READERS}=0 to use none.")
        if time.monotonic() - worker.asked_at >= self._seconds:
            return UnreadableImageError(named, f"reading it took over {self._seconds} s ({READ_SECONDS})")
        return UnreadableImageError(named, "its decoder crashed, or was killed for lack of memory")

    def _take(self, must_be_new: bool) -> _Worker:
        with self._lock:
            if self._stopped:
                raise _WorkerLostError
            try:
                worker = _Worker() if must_be_new else _unused_workers[os.getpid()].pop()
            except IndexError:
                worker = _Worker()
            self._busy.add(worker)
        return worker

    def _release(self, worker: _Worker, works: bool) -> None:
        with self._lock:
            self._busy.remove(worker)
            if works and not self._stopped:
                _unused_workers[os.getpid()].append(worker)
                return
        worker.close()


@atexit.register
def _close_unused_workers() -> None:
    for worker in _unused_workers.pop(os.getpid(), []):
        worker.close()


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    answers, nowhere = os.fdopen(os.dup(sys.stdout.fileno()), "wb"), os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):  # What decoders print may quote a header.
        os.dup2(nowhere, stream)
    _send(answers, True)
    while True:
        # This watchdog needs no GIL, which a hanging decoder may hold.
        faulthandler.dump_traceback_later(_SECONDS_WITHOUT_WORK, file=nowhere, exit=True)
        request = pickle.load(sys.stdin.buffer)
        try:
            read, path, seconds = pickle.loads(request)
            faulthandler.dump_traceback_later(min(seconds, _MOST_SECONDS), file=nowhere, exit=True)
            answer = read(path)
        except Exception as error:
            answer = error
        _send(answers, answer)


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):
        _serve()
