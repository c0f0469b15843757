import shutil
import socket
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness import IRMANET, NETWORK, kill_tree


def test_a_missing_store_and_a_busy_port_are_explained(work, irmanet):
    assert "holds no runs" in irmanet("ui", "--output-root", "elsewhere", expect=1).err
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "--port" in irmanet("ui", "--port", busy.getsockname()[1], expect=1).err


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
