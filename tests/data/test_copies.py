"""The detector of copies, on synthetic images."""

import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter

from irmanet.data import copies, detail
from irmanet.data.copies import altered_hashes, copy_groups, find_copies, near_hashes, perceptual_hash
from irmanet.data.detail import detail_map
from irmanet.data.image_store import ImageStore, identify, pixel_digest
from irmanet.data.records import Record, by_name
from irmanet.data.seen import SeenImages
from irmanet.data.sources import DemoSource
from irmanet.data.splits import SplitSettings, find_leaks, make_benchmark_splits, make_splits
from irmanet.errors import IrmanetError

BILINEAR = Image.Resampling.BILINEAR
SPLIT = SplitSettings(validation=0.2, test=0.2, folds=1, refit=False, seed=0)


def as_jpeg(image):
    image.save(buffer := io.BytesIO(), "JPEG", quality=75)
    return Image.open(buffer)


def cropped(image, left=0.02, top=0.02, right=0.02, bottom=0.02):
    return image.crop(tuple(np.round(np.multiply((left, top, 1 - right, 1 - bottom), 2 * image.size))))


def windowed(image):
    return ImageOps.autocontrast(image, cutoff=12)


def texture(seed, shape=(160, 120), grain=2.0):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=shape), grain)
    return Image.fromarray((128 + 40 * noise / noise.std()).clip(0, 255).astype(np.uint8))


def record(name, image, split=None, **labels):
    pixels = np.asarray(image)
    hashes = {"perceptual_hash": perceptual_hash(pixels), "detail": detail_map(pixels)}
    return Record(str(name), "", Path(), labels, split, content=pixel_digest(pixels), **hashes)


def groups_of(images):
    return copy_groups(find_copies([record("", image).signature for image in images]))


ALTERATIONS = {
    "compressed": as_jpeg,
    "scaled": lambda image: image.resize((300, 400)),
    "with another gamma": lambda image: image.point(lambda grey: 255 * (grey / 255) ** 1.3),
    "rotated by a quarter": lambda image: image.rotate(90, expand=True),
    "rotated by 11 degrees": lambda image: image.rotate(11, BILINEAR),
    "rotated with white corners": lambda image: image.rotate(-7, BILINEAR, fillcolor=255),
    "rotated on a larger canvas": lambda image: image.rotate(6, BILINEAR, expand=True),
    "stretched and rotated": lambda image: image.resize((224, 224)).rotate(-14),
    "mirrored": ImageOps.mirror,
    "inverted": ImageOps.invert,
    "cropped on one side": lambda image: cropped(image, 0.02, 0, 0, 0),
    "cropped on all sides": cropped,
    "in a narrower window": windowed,
    "all at once": lambda image: ImageOps.invert(
        windowed(cropped(ImageOps.mirror(image).rotate(9, BILINEAR)))
    ),
}


@pytest.fixture(scope="module")
def drawings(tmp_path_factory):
    """Two of each view. Some views are each other's mirror images."""
    records = DemoSource(name="demo", images=24, seed=0).read(tmp_path_factory.mktemp("demo"))
    return [Image.open(record.path).copy() for record in records]


@pytest.mark.parametrize("kind", ALTERATIONS)
def test_each_copy_is_found_and_no_similar_drawing(drawings, kind):
    assert groups_of([*drawings, *map(ALTERATIONS[kind], drawings)]) == [[at, at + 24] for at in range(24)]


def test_small_images_that_were_rotated_without_interpolation_are_found():
    sources = [texture(seed, (64, 64), grain=0.8) for seed in range(8)]
    rotated = [as_jpeg(image.rotate(5 + 3 * at)) for at, image in enumerate(sources)]
    assert groups_of([*sources, *rotated]) == [[at, at + 8] for at in range(8)]


@settings(max_examples=25)
@given(st.integers(0, 999), st.floats(-180, 180), st.booleans(), st.booleans(), st.sampled_from([0, 0.02]))
def test_a_copy_is_found_at_any_angle(seed, angle, mirrored, inverted, crop):
    copy = cropped(texture(seed).rotate(angle, BILINEAR), crop, 0, 0, 0)
    copy = ImageOps.mirror(copy) if mirrored else copy
    assert groups_of([texture(seed), texture(seed + 1), ImageOps.invert(copy) if inverted else copy]) == [
        [0, 2]
    ]


def test_a_common_frame_or_a_plain_picture_makes_no_copies(drawings):
    framed = [ImageOps.expand(ImageOps.expand(image.resize((100, 100)), 60), 9, 255) for image in drawings]
    ramps = [np.tile(np.linspace(0, top, 64), (64, 1)).astype(np.uint8) for top in (0, 100, 200)]
    assert groups_of([*framed, *ramps]) == []


def test_the_same_filled_corners_make_no_copies(drawings):
    assert groups_of([image.resize((128, 128)).rotate(15, fillcolor=255) for image in drawings]) == []


def test_a_mirrored_copy_of_a_mostly_flat_image_is_found_by_its_hash():
    image = ImageOps.expand(texture(0, (60, 60)), (20, 30, 120, 110))
    assert detail_map(np.asarray(image)) is None
    assert groups_of([image, texture(1), ImageOps.mirror(image)]) == [[0, 2]]


def test_all_of_many_copies_of_an_image_are_linked():
    images = [texture(seed).rotate(angle, BILINEAR) for seed in (0, 1) for angle in range(-15, 15)]
    assert groups_of(images) == [list(range(30)), list(range(30, 60))]


