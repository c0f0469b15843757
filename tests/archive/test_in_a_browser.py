"""The archive's pages, opened from disk at 1280 and 390 px. Screenshots stay in pytest's temporary folder.

The images are synthetic, and the backbone is tiny, with random weights.
"""

import io
import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from irmanet import Annotator
from irmanet.archive.curation.findings import KINDS, Audit, Finding
from irmanet.archive.curation.reporting import write_audit
from irmanet.core.files import read_csv, write_csv
from irmanet.data.records import Record
from irmanet.data.sources import TableSource
from irmanet.irma import Scheme, Terms
from irmanet.models.retrieval import Index
from tests.archive.curation.recipe import TINY_RECIPE

pytestmark = pytest.mark.slow
SCREENS = {
    "laptop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 390, "height": 844}, "has_touch": True},
}
MARKUP = "</script><img id=own src=x onerror=alert(1)>"
LABEL = Scheme(name="column", column="label")


@pytest.fixture(scope="module", autouse=True)
def _tiny_backbone():
    with (
        mock.patch("irmanet.launch.best_recipe.OVERRIDES", TINY_RECIPE),
        mock.patch("irmanet.archive.curation.audit._MOST_ALTERED", 24),
    ):
        yield


@pytest.fixture(params=SCREENS)
def opened(browser, request, tmp_path):
    """Opens a file, which must fit the screen's width, run no user's markup, and draw no complaint."""
    with browser.new_context(**SCREENS[request.param]) as context:
        page, complaints = context.new_page(), []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)

        def open_file(path, whole=True):
            page.goto(Path(path).absolute().as_uri())
            page.screenshot(path=tmp_path / f"{request.param}-{Path(path).stem}.png", full_page=whole)
            assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
            assert page.locator("#own").count() == 0
            return page

        yield open_file
        assert complaints == []


def assert_enlarges(page, picture, caption):
    picture.tap() if page.evaluate("navigator.maxTouchPoints") else picture.click()
    large = page.get_by_role("dialog").locator("img")
    expect(large).to_be_in_viewport(ratio=0.99)
    assert large.bounding_box()["width"] > 0.75 * min(page.viewport_size.values())
    assert large.get_attribute("src") == picture.get_attribute("src")
    expect(page.locator("dialog figcaption")).to_contain_text(caption)
    page.get_by_role("button", name="Close", exact=True).click()
    expect(page.get_by_role("dialog")).to_have_count(0)


def exported(number):
    return f"PATIENT{number:04}/STUDY0001/SERIES0001/IM000001.png"


