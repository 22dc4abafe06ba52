"""The key follows the code that runs, through every way of editing and reloading it."""

import os
import time

import IPython
import pytest
from support import calls

SETUP = """
    import cleaning
    from cleaning import SUFFIX
    from support import called, numbers
    data = numbers(5)
"""
CELL = """
    %%cached_map
    def prepare(row):
        called()
        return {"clean": cleaning.clean(row["text"]) + SUFFIX}

    out = data.map(prepare)
    out[0]["clean"]
"""


def write(kernel, method, suffix="", header=""):
    path = kernel.folder / "cleaning.py"
    later = max(time.time(), path.stat().st_mtime + 2) if path.exists() else time.time()
    path.write_text(
        f"{header}SUFFIX = {suffix!r}\n\ndef other():\n    pass\n\ndef clean(text):\n    return text.{method}\n"
    )
    os.utime(path, (later, later))


def step(kernel, status, value):
    output = kernel.run(CELL)
    assert (output.text.split()[:2], output.value) == (["out", status], repr(value)), output.text
    assert calls() == (0 if status == "hit" else 5)
    return output.text


def test_an_edit_in_another_file_misses_with_its_diff_and_its_undo_hits_after_a_restart(kernel):
    write(kernel, "upper()")
    kernel.run("%load_ext dscache")
    kernel.run(SETUP)
    step(kernel, "miss", "ROW 0")
    step(kernel, "hit", "ROW 0")

    write(kernel, "title()", header="# moved down\n\n")
    assert "%dscache reload" in step(kernel, "hit", "ROW 0")
    assert ["cleaning", "edited,", "not", "reloaded", "out"] in map(
        str.split, kernel.run("%dscache modules").text.splitlines()
    )
    kernel.run("import importlib; importlib.reload(cleaning)")
    verdict = step(kernel, "miss", "Row 0")
    assert "cleaning.clean changed (cleaning.py:8)" in verdict
    assert "-    return text.upper()\n    +    return text.title()" in verdict

    write(kernel, "title(")
    assert "cleaning" in kernel.run("%dscache reload", fails=True).error
    step(kernel, "hit", "Row 0")
    write(kernel, "title()", suffix="!")
    assert "Reloaded cleaning" in kernel.run("%dscache reload").text
    assert "SUFFIX" in step(kernel, "miss", "Row 0!")

    write(kernel, "upper()")
    kernel.restart()
    kernel.run("%load_ext dscache")
    kernel.run(SETUP)
    step(kernel, "hit", "ROW 0")
    for suffix in ("", "!"):
        write(kernel, "title()", suffix)
        kernel.run("%dscache reload")
        step(kernel, "hit", "Row 0" + suffix)


@pytest.mark.parametrize(
    ("mode", "first"), [("2", "autoreload"), ("2", "dscache"), ("2 --full", "autoreload"), ("2 --full", "dscache")]
)
@pytest.mark.thorough
def test_autoreload_gives_the_right_diff_whichever_is_loaded_first(kernel, mode, first):
    pytest.importorskip("IPython.extensions.autoreload", reason="that of IPython 7 needs Python 3.11 or older")
    if "--full" in mode and IPython.version_info < (9,):
        pytest.skip("autoreload has one mode before IPython 9")
    write(kernel, "upper()")
    kernel.run(
        f"%load_ext {first}\n%load_ext {'dscache' if first == 'autoreload' else 'autoreload'}\n%autoreload {mode}"
    )
    kernel.run(SETUP)
    step(kernel, "miss", "ROW 0")
    write(kernel, "title()")
    verdict = step(kernel, "miss", "Row 0")
    assert "-    return text.upper()\n    +    return text.title()" in verdict
    assert "note:" not in verdict
    write(kernel, "upper()")
    step(kernel, "hit", "ROW 0")
