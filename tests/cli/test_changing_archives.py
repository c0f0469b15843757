import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from irmanet.core.files import read_csv
from irmanet.core.tensor_files import read_tensors, write_tensors
from irmanet.data.drawing import pixels_or_blank
from irmanet.models.retrieval import Index


@pytest.fixture
def run(trained):
    return trained("network")


@pytest.fixture
def images(work, irmanet, run, demo_table):
    """Twelve indexed images in three folders, and beside them a query."""
    sources = sorted((demo_table.parent / "images").iterdir())
    paths = [work / f"disk/{number // 4}/{number:02}.png" for number in range(12)]
    for source, path in zip(sources, [*paths, work / "query.png"], strict=False):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, path)
    irmanet("index", run, "disk", "--out", "index")
    return paths


@pytest.fixture
def matches(irmanet, run):
    def search(top):
        said = irmanet("search", run, "query.png", "--index", "index", "--top", top, "--out", "out.csv").err
        return [Path(row["match"]) for row in read_csv(Path("out.csv"))], said

    return search


def indexed():
    return sorted(Path(entry.path) for entry in Index.load(Path("index")).entries)


def test_search_passes_over_deleted_and_changed_files_but_not_touched_ones(images, matches):
    ranked, _ = matches(12)
    for path in (*ranked[:7], ranked[-1]):
        path.unlink()
    ranked[7].write_bytes(ranked[7].read_bytes()[::-1])
    os.utime(ranked[8], (1, 1))
    found, said = matches(2)
    assert (found, "Passed over 8 " in said) == (ranked[8:10], True)
    assert matches(12)[0] == ranked[8:11]


def test_an_archive_that_is_away_is_still_ranked_and_drawn_as_not_found(work, irmanet, run, images, matches):
    ranked, _ = matches(3)
    (work / "disk").rename(work / "away")
    found, said = matches(3)
    assert (found, "None of the indexed files" in said) == (ranked, True)
    irmanet("search", run, "query.png", "--index", "index", "--out", "page.html")
    page = (work / "page.html").read_text()
    assert (page.count("file not found"), page.count("data:image")) == (5, 1)
    assert pixels_or_blank(images[0]).mean() > 200


def test_indexing_again_drops_deleted_and_changed_files(work, irmanet, run, images):
    images[0].unlink()
    images[1].write_text("no longer an image")
    os.utime(images[2], (1, 1))
    assert "Dropped 2 " in irmanet("index", run, "query.png", "--out", "index").out
    assert indexed() == [*images[2:], work / "query.png"]
    shutil.rmtree(work / "disk/2")
    irmanet("index", run, "disk", "--out", "index", expect=1)
    assert indexed() == [*images[2:8], work / "query.png"]


def test_an_unmounted_archive_keeps_its_entries_and_a_moved_one_is_not_doubled(work, irmanet, run, images):
    (work / "disk").rename(work / "moved")
    (work / "disk").mkdir()
    for _ in range(2):
        assert "Kept 12 " in irmanet("index", run, "disk", "query.png", "--out", "index").out
    irmanet("index", run, "moved", "--out", "index")
    assert indexed() == sorted([*work.glob("moved/*/*"), work / "query.png"])


def test_a_format_1_index_is_searched_unchanged_and_added_to(work, irmanet, run, images, matches):
    ranked, _ = matches(12)
    tensors, notes = read_tensors(file := work / "index/index.safetensors")
    entries = [[*entry[:4], None] for entry in Index.load(file.parent).entries]
    tensors["entries"] = torch.tensor(list(json.dumps(entries).encode()), dtype=torch.uint8)
    write_tensors(file, tensors, notes | {"format": 1})
    stored = file.read_bytes()
    ranked[0].unlink()
    assert (matches(12)[0], file.read_bytes()) == (ranked[1:], stored)
    assert "holds 12" in irmanet("index", run, "query.png", "--out", "index").out


def test_force_replaces_another_models_index_and_nothing_beside_it(work, irmanet, trained, images):
    (work / "index/notes.txt").write_text("mine")
    line = ("index", trained("autoencoder"), "query.png", "--out", "index")
    assert "--force" in irmanet(*line, expect=1).err
    assert indexed() == images
    irmanet(*line, "--force")
    assert (indexed(), (work / "index/notes.txt").read_text()) == ([work / "query.png"], "mine")
