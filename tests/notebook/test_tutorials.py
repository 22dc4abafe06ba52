"""The tutorials are saved in a state fit to read, and the first two hold what they promise about running again."""

import json
import re
from pathlib import Path

import pytest

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
TIMES = re.compile(r"(, saved| in|about) [\d.]+ (ms|s)\b")


def code_cells(name):
    cells = json.loads((NOTEBOOKS / f"{name}.ipynb").read_bytes())["cells"]  # Importing nbformat takes seconds.
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def run_all(kernel, cells):
    """What each cell with a step or a diff printed."""
    printed = [(cell, kernel.run(cell).text) for cell in cells]
    return [TIMES.sub("", text).strip() for cell, text in printed if re.match("%%cached_map|%dscache (why|diff)", cell)]


def statuses(story):
    return re.findall(r"^\w+ +(hit|miss|partial) ", "\n".join(story), re.MULTILINE)


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_saved_tutorial_holds_no_widget_but_the_panel(path):
    outputs = [output for cell in json.loads(path.read_bytes())["cells"] for output in cell.get("outputs", ())]
    bundles = (output.get("data", {}) for output in outputs)
    widgets = ["".join(bundle["text/plain"]) for bundle in bundles if any("widget" in kind for kind in bundle)]
    assert outputs and all(text.startswith("The dscache panel") for text in widgets)


@pytest.mark.slow
def test_the_quickstart_tells_one_story_twice_and_hits_after_a_restart(kernel):
    cells = code_cells("01-quickstart")
    kernel.run("import datasets; datasets.disable_progress_bars()")
    story = run_all(kernel, cells)
    assert statuses(story) == ["miss", "hit", "hit", "miss", "partial", "hit"]
    assert run_all(kernel, cells) == story
    kernel.restart()
    data = next(cell for cell in cells if "def prepare" in cell)
    assert run_all(kernel, [cells[0], data, cells[-1]]) == story[-1:]


@pytest.mark.loads_torch
@pytest.mark.slow
@pytest.mark.once
def test_tokenizing_tells_one_story_twice_and_explains_after_a_restart(kernel):
    pytest.importorskip("transformers")
    cells = code_cells("02-tokenizing")
    kernel.run("import datasets; datasets.disable_progress_bars()")
    story = run_all(kernel, cells)
    assert statuses(story)[:3] == ["miss", "miss", "hit"]
    assert "STOPWORDS changed" in story[-1]
    assert run_all(kernel, cells) == story
    kernel.restart()
    assert run_all(kernel, [cells[0], cells[-1]]) == story[-1:]
