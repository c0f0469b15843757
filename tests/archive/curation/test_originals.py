"""Which file of an image an audit keeps. The copy's name always comes first."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from irmanet.archive.curation.archive import jpeg
from irmanet.archive.curation.duplicates import Version, with_duplicates
from irmanet.archive.curation.findings import Finding
from irmanet.data.copies import find_copies
from irmanet.data.image_store import count_pixels, identify
from irmanet.data.readers.images import read_working_copy
from irmanet.data.records import Record
from irmanet.data.sources import DemoSource

BILINEAR = Image.Resampling.BILINEAR


@pytest.fixture(scope="module")
def drawings(tmp_path_factory):
    records = DemoSource(name="demo", images=24, seed=0).read(tmp_path_factory.mktemp("demo"))
    return [Image.open(record.path).resize((640, 700)) for record in records[2:6]]


@pytest.fixture
def version(tmp_path, monkeypatch):
    monkeypatch.setenv("IRMANET_READERS", "0")

    def saved(name, image, side=None, **scores):
        image.save(path := tmp_path / name, compress_level=1)
        record = Record(name, "", path, {}, side, **next(identify([path]))._asdict())
        thumbnail = jpeg(Image.fromarray(read_working_copy(path)), 192)
        return Version(record, thumbnail, count_pixels(path), path.stat().st_size, **scores)

    return saved


def listed(versions, findings=(), labels=None):
    links = find_copies([version.record.signature for version in versions])
    found = with_duplicates(findings, links, versions.__getitem__, labels or [None] * len(versions))
    return [(finding.record.id, finding.other, finding.note) for finding in found]


@pytest.mark.parametrize(
    ("alter", "note"),
    [
        (lambda image: image.resize((480, 525)), "smaller"),
        (ImageOps.invert, "inverted"),
        (lambda image: image.rotate(8, BILINEAR), "rotated"),
        (lambda image: image.rotate(-6, BILINEAR, expand=True), "rotated"),
        (lambda image: image.crop((13, 0, 640, 700)).resize(image.size), "cropped"),
        (lambda image: ImageOps.autocontrast(image, cutoff=15), ""),
    ],
    ids=["smaller", "inverted", "rotated", "rotated and larger", "cropped", "windowed"],
)
def test_the_original_is_kept(drawings, version, alter, note):
    for image in drawings:
        assert listed([version("a.png", alter(image)), version("b.png", image)]) == [("a.png", "b.png", note)]


def test_a_png_is_kept_and_not_its_jpeg(drawings, version):
    assert listed([version("a.jpg", drawings[0]), version("b.png", drawings[0])]) == [("a.jpg", "b.png", "")]


def test_the_file_that_lies_like_the_archive_is_kept(drawings, version):
    copy = version("a.png", drawings[0].rotate(90, expand=True), rotated=1.2)
    assert listed([copy, version("b.png", drawings[0])]) == [("a.png", "b.png", "rotated")]


def test_the_archive_overrules_the_brightness_of_the_centre(drawings, version):
    copy, original = version("a.png", drawings[0], inverted=1), version("b.png", ImageOps.invert(drawings[0]))
    assert listed([copy, original]) == [("a.png", "b.png", "inverted")]


def test_of_equal_files_the_rightly_labelled_one_is_kept_and_conflicts_are_marked(drawings, version):
    files = [version("a.png", drawings[0], "test", mislabelled=True), version("b.png", drawings[0], "train")]
    assert listed(files, labels=["leg", "arm"]) == [
        ("a.png", "b.png", "the same pixels; crosses the split: test and train; labels disagree: leg and arm")
    ]


def test_no_finding_lists_the_file_that_is_kept(drawings, version):
    files = [version("a.png", drawings[0].reduce(2)), version("b.png", drawings[0])]
    findings = [Finding(files[1].record, "turned", 2.0), Finding(files[1].record, "label", 0.5, "arm")]
    assert listed(files, findings) == [
        ("a.png", "b.png", "smaller; the kept file may be turned; the kept file's likelier label is arm")
    ]


def test_one_of_several_blank_files_is_kept(version):
    blank = Image.fromarray(np.zeros((20, 20), np.uint8))
    files = [version(f"{at}.png", blank) for at in range(3)]
    assert [row[:2] for row in listed(files)] == [("1.png", "0.png"), ("2.png", "0.png")]
