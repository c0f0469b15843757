"""A disk that goes away must cost no result, and files that were deleted must still be dropped."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from irmanet.core.files import read_csv
from irmanet.data.readers import files
from irmanet.data.readers import images as reader
from irmanet.launch import shards, worker
from irmanet.models.annotator import Annotator
from irmanet.models.retrieval import Index

PREDICT = ("predict", "--out", "out/a.csv")
EMBED = ("predict", "--embeddings", "out/a.npz")
INDEX = ("index", "--out", "out")


@pytest.fixture
def command(work, irmanet, run, demo_table, monkeypatch):
    """Runs on ``disk/``, which holds two images, and six more below the mount point ``disk/mount``."""
    monkeypatch.setenv("IRMANET_READERS", "0")  # So that no file is read ahead of its turn.
    for number, source in enumerate(sorted(demo_table.parent.rglob("*.png"))[:8]):
        folder = work / ("disk" if number < 2 else f"disk/mount/{(number - 2) // 3}")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / f"{number}.png")
    return lambda line, *more, expect=0: irmanet(line[0], run, "disk", *line[1:], *more, expect=expect)


@pytest.fixture
def after_three_images(monkeypatch, passes):
    def schedule(*events):
        outputs, waiting = Annotator.outputs, list(events)

        def then_the_event(annotator, images):
            result = outputs(annotator, images)
            if passes.count >= 3 and waiting:
                waiting.pop(0)()
            return result

        passes.start()
        monkeypatch.setattr(Annotator, "outputs", then_the_event)

    return schedule


def unmount():
    Path("disk/mount").rename("away")
    Path("disk/mount").mkdir()


def mount():
    Path("disk/mount").rmdir()
    Path("away").rename("disk/mount")


def outputs():
    return {path.name: path.read_bytes() for path in Path("out").glob("[!.]*")}


def result_count(line):
    return len(Index.load(Path("out")).entries if line == INDEX else read_csv(Path("out/a.csv")))


@pytest.mark.parametrize("line", [PREDICT, EMBED, INDEX])
def test_unmounting_midway_keeps_the_output_and_the_work(command, passes, after_three_images, line):
    command(line)
    earlier = outputs()
    after_three_images(unmount)
    assert "5 of 8 files vanished" in command(line, "--force", expect=1).err
    assert outputs() == earlier
    mount()
    command(line, "--force")
    assert (passes.count, outputs()) == (8, earlier)


@pytest.mark.parametrize("line", [PREDICT, INDEX])
def test_running_again_before_the_disk_is_back_keeps_the_work(command, passes, after_three_images, line):
    after_three_images(unmount)
    command(line, expect=1)
    assert "Is a disk not mounted?" in command(line, expect=1).err
    assert not outputs()
    mount()
    command(line)
    assert (passes.count, result_count(line)) == (8, 8)


def test_unmounting_during_the_listing_writes_nothing(command, monkeypatch):
    contents = files._unseen_contents

    def then_unmount(folder, seen):
        listed = contents(folder, seen)
        if folder.name == "mount":
            unmount()
        return listed

    monkeypatch.setattr(files, "_unseen_contents", then_unmount)
    assert "vanished from disk/mount" in command(PREDICT, expect=1).err
    assert not outputs()


def test_unmounting_under_the_shards_keeps_the_output(command, passes, after_three_images, monkeypatch):
    def run_here(task, number):
        shards.run_shard(task.folders[number], shards.Order.parse(task.order))

    monkeypatch.setattr(worker.Task, "run", run_here)
    command(PREDICT)
    earlier = outputs()
    after_three_images(unmount)
    assert "vanished" in command(PREDICT, "--shards", "2", "hydra/launcher=basic", expect=1).err
    assert outputs() == earlier
    mount()
    command(PREDICT)
    assert passes.count == 8


def test_a_disk_that_fails_but_stays_mounted_keeps_the_output(command, monkeypatch):
    def failing(path, reduced):
        if "mount" in path.parts:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read_picture(path, reduced)

    command(PREDICT)
    earlier, read_picture = outputs(), reader.read_picture
    monkeypatch.setattr(reader, "read_picture", failing)
    assert "stays as it is" in command(PREDICT, expect=1).err
    assert outputs() == earlier


@pytest.mark.parametrize("line", [PREDICT, EMBED])
def test_predict_keeps_its_output_over_an_empty_mount_point_unless_forced(command, line):
    command(line)
    earlier = outputs()
    unmount()
    assert "--force" in command(line, expect=1).err
    assert outputs() == earlier
    command(line, "--force")
    assert outputs() != earlier


def test_index_keeps_the_entries_below_an_empty_mount_point_unless_forced(command):
    command(INDEX)
    unmount()
    Path("disk/mount/NOT_MOUNTED").touch()
    assert "Kept 6 " in command(INDEX, expect=1).out
    assert "Dropped 6 " in command(INDEX, "--force", expect=1).out


def test_index_keeps_a_folder_that_goes_after_its_last_new_file(irmanet, run, command, after_three_images):
    command(INDEX)
    new = [shutil.copy("disk/0.png", f"disk/mount/0/new{number}.png") for number in range(3)]
    after_three_images(unmount)
    irmanet("index", run, *new, "--out", "out")
    assert result_count(INDEX) == 11


@pytest.mark.parametrize("line", [PREDICT, INDEX])
def test_deleted_files_and_folders_are_dropped_without_a_question(command, line):
    command(line)
    Path("disk/mount/0/2.png").unlink()
    shutil.rmtree("disk/mount/1")
    command(line)
    assert result_count(line) == 4


def test_one_file_deleted_midway_is_reported_and_the_others_are_written(command, after_three_images):
    after_three_images(Path("disk/mount/1/7.png").unlink)
    assert "7.png" in command(PREDICT, expect=1).err
    assert [bool(row["error"]) for row in read_csv(Path("out/a.csv"))] == [False] * 7 + [True]


def test_a_broken_link_is_reported_and_stops_nothing(command):
    Path("disk/link.png").symlink_to("nowhere.png")
    command(PREDICT, expect=1)
    assert result_count(PREDICT) == 9
