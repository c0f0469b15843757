"""MLflow's real UI, as `irmanet ui` serves it, in a laptop's window and a phone's.

Screenshots are left in pytest's temporary folder.
"""

import re
import subprocess
from contextlib import chdir, contextmanager
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from mlflow.pyfunc import load_model
from playwright.sync_api import expect

from irmanet.core.signals import Interrupted
from irmanet.launch import job
from irmanet.runs.mlflow.store import open_store
from tests.harness import AUTOENCODER, IRMANET, NETWORK, drawing, kill_tree, metrics_of, state_of
from tests.runs.comparison.test_in_a_browser import assert_no_unmarked_cut

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pictures")]
METRIC, QUICK = "val/irma_error_mean", (*AUTOENCODER, "trainer.max_epochs=1")
TUNING = (
    *("train", "-m", *QUICK, "hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweep.dir=lr"),
    "model.mlp.lr=tag(log,interval(1e-4,1e-1))",
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A project's folder and the link, which is printed before there is any run."""
    home = tmp_path_factory.mktemp("served")
    open_store(home / "outputs")
    with subprocess.Popen([IRMANET, "ui", "--port", "0"], stdout=subprocess.PIPE, text=True, cwd=home) as ui:
        try:
            yield home, ui.stdout.readline().strip()
            ui.terminate()
            assert ui.wait(30) == 143
        finally:
            kill_tree(ui.pid)


@pytest.fixture
def page(browser, served):
    with chdir(served[0]), browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        yield context.new_page()


def in_each_window(browser, link):
    """Yield a page at the link for each width. On a phone, close MLflow's side bar."""
    for width in (1280, 390):
        with browser.new_context(viewport={"width": width, "height": 800}) as context:
            (page := context.new_page()).goto(link)
            expect(page.get_by_role("columnheader").get_by_text("Run Name")).to_be_attached()
            if width == 390:
                page.get_by_role("button", name="Toggle sidebar").click()
            yield page


def assert_reachable(page, *texts):
    """Find texts in a table, from left to right. MLflow draws only the columns that are in sight."""
    for text in texts:
        cell = page.locator(".ag-root").get_by_text(text).first
        for _ in range(100):
            if cell.count():
                break
            page.locator(".ag-center-cols-viewport").first.evaluate("columns => columns.scrollLeft += 100")
            page.wait_for_timeout(50)
        expect(cell).to_be_attached()


@contextmanager
def stopped_in(monkeypatch, name):
    """Expect a launch to be stopped as by a signal, in the job whose folder has this name."""

    def train(run, *others, original=job._train):
        if run.path.name == name:
            raise Interrupted(15)
        original(run, *others)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):  # noqa: PT012
        patch.setattr(job, "_train", train)
        yield


def assert_at_a_glance(page, *columns, data="synthetic demo"):
    for column in ("Run Name", "Dataset", *columns):
        header = page.get_by_role("columnheader").get_by_text(column, exact=True)
        expect(header).to_be_in_viewport(ratio=0.99)
    expect(page.get_by_text(data).first).to_be_in_viewport()


def test_the_link_opens_on_a_lasting_comparison_that_leads_to_curves_pictures_and_a_model(
    served, page, irmanet
):
    irmanet("train", "-m", *NETWORK, "scheme=anatomical,irma", "input=original,padded")
    columns = ("scheme", "input", "test/accuracy", "test/irma_error_mean")
    page.goto(served[1])
    assert_at_a_glance(page, *columns)
    expect(page.get_by_role("link", name="scheme=")).to_have_count(4)
    page.reload()
    assert_at_a_glance(page, *columns)
    page.get_by_role("link", name="scheme=irma,input=padded").click()
    expect(page.get_by_text("irmanet predict")).to_be_in_viewport()
    expect(page.get_by_text("Finished", exact=True)).to_be_in_viewport(ratio=0.99)
    page.go_back()
    assert_at_a_glance(page, *columns)

    page.go_forward()
    page.reload()
    page.get_by_role("tab", name="Model metrics").click()
    expect(page.get_by_role("heading", name="train_loss").first).to_be_visible()
    expect(page.get_by_role("link", name="Model registry")).to_be_visible()  # The GenAI view has none.
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("confusion.png").first.click()
    expect(page.locator("img[src^='blob:'], img[src^='data:image/png']").first).to_be_visible()
    page.get_by_role("tab", name="Overview").click()
    page.locator("a[href*='/models/m-']:not([target])").first.click()
    page.get_by_role("button", name="Register model").click()
    page.get_by_role("dialog").get_by_role("combobox").click()
    page.get_by_text("Create New Model", exact=True).click()
    page.get_by_placeholder("Input a model name").fill("annotator")
    with page.expect_response(re.compile("model-versions/create")) as registered:
        page.get_by_role("dialog").get_by_role("button", name="Register").click()
    assert registered.value.ok, registered.value.text()


def test_a_stopped_first_run_says_how_to_resume_and_a_reload_then_shows_its_results(
    served, page, irmanet, monkeypatch
):
    run = served[0] / "it's `a` <img src=x> *run* $HOME"
    run.mkdir()
    with chdir(run), stopped_in(monkeypatch, run.name):
        irmanet("train", *AUTOENCODER, "hydra.run.dir=.", "output_root=../outputs", "tracking.experiment=new")
    page.goto(served[1])
    page.get_by_role("link", name="autoencoder").click()
    command = page.get_by_text("irmanet resume")
    expect(command).to_be_in_viewport()
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {command.inner_text()}"], text=True)
    assert words.splitlines() == ["irmanet", "resume", str(run)]
    page.go_back()
    assert_at_a_glance(page)
    irmanet(*words.splitlines()[1:])
    assert state_of(run)["published"] == "FINISHED"
    page.reload()
    assert_at_a_glance(page, "test/accuracy", "test/irma_error_mean", "val/accuracy")


