"""Handling stop signals: exit at once if nothing is lost, and after a checkpoint during training."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

# submitit has Slurm send this shortly before a job's time is up. Windows has neither it nor SIGHUP.
TIME_IS_UP: signal.Signals | None = getattr(signal, "SIGUSR2", None)
STOP_SIGNALS = [
    number
    for number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", None), TIME_IS_UP)
    if number
]


class Interrupted(SystemExit):
    """Ends a process with the shell's code for a signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class _StopRequest:
    """The stop signals received so far. A singleton, since signal handlers belong to the process."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._when_deferred: Callable[[], None] | None = None
        self._raised = False

    def listen(self) -> None:
        for number in STOP_SIGNALS:
            # Under nohup a closed terminal is meant to go unnoticed.
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle)

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        self.received.clear()
        self._raised = False
        self.listen()
        try:
            with self.undisguised():
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def undisguised(self) -> Iterator[None]:
        """Raise ``Interrupted`` in place of the error that native code reports when it is interrupted."""
        try:
            yield
        except Exception:
            if self._raised:
                self.raise_if_stopped()
            raise

    @contextmanager
    def deferred(self, on_signal: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Record a signal and call ``on_signal`` instead of stopping. A second Ctrl-C stops at once."""
        before, self._when_deferred = self._when_deferred, on_signal
        try:
            yield
        finally:
            self._when_deferred = before

    def defer_for_good(self) -> None:
        """Defer signals until the process ends. For DDP's processes, which do nothing but train."""
        self._when_deferred = self._when_deferred or (lambda: None)
        self.listen()

    def raise_if_stopped(self) -> None:
        if self.received:
            raise Interrupted(self.received[0])

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received.append(number)
        if self._when_deferred is None or self.received.count(signal.SIGINT) > 1:
            self._raised = True
            raise Interrupted(number)
        self._when_deferred()


stop_request = _StopRequest()


def stop_with_parent() -> None:
    """Send this process SIGTERM once its standard input, a pipe from its parent, closes."""

    def watch() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
