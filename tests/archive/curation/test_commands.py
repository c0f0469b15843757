"""audit and suggest, with a tiny backbone of random weights on synthetic images."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from irmanet import Annotator
from irmanet.archive.curation.archive import jpeg
from irmanet.archive.curation.findings import Audit, Finding
from irmanet.archive.curation.reporting import write_audit
from irmanet.core.files import read_csv, write_csv
from irmanet.data.records import Record
from irmanet.data.sources import FolderSource
from irmanet.irma import Scheme
from irmanet.models.backbone import Backbone
from tests.archive.curation.recipe import TINY_RECIPE

MARKUP = "<img src=x onerror=alert(1)>"
TINY_BEST = (*TINY_RECIPE, "data=table", "scheme=label")


@pytest.fixture(autouse=True)
def _tiny_backbone(monkeypatch):
    monkeypatch.setattr("irmanet.launch.best_recipe.OVERRIDES", TINY_RECIPE)
    monkeypatch.setattr("irmanet.archive.curation.audit._MOST_ALTERED", 24)


@pytest.fixture
def images(archive):
    return sorted(archive.parent.rglob("*.png"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def filled(table, labels):
    rows = read_csv(table)
    write_csv(table, ("image", "label"), ((row["image"], labels(at, row)) for at, row in enumerate(rows)))


def test_an_audit_finds_each_kind_and_changes_no_file(irmanet, archive, images, work, monkeypatch):
    Image.open(images[0]).rotate(90, expand=True).save(archive.parent / "z-copy.jpg", quality=90)
    ImageOps.invert(Image.open(images[1])).save(images[1])
    Image.new("L", (64, 64), 30).save(archive.parent / "blank.png")
    (archive.parent / "cut.png").write_bytes(images[2].read_bytes()[:99])
    rows = [(row["image"], row["irma_code"]) for row in read_csv(archive)]
    extra = [(name, rows[0][1]) for name in ("z-copy.jpg", "blank.png", "cut.png")]
    write_csv(archive, ("image", "label"), [*rows[:5], (rows[5][0], MARKUP), *rows[6:], *extra])
    before = contents(archive.parent)
    irmanet("audit", archive, "--out", "audit")
    found = {(row["kind"], row["image"], row["other"]) for row in read_csv(work / "audit/findings.csv")}
    assert found >= {
        ("label", *rows[5]),
        ("inverted", images[1].relative_to(archive.parent).as_posix(), ""),
        ("outlier", "blank.png", ""),
        ("unreadable", "cut.png", ""),
    }
    assert [{*pair} for kind, *pair in found if kind == "duplicate"] == [{"z-copy.jpg", rows[0][0]}]
    notes = {
        row["image"]: row["note"] for row in read_csv(work / "audit/findings.csv") if row["kind"] == "label"
    }
    assert "; labels.csv, line 7" in notes[rows[5][0]]
    assert contents(archive.parent) == before
    page = (work / "audit/audit.html").read_text()
    assert MARKUP not in page
    assert "&lt;img src=x" in page

    first = contents(work / "audit")
    monkeypatch.setattr(Backbone, "field_features", lambda *_: pytest.fail("it embedded again"))
    irmanet("audit", archive, "--out", "audit")
    assert contents(work / "audit") == first


def test_an_audit_takes_no_number_for_a_class(irmanet, archive, work):
    filled(archive, lambda at, row: at + 0.5)
    irmanet("audit", archive, "scheme=regression", "scheme.column=label", "--out", "audit")
    assert not [row for row in read_csv(work / "audit/findings.csv") if row["kind"] == "label"]
    assert "The labels are numbers" in (work / "audit/audit.html").read_text()


def test_small_and_unlabelled_archives_get_a_result_or_a_clear_message(irmanet, images, work):
    (work / "few").mkdir()
    assert "holds no images" in irmanet("audit", "few", "--out", "audit", expect=1).err
    assert "no image files" in irmanet("suggest", "few", "--count", 3, "--out", "1.csv", expect=1).err
    shutil.copy(images[0], work / "few")
    assert "unrelated patients or pictures" in irmanet("audit", "few", "--out", "audit").out
    assert "Every readable image" in irmanet("suggest", "few", "--count", 3, "--out", "1.csv").out
    assert read_csv(work / "1.csv") == [{"image": f"few/{images[0].name}", "label": ""}]
    for image in images[1:18]:
        shutil.copy(image, work / "few")
    assert "No image has a label" in irmanet("audit", "few", "--out", "audit").out
    write_csv(work / "one.csv", ("image", "part"), ((f"few/{image.name}", "hand") for image in images[:18]))
    assert "the same label" in irmanet("audit", "one.csv", "--out", "audit").out


def test_rounds_keep_the_users_rows_and_end_in_a_table_that_trains(irmanet, archive, work):
    truth = {f"archive/{row['image']}": row["irma_code"][9] for row in read_csv(archive)}
    assert "cannot tell yet" in irmanet("suggest", "archive", "--count", 16, "--out", "1.csv").out
    assert (work / "1.html").read_text().count("<img") == 16
    filled(work / "1.csv", lambda at, row: {0: "", 1: "=only one"}.get(at, truth[row["image"]]))
    assert (
        "is an input"
        in irmanet(
            "suggest", "archive", "--labels", "1.csv", "--count", 4, "--out", "1.csv", "--force", expect=1
        ).err
    )
    assert (
        "1 earlier rows"
        in irmanet("suggest", "archive", "--labels", "1.csv", "--count", 4, "--out", "2.csv").out
    )
    rows = read_csv(work / "2.csv")
    assert rows[:16] == read_csv(work / "1.csv")
    assert [row["label"] for row in rows[16:]] == [""] * 4
    assert len({row["image"] for row in rows}) == 20
    irmanet("train", *TINY_BEST, "data.file=2.csv", "split.folds=2", "hydra.run.dir=run")


def test_a_table_as_a_spreadsheet_saves_it_keeps_its_columns_and_may_lie_elsewhere(irmanet, images, work):
    names = [image.relative_to(work).as_posix() for image in images[:3]]
    (work / "1.csv").write_text(
        f"My labels\n\nLabel;Image;Note\nHand;{names[0]};ok\n;;\nhand;{names[1]};\n;{names[2]};?\n"
    )
    out = irmanet("suggest", "archive", "--labels", "1.csv", "--count", 1, "--out", "next/2.csv").out
    assert "2 labels of 1 class" in out
    assert read_csv(work / "next/2.csv")[0] == {
        "image": str(images[0].resolve()),
        "label": "Hand",
        "Note": "ok",
    }
    images[1].unlink()
    assert (
        "line 6"
        in irmanet("suggest", "archive", "--labels", "1.csv", "--count", 1, "--out", "3.csv", expect=1).err
    )


def test_the_next_commands_keep_the_options_and_replace_no_file(irmanet, images, work):
    (work / "my 10.html").touch()
    out = irmanet(
        "suggest", "archive", "--count", 2, "--seed", 3, "--out", "my 09.csv", "--output-root", "o"
    ).out
    assert "--labels 'my 09-labelled.csv' --count 2 --seed 3 --out 'my 11.csv' --output-root o\n" in out
    assert "data.file='my 09-labelled.csv' scheme=label split.test=0 output_root=o\n" in out
    assert "irmanet suggest" not in irmanet("suggest", images[0], "--count", 1, "--out", "all.csv").out


@pytest.mark.parametrize(
    ("column", "advice"), [("label", "move the file"), ("view", "view in the file's DICOM")]
)
def test_without_a_table_a_wrong_label_is_corrected_where_it_comes_from(tmp_path, column, advice):
    finding = Finding(Record("a.png", str(tmp_path), tmp_path, {column: "arm"}), "label", 0.01, "leg", "arm")
    source, scheme = FolderSource(name="folder", root=tmp_path), Scheme(name="column", column=column)
    write_audit(tmp_path, Audit(1, [finding], {}), source, scheme, lambda _: jpeg(Image.new("L", (9, 9)), 9))
    assert advice in (tmp_path / "audit.html").read_text()
    assert read_csv(tmp_path / "findings.csv")[0]["note"] == "arm; a close call"


def test_a_changed_file_is_read_again(irmanet, images, work):
    (work / "two").mkdir()
    for image in images[:2]:
        shutil.copy(image, work / "two")
    irmanet("audit", "two", "--out", "audit")
    assert not read_csv(work / "audit/findings.csv")
    Image.fromarray(np.asarray(Image.open(images[0]))).save(work / "two" / images[1].name)
    irmanet("audit", "two", "--out", "audit")
    assert [row["kind"] for row in read_csv(work / "audit/findings.csv")] == ["duplicate"]


@pytest.mark.parametrize("labels", ["ab", "aabc"])
def test_best_trains_on_the_very_first_labels(irmanet, images, work, labels):
    write_csv(work / "few.csv", ("image", "label"), zip(map(str, images), [*labels, "", ""], strict=False))
    irmanet("train", *TINY_BEST, "data.file=few.csv", "split.test=0", "hydra.run.dir=run")
    assert Annotator.load("run").predict(images[0])[0].label == "a"


def test_suggest_passes_over_results_circular_links_and_names_that_no_table_can_hold(irmanet, images, work):
    (work / "own/run").mkdir(parents=True)
    (work / "own/run/run.json").write_text('{"format": 2, "job": "a"}')
    for name, image in zip(
        ("a.png", "run/confusion.png", os.fsdecode(b"r\xf6ntgen.png")), images, strict=False
    ):
        shutil.copy(image, work / "own" / name)
    (work / "own/loop.png").symlink_to("loop.png")
    assert "not UTF-8" in irmanet("suggest", "own", "--count", 5, "--out", "1.csv").err
    assert [row["image"] for row in read_csv(work / "1.csv")] == ["own/a.png"]


def test_neither_notes_nor_an_exports_folders_are_taken_for_labels(irmanet, images, work, real_data):
    write_csv(work / "new.csv", ("image", "label", "note"), [(str(images[0]), "", "blurred")])
    assert "The labels are" not in irmanet("audit", "new.csv", "--out", "audit").err
    (work / "export/smith").mkdir(parents=True)
    shutil.copy(images[0], work / "export/smith/LOGO.png")
    assert "The labels are" in irmanet("audit", "export", "--out", "audit").err
    assert "The labels are" not in irmanet("audit", "export", "--no-labels", "--out", "audit").err
    shutil.copy(real_data / "image-forms/shutter_circle.dcm", work / "export/smith")
    assert "The labels are" not in irmanet("audit", "export", "--out", "audit").err


@pytest.mark.parametrize("count", [1, 5, 20], ids=["one image", "a small archive", "an archive"])
def test_following_an_audit_leaves_the_full_size_positive_original(irmanet, images, work, count):
    (work / "in/originals").mkdir(parents=True)
    for path in images[:count]:
        shutil.copy(path, work / "in/originals")
    original = Image.open(images[0]).resize((700, 640))
    original.save(work / "in/originals" / images[0].name)
    original.resize((560, 512)).save(work / "in/a.png")
    ImageOps.invert(original).save(work / "in/b.png")
    original.rotate(10, Image.Resampling.BILINEAR).save(work / "in/c.png")
    irmanet("audit", "in", "--no-labels", "--out", "audit")
    rows, kept = read_csv(work / "audit/findings.csv"), f"originals/{images[0].name}"
    assert {(row["image"], row["other"]) for row in rows if row["kind"] == "duplicate"} == {
        (name, kept) for name in ("a.png", "b.png", "c.png")
    }
    assert kept not in {row["image"] for row in rows}
