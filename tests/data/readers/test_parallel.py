import multiprocessing
import os
import sys
import time
from itertools import count, islice
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from irmanet.data.readers import parallel
from irmanet.data.readers.images import UnreadableImageError, read_working_copy
from irmanet.data.readers.parallel import read_each
from irmanet.errors import IrmanetError
from tests.data.readers.faults import read_by_name
from tests.data.readers.image_files import GREY


@pytest.fixture(autouse=True)
def _three_readers(monkeypatch, tmp_path):
    monkeypatch.setenv("IRMANET_READERS", "3")
    monkeypatch.chdir(tmp_path)


def test_results_keep_their_order_and_only_a_few_files_are_read_ahead(capfd):
    asked = count()
    names, workers = zip(*islice(read_each(read_by_name, map(str, asked)), 100), strict=True)
    assert names == tuple(map(str, range(100)))
    assert next(asked) < 150
    assert len(set(workers) - {os.getpid()}) == 3
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_only_that_file(monkeypatch):
    monkeypatch.setenv("IRMANET_READ_SECONDS", "1")
    names = ["a", "crash", "b", "hang", "crash-once", "c"]
    results = dict(zip(names, read_each(read_by_name, names), strict=True))
    assert str(results.pop("crash")).startswith("crash: its decoder crashed")
    assert str(results.pop("hang")) == "hang: reading it took over 1 s (IRMANET_READ_SECONDS)."
    assert [name for name, _ in results.values()] == list(results)


def test_a_worker_that_died_while_unused_costs_nothing():
    psutil.Process(next(read_each(read_by_name, ["a"]))[1]).kill()
    assert next(read_each(read_by_name, ["b"]))[0] == "b"


def test_stopping_does_not_wait_for_a_hanging_file():
    results, began = read_each(read_by_name, ["a", "hang"]), time.monotonic()
    next(results)
    results.close()
    assert time.monotonic() - began < 30


def test_other_errors_reach_the_caller():
    with pytest.raises(MemoryError):
        list(read_each(read_by_name, ["memory"]))


def test_files_and_arrays_mix_and_names_stay_as_given(tmp_path, monkeypatch):
    for folder in ("one", "other"):  # The workers stay in the first.
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        Image.fromarray(GREY).save(f"{folder}.png")
        file, array, missing, odd = read_each(read_working_copy, [f"{folder}.png", GREY, "no.png", "a\0"])
        assert np.array_equal([file, array], [GREY, GREY])
        assert (missing.path, type(odd)) == (Path("no.png"), UnreadableImageError)


def _worker_of_a_fork():
    return next(read_each(read_by_name, ["a"]))[1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_daemon_such_as_a_dataloaders_worker_starts_new_workers():
    parents = _worker_of_a_fork()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(_worker_of_a_fork) != parents


@pytest.mark.parametrize(("cores", "gigabytes", "workers"), [(2, 24, 2), (64, 16, 8), (8, 1, 1)])
def test_workers_fit_the_memory_with_the_largest_images(monkeypatch, cores, gigabytes, workers):
    monkeypatch.setattr(parallel, "usable_cores", lambda: cores)
    monkeypatch.setattr(parallel, "usable_memory", lambda: gigabytes * 10**9)
    assert parallel.most_workers() == workers


def test_a_wrong_number_of_readers_is_named(monkeypatch):
    monkeypatch.setenv("IRMANET_READERS", "all")
    with pytest.raises(IrmanetError, match="IRMANET_READERS=all is not a whole number"):
        list(read_each(read_by_name, ["a"]))


def test_odd_settings_are_not_blamed_on_a_file(monkeypatch):
    parallel._close_unused_workers()
    monkeypatch.setattr(sys, "path", [*sys.path, Path("notebooks")])
    monkeypatch.setenv("IRMANET_READ_SECONDS", "99999999999")
    assert next(read_each(read_by_name, ["a"]))[0] == "a"
