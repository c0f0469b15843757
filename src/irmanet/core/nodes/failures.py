"""A process's failure as plain values, so that node 0 can report the one that explains the others."""

import re
import traceback
from enum import IntEnum
from typing import NamedTuple, NoReturn

from irmanet.core.signals import Interrupted, stop_request
from irmanet.errors import IrmanetError, explain, first_line

_BROKEN_CONNECTION = re.compile(r"gloo/transport|NCCL (communicator was aborted|error)|ncclRemoteError")


class Cause(IntEnum):
    """Why a process failed. Where several processes fail, the lowest cause is reported."""

    STOPPED = 0
    EXPLAINED = 1
    BUG = 2
    CONSEQUENCE = 3


class PeerFailedError(IrmanetError):
    """A process cannot go on, since another process of the run has ended or cannot be reached."""


class ProcessError(RuntimeError):
    """An unexpected error in another process. Its cause holds that process's traceback."""


class Failure(NamedTuple):
    """An exception as plain values, to be raised again in another process."""

    cause: Cause
    message: str = ""
    details: str = ""
    signal: int = 0

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, Interrupted) and (number := int(error.code or 0) - 128):
            return cls(Cause.STOPPED, signal=number)
        details = "".join(traceback.format_exception(error))
        if isinstance(error, PeerFailedError | Interrupted):
            return cls(Cause.CONSEQUENCE, explain(error) or "Another process was stopped.", details)
        if message := explain(error):
            return cls(Cause.EXPLAINED, message, details)
        if isinstance(error, ProcessError):
            return cls(Cause.BUG, str(error), details)
        if type(error).__name__.startswith("Dist") or _BROKEN_CONNECTION.search(str(error)):
            return cls(Cause.CONSEQUENCE, f"DDP's processes lost contact: {first_line(error)}", details)
        return cls(Cause.BUG, f"{type(error).__name__}: {first_line(error)}", details)

    def throw(self) -> NoReturn:
        if self.cause == Cause.STOPPED:
            stop_request.received.append(self.signal)
            raise Interrupted(self.signal)
        kinds: dict[Cause, type[Exception]] = {Cause.BUG: ProcessError, Cause.CONSEQUENCE: PeerFailedError}
        raise kinds.get(self.cause, IrmanetError)(self.message) from (
            RuntimeError(self.details) if self.details else None
        )
