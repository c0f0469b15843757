import re
import shutil
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from irmanet.archive.searching import distinct_endings
from irmanet.models.annotator import Annotator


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
