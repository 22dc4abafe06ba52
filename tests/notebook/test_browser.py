"""The panel in real JupyterLab. Set DSCACHE_SCREENSHOTS to a folder to keep pictures of it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from support import free_port, lab_flags, listens, wait_for

BROWSER = os.environ.get("DSCACHE_BROWSER") or shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.once,
    pytest.mark.skipif(
        not BROWSER and not os.environ.get("DSCACHE_REQUIRE_BROWSER"),
        reason="no browser: install Chromium, or set DSCACHE_BROWSER to its path",
    ),
]
HELPER = 'STOPWORDS = {"a", "the"}\n\n\ndef clean(text):\n    words = [w for w in text.split() if w not in STOPWORDS]\n'
HELPER += '    return " ".join(words).lower()\n'
CELLS = [
    """%load_ext dscache
import os, time, cleaning
from datasets import Dataset
raw = Dataset.from_dict({"text": [f"the line {n}" for n in range(12_000)]})
def tokenize(row):
    return {"words": cleaning.clean(row["text"]).split()}
%dscache panel""",
    """%%cached_map
def embed(row, index):
    time.sleep(0.004)
    while index == 150 and os.system("test -e go"):
        time.sleep(0.05)
    return {"size": len(row["text"])}
embedded = raw.select(range(300)).map(embed, with_indices=True)""",
    "%%cached_map\ntokenized = raw.map(tokenize)",
    "pass",
    "%%cached_map\ntokenized = raw.map(tokenize)",
    """%%cached_map --on-error skip
embedded = raw.select(range(400)).map(embed, with_indices=True)
scores = raw.select(range(40)).map(lambda row: {"score": 1 / int(row["text"][-1])})
tokenized = raw.map(tokenize)""",
]


@pytest.fixture
def lab(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "demo.ipynb")
    (tmp_path / "cleaning.py").write_text(HELPER)
    port = free_port()
    flags = [*lab_flags(port), "--expose-app-in-browser"]
    homes = {name: str(tmp_path / ".home" / name) for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")}
    env = {**os.environ, **homes, "HF_DATASETS_DISABLE_PROGRESS_BARS": "0"}
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *flags], cwd=tmp_path, env=env)
    try:
        wait_for(lambda: listens(port))
        yield f"http://127.0.0.1:{port}/lab/tree/demo.ipynb?token=test"
    finally:
        server.terminate()
        server.wait(60)


def test_the_panel_is_live_explains_reloads_and_cleans_up(lab, tmp_path, cache):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=["--disable-background-networking"])
        page = browser.new_page(viewport={"width": 1150, "height": 2200}, device_scale_factor=1.5)
        page.goto(lab)
        panel = page.locator(".dsc")

        def command(name, **arguments):
            page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments])

        def run(cell):
            page.evaluate("cell => { jupyterapp.shell.currentWidget.content.activeCellIndex = cell }", cell)
            command("notebook:run-cell")

        def picture(name, part=panel):
            if folder := os.environ.get("DSCACHE_SCREENSHOTS"):
                page.mouse.move(0, 0)
                page.wait_for_timeout(1500)
                part.screenshot(path=Path(folder, f"{name}.png"))

        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        run(0)
        expect(panel).to_contain_text("No step has run yet")
        picture("empty")

        run(1)
        expect(panel.locator(".dsc-step")).to_contain_text("of 300 rows")
        expect(panel.locator(".dsc-step")).to_contain_text("running")
        picture("running", page.locator(".jp-NotebookPanel"))
        (tmp_path / "go").touch()
        run(2)
        expect(panel).to_contain_text("12,000 computed")

        (tmp_path / "cleaning.py").write_text(HELPER.replace("lower", "casefold"))
        run(3)
        expect(panel).to_contain_text("not reloaded; affects tokenized")
        picture("edited")
        panel.get_by_role("button", name="Reload edited modules").click()
        expect(panel).not_to_contain_text("not reloaded")
        run(4)
        run(5)
        expect(panel.locator(".dsc-detail")).to_contain_text("Nothing in its key changed")

        panel.get_by_role("button", name="Show tokenized, miss").first.click()
        expect(panel.locator(".dsc-detail")).to_contain_text("tokenize → cleaning.clean")
        expect(panel.locator(".dsc-detail pre")).to_contain_text('+    return " ".join(words).casefold()')
        picture("light")
        picture("notebook", page.locator(".jp-NotebookPanel"))

        panel.locator("select").select_option(label="All but each step's latest version")
        panel.get_by_role("button", name="Preview clean-up").click()
        expect(panel).to_contain_text("Would remove 1 version")
        for summary in panel.locator("summary").all()[:3]:
            summary.click()
        command("apputils:change-theme", theme="JupyterLab Dark")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
        picture("dark")
        command("application:toggle-left-area")
        page.set_viewport_size({"width": 520, "height": 2200})
        picture("narrow")
        assert panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth")

        panel.get_by_role("button", name="Confirm removal").click()
        expect(panel).to_contain_text("Removed 1 version")
        assert len(list(cache.glob("recipes/*"))) == 3
