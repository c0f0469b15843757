"""A subprocess that reads one file at a time, so that a decoder's crash or hang spares the main process.

``multiprocessing`` is not used: its processes import a user's script again or inherit its threads, cannot
be started from a DataLoader's worker, and take their whole pool with them when they crash.
"""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

_IDLE_SECONDS = 30
_MOST_SECONDS = 10**6  # Within what every system's timer holds.


class WorkerLostError(Exception):
    """The process ended without an answer."""


class Worker:
    """The parent's handle on a worker process, which ends with its parent or after a while without work.

    Attributes:
        is_ready: Whether the process has started up far enough to wait for a file.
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
        self._requests, self._answers = (
            cast(IO[bytes], pipe) for pipe in (self._process.stdin, self._process.stdout)
        )
        self.is_ready = False

    def ask(self, read: Callable[[Path], Any], path: Path, seconds: float) -> Any:
        """Call ``read(path)`` in the worker, and return its result or the error that it raised."""
        try:
            self.is_ready = self.is_ready or pickle.load(self._answers)
            _send(self._requests, pickle.dumps((read, path, seconds)))  # So a failed import is reported.
            return pickle.load(self._answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise WorkerLostError from None

    def kill(self) -> None:
        """Kill the process. This is safe while another thread waits in ``ask``, which then fails."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        with suppress(OSError):  # A request may be left in the pipe's buffer.
            self._requests.close()
        self._answers.close()
        self._process.wait()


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
        faulthandler.dump_traceback_later(_IDLE_SECONDS, file=nowhere, exit=True)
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
