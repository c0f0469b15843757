import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from irmanet.core.files import read_csv
from irmanet.core.journal import Journal
from irmanet.data.readers import parallel
from tests.harness import NETWORK

PREDICT = ("predict", "disk", "--out", "out/a.csv", "--probabilities", "--embeddings", "out/a.npz")
INDEX = ("index", "disk", "--out", "out")
TINY = NETWORK[1:]


def written(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@given(st.lists(st.binary(max_size=30), min_size=1, max_size=6), st.data())
def test_a_journal_that_is_torn_anywhere_gives_the_records_before_that(values, data):
    records = {bytes([number] * 16): value for number, value in enumerate(values, start=1)}
    with tempfile.TemporaryDirectory() as folder:
        journal, ends = Journal(Path(folder), "work"), {}
        for key, value in records.items():
            journal[key] = value
            (file,) = Path(folder).iterdir()
            ends[key] = file.stat().st_size
        cut = data.draw(st.integers(0, file.stat().st_size))
        file.write_bytes(file.read_bytes()[:cut] + data.draw(st.sampled_from([b"", b"\xaa" * 99])))
        again = Journal(Path(folder), "work")
        found = {key: again[key] for key in records if key in again}
        assert {key for key in records if ends[key] <= cut} <= found.keys()
        assert found.items() <= records.items()
        assert not any(key in Journal(Path(folder), "other work") for key in records)


@pytest.mark.parametrize("line", [PREDICT, INDEX])
def test_a_stopped_command_does_only_what_is_left_and_writes_the_same(irmanet, run, images, passes, line):
    Path("disk/0005-broken.png").write_text("no image")
    command = (line[0], run, *line[1:])
    passes.start(stop_after=15)
    irmanet(*command, expect=130)
    shutil.copy(images[-1], images[0])  # It was done, and has changed.
    passes.start()
    assert "14 of 21 files were done before" in irmanet(*command, expect=1).err
    assert passes.count == 6
    Path("out").rename("resumed")
    irmanet(*command, expect=1)
    assert written("resumed") == written()


def test_what_another_model_has_done_does_not_count(irmanet, run, trained, images, passes):
    passes.start(stop_after=15)
    irmanet("predict", trained("discriminant"), *PREDICT[1:], expect=130)
    passes.start()
    irmanet("predict", run, *PREDICT[1:])
    assert passes.count == 20


def test_index_reads_only_new_and_changed_files_and_equals_a_new_index(irmanet, run, images, passes):
    later = shutil.move(images[7], "later.png")
    irmanet("index", run, *INDEX[1:])
    shutil.move(later, images[7])
    shutil.copy(images[0], images[1])
    os.utime(images[2], (1, 1))
    Path(images[3]).unlink()
    passes.start()
    assert "17 of them were in it already" in irmanet("index", run, *INDEX[1:]).out
    assert passes.count == 2
    Path("out").rename("grown")
    irmanet("index", run, *INDEX[1:])
    assert written("grown") == written()
    passes.start()
    irmanet("index", run, *INDEX[1:], "--force")
    assert passes.count == 19


def test_the_number_of_cores_changes_no_bit(irmanet, run, images, monkeypatch):
    irmanet("predict", run, *PREDICT[1:])
    Path("out").rename("one")
    monkeypatch.setenv("IRMANET_READERS", "2")
    torch.set_num_threads(3)
    try:
        irmanet("predict", run, *PREDICT[1:])
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
    assert written("one") == written()


@pytest.mark.slow
def test_a_decoder_that_crashes_costs_one_file_in_each_command(work, irmanet, run, archive, monkeypatch):
    name = Path(read_csv(archive)[3]["image"]).name
    (work / "sitecustomize.py").write_text(
        f"from tests.data.readers import faults\nfaults.break_decoder_of({name!r})"
    )
    monkeypatch.syspath_prepend(work)
    shutil.rmtree("outputs/cache")  # Or training would find every image decoded.
    parallel._close_unused_workers()
    irmanet("predict", run, archive.parent, "--out", "a.csv", expect=1)
    assert [Path(row["image"]).name for row in read_csv(Path("a.csv")) if row["error"]] == [name]
    assert f"{name}: its decoder crashed" in irmanet("check", archive, expect=1).out
    assert "1 of 48 images" in irmanet("train", "data=table", f"data.file={archive}", *TINY, expect=1).err
    parallel._close_unused_workers()
