import base64
import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from irmanet import Annotator
from irmanet.archive.explaining import overlay
from tests.marks import marked_images


@pytest.fixture
def image(work):
    Image.fromarray(marked_images(seed=0, count=1, side=120)[0][1]).save(work / "oblong.png")
    return work / "oblong.png"


def pictures_of(page):
    sources = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(source)))) for source in sources]


@pytest.mark.parametrize("method", ["network", "discriminant", "autoencoder"])
def test_the_page_shows_the_image_and_the_heat_map_that_python_gives(work, irmanet, trained, image, method):
    annotator = Annotator.load(trained(method))
    (said,) = annotator.predict(image)
    other = said.runners_up[0][0]
    for options, label in (((), None), (("--class", other), other)):
        irmanet("explain", trained(method), image, "--out", "out.html", *options)
        page, (found,) = (work / "out.html").read_text(), annotator.explain(image, label)
        _, plain, tinted = pictures_of(page)
        assert plain.shape == np.asarray(Image.open(image)).shape
        assert found.heat.max() == 1
        assert np.abs(tinted.astype(int) - overlay(found.pixels, found.heat)).mean() < 4  # It is a JPEG.
        assert f"<b>{said.label}</b>, with a confidence of {said.confidence:.1%}" in page
        assert f"Heat map for <b>{label or said.label}</b>" in page
        assert ('class="flag"' in page) == bool(said.flag)


def test_an_unreadable_file_is_reported_and_a_name_stays_text(work, irmanet, trained, image):
    (work / "damaged.png").write_text("damaged")
    named = shutil.copy(image, work / "<u>.png")
    ended = irmanet("explain", trained("network"), "damaged.png", named, "--out", "out.html", expect=1)
    assert "1 of 2 files could not be read" in ended.err
    page = (work / "out.html").read_text()
    assert ("&lt;u&gt;.png" in page, "<u>" in page, len(pictures_of(page))) == (True, False, 3)


def test_a_refusal_names_its_cause_and_writes_nothing(work, irmanet, trained, image):
    for method, options, cause in (
        ("forest", (), "forest has none"),
        ("network", ("--class", "elbow"), "no class 'elbow'. Name one of 11"),
    ):
        assert cause in irmanet("explain", trained(method), image, "--out", "o.html", *options, expect=1).err
        assert not (work / "o.html").exists()


def test_the_page_follows_the_rule_for_out(work, irmanet, trained, image):
    line = ("explain", trained("network"), "--out", "out.html")
    (work / "out.html").write_text("mine")
    assert "no record" in irmanet(*line, image, expect=1).err
    irmanet(*line, image, "--force")
    assert "stays as it is" in irmanet(*line, "typo.png", expect=1).err
    assert len(pictures_of((work / "out.html").read_text())) == 3


def test_a_class_is_named_by_its_code_or_by_terms_in_either_spelling(work, irmanet, trained, image):
    (said,) = Annotator.load(trained("network")).predict(image)
    bones = [label for label in said.probabilities if label.endswith("-700")]
    likeliest = max(bones, key=said.probabilities.get)
    for name, label in (
        ("1121110414700", "1121-110-414-700"),
        ("Left Knee; mediolateral", "1121-230-942-700"),
        ("musculoskeletal system", likeliest),
        ("musculosceletal system", likeliest),
    ):
        irmanet("explain", trained("network"), image, "--class", name, "--out", "out.html")
        assert f"Heat map for <b>{label}</b>" in (work / "out.html").read_text()