def test_copies_are_found_through_the_inverted_file_of_a_large_data_set(monkeypatch):
    monkeypatch.setattr(detail, "_LIST_SIZE", 40)
    monkeypatch.setattr(detail, "_LISTS_SEARCHED", 3)
    images = [texture(seed, (64, 64), grain=1.2) for seed in range(200)]
    assert groups_of([*images, *map(ImageOps.mirror, images[:5])]) == [[at, at + 200] for at in range(5)]


def test_similar_images_cause_few_alignments_in_vain(drawings, monkeypatch):
    tried = []
    monkeypatch.setattr(copies, "align", lambda *pair: tried.append(pair))
    monkeypatch.setattr(copies, "_FAILURES_IN_ALL", 0)
    groups_of([drawings[0].rotate(angle, BILINEAR) for angle in range(0, 160, 5)])
    assert len(tried) == 32 / 8


def test_altered_hashes_are_those_of_the_altered_images():
    rotated = [texture(0), *(texture(0).transpose(how) for how in Image.Transpose)]
    hashes = [perceptual_hash(np.asarray(image)) for image in (*rotated, *map(ImageOps.invert, rotated))]
    links = near_hashes([*hashes[1:], *altered_hashes(hashes[0])])
    assert sorted(position for link in links for position in link[:2]) == list(range(30))


@pytest.mark.parametrize("count", [2, 300, 3000])
@settings(max_examples=6)
@given(st.integers(0, 2**32), st.integers(0, 110))
def test_near_hashes_are_found_among_many_without_comparing_all(count, seed, flips):
    rng = np.random.default_rng(seed)
    hashes = rng.integers(256, size=(count, 128), dtype=np.uint8)
    hashes[-1] = hashes[0] ^ np.packbits(rng.permutation(1024) < flips)
    ((*pair, agreement),) = near_hashes([row.tobytes() for row in hashes])
    assert (sorted(pair), agreement) == ([0, count - 1], 1 - flips / 1024)


def test_the_store_gives_the_same_hashes_when_it_knows_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("IRMANET_READERS", "0")
    texture(0).save(path := tmp_path / "image.png")
    first, again = (list(ImageStore(tmp_path).admit([path], reduced=False)) for _ in range(2))
    assert first == again == list(identify([path]))
    assert first[0].detail


def test_a_seeded_split_keeps_augmented_copies_in_one_split():
    kinds = ("compressed", "mirrored", "rotated by 11 degrees")
    records = [record(f"{at} {kind}", ALTERATIONS[kind](texture(at))) for at in range(12) for kind in kinds]
    splits = np.reshape(make_splits(records, SPLIT)[0].names(36), (12, 3))
    assert (splits == splits[:, :1]).all()
    assert set(splits[:, 0]) == {"train", "val", "test"}


def test_a_leak_is_named_with_its_copy_and_not_with_another_image_of_that_patient():
    tested = [replace(record(f"test{at}", texture(at), "test"), patient="P") for at in range(3)]
    trained = [record("copy", texture(1).rotate(10), "train"), record("other", texture(9), "train")]
    assert [(leak.record.id, leak.reason) for leak in find_leaks([*tested, *trained])] == [
        ("copy", "in train, but the same picture as test1 in test")
    ]


@pytest.mark.parametrize("folds", [1, 4])
def test_leaving_out_an_altered_copy_of_a_test_image_moves_no_other_image_of_irma(folds):
    images = [texture(0), as_jpeg(texture(0)), cropped(texture(0)), *map(texture, range(1, 21))]
    listed = by_name(
        record(at, image, "train" if at else "test", irma_code="1121-127-700-500")
        for at, image in enumerate(images)
    )
    leaks, chosen = find_leaks(listed), SPLIT.model_copy(update={"folds": folds})
    assert [(leak.record.id, leak.keeps_place) for leak in leaks] == [("1", False), ("2", True)]
    before = make_splits([listed[0], *listed[2:]], chosen, near_copies=False)
    after = make_benchmark_splits([listed[0], *listed[3:]], leaks, chosen)
    assert [split.names(21) for split in after] == [
        np.delete(split.names(22), 1).tolist() for split in before
    ]


def test_stored_and_inherited_images_are_recognised_in_their_altered_copies(tmp_path):
    earlier = SeenImages.of([record("first", texture(0))])
    SeenImages.of([record("blank", Image.new("L", (20, 20))), record("second", texture(1))], [earlier]).save(
        tmp_path
    )
    others = [record(at, ALTERATIONS["all at once"](texture(at))) for at in range(3)]
    assert [(item.record.id, item.reason) for item in SeenImages.load(tmp_path).among(others)] == [
        ("0", "the model was trained on it, as first"),
        ("1", "the model was trained on it, as second"),
    ]


@pytest.mark.parametrize("count", [1, 6])
def test_seen_images_of_format_1_are_recognised_mirrored_and_inverted(tmp_path, count):
    trained = [record(at, texture(at)) for at in range(count)]
    images = {image.id: [image.content, image.perceptual_hash.hex()] for image in trained}
    stored = {"format": 1, "salt": "00", "patients": [], "images": images, "inherited": []}
    (tmp_path / "seen.json").write_text(json.dumps(stored))
    others = [texture(9), as_jpeg(texture(0)), ImageOps.invert(ImageOps.mirror(texture(0)))]
    for at, image in enumerate(others):
        assert len(SeenImages.load(tmp_path).among([record("new", image), record("x", texture(8))])) == (
            at > 0
        )


def test_missing_detail_maps_are_refused(tmp_path):
    SeenImages.of([record("first", texture(0))]).save(tmp_path)
    (tmp_path / "seen.bin").unlink()
    with pytest.raises(IrmanetError, match=r"seen\.bin is missing or cut short"):
        SeenImages.load(tmp_path)
