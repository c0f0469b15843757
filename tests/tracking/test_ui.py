import shutil
import socket
import subprocess
import sys

import pytest
from mlflow import MlflowClient
from playwright.sync_api import expect, sync_playwright

from irmanet.tracking.store import open_store
from irmanet.tracking.ui import runs_page, store_uri
from tests.harness import AUTOENCODER, IRMANET, NETWORK, assert_mirrored, kill_tree, query


def test_a_missing_store_and_a_busy_port_are_explained(work, irmanet):
    assert "holds no runs" in irmanet("ui", "--output-root", "elsewhere", expect=1).err
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "--port" in irmanet("ui", "--port", busy.getsockname()[1], expect=1).err


def test_the_store_works_and_moves_without_its_default_experiment(work, irmanet):
    uri = open_store(work / "outputs")
    irmanet("train", *AUTOENCODER, "hydra.run.dir=outputs/first")
    MlflowClient(uri).delete_experiment("0")
    assert runs_page(store_uri(work / "outputs")).startswith("/#/experiments/1/runs")
    gc = ["--backend-store-uri", uri, "--tracking-uri", uri, "--experiment-ids", "0"]
    subprocess.run([sys.executable, "-m", "mlflow", "gc", *gc], check=True)
    assert query(work / "outputs/mlflow.db", "SELECT name FROM experiments") == [("irmanet",)]
    moved = (work / "outputs").rename(work / "moved")
    assert runs_page(store_uri(moved)).startswith("/#/experiments/1/runs")
    irmanet("train", *AUTOENCODER, "output_root=moved", "hydra.run.dir=second")
    assert_mirrored(work / "second", moved / "mlflow.db")
    assert len(list(moved.glob("artifacts/*/artifacts/metrics.json"))) == 2
    assert not (work / "outputs").exists()


@pytest.mark.slow
def test_a_store_can_be_made_again_in_a_folder_with_any_name(tmp_path):
    root = tmp_path / "100% größer?"
    for _ in range(2):
        shutil.rmtree(root, ignore_errors=True)
        open_store(root)
        assert query(root / "mlflow.db", "SELECT name FROM experiments") == [("Default",)]
    assert list(tmp_path.iterdir()) == [root]


@pytest.fixture
def page():
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        opened = playwright.chromium.launch(executable_path=browser, args=["--disable-quic"])
        yield opened.new_page(viewport={"width": 1600, "height": 1000})


@pytest.mark.slow
def test_the_link_opens_on_a_comparison_that_leads_to_curves_and_pictures(work, irmanet, page):
    irmanet("train", "-m", *NETWORK, "scheme=anatomical,irma", "input=original,padded")
    expect.set_options(timeout=30_000)
    with subprocess.Popen([IRMANET, "ui", "--port", "0"], stdout=subprocess.PIPE, text=True) as ui:
        try:
            page.goto(ui.stdout.readline())
            for column in ("scheme", "input", "model", "test/accuracy"):
                expect(page.get_by_role("columnheader").get_by_text(column, exact=True)).to_be_in_viewport()
            expect(page.get_by_role("link", name="scheme=")).to_have_count(4)
            page.get_by_role("link", name="scheme=irma,input=padded").click()
            expect(page.get_by_text("synthetic demo").first).to_be_visible()
            page.get_by_role("tab", name="Model metrics").click()
            expect(page.get_by_role("heading", name="train_loss").first).to_be_visible()
            page.get_by_role("tab", name="Artifacts").click()
            page.get_by_text("confusion.png").first.click()
            expect(page.locator("img[src^='blob:'], img[src^='data:image/png']").first).to_be_visible()
            ui.terminate()
            assert ui.wait(30) == 143
        finally:
            kill_tree(ui.pid)
