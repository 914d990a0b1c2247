"""The widgets under `madlib lab`, in headless Chromium at 1280x720. MADLIB_SCREENSHOTS names a folder for pictures."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pandas as pd
import pytest

import madlib
from madlib.demo import Scene

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PLAYS_WITH_SOUND = """async video => {
    await video.play();
    await new Promise(resolve => video.addEventListener("timeupdate", () => video.currentTime > 0.2 && resolve()));
    return video.webkitDecodedFrameCount > 0 && video.webkitAudioDecodedByteCount > 0;
}"""
SOURCE = """
import madlib
from madlib.report import Explorer, RunBrowser, show

def surest(w, g, evidence):
    return {min(evidence.entropy, key=evidence.entropy.get): 7}

runs = [madlib.Run(folder) for folder in %r]
show(Explorer(madlib.load("demo"), run=runs, methods=[surest]))
---
show(RunBrowser(runs, methods=[surest]))
"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")


@pytest.fixture
def lab(tmp_path):
    """The address of notebooks/test.ipynb, on a server of our own."""
    token, runtime = secrets.token_hex(), tmp_path / "runtime"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    homes = {f"JUPYTER{name}_DIR": str(runtime) for name in ("_RUNTIME", "_CONFIG", "LAB_SETTINGS", "LAB_WORKSPACES")}
    options = ["--allow-root", "--ip", "127.0.0.1", f"--IdentityProvider.token={token}", "--expose-app-in-browser"]
    options += ["--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    options += ["--LabApp.extension_manager=readonly"]
    command = [sys.executable, "-m", "madlib", "lab", "--port", str(port), "--no-browser", tmp_path, *options]
    with subprocess.Popen(command, env=os.environ | homes, stderr=subprocess.DEVNULL) as server:
        try:
            while not list(runtime.glob("jpserver-*-open.html")):
                assert server.poll() is None
                time.sleep(0.1)
            [about] = runtime.glob("jpserver-*.json")
            assert json.loads(about.read_text())["port"] == port
            yield f"http://127.0.0.1:{port}/lab/tree/notebooks/test.ipynb?token={token}"
        finally:
            server.terminate()


@pytest.fixture
def page(lab, demo, cmm_run, tmp_path):
    """With both widgets' cells run. The second run has 205 questions, of which the last takes a long answer."""
    from playwright.sync_api import expect, sync_playwright

    clip = Scene("dog", "bell").write(tmp_path / "clips" / "dog.mp4", lossless=True)
    rows = [{"question": "Do you hear a dog?", "answer": "no"}] * 204 + [{"question": "Describe what you hear."}]
    madlib.record("table", pd.DataFrame(rows).assign(video=str(clip)), demo, tmp_path / "long")
    sources = (SOURCE % [str(cmm_run.folder), str(tmp_path / "long")]).split("---")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source.strip()) for source in sources])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "notebooks" / "test.ipynb")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.set_default_timeout(30_000)
        page.goto(lab)
        page.get_by_text("(ipykernel) | Idle").wait_for()
        command(page, "notebook:run-all-cells")
        yield page


def command(page, name, **arguments):
    page.evaluate("async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments])


def set_slider(widget, place, value):
    widget.locator(".widget-readout").nth(place).fill(value)
    widget.page.keyboard.press("Enter")


def check_that_it_fits(widget, name):
    page = widget.page
    for theme in ("Dark", "Light"):
        command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
        page.locator(f"body[data-jp-theme-name='JupyterLab {theme}']").wait_for(state="attached")
        page.locator("#jupyterlab-splash").wait_for(state="detached")
        widget.evaluate("box => box.scrollIntoView()")
        if folder := os.environ.get("MADLIB_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{theme}.png"))
        assert widget.bounding_box()["height"] < page.locator(".jp-WindowedPanel-outer").bounding_box()["height"]
        cut_off = "box => [box, ...box.querySelectorAll('.widget-box')].some(e => e.scrollWidth > e.clientWidth + 1)"
        assert not widget.evaluate(cut_off)


