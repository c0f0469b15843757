"""Our pages at a laptop's size and a phone's. Screenshots are left in pytest's temporary folder."""

import subprocess
from contextlib import chdir
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect

from irmanet.evaluation.class_page import ClassPage
from irmanet.irma import Scheme, Terms
from tests.harness import AUTOENCODER, IRMANET, drawing, kill_tree, state_of
from tests.runs.comparison.synthetic import answers, codes, scores_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pictures")]
SCREENS = {
    "laptop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 390, "height": 740}, "has_touch": True},
}
IRMA = Scheme(name="irma")


@pytest.fixture(params=SCREENS)
def opened(browser, request, tmp_path):
    """Opens a file, which must fit the screen's width and give the browser no complaint."""
    with browser.new_context(**SCREENS[request.param]) as context:
        page, complaints = context.new_page(), []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)

        def open_file(path):
            page.goto(path.as_uri())
            page.screenshot(path=tmp_path / f"{request.param}.png", full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
            assert complaints == []
            return page

        yield open_file


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, irmanet):
    home = tmp_path_factory.mktemp("sweep")
    with chdir(home), drawing(True):
        swept = ("features=hog,raw", "scheme=directional,anatomical,irma")
        irmanet("train", "-m", *AUTOENCODER, *swept, "hydra.sweep.dir=outputs/runs/sweep")
        irmanet("report", "outputs/runs", "--measure", "accuracy")
    return home


def assert_no_unmarked_cut(page, fits):
    """No row of a short class page is hidden, and a box that hides columns fades and says so."""
    expect(page.locator(".hint")).to_have_count(page.locator(".pane").count())
    for pane, hint in zip(page.locator(".pane").all(), page.locator(".hint").all(), strict=True):
        assert pane.evaluate("pane => pane.scrollHeight <= pane.clientHeight")
        is_cut = pane.evaluate("pane => pane.scrollWidth > pane.clientWidth + 1")
        assert not (fits and is_cut)
        expect(hint).to_have_text("Scroll inside the box for more columns →" if is_cut else "")
        assert (pane.evaluate("pane => getComputedStyle(pane).maskImage") != "none") == is_cut


def test_a_short_class_page_hides_nothing_without_saying_so(opened, tmp_path):
    ClassPage(scores_of(answers(codes(20)), tmp_path), IRMA, Terms()).write(tmp_path / "page.html")
    page = opened(tmp_path / "page.html")
    assert_no_unmarked_cut(page, fits=page.viewport_size["width"] == 1280)


def test_the_page_of_193_classes_sorts_and_keeps_its_names_in_sight(opened, tmp_path):
    labels = codes(193)
    pairs = [*answers(labels), *[(labels[150], labels[151])] * 11]
    ClassPage(scores_of(pairs, tmp_path), IRMA, Terms()).write(tmp_path / "page.html", True, True)
    page = opened(tmp_path / "page.html")
    worst = page.locator(".confusions li").first
    words = [f"{Terms().brief(label)} {label}" for label in labels[150:152]]
    expect(worst).to_contain_text(f"{words[0]} was taken for {words[1]} in 11 of 20 images")
    expect(worst.locator("img")).to_have_count(4)

    first = page.locator("tbody tr").first
    for count in ("9", "20"):  # As text, 20 would come before 9.
        page.get_by_role("button", name="Images").click()
        expect(first.locator("td").first).to_have_text(count)

    matrix = page.locator("#matrix")
    matrix.evaluate("matrix => matrix.scrollIntoView()")
    expect(matrix.locator(".hint")).to_contain_text("rows ↓")
    cell = matrix.locator(".wrong", has_text="11")
    cell.tap() if page.evaluate("navigator.maxTouchPoints") else cell.hover()
    expect(matrix.locator("output")).to_have_text(f"{words[0]}: 11 of 20 taken for {words[1]}")
    expect(matrix.locator(".pointed")).to_have_text(words[::-1])
    for element in (matrix.locator("output"), *matrix.locator(".pointed").all()):
        expect(element).to_be_in_viewport(ratio=0.9)
    page.screenshot(path=tmp_path / "matrix.png")

    matrix.get_by_label("whole matrix").check()
    for corner in (matrix.locator(".right").first, matrix.locator(".right").last):
        expect(corner).to_be_in_viewport()
    page.screenshot(path=tmp_path / "whole.png")


def test_a_class_name_stays_text_and_no_other_script_runs(opened, tmp_path):
    name = '"></script><img src=x onerror="document.title=1">' + "W" * 200
    scores = scores_of([(name, "b"), ("b", "b")], tmp_path, Scheme(name="column"))
    ClassPage(scores, Scheme(name="column"), Terms()).write(tmp_path / "page.html")
    page = opened(tmp_path / "page.html")
    page.locator("#matrix .wrong").focus()
    expect(page.locator("output")).to_have_text(f"{name}: 1 of 1 taken for b")
    expect(page.locator("img")).to_have_count(0)
    with (tmp_path / "page.html").open("a") as file:
        file.write("<script>window.ran = true</script>")
    page.reload()
    assert page.evaluate("window.ran") is None


def test_a_report_needs_no_zooming_and_no_scrolling_sideways(opened, sweep):
    page = opened(sweep / "outputs/report.html")
    assert (
        page.locator("img").evaluate_all("all => all.map(plot => plot.width >= plot.naturalWidth)")
        == [True] * 9
    )
    expect(page.locator("tr", has_text="input=hog, scheme=irma")).to_contain_text(
        "sweep/features=hog,scheme=irma"
    )
    expect(page.locator("td[data-column=best]").first).to_contain_text("input=")
    assert not page.locator(".scrolls").evaluate_all("all => all.some(t => t.scrollWidth > t.clientWidth)")


def test_a_runs_page_works_inside_mlflow(browser, sweep, tmp_path):
    run_id = state_of(next(sweep.glob("outputs/runs/sweep/*raw*irma")))["mlflow_run_id"]
    command = [IRMANET, "ui", "--port", "0"]
    with (
        subprocess.Popen(command, cwd=sweep, stdout=subprocess.PIPE, text=True) as ui,
        browser.new_context(**SCREENS["laptop"]) as context,
    ):
        try:
            home, page = urljoin(ui.stdout.readline().strip(), "/"), context.new_page()
            page.goto(f"{home}#/experiments/1/runs/{run_id}/artifacts/pictures/classes.html")
            frame = page.frame_locator("iframe")
            expect(frame.get_by_text("Most often confused")).to_be_visible(timeout=60_000)
            assert frame.locator("img").first.evaluate("image => image.naturalWidth") > 0
            page.screenshot(path=tmp_path / "mlflow.png")
            frame.get_by_role("button", name="Recall").click()
            expect(frame.locator("[aria-sort=ascending]")).to_have_text("Recall")
            frame.locator("#matrix button").last.hover()
            expect(frame.locator("#matrix output")).to_contain_text(" of ")
            page.screenshot(path=tmp_path / "mlflow-matrix.png")
        finally:
            kill_tree(ui.pid)