def assert_shows_the_ranking(page, home, picture):
    """Check the table of a tuning whose third trial was stopped, and return the command on that page."""
    errors = [metrics_of(home / f"trial-00{number}")[METRIC] for number in (0, 1)]
    best = errors.index(min(errors))
    for row, number in enumerate((best, 1 - best, 2)):
        expect(
            page.locator(f"[row-index='{row}']").get_by_role("link", name=f"trial={number}")
        ).to_be_attached()
    if page.viewport_size["width"] == 1280:
        assert_at_a_glance(page, "model.mlp.lr", "tuning.best", METRIC, data="demo")
        expect(page.locator("[row-index='0']").get_by_text("true")).to_be_in_viewport()
        expect(page.get_by_role("columnheader").get_by_text("test/")).to_have_count(0)
    page.screenshot(path=picture)
    page.get_by_role("link", name="trial=2").click(position={"x": 5, "y": 5})
    expect(page.get_by_text("continue all its trials")).to_be_visible()
    page.screenshot(path=picture.with_stem(f"stopped-{picture.stem}"))
    return page.get_by_text("irmanet resume").inner_text().split()


def test_a_tuning_opens_on_its_winner_and_a_stopped_trial_resumes_all(
    served, browser, irmanet, monkeypatch, tmp_path
):
    monkeypatch.chdir(served[0])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with drawing(False), stopped_in(monkeypatch, "trial-002"):
        irmanet(*TUNING)
    for page in in_each_window(browser, served[1]):
        picture = tmp_path / f"{page.viewport_size['width']}.png"
        command = assert_shows_the_ranking(page, served[0] / "lr", picture)
        assert command == ["irmanet", "resume", str(served[0] / "lr")]


def test_the_link_to_a_server_opens_on_the_winner(mlflow_server, work, browser, irmanet, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{mlflow_server[1]}")
    monkeypatch.setenv("XDG_STATE_HOME", str(work / "state"))
    with drawing(False):
        with stopped_in(monkeypatch, "trial-002"):
            irmanet(*TUNING)
        page = next(windows := in_each_window(browser, irmanet("ui").out.strip()))
        # Only our own server's entry page can keep the panel of MLflow's assistant from opening.
        page.locator("[data-component-id='mlflow.assistant.chat_panel.close']").click()
        command = assert_shows_the_ranking(page, work / "lr", work / "server.png")
        windows.close()
        assert "4 of 4 trials finished" in irmanet(*command[1:]).out
    assert load_model(f"runs:/{command[2]}/model").metadata.flavors


def test_the_link_shows_the_last_change_and_no_old_filter_and_leads_to_named_models_and_a_whole_class_page(
    served, browser, irmanet, monkeypatch, tmp_path
):
    monkeypatch.chdir(served[0])
    older = ("model.dropout=0.4", "model.batch_size=4", "features=raw", "scheme=anatomical")
    with drawing(False):
        for name, changes in {"older": older, "plain": (), "faster": ("model.mlp.lr=0.01",)}.items():
            irmanet("train", *QUICK, *changes, f"hydra.run.dir={name}", "tracking.experiment=changes")
    for page in in_each_window(browser, served[1]):
        width, runs = page.viewport_size["width"], page.get_by_role("link", name="autoencoder")
        search = page.get_by_placeholder("metrics.rmse")
        search.fill("params.features = 'raw'")
        search.press("Enter")
        expect(runs).to_have_count(1)
        page.goto(served[1])
        expect(runs).to_have_count(3)
        if width == 1280:
            assert_at_a_glance(page, "model.mlp.lr", "test/accuracy")
        else:
            page.get_by_role("button", name="Toggle sidebar").click()
        page.screenshot(path=tmp_path / f"runs-{width}.png")

        experiment = page.url.partition("/runs")[0]
        page.goto(f"{experiment}/models")
        expect(page.get_by_role("columnheader").get_by_text("Model name")).to_be_visible()
        for name in ("older", "plain", "faster"):
            expect(page.locator("a[href*='/models/m-']", has_text=f"{name} autoencoder")).to_be_visible()
        if width == 1280:
            assert_reachable(page, "test/accuracy")
        page.screenshot(path=tmp_path / f"models-{width}.png")

        page.goto(
            f"{experiment}/runs/{state_of(served[0] / 'plain')['mlflow_run_id']}/artifacts/classes.html"
        )
        frame = page.frame_locator("iframe")
        frame.locator("#matrix .row").last.scroll_into_view_if_needed()
        page.screenshot(path=tmp_path / f"matrix-{width}.png")
        assert_no_unmarked_cut(frame, fits=width == 1280)
        frame.locator("table").evaluate("table => table.scrollIntoView()")
        page.screenshot(path=tmp_path / f"classes-{width}.png")


def test_the_entry_page_answers_only_to_a_local_name(served):
    with pytest.raises(HTTPError, match="403"):
        urlopen(Request(served[1], headers={"Host": "example.org"}))
