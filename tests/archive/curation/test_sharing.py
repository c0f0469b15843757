"""audit, suggest and ``train experiment=best`` share what they decode and embed."""

from collections import Counter
from contextlib import chdir, contextmanager

import pytest
import torch
from PIL import Image

from irmanet import ops
from irmanet.archive.curation.archive import Archive
from irmanet.core.files import read_csv, write_csv
from irmanet.data.readers import images
from irmanet.data.records import Record
from irmanet.errors import IrmanetError
from irmanet.launch.best_recipe import best_recipe
from irmanet.models.backbone import Backbone
from tests.archive.curation.recipe import TINY_RECIPE

IMAGES = 18


@contextmanager
def counting():
    """Count each decoded file, each image whose field is sought, and each field that the backbone sees."""
    done, decode, find_field, embed = Counter(), images._decoded, ops.exposed_field, Backbone.field_features

    def decoding(path, reduced):
        done["decoded", path.name] += 1
        return decode(path, reduced)

    def finding_field(batch, search):
        done.update(("field", hash(image.numpy().tobytes())) for image in batch)
        return find_field(batch, search)

    def embedding(backbone, batch, size, every_tap):
        done.update(("embedded", size, hash(field.numpy().tobytes())) for field in batch if field.any())
        return embed(backbone, batch, size, every_tap)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IRMANET_READERS", "0")
        patch.setattr("irmanet.launch.best_recipe.OVERRIDES", TINY_RECIPE)
        patch.setattr(images, "_decoded", decoding)
        patch.setattr(ops, "exposed_field", finding_field)
        patch.setattr(Backbone, "field_features", embedding)
        yield done


def count_of(kind, done):
    return sum(count for key, count in done.items() if key[0] == kind)


@pytest.fixture(scope="module")
def table(tmp_path_factory, demo_table):
    """Images that no warm cache holds."""
    folder, rows = tmp_path_factory.mktemp("images"), read_csv(demo_table)[:IMAGES]
    for at, row in enumerate(rows):
        Image.open(demo_table.parent / row["image"]).resize((70, 80)).save(folder / f"{at}.png")
    write_csv(folder / "labels.csv", ("image", "label"), ((f"{at}.png", at % 2) for at in range(IMAGES)))
    return folder / "labels.csv"


@pytest.fixture(scope="module")
def run_in_order(tmp_path_factory, warm, irmanet, table):
    data = ("data=table", f"data.file={table}", "scheme=label", "split.test=0", "split.folds=1")
    commands = {
        "audit": ("audit", table, "--out", "audit"),
        "suggest": ("suggest", table.parent, "--count", 3, "--out", "next.csv"),
        "train": (
            "train",
            *TINY_RECIPE,
            *data,
            "split.validation=0",
            "hydra.run.dir=run",
        ),
    }

    def run(*names):
        folder, work = warm(tmp_path_factory.mktemp("order")), {}
        for name in names:
            with chdir(folder), counting() as work[name]:
                irmanet(*commands[name])
        return folder, work

    return run


@pytest.fixture(scope="module")
def audit_first(run_in_order):
    return run_in_order("audit", "suggest", "train")


@pytest.fixture(scope="module")
def train_first(run_in_order):
    return run_in_order("train", "suggest", "audit")


@pytest.fixture
def archive_of(table, tmp_path):
    def read(numbers, root="outputs"):
        listed = [Record(str(at), "", table.with_name(f"{at}.png"), {}) for at in numbers]
        return Archive(listed, best_recipe(tmp_path / root), [48])

    return read


def test_in_either_order_nothing_in_common_is_computed_twice(audit_first, train_first):
    audit, train = audit_first[1]["audit"], train_first[1]["train"]
    common = audit & train
    assert count_of("decoded", common) == count_of("field", common) == IMAGES
    assert count_of("embedded", common) >= IMAGES
    for _, work in (audit_first, train_first):
        assert work["audit"] + work["suggest"] + work["train"] == audit | train


