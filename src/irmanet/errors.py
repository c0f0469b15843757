"""The error that users can fix themselves."""

import re
from collections.abc import Sequence

# Ends the message of a failure that follows from a run's settings. A run stores only the message.
NO_USE_RESUMING = "Resuming would only repeat this."
# torch raises a RuntimeError when an allocation fails, so only the text shows the cause.
_NO_MEMORY = {
    "gpu": re.compile(r"CUDA (error: )?out of memory|CU(BLAS|DNN|SOLVER)_STATUS_\w*ALLOC\w*_FAILED"),
    "cpu": re.compile(r"CPUAllocator: (can't allocate|not enough) memory|bad_alloc|Cannot allocate memory"),
}
_NOT_DETERMINISTIC = re.compile(r"(\w+) does not have a deterministic implementation")


class IrmanetError(Exception):
    """Bad input or settings. The message names the place, the cause and the way out."""


def first_few(items: Sequence[str], separator: str = ", ", limit: int = 10) -> str:
    """Join the first items and count the rest, so that a message stays readable."""
    rest = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *rest])


def first_line(error: BaseException) -> str:
    """Return the first line of an error, since a library's message may go on for pages."""
    return str(error).strip().partition("\n")[0]


def would_repeat(failure: str | None) -> bool:
    """Whether a run's stored reason for failing says that resuming cannot help."""
    return (failure or "").endswith(NO_USE_RESUMING)


def out_of_memory(error: BaseException) -> str | None:
    """Return "cpu" or "gpu" if the error, or an error that it was raised from, is a failed allocation."""
    if isinstance(error, MemoryError):
        return "cpu"
    cause: BaseException | None = error
    while cause is not None:
        # The second kind holds the traceback of one of DDP's processes. Naming it would load torch.
        if isinstance(cause, RuntimeError) or type(cause).__name__ == "ProcessRaisedException":
            for device, pattern in _NO_MEMORY.items():
                if pattern.search(str(cause)):
                    return device
            if type(cause).__name__ == "OutOfMemoryError":
                return "gpu"
        cause = cause.__cause__
    return None


def explain(error: BaseException) -> str | None:
    """The message for an error that is the user's to fix. None for a bug, which needs its traceback."""
    if (device := out_of_memory(error)) == "gpu":
        return (
            "The GPU's memory ran out. Stop other programs that use it (nvidia-smi lists them), "
            "or keep this command off the GPU with an empty CUDA_VISIBLE_DEVICES."
        )
    if device:
        return "Memory ran out. Free some, or work on fewer or smaller images at a time."
    if isinstance(error, RuntimeError) and (op := _NOT_DETERMINISTIC.search(str(error))):
        return (
            f"torch has no deterministic version of {op[1]}, which this network or a plugin uses. "
            "Train anew with trainer.deterministic=warn, or use trainer.accelerator=cpu."
        )
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) if isinstance(error, IrmanetError) else None
