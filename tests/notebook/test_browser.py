"""The panel in real JupyterLab. Set DSCACHE_SCREENSHOTS to a folder to keep pictures of it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import free_port, lab_flags, listens, wait_for

BROWSER = os.environ.get("DSCACHE_BROWSER") or shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.once,
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        not BROWSER and not os.environ.get("DSCACHE_REQUIRE_BROWSER"),
        reason="no browser: install Chromium, or set DSCACHE_BROWSER to its path",
    ),
]
WIDE, NARROW = {"width": 1150, "height": 2400}, {"width": 480, "height": 2400}
HELPER = """def clean(text):
    words = [word for word in text.split() if word != "<br>"]
    return " ".join(words).lower()
"""
EDITED = HELPER.replace('word != "<br>"', 'word not in ("<br>", "&nbsp;")')
SETUP = """%load_ext dscache
import os, time, cleaning, dscache
from datasets import Dataset, Image
from PIL import Image as Picture, ImageOps
things = ["kettle", "lamp", "backpack", "keyboard", "tent"]
views = ["works as promised <br> and looks good", "broke in a week", "is fine, <b>but</b> &nbsp; a little loud"]
views += ["came two days early", "is smaller than in the photo <br>", "was a gift, &nbsp; and she uses it daily"]
views += ["does its job", "smells of plastic at first", "is worth the price &nbsp; &nbsp; five stars"]
reviews = Dataset.from_dict({"text": [f"The {things[n % 5]} {views[n % 9]} (order {n})" for n in range(12_000)]})
for n in range(6):
    fractal = Picture.effect_mandelbrot((160, 120), (-2 + n / 5, -1, 1 - n / 4, 1), 40)
    ImageOps.colorize(fractal, "navy", "white", "orange", midpoint=50).save(f"{n}.png")
open("6.png", "w").close()
photos = Dataset.from_dict({"image": [f"{n}.png" for n in range(7)]}).cast_column("image", Image())
def tidy(row):
    return {"clean": cleaning.clean(row["text"])}
def is_long(row):
    return len(row["clean"]) > 52
def tokenize(row):
    return {"words": row["clean"].split()}
def score(row, index):
    time.sleep(0.003)
    while index == 150 and os.system("test -e go"):
        time.sleep(0.05)
    return {"score": len(row["clean"]) / 100}
def shrink(row):
    return {"small": row["image"].resize((80, 60)).convert(mode)}
mode = "RGB"
%dscache panel"""
CLEAN = "cleaned = reviews.map(tidy)"
CELLS = {
    "setup": SETUP,
    "clean": f"%%cached_map\n{CLEAN}",
    "rest": """%%cached_map
long = cleaned.filter(is_long)
tokenized = long.shuffle(seed=0).map(tokenize)
scored_by_the_large_model = cleaned.select(range(300)).map(score, with_indices=True)""",
    "shrink": "%%cached_map --on-error skip\nthumbnails = photos.map(shrink)",
    "grey": 'mode = "L"',
    "preview": f"%%cached_map --preview\n{CLEAN}",
    "stricter": """%%cached_map
def is_long(row):
    return len(row["clean"]) > 55
long = cleaned.filter(is_long)""",
    "diff": "%dscache diff long",
    "judge": """for strict in (0, 1):
    def judge(row):
        label = "bad" if "broke" in row["text"] or (strict and "loud" in row["text"]) else "good"
        first = row["text"].endswith(" 0)")
        return {"took": time.perf_counter(), "label": label, "reply": "yes" + "\\n" * (strict and first)}
    dscache.cached_map(reviews.select(range(90)), judge, name="judged")
dscache.diff("judged", limit=5)""",
    "trial": """%%cached_map
cleaned = reviews.select(range(5)).map(tidy)
sizes, _ = (dscache.cached_map(cleaned, lambda row: {"size": len(row["clean"])}, name=n) for n in ("sizes", "twin"))
aside = cleaned.map(tokenize, cache_dir="elsewhere")""",
    "crash": "%%cached_map\ncrashed = cleaned.map(lambda row: 1 / 0)",
    "wide": """chain = cleaned
