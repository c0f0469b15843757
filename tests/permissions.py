"""Files that may not be read, also in tests that run as root."""

import ctypes
import os
from contextlib import contextmanager

_CAPABILITY_VERSION = 0x20080522
_OVERRIDES = 0b110  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH, by which root passes every file's mode.


@contextmanager
def unreadable(path):
    """Take all permissions from a file or folder for a while."""
    mode = path.stat().st_mode
    path.chmod(0)
    try:
        with bound_by_modes():
            yield
    finally:
        path.chmod(mode)


@contextmanager
def bound_by_modes():
    """Have this thread set root's two capabilities aside. Another user could not read the test's folder."""
    if os.geteuid():
        yield
        return
    libc, header, sets = (
        ctypes.CDLL(None),
        (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION),
        (ctypes.c_uint32 * 6)(),
    )
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~_OVERRIDES
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        libc.capset(header, sets)
