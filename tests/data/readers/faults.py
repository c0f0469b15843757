"""Readers for worker processes, which misbehave as a file's name says."""

import ctypes
import os
import re
import time


def read_by_name(path):
    if path.stem == "crash":
        ctypes.string_at(0)
    if path.stem == "hang":
        re.match(r"(a+)+b", "a" * 99)  # Like a decoder's loop, it holds the GIL.
    if path.stem == "crash-once" and not path.exists():
        path.touch()
        os.abort()
    if path.stem == "memory":
        raise MemoryError
    print("a header value")
    os.write(1, b"another")
    time.sleep(hash(path.name) % 5 / 500)
    return path.name, os.getpid()


def break_decoder_of(name):
    """For a ``sitecustomize``: the real reader crashes on files of this name."""
    from irmanet.data.readers import images

    read = images.read_picture
    images.read_picture = lambda path, *rest: ctypes.string_at(0) if path.name == name else read(path, *rest)
