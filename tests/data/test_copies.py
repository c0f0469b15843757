import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from irmanet.data.copies import copy_pairs, perceptual_hash
from irmanet.data.dataset import read_dataset
from irmanet.data.image_store import identify
from irmanet.data.sources import DemoSource, IrmaSource
from irmanet.data.splits import SplitSettings
from irmanet.fingerprints import fingerprint
from irmanet.readers.images import read_working_copy


def as_jpeg(pixels, quality):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def pairs_of(images):
    return {tuple(sorted(pair)) for pair in copy_pairs([perceptual_hash(pixels) for pixels in images])}


@pytest.fixture(scope="module")
def drawings(tmp_path_factory):
    records = DemoSource(name="demo", images=60, seed=0).read(tmp_path_factory.mktemp("demo"))
    return [read_working_copy(record.path) for record in records]


@pytest.mark.parametrize(
    "change",
    [
        lambda pixels: as_jpeg(pixels, 75),
        lambda pixels: np.asarray(Image.fromarray(pixels).resize((300, 400))),
        lambda pixels: (255 * (pixels / 255) ** 1.3).astype(np.uint8),
    ],
    ids=["compressed", "scaled", "windowed"],
)
def test_each_copy_is_found_and_no_similar_drawing(drawings, change):
    assert pairs_of([*drawings, *map(change, drawings)]) == {(at, at + 60) for at in range(60)}


def test_a_common_frame_or_a_plain_picture_makes_no_copies(drawings):
    framed = [np.pad(np.asarray(Image.fromarray(pixels).resize((100, 100))), 60) for pixels in drawings]
    ramps = [np.tile(np.linspace(0, top, 64), (64, 1)).astype(np.uint8) for top in (0, 0, 100, 200)]
    assert pairs_of([*(np.pad(pixels, 9, constant_values=255) for pixels in framed), *ramps]) == set()


@given(st.integers(0, 2**32), st.integers(0, 110), st.sampled_from([2, 300, 3000]))
def test_near_hashes_are_found_among_many_without_comparing_all(seed, flips, count):
    rng = np.random.default_rng(seed)
    hashes = rng.integers(256, size=(count, 128), dtype=np.uint8)
    hashes[-1] = hashes[0] ^ np.packbits(rng.permutation(1024) < flips)
    assert {frozenset(pair) for pair in copy_pairs([row.tobytes() for row in hashes])} == {
        frozenset((0, count - 1))
    }


def test_the_irma_sample_keeps_its_pixels_and_folds_and_no_chest_is_a_copy(real_data):
    source = IrmaSource(name="irma", root=real_data / "irma-sample")
    dataset = read_dataset(source, source.listed(), identify).without_leaks()
    records = dataset.records
    folds = dataset.splits(SplitSettings(validation=0.1, test=0.2, folds=10, refit=True, seed=0))
    assert (len(records), dataset.content) == (800, "ef4d52e8357a8be91c8413fc8c281685")
    assert fingerprint([split.val.tolist() for split in folds]) == "4519559ebd9315cebb2514bcd4c9925e"
    # Each is one exposure in two windows, and lies within the training images.
    assert {
        frozenset(records[at].id for at in pair) for pair in copy_pairs([r.perceptual_hash for r in records])
    } == {frozenset(("12060", "12255")), frozenset(("741911", "741913"))}
