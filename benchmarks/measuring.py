"""Clocks, memory gauges and fresh processes."""

import io
import multiprocessing
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from irmanet.cli import main

IRMANET = (sys.executable, "-m", "irmanet")


def device():
    from irmanet.core.hardware import choose_device

    return choose_device()


def now():
    """The clock, once the GPU has done all that it was given."""
    import torch

    if device().type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work, repeats=5):
    """The median time, after one call that builds whatever is kept."""
    work()
    times = []
    for _ in range(repeats):
        began = now()
        work()
        times.append(now() - began)
    return statistics.median(times)


def megabytes(field, process="self"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[1]) * 1024 / 1e6


def peak_megabytes():
    # getrusage would report the peak of the process that started this one.
    return megabytes("VmHWM")


def in_new_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def irmanet(*arguments):
    """A command in this process."""
    with redirect_stdout(io.StringIO()):
        assert main(list(map(str, arguments))) == 0


@dataclass
class Cost:
    """In megabytes, ``peak`` counts mapped cache files, which the system can drop, and ``own`` does not.

    ``all`` is the most that the process and its children held together, with mapped files.
    """

    seconds: float = 0.0
    peak: float = 0.0
    own: float = 0.0
    all: float = 0.0


def cost_of(*arguments):
    """Of a command as a user starts it."""
    cost, began = Cost(), time.perf_counter()
    command = [*IRMANET, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(TypeError, OSError, psutil.Error):  # A process that has just ended has no memory.
            cost.peak = megabytes("VmHWM", process.pid)
            cost.own = max(cost.own, megabytes("RssAnon", process.pid))
            family = [process.pid, *(child.pid for child in psutil.Process(process.pid).children())]
            cost.all = max(cost.all, sum(megabytes("VmRSS", pid) for pid in family))
        time.sleep(0.05)
    assert process.returncode == 0
    cost.seconds = time.perf_counter() - began
    return cost


def compare(work, ours, theirs, peer, unit="ms"):
    """Print two times for the same work, and how many times as fast irmanet is."""
    scale = {"ms": 1000, "s": 1}[unit]
    print(
        f"{work}: {ours * scale:.4g} {unit}; {peer} {theirs * scale:.4g} {unit}; {theirs / ours:.2f}x",
        flush=True,
    )
