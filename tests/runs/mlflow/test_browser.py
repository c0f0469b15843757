"""MLflow's real UI, as `irmanet ui` serves it, in a window of 1280x800."""

import re
import shutil
import subprocess
from contextlib import chdir
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from playwright.sync_api import expect, sync_playwright

from irmanet.core.signals import Interrupted
from irmanet.launch import job
from irmanet.runs.mlflow.store import open_store
from tests.harness import AUTOENCODER, IRMANET, NETWORK, kill_tree, state_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pictures")]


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


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def page(browser, served):
    with chdir(served[0]), browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        yield context.new_page()


def assert_at_a_glance(page, *columns):
    for column in ("Run Name", "Dataset", *columns):
        header = page.get_by_role("columnheader").get_by_text(column, exact=True)
        expect(header).to_be_in_viewport(ratio=0.99)
    expect(page.get_by_text("synthetic demo").first).to_be_in_viewport()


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
    page.locator("a[href*='/models/m-']").first.click()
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
    def stop(*_):
        raise Interrupted(15)

    run = served[0] / "it's `a` <img src=x> *run* $HOME"
    run.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(job, "_train", stop)
        patch.chdir(run)
        with pytest.raises(Interrupted):
            irmanet(
                "train", *AUTOENCODER, "hydra.run.dir=.", "output_root=../outputs", "tracking.experiment=new"
            )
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


def test_the_entry_page_answers_only_to_a_local_name(served):
    with pytest.raises(HTTPError, match="403"):
        urlopen(Request(served[1], headers={"Host": "example.org"}))