@pytest.mark.parametrize("file", ["run/model/weights.safetensors", "audit/findings.csv", "next.csv"])
def test_results_do_not_depend_on_the_order(audit_first, train_first, file):
    assert (audit_first[0] / file).read_bytes() == (train_first[0] / file).read_bytes()


def test_a_large_archive_keeps_no_pixels_and_still_shares_its_features(
    run_in_order, train_first, monkeypatch
):
    monkeypatch.setattr("irmanet.archive.curation.archive._MOST_TO_KEEP_PIXELS", IMAGES - 1)
    monkeypatch.setattr("irmanet.archive.curation.archive._UNSTORED_AT_ONCE", 7)
    folder, work = run_in_order("audit", "train")
    assert count_of("embedded", work["audit"] & work["train"]) == 0
    assert count_of("decoded", work["train"]) == count_of("decoded", train_first[1]["train"])
    for file in ("run/model/weights.safetensors", "audit/findings.csv"):
        assert (folder / file).read_bytes() == (train_first[0] / file).read_bytes()


def test_a_large_archive_is_decoded_once_for_its_features_and_not_opened_again(archive_of, monkeypatch):
    monkeypatch.setattr("irmanet.archive.curation.archive._MOST_TO_KEEP_PIXELS", 0)
    with counting() as done:
        archive_of(range(3)).features(48, range(3))
        monkeypatch.setattr("irmanet.data.image_store.file_digest", None)
        archive_of(range(3)).features(48, range(3))
    assert [count_of(kind, done) for kind in ("decoded", "field", "embedded")] == [3, 3, 3]


def test_a_file_that_changes_before_it_is_decoded_again_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("irmanet.archive.curation.archive._MOST_TO_KEEP_PIXELS", 0)
    Image.new("L", (40, 40), 1).save(path := tmp_path / "a.png")
    with counting():
        archive = Archive([Record("a", "", path, {})], best_recipe(tmp_path), [])
        Image.new("L", (40, 40), 2).save(path)
        with pytest.raises(IrmanetError, match="changed while the command ran"):
            archive.features(48, [0])


def test_another_subset_and_order_embeds_only_its_new_images(archive_of):
    with counting() as done:
        archive_of([0, 1, 2]).features(48, range(3))
        mixed = archive_of([3, 2, 0]).features(48, range(3))
        assert count_of("embedded", done) == 4
        assert torch.equal(mixed, archive_of([3, 2, 0], "cold").features(48, range(3)))


def test_an_interrupted_command_keeps_its_finished_batches(archive_of):
    with counting() as done, pytest.MonkeyPatch.context() as patch:
        embed = Backbone.field_features

        def stopping(*arguments):
            if count_of("embedded", done):
                raise KeyboardInterrupt
            return embed(*arguments)

        patch.setattr(Backbone, "field_features", stopping)
        with pytest.raises(KeyboardInterrupt):
            archive_of(range(8)).features(48, range(8))
        patch.undo()
        archive_of(range(8)).features(48, range(8))
    assert count_of("embedded", done) == count_of("decoded", done) == 8


def test_a_damaged_entry_is_computed_again(archive_of, tmp_path):
    with counting():
        before = archive_of([0]).features(48, [0])
        (entry,) = tmp_path.glob("outputs/cache/images-*/features-*/*/*")
        entry.write_bytes(bytes(entry.stat().st_size))
        assert torch.equal(archive_of([0]).features(48, [0]), before)


def test_features_do_not_depend_on_how_many_images_are_missing(archive_of, monkeypatch):
    """On hardware whose rounding depends on the size of a batch."""
    embed = Backbone.field_features
    monkeypatch.setattr(
        Backbone, "field_features", lambda self, batch, *rest: embed(self, batch, *rest) + len(batch)
    )
    with counting():
        alone, together = archive_of([0]).features(48, [0]), archive_of([0, 1], "cold").features(48, [0, 1])
    assert torch.equal(alone[0], together[0])
