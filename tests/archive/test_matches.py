import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from irmanet.archive import searching
from irmanet.archive.searching import distinct_endings
from irmanet.core.files import read_csv
from irmanet.models.annotator import Annotator
from irmanet.models.retrieval import Index
from irmanet.models.retrieval.storage import staleness


@given(st.lists(st.lists(st.sampled_from("abc"), min_size=1, max_size=4), min_size=1, max_size=8))
def test_captions_are_the_shortest_endings_that_tell_files_apart(parts):
    paths = [Path("/", *one) for one in parts]
    for path, ending in zip(paths, distinct_endings(paths), strict=True):
        tail, others = Path(ending).parts, [other.parts for other in paths if other != path]
        assert path.parts[-len(tail) :] == tail
        assert not any(other[-len(tail) :] == tail for other in others)
        assert len(tail) == 1 or any(other[1 - len(tail) :] == tail[1:] for other in others)


def test_a_search_says_which_labels_are_predicted_and_shows_the_flag(work, irmanet, trained, demo_table):
    run, noise = trained("autoencoder"), work / "noise.png"
    Image.effect_noise((64, 64), 200).save(noise)
    flag = Annotator.load(run).predict(noise)[0].flag
    shutil.copytree(run / "index", "copied")
    irmanet("index", run, *sorted(demo_table.parent.glob("images/*"))[:5], "--out", "archive")
    for index, origin in ((run / "index", "given"), ("copied", "given"), ("archive", "predicted")):
        query, *matches = irmanet("search", run, noise, "--index", index).out.splitlines()
        assert re.search(rf"\(predicted, \d+%, {flag}\)$", query)
        assert [line.rpartition("  ")[2] for line in matches] == [f"({origin})"] * 5


@pytest.mark.slow
def test_the_terminal_marks_the_query_itself_and_says_why_a_later_match_is_nearer(work, irmanet, trained):
    run = trained("best")
    image = Path(Index.load(run / "index").entries[0].path)
    Image.open(image).rotate(180).save("down.png")
    ended = irmanet("search", run, image, shutil.copy(image, "copy.png"), "down.png", "--top", 30)
    assert re.findall(r"1\. 0\.0000 .*\(given, (.*)\)", ended.out) == [
        "the query itself",
        "a copy of the query",
    ]
    assert re.findall(r"(\S+): .* undone: (.*)  \(", ended.out) == [("down.png", "upside down")]
    assert ended.err.count("a later match can be nearer") == 1
    assert "nearer" not in irmanet("search", run, image, "--top", 1).err


def test_of_an_unmounted_archive_only_a_few_files_are_checked(work, irmanet, run, monkeypatch):
    """One file is on another disk, and must not send the search through all the others."""
    index = Index.load(run / "index")
    local, rows = index.entries[0], [at % len(index.entries) for at in range(3000)]
    entries = [local, *(local._replace(path=f"{work}/disk/{at}.png") for at in range(1, len(rows)))]
    large = replace(index, entries=entries, embeddings=index.embeddings[rows], classes=index.classes[rows])
    large.save(work / "index")
    checked = []
    monkeypatch.setattr(searching, "staleness", lambda entry: checked.append(entry) or staleness(entry))
    assert "not mounted" in irmanet("search", run, local.path, "--index", "index", "--out", "found.csv").err
    assert len(read_csv(work / "found.csv")) == 5
    assert len(checked) < 100