@pytest.fixture(scope="module")
def audited(shared, warm, irmanet, demo_table):
    """An export with a table. Image 0 has a smaller copy, and image 5 a wrong label."""

    def build(home):
        rows = read_csv(demo_table)
        images = [Image.open(demo_table.parent / row["image"]) for row in rows]
        labels = [Terms().brief(row["irma_code"]).partition(";")[0] for row in rows]
        images.append(images[0].resize((images[0].width * 3 // 4, images[0].height * 3 // 4)))
        labels = [*labels[:5], MARKUP, *labels[6:], labels[0]]
        for number, image in enumerate(images):
            (home / exported(number)).parent.mkdir(parents=True)
            image.save(home / exported(number))
        write_csv(home / "parts.csv", ("image", "part"), [(exported(at), x) for at, x in enumerate(labels)])
        warm(home)
        irmanet("audit", "parts.csv", "data.patient=none", "--out", "audit")

    return shared("audited", build) / "audit"


def test_an_audit_marks_the_copy_to_keep_and_names_each_file_and_row(opened, audited):
    page = opened(audited / "audit.html")
    copy, original = page.locator("#duplicate figcaption").all()
    expect(copy).to_have_text(re.compile(rf"Remove chest\s+{exported(48)}\s+parts.csv, line 50"))
    expect(original).to_have_text(re.compile(rf"Keep chest\s+{exported(0)}\s+parts.csv, line 2"))
    assert not page.locator(".name").evaluate_all(
        "all => all.some(name => name.scrollWidth > name.clientWidth)"
    )

    wrong = page.locator("#label .finding", has_text=f"labelled {MARKUP}")
    expect(wrong.locator(".place")).to_have_text("parts.csv, line 7")
    assert_enlarges(page, wrong.locator("img").first, f"{exported(5)}: {MARKUP}")
    tile = page.locator(".map .suspect img").first
    assert_enlarges(page, tile, tile.get_attribute("alt"))


@pytest.fixture(scope="module")
def large_audit(tmp_path_factory):
    """Made-up findings of every kind for 100,000 images, with long names, and grain that compresses badly."""
    home, uid = tmp_path_factory.mktemp("large"), "1.2.826.0.1.3680043.8.498." + "7" * 32
    records = [
        Record(f"{uid}{at}/{uid}/{uid}.dcm", f"labels.csv, line {at + 2}", home, {"label": MARKUP})
        for at in range(100_000)
    ]
    beside = {"duplicate": [("original", records[0])], "label": [("typical", records[0])] * 2}
    findings = [
        Finding(record, kind, 0.4 / (1 + at // 10), MARKUP, MARKUP, beside.get(kind, ()))
        for number, kind in enumerate(KINDS)
        for at, record in enumerate(records[number :: len(KINDS)])
    ]
    grain = np.random.default_rng(0).normal(128, 12, (256, 256)).astype(np.uint8)
    Image.fromarray(grain).save(picture := io.BytesIO(), "JPEG", quality=95)
    audit = Audit(len(records), findings, {}, [records[at : at + 27] for at in range(0, 486, 27)])
    source = TableSource(name="table", file=home / "labels.csv")
    write_audit(home, audit, source, LABEL, lambda _: picture.getvalue())
    return home


def test_the_audit_of_100000_images_stays_small_says_what_to_do_and_sets_close_calls_apart(
    opened, large_audit
):
    assert (large_audit / "audit.html").stat().st_size < 5e6
    page = opened(large_audit / "audit.html", whole=False)
    expect(page.locator(".finding")).to_have_count(48 * len(KINDS))
    advice = ("marked Remove and its row", "column “label”", "invert", "Rotate", "Remove", "skip_unreadable")
    expect(page.locator("section > .notice")).to_have_text(
        [re.compile(f"What to do:.*{words}", re.S) for words in advice]
    )
    assert page.locator("img").evaluate_all("all => all.every(picture => picture.naturalWidth > 0)")
    expect(page.locator("#label > .note").first).to_contain_text("48 most suspect of 16,667")
    expect(page.locator("tr", has_text="wrong labels")).to_contain_text("close calls among them: 16,627")
    expect(page.locator("h3 ~ .findings .finding > p")).to_have_text([re.compile(r"score\s0.08")] * 8)
    outlines = page.locator("#label figure:first-child img").evaluate_all(
        "all => all.map(picture => getComputedStyle(picture).outlineStyle)"
    )
    assert outlines == ["solid"] * 40 + ["none"] * 8


def label_and_save(page, labels):
    """Type the labels with the keyboard alone, and return the download."""
    page.locator("input").first.focus()
    for label in labels:
        page.keyboard.insert_text(label)
        page.keyboard.press("Tab")
    expect(page.locator("output")).to_have_text(
        f"{sum(map(bool, labels))} of {len(labels)} labelled, not saved yet"
    )
    expect(page.get_by_role("button", name="Save the table")).to_be_in_viewport()
    with page.expect_download() as download:
        page.get_by_role("button", name="Save the table").click()
    expect(page.locator("output")).not_to_contain_text("not saved")
    return download.value


def offered(page):
    return set(page.locator("input").first.evaluate("field => [...field.list.options].map(one => one.value)"))


def test_two_rounds_are_labelled_in_the_browser_and_the_saved_table_trains(opened, irmanet, archive, work):
    names = ['say "ah", twice', "=SUM(A1:A9)", MARKUP, "'@Schädel 頭"]
    first, second = [*names, *names[:3], ""], [*names, "-new", "-new"]
    archive.parent.rename("my images")
    said = irmanet("suggest", "my images", "--count", 8, "--out", "round1.csv").out

    page = opened("round1.html")
    assert offered(page) == set()
    download = label_and_save(page, first)
    assert offered(page) == set(names)
    download.save_as(download.suggested_filename)
    command = page.locator("#next-round").inner_text()
    assert command in said
    assert command.endswith("--labels round1-labelled.csv --count 8 --out round2.csv")
    irmanet(*shlex.split(command)[1:])

    page = opened("round2.html")
    assert offered(page) == set(names)
    assert_enlarges(page, page.locator("img").first, "synthetic-")
    download = label_and_save(page, [*second, "", ""])
    download.save_as(saved := work / "Downloads" / download.suggested_filename)  # It works from there too.
    rows = read_csv(saved)
    assert [row["label"] for row in rows] == [*first, *second, "", ""]
    assert [Path(row["image"]) for row in rows] == [
        work / row["image"] for row in read_csv(work / "round2.csv")
    ]
    assert all(saved.read_text().count(f'"\'{name}"') > 1 for name in ("=SUM(A1:A9)", "'@Schädel 頭", "-new"))
    command = page.locator("#training").inner_text().replace(saved.name, str(saved))
    irmanet(*shlex.split(command)[1:], *TINY_RECIPE[1:], "split.folds=2", "hydra.run.dir=run")
    assert set(Annotator.load("run").classes) == {*names, "-new"}


def test_a_reload_keeps_what_was_typed_and_the_table_keeps_its_other_columns(opened, irmanet, images, work):
    header = ("Patient", "image", "label", "Note", "Edema", "Sum")
    write_csv(work / "old.csv", header, [("7", images[0], "hand", '=a,\n"b"', "-1", "-1+2")])
    line = ("suggest", "disk", "--labels", "old.csv", "--count", 2, "--out", "new.csv")
    irmanet(*line)
    page, asked = opened("new.html"), []
    page.on("dialog", lambda dialog: (asked.append(dialog.type), dialog.accept()))
    page.get_by_placeholder("label").last.click()
    page.keyboard.type(" knee ")
    page.keyboard.press("Tab")
    page.keyboard.type("8")
    page.reload()
    assert asked == ["beforeunload"]
    with page.expect_download() as download:
        page.get_by_role("button", name="Save the table").click()
    rows = [(row["Patient"], row["label"], row["Note"]) for row in read_csv(download.value.path())]
    assert rows == [("7", "hand", '=a,\n"b"'), ("", "", ""), ("8", "knee", "")]
    assert ',"-1","\'-1+2"' in download.value.path().read_text()  # A number stays a number.

    irmanet(*line, "--count", 3)  # Other images must not get these labels.
    page.reload()
    assert page.locator("input").evaluate_all("all => all.map(field => field.value)") == [""] * 6


@pytest.fixture
def queries(work, trained):
    """A training image, a copy of it, the same upside down, and a damaged file."""
    image = Index.load(trained("best") / "index").entries[0].path
    Image.open(image).rotate(180).save("down.png")
    (work / "<img id=own>.png").write_text("damaged")
    return [image, shutil.copy(image, "copy.png"), "down.png", "<img id=own>.png"]


def assert_names_the_rotated_and_the_unreadable_file(page):
    expect(page.locator(".unreadable li")).to_have_text([re.compile(r"<img id=own>\.png: \w+")])
    expect(page.locator(".unreadable")).to_be_in_viewport()
    expect(page.locator(".corrected")).to_have_text([re.compile("to be upside down, and corrected")])
    expect(page.locator("h2:has-text('down.png') ~ .corrected")).to_be_visible()


def test_search_explains_its_order_and_marks_the_query_itself(opened, irmanet, trained, queries):
    irmanet("search", trained("best"), *queries, "--top", 20, "--out", "found.html", expect=1)
    page = opened("found.html", whole=False)
    assert_names_the_rotated_and_the_unreadable_file(page)
    expect(page.locator(".identity")).to_have_text(
        ["This is the query itself.", "This is a copy of the query."]
    )
    expect(page.locator(".rule")).to_contain_text("ranked by distance / (1 + p)")
    captions = page.locator(".images").first.locator("figcaption").all_inner_texts()[1:]
    distances = [float(re.search(r"distance (\S+)", caption)[1]) for caption in captions]
    explained = {
        at: int(found[1]) for at, c in enumerate(captions) if (found := re.search(r"than match (\d+)", c))
    }
    assert (
        explained.keys()
        >= {at for at, one in enumerate(distances) if one < max(distances[: at + 1])}
        != set()
    )
    assert all(rank <= at and distances[rank - 1] >= distances[at] for at, rank in explained.items())


def test_search_tells_images_and_labels_apart_and_says_that_an_archive_is_away(opened, irmanet, run, images):
    for number, image in enumerate(images[:5]):
        (folder := Path(f"export/patient{number // 2}/series{number % 2}")).mkdir(parents=True)
        shutil.copy(image, folder / "IM000001")
    irmanet("index", run, "export", "--out", "index")
    line = ("search", run, images[9], "--index", "index", "--out", "found.html")
    irmanet(*line)
    page = opened("found.html")
    names = page.locator("figcaption [title]").all_inner_texts()[1:]
    assert sorted(names) == sorted(str(path.relative_to("export")) for path in Path("export").glob("*/*/*"))
    expect(page.locator("figcaption i")).to_have_text([re.compile(r"predicted, \d+%"), *["predicted"] * 5])
    Path("export").rename("away")
    irmanet(*line)
    expect(opened("found.html").locator(".stale")).to_contain_text("Is a disk not mounted?")


def test_explain_takes_a_term_and_names_what_it_corrected_or_left_out(opened, irmanet, trained, queries):
    irmanet("explain", trained("best"), *queries[1:], "--class", "Hand", "--out", "heat.html", expect=1)
    page = opened("heat.html")
    assert_names_the_rotated_and_the_unreadable_file(page)
    expect(page.locator(".several")).to_contain_text("2 classes have the terms “Hand”")
    expect(page.locator(".pair .note")).to_have_text([re.compile("(left|right) hand; ")] * 2)
    assert_enlarges(page, page.locator(".pair img").last, "heat map")