for n in range(7):
    chain = dscache.cached_map(chain, lambda row: {f"deep_{n}": n}, name=f"deep_{n}")
    dscache.cached_map(cleaned, lambda row: {f"wide_{n}": n}, name=f"wide_{n}")""",
}


@pytest.fixture
def lab(tmp_path):
    import nbformat  # It takes seconds, which `make test` need not spend.

    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    notebook.cells[0].metadata.jupyter = {"source_hidden": True}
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


class User:
    """Someone at JupyterLab."""

    def __init__(self, page):
        self.page, self.panel = page, page.locator(".dsc")
        self.detail, self.notebook = self.panel.locator(".dsc-detail"), page.locator(".jp-NotebookPanel")

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
        )

    def run(self, *names, wait=True):
        """Returns the output of the last of these cells."""
        for cell in map(list(CELLS).index, names):
            self.page.evaluate("cell => { jupyterapp.shell.currentWidget.content.activeCellIndex = cell }", cell)
            if wait:
                self.command("notebook:run-cell")
            else:
                self.page.evaluate("() => { jupyterapp.commands.execute('notebook:run-cell') }")
        return self.page.locator(".jp-Cell").nth(cell).locator(".jp-OutputArea")

    def press(self, name):
        self.panel.get_by_role("button", name=name, exact=True).first.click()

    def box(self, name):
        return self.panel.locator(f'.dsc-box[title="{name}"]')

    def picture(self, name, part=None):
        if folder := os.environ.get("DSCACHE_SCREENSHOTS"):
            self.page.mouse.move(0, 0)
            self.page.wait_for_timeout(1200)
            (part or self.panel).screenshot(path=Path(folder, f"{name}.png"))


@pytest.fixture
def user(lab):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=["--disable-background-networking"])
        page = browser.new_page(viewport=WIDE, device_scale_factor=1.5 if "DSCACHE_SCREENSHOTS" in os.environ else 1)
        page.set_default_timeout(60_000)
        page.goto(lab)
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        someone = User(page)
        someone.command("application:toggle-left-area")
        yield someone


def expect(locator):
    from playwright import sync_api

    return sync_api.expect(locator)


def test_a_user_follows_an_edit_from_the_file_to_the_rows(user, tmp_path, cache):
    run_the_pipeline(user, tmp_path)
    find_the_steps_that_an_edit_reaches(user, tmp_path)
    read_the_changed_rows(user)
    clean_up_in_the_dark_and_in_a_narrow_window(user, cache)
    see_what_is_cached_and_remove_steps(user, tmp_path)
    read_a_wide_graph(user)
    read_the_panel_without_its_kernel(user)


def run_the_pipeline(user, folder):
    user.run("setup")
    expect(user.panel).to_contain_text("No step has run yet")
    user.picture("empty")
    user.run("clean")
    user.run("rest", wait=False)
    expect(user.panel.locator(".dsc-running")).to_contain_text("of 300 rows")
    user.picture("running", user.notebook)
    (folder / "go").touch()
    user.run("shrink")
    expect(user.box("thumbnails")).to_contain_text("7 → 6 rows")
    expect(user.page.locator(".dsc-still")).to_be_hidden()
    assert user.panel.locator("svg.dsc-across").bounding_box() == user.panel.locator(".dsc-grid").bounding_box()


def find_the_steps_that_an_edit_reaches(user, folder):
    (folder / "cleaning.py").write_text(EDITED)
    expect(user.panel).to_contain_text("not reloaded; affects cleaned, and after that long, tokenized, scored")
    expect(user.box("cleaned")).to_contain_text("code edited")
    expect(user.box("tokenized")).to_contain_text("affected")
    expect(user.box("thumbnails").locator(".dsc-warning")).to_have_count(0)
    user.picture("edited")
    user.press("Reload edited modules")
    expect(user.panel).not_to_contain_text("not reloaded")


def read_the_changed_rows(user):
    preview = user.run("preview")
    expect(preview).to_contain_text("of 20 rows")
    expect(user.box("cleaned")).to_contain_text("code edited")
    user.picture("preview", preview)

    expect(user.run("clean")).to_contain_text("4,000 of 12,000 rows")
    expect(user.box("long")).to_contain_text("input changed")
    user.run("rest", "grey", "shrink")
    expect(user.detail.locator(".dscache-diff img").first).to_be_visible()
    assert user.detail.locator(".dscache-diff img").evaluate_all("all => all.every(image => image.naturalWidth > 0)")
    expect(user.detail.locator(".dsc-failure")).to_contain_text("6.png")
    user.picture("images")

    user.press("Select cleaned")
    expect(user.detail).to_contain_text("tidy → cleaning.clean")
    expect(user.detail.locator(".dscache-diff")).to_contain_text("is fine, <b>but</b> &nbsp; a little loud")
    expect(user.detail.locator(".dscache-diff del").first).to_contain_text("&nbsp;")
    user.picture("light")  # The upper part of this is docs/panel.png.

    user.press("Select long")
    rows = user.run("stricter", "diff")
    expect(rows.locator(".dscache-diff")).to_contain_text("kept before")
    expect(user.detail).to_contain_text("is_long changed")
    user.picture("notebook", user.notebook)

    judged = user.run("judge").locator(".dscache-diff")
    expect(judged).to_contain_text("good → bad: 10")
    expect(judged.locator("ins").first).to_have_text("↵")
    user.picture("labels", judged)


def clean_up_in_the_dark_and_in_a_narrow_window(user, cache):
    user.panel.locator("select").select_option(label="All but each step's latest version")
    user.press("Preview clean-up")
    expect(user.panel).to_contain_text("Would remove")
    user.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(user.page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    user.press("Select thumbnails")
    user.panel.locator(".dsc-list summary").first.click()
    user.picture("dark")
    user.page.set_viewport_size(NARROW)
    for tab in ("Pipeline", "Runs"):
        user.press(tab)
        user.picture(f"narrow-{tab}")
        cut = "all => all.filter(part => part.scrollWidth > part.clientWidth + 1).map(part => part.textContent)"
        assert user.page.locator(".dsc, .dsc :is(.dsc-box-rows, .dsc-step > *, .dsc-row > *)").evaluate_all(cut) == []
    user.page.set_viewport_size(WIDE)
    user.picture("runs")
    before = len(list(cache.glob("recipes/*")))
    user.press("Confirm removal")
    expect(user.panel).to_contain_text("Removed")
    assert len(list(cache.glob("recipes/*"))) < before


def see_what_is_cached_and_remove_steps(user, folder):
    def stored(name):
        return user.panel.locator(f'.dsc-list summary:has(.dsc-name:text-is("{name}"))')

    def remove(name):
        user.panel.locator("select").select_option(label=f"Step {name}")
        user.press("Preview clean-up")
        expect(user.panel).to_contain_text("Would remove")
        expect(user.panel).not_to_contain_text("Nothing to remove")
        user.press("Confirm removal")
        expect(user.box(name)).to_have_count(0)

    user.command("apputils:change-theme", theme="JupyterLab Light")
    user.press("Pipeline")
    user.run("trial", "crash")
    expect(user.panel.locator(".dsc-totals")).to_contain_text("1 Stopped")
    expect(stored("cleaned")).to_contain_text("12,000 rows")
    expect(user.panel).to_contain_text(f"Storage in {folder / 'elsewhere'}")
    user.press("Select sizes")
    expect(user.detail.locator("pre").first).to_contain_text('lambda row: {"size"')
    user.picture("storage")
    remove("twin")  # It shares its version.
    remove("sizes")  # The kernel holds its result.
    expect(user.panel).to_contain_text("files of removed steps")
    expect(user.panel).not_to_contain_text("unnamed")
    subprocess.run([sys.executable, "-m", "dscache", "rm", "thumbnails"], cwd=folder, check=True)
    expect(stored("thumbnails")).to_have_count(0)
    expect(user.box("thumbnails")).to_have_count(0)
    user.picture("removed")


def read_a_wide_graph(user):
    user.run("wide")
    expect(user.box("wide_6")).to_be_visible()
    for name, size in {"narrow": NARROW, "wide": WIDE}.items():
        user.page.set_viewport_size(size)
        user.picture(f"graph-{name}", user.panel.locator(".dsc-graph"))
        assert user.panel.locator(".dsc-graph").evaluate("graph => graph.scrollWidth <= graph.clientWidth + 1")


def read_the_panel_without_its_kernel(user):
    still = user.page.locator(".dsc-still")
    user.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(still).to_be_visible()
    expect(user.panel).to_be_hidden()
    user.picture("restarted", user.notebook)
    user.command("docmanager:save")
    user.page.reload()
    expect(still.locator('.dsc-box[title="cleaned"]')).to_be_visible()
    expect(user.page.get_by_text("Loading widget").or_(user.page.get_by_text("model not found"))).to_be_hidden()
    user.picture("reopened", user.notebook)
