"""Stored results count while their file's bytes, and the way that it is read, are the same."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from irmanet.core.files import file_digest
from irmanet.core.tensor_files import read_tensors, write_tensors
from irmanet.models.retrieval import Index, storage
from tests.data.readers.image_files import FULL_WINDOW, GREY, TWELVE_BITS, save_dicom


@pytest.fixture
def index(work, irmanet, run):
    """Indexes ``disk/``. Two of its five files are of kinds that the last release may have read wrongly."""
    (work / "disk").mkdir()
    Image.fromarray(GREY).save("disk/a.bmp")
    Image.fromarray(GREY[::-1]).save("disk/b.png")
    save_dicom("disk/window.dcm", TWELVE_BITS, **FULL_WINDOW)
    save_dicom("disk/stretched.dcm", TWELVE_BITS)
    Image.fromarray(np.dstack([GREY, 0 * GREY])).save("disk/transparent.png")
    return lambda path="disk", expect=0: irmanet("index", run, path, "--out", "out", expect=expect)


def entries():
    return list(Index.load(Path("out")).entries)


def replace_at_same_size_and_time(path):
    before = Path(path).stat()
    Image.fromarray(~GREY).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Path(path).stat().st_size == before.st_size


def rewrite_in_format_3():
    tensors, notes = read_tensors(file := Path("out/index.safetensors"))
    lines = [f"{json.dumps([*entry[:7], Path(entry.path).stat().st_mtime_ns])}\n" for entry in entries()]
    tensors["entries"] = torch.tensor(list("".join(lines).encode()), dtype=torch.uint8)
    tensors["entry_ends"] = torch.tensor(list(map(len, lines))).cumsum(0)
    write_tensors(file, tensors, notes | {"format": 3})


@pytest.mark.parametrize("released", [False, True])
def test_a_file_replaced_at_the_same_size_and_time_is_noticed(index, released):
    index()
    if released:
        rewrite_in_format_3()
    replace_at_same_size_and_time("disk/a.bmp")
    assert list(map(storage.staleness, entries())) == ["changed"] + ["in place"] * 4
    index()
    assert entries()[0].file == file_digest(Path("disk/a.bmp"))


@pytest.mark.parametrize("named", ["disk", "disk/a.bmp"])
def test_a_restored_archive_is_hashed_once_and_not_annotated_again(index, passes, monkeypatch, named):
    index()
    shutil.copytree(Path("disk").rename("backup"), "disk")
    hashed = []
    monkeypatch.setattr(storage, "file_digest", lambda path: hashed.append(path) or file_digest(path))
    passes.start()
    index(named)
    index(named)
    assert (passes.count, len(hashed), len(entries())) == (0, 5, 5)


def test_of_a_released_index_only_files_that_may_read_differently_are_annotated_again(index, passes):
    index()
    rewrite_in_format_3()
    passes.start()
    index()
    assert passes.count == 2
    index()
    assert passes.count == 2


def test_of_a_released_journal_only_files_that_may_read_differently_are_annotated_again(
    index, passes, monkeypatch
):
    shutil.copy("disk/b.png", "disk/z.png")
    with monkeypatch.context() as released:
        released.setattr("irmanet.archive.prediction_cache.READER_VERSION", 2)
        passes.start(stop_after=5)
        index(expect=130)
    passes.start()
    assert "3 of 6 files were done before" in index().err
    assert passes.count == 3
