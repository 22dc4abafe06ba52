"""The README, the manual and the tutorials do what they show."""

import importlib.util
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from support import free_port, lab_flags, listens, wait_for

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BIN = "Scripts" if os.name == "nt" else "bin"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TIMES = re.compile(r"(, saved| in) [\d.]+ (ms|s)\b")
INSTALLS = re.findall(r"^pip install .*", PAGES[0].read_text(encoding="utf-8"), re.MULTILINE)
QUICK_ARGS = {
    "test": "tests/tables/test_mapped.py",
    "bench": "hook",
    "stress": "1",
    "notebooks": "notebooks/01-quickstart.ipynb",
}
needs_make = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")


def text_of(page):
    return page.read_text(encoding="utf-8")


def call(command, folder, **env):
    done = subprocess.run(command, cwd=folder, env={**os.environ, **env}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


WITH_EXAMPLES = [page for page in PAGES[1:] if FENCE.search(text_of(page))]
FIRST_USE = pytest.param(PAGES[0], marks=pytest.mark.fresh_kernel)
NEEDS_TORCHCODEC = "\n## Audio and video\n"  # The examples from this heading on.


@pytest.mark.parametrize("page", [FIRST_USE, *WITH_EXAMPLES], ids=lambda page: page.name)
def test_every_example_runs_and_prints_what_the_page_shows(page, kernel):
    run_examples(text_of(page).partition(NEEDS_TORCHCODEC)[0], kernel)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torchcodec"), reason="torchcodec is not installed")
def test_the_examples_with_audio_video_and_latents_run_too(kernel):
    text = text_of(ROOT / "docs/media.md")
    assert NEEDS_TORCHCODEC in text
    run_examples(text, kernel)


def run_examples(text, kernel):
    kernel.run("import datasets; datasets.disable_progress_bars()")
    for language, block in FENCE.findall(text):
        assert language in ("python", "text", "sh")
        if language == "python":
            output = kernel.run(block)
        elif language == "text":
            assert TIMES.sub("", output.text).strip() == TIMES.sub("", block).strip()
        for program, *words in (shlex.split(line, comments=True) for line in block.splitlines() if language == "sh"):
            assert program in ("dscache", "pip", "make")  # The last two have tests of their own below.
            if program == "dscache":
                assert call([Path(sys.executable).with_name("dscache"), *words], kernel.folder)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")([^)"]+)', FENCE.sub("", text_of(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], link


@pytest.mark.loads_torch
@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_tutorial_gives_the_verdicts_that_it_was_saved_with(path):
    import nbformat  # It takes seconds, which `make test` need not spend.

    if "embedding" in path.stem:
        pytest.importorskip("torch")
    if "trainers" in path.stem:
        pytest.importorskip("trl")
    runner = runpy.run_path(ROOT / "notebooks/run.py")

    def story(notebook):
        return [re.split(" {2,}", verdict)[:2] for verdict in runner["verdicts"](notebook)]

    assert story(runner["execute"](path)) == story(nbformat.read(path, 4)) != []


@pytest.fixture
def clone(tmp_path):
    """The working tree as a repository of its own."""
    ignored = shutil.ignore_patterns(".git", *text_of(ROOT / ".gitignore").replace("/", "").split())
    folder = shutil.copytree(ROOT, tmp_path / "clone", ignore=ignored)
    for words in ("init -q", "add -A", "-c user.name=test -c user.email=test@localhost commit -qm all"):
        call(["git", *words.split()], folder)
    return folder


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("command", [*INSTALLS, "pip install $WHEEL"])
def test_it_installs_into_a_new_environment_and_runs_the_magic(command, clone, tmp_path):
    scripts = tmp_path / "env" / BIN
    call([sys.executable, "-m", "venv", scripts.parent], tmp_path)
    if "$WHEEL" in command:
        call([scripts / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, "."], clone)
        command = command.replace("$WHEEL", next(tmp_path.glob("*.whl")).as_posix())
    call([scripts / "pip", *shlex.split(command.replace("$URL", clone.as_uri()))[1:], "--no-compile"], clone)
    shutil.move(clone, tmp_path / "gone")
    cells = [block for language, block in FENCE.findall(text_of(PAGES[0])) if language == "python"]
    again = next(cell for cell in cells if cell.startswith("cleaned = "))
    code = f"for cell in {[*cells, again, 'dscache.panel()']!r}: get_ipython().run_cell(cell).raise_error()"
    printed = call([scripts / "ipython", "-c", code], tmp_path, IPYTHONDIR=str(tmp_path / "ipython"))
    assert re.findall(r"cleaned +(\w+)", printed) == ["miss", "hit"]
    assert "cleaned" in call([scripts / "dscache", "ls"], tmp_path)


@needs_make
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_demo_sets_itself_up_tells_one_story_and_leaves_the_checkout_clean(clone):
    command = ["make", "--no-print-directory", "demo", f"PYTHON={sys.executable}", "VENV=.venv"]
    first, second = (TIMES.sub("", call(command, clone, PIP_NO_COMPILE="0")) for _ in range(2))
    assert first.endswith(second)
    assert re.findall(r"^cleaned +(\w+)", second, re.MULTILINE) == ["miss", "hit", "hit", "miss", "partial", "hit"]
    assert "+    return text.casefold()" in second
    assert not call(["git", "status", "--porcelain"], clone)


def make(target, arguments):
    """A target in this environment, with nothing installed."""
    installed = (f"--assume-old={sys.prefix}/.has-{extra}" for extra in ("demo", "dev", "lab", "torch"))
    return ["make", *installed, f"VENV={sys.prefix}", target, f"ARGS={arguments}"]


def test_every_make_target_in_the_docs_has_a_test():
    named = {target for page in PAGES for target in re.findall(r"(?:^|`)make (\w+)", text_of(page), re.MULTILINE)}
    assert named == {"demo", "lab", *QUICK_ARGS}


@needs_make
@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "sign"),
    [
        ("test", "passed"),
        ("bench", "autoreload"),
        ("stress", "0 wrong"),
        ("notebooks", "partial"),
    ],
)
def test_a_make_target_runs(target, sign, clone):
    assert sign in call(make(target, QUICK_ARGS[target]), ROOT if target == "test" else clone)


@needs_make
@pytest.mark.slow
def test_make_lab_serves_the_tutorials(clone, tmp_path):
    port, direct = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    env = {**os.environ, "JUPYTER_CONFIG_DIR": str(tmp_path / "config"), "JUPYTER_DATA_DIR": str(tmp_path / "data")}
    with subprocess.Popen(make("lab", " ".join(lab_flags(port))), cwd=clone, env=env) as server:
        try:
            wait_for(lambda: listens(port))
            listing = json.load(direct.open(f"http://127.0.0.1:{port}/api/contents?token=test"))["content"]
        finally:
            server.terminate()
    assert sum(item["type"] == "notebook" for item in listing) == 6