def use_the_explorer(explorer, expect):
    def ask(**boxes):
        for label, text in boxes.items():
            explorer.get_by_label(label, exact=True).fill(text)
        explorer.get_by_role("button", name="Ask").click()

    explorer.locator("select").nth(1).select_option(index=1)
    expect(explorer).to_contain_text("+7.00")
    expect(explorer.get_by_label("Audio")).not_to_have_value("")
    ask(Clip="~x")
    expect(explorer).to_contain_text("~x cannot be opened")
    expect(explorer.get_by_label("Audio")).to_have_value("")

    explorer.get_by_label("Method").select_option("mad")
    ask(Clip="clips/dog.mp4", Question="Describe what you hear.")
    expect(explorer).to_contain_text("bell ringing.")
    expect(explorer.locator("del")).to_have_text("dog")
    expect(explorer.locator("mark")).to_have_text("bell")
    assert explorer.locator("video").evaluate(PLAYS_WITH_SOUND)
    check_that_it_fits(explorer, "explorer")

    expect(explorer).to_contain_text("with the model's weights: both 0.00")
    set_slider(explorer, 2, "1")
    set_slider(explorer, 3, "0")
    expect(explorer).to_contain_text("press Ask to finish it")
    ask()
    expect(explorer).to_contain_text("see a brown dog")
    expect(explorer).to_contain_text("your weights: both 0.00, video 1.00, audio 0.00")
    explorer.get_by_role("button", name="Use the model's weights").click()
    expect(explorer).to_contain_text("the model's weights: both 0.00, video 0.00, audio 1.00")


def use_the_browser(browser, expect, cmm_run):
    questions = browser.locator("select[size]")
    expect(browser).to_contain_text("+7.00")
    browser.get_by_label("Method").select_option("mad")
    set_slider(browser, 0, "0")
    expect(browser).to_contain_text(f"mad {cmm_run.score('mad', 0).loc['overall', 'accuracy']:.1f}%")
    set_slider(browser, 0, "2.5")
    browser.get_by_role("button", name="all").click()
    expect(questions.locator("option")).to_have_count(24)
    questions.select_option(index=9)
    expect(browser).to_contain_text(cmm_run.questions["video"][9])
    assert browser.locator("video").evaluate(PLAYS_WITH_SOUND)  # CMM's sound is in a file of its own

    browser.locator("select").first.select_option(index=1)
    expect(browser).to_contain_text("1 to 200 of 205")
    browser.get_by_role("button", name="Next").click()
    expect(questions.locator("option")).to_have_count(5)
    questions.select_option(index=4)
    expect(browser).to_contain_text("Answer: I hear a bell ringing.")
    expect(browser).to_contain_text("Plain decoding: I hear a dog barking.")
    check_that_it_fits(browser, "browser")


def test_both_widgets_live_and_then_saved(page, cmm_run):
    from playwright.sync_api import expect

    live = page.locator(".jp-OutputArea-output > .widget-vbox")
    use_the_explorer(live.nth(0), expect)
    use_the_browser(live.nth(1), expect, cmm_run)
    saved = page.locator(".jp-RenderedHTML").filter(has_text="Answer: I hear a bell ringing.").last
    expect(saved).to_be_hidden()

    command(page, "docmanager:save")
    page.evaluate("jupyterapp.serviceManager.sessions.refreshRunning()")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.reload()
    page.get_by_text("(ipykernel) | Idle").wait_for()
    page.locator(".jp-Cell").last.scroll_into_view_if_needed()
    expect(saved).to_be_visible()
    expect(page.get_by_text("model not found").first).to_be_hidden()
    if folder := os.environ.get("MADLIB_SCREENSHOTS"):
        page.screenshot(path=Path(folder, "saved.png"))
