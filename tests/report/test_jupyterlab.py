"""The widgets in a real JupyterLab, in headless Chromium. MADLIB_SCREENSHOTS names a folder to keep pictures in."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest

from madlib.demo import Scene

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")


@pytest.fixture
def lab(tmp_path):
    """The address of a notebook called test.ipynb, on a server of our own."""
    token, runtime = secrets.token_hex(), tmp_path / "runtime"
    homes = {f"JUPYTER{name}_DIR": str(runtime) for name in ("_RUNTIME", "_CONFIG", "LAB_SETTINGS", "LAB_WORKSPACES")}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"]
    options += ["--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    options += ["--LabApp.extension_manager=readonly"]
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | homes, stderr=subprocess.DEVNULL) as server:
        try:
            while not list(runtime.glob("jpserver-*-open.html")):
                assert server.poll() is None
                time.sleep(0.1)
            [about] = runtime.glob("jpserver-*.json")
            yield f"{json.loads(about.read_text())['url']}doc/tree/test.ipynb?token={token}"
        finally:
            server.terminate()


def test_the_explorer_and_the_browser(lab, cmm_run, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    Scene("duck", "dog", sound_clarity=0.1).write(tmp_path / "duck.mp4")
    source = (
        "import madlib\nfrom madlib.report import Explorer, RunBrowser, show\n"
        f"run = madlib.Run({str(cmm_run.folder)!r})\n"
        "def surest(w, g, evidence):\n    return {min(evidence.entropy, key=evidence.entropy.get): 7}\n"
        "show(Explorer(madlib.load('demo'), run=run, methods=[surest]))\nshow(RunBrowser(run, methods=[surest]))"
    )
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)], metadata=kernel), tmp_path / "test.ipynb"
    )
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page(
            viewport={"width": 1300, "height": 1700}
        )
        page.set_default_timeout(90_000)
        page.goto(lab)
        page.get_by_text("(ipykernel) | Idle").wait_for()
        page.locator(".jp-Cell .cm-content").click()
        page.keyboard.press("Control+Enter")
        explorer, browser = (page.locator(".jp-OutputArea-output > .widget-vbox").nth(place) for place in (0, 1))

        def type_number(widget, place, value):
            widget.locator(".widget-readout").nth(place).fill(value)
            page.keyboard.press("Enter")

        explorer.get_by_label("Clip").fill("duck.mp4")
        explorer.get_by_label("Question").fill("Do you hear a duck quacking?")
        explorer.get_by_role("button", name="Ask").click()
        expect(explorer).to_contain_text("4 frames at 84x84")
        for widget in (explorer, browser):
            expect(widget).to_contain_text("+7.00")
        browser.get_by_label("Method").select_option("mad")
        assert explorer.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)") == [96] * 4
        for method, answer in (("base", "Yes"), ("single-stream", "No")):
            explorer.get_by_label("Method").select_option(method)
            expect(explorer).to_contain_text(f"Answer: {answer}")
        explorer.get_by_label("Method").select_option("uniform")
        type_number(explorer, 0, "6")
        expect(explorer).to_contain_text("+6.00")

        type_number(browser, 0, "0")
        expect(browser).to_contain_text(f"mad {cmm_run.score('mad', 0).loc['overall', 'accuracy']:.1f}%")
        browser.get_by_role("button", name="all").click()
        expect(browser.locator("select[size] option")).to_have_count(24)
        browser.locator("select[size]").select_option(index=9)
        expect(browser).to_contain_text(cmm_run.questions["video"][9])
        page.wait_for_function(
            "[...document.querySelectorAll('audio')].filter(sound => sound.duration > 1).length == 2"
        )
        browser.get_by_label("Method").select_option("surest")
        expect(browser).to_contain_text("+7.00")
        if folder := os.environ.get("MADLIB_SCREENSHOTS"):
            page.screenshot(path=Path(folder, "widgets.png"))
