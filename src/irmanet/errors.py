"""The error that users can mend themselves."""

from collections.abc import Sequence


class IrmanetError(Exception):
    """Bad input or settings. The message names the place, the cause and the way out."""


def first_few(items: Sequence[str], separator: str = ", ", limit: int = 10) -> str:
    """Join the first items and count the rest, so that a message stays readable."""
    rest = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *rest])


def explain(error: BaseException) -> str | None:
    """The message for an error that is the user's to mend. None for a bug, which needs its traceback."""
    if isinstance(error, MemoryError):
        return "Memory ran out. Free some, or work on fewer or smaller images at a time."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) if isinstance(error, IrmanetError) else None
