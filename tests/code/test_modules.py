"""The key describes the code that runs, through edits and every kind of reload."""

import importlib
import os
import subprocess
import sys
import time

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from dscache.code import modules, source
from dscache.code.reloading import reload_edited
from dscache.errors import DscacheError
from dscache.keys import compare, describe, fingerprint

TOOLS = """
import os
LIMIT = 3

def other():
    return 1

class Cutter:
    def cut(self, text):
        return (lambda: text[:LIMIT] + os.sep.strip())()

def clean(text):
    # One step.
    return os.path.join(Cutter().cut(text).lower())
"""
CELL = "import tools\ndef fn(row):\n    return tools.clean(row)"


def state(name):
    return next((found.state, found.detail) for found in modules.states() if found.name == name)


def edit(code, old, new, name="tools.py"):
    path = code.folder / name
    later = max(time.time(), path.stat().st_mtime) + 2  # Autoreload looks at the time only.
    os.utime(code.write(name, path.read_text().replace(old, new)), (later, later))


@pytest.fixture
def shell(code, monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    code.write("tools.py", TOOLS)
    made = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    made.run = lambda cell: made.run_cell(cell, store_history=True).raise_error()
    made.capture = lambda: describe(made.user_ns["fn"], {})
    yield made
    InteractiveShell.clear_instance()


def test_an_edit_with_no_reload_keeps_the_key_and_gets_a_note(shell, code):
    shell.run(CELL)
    expected = describe(code.load(TOOLS, "twin").clean, {}).recipe.key
    edit(code, "lower", "upper")
    assert describe(sys.modules["tools"].clean, {}).recipe.key == expected
    assert state("tools") == ("edited", "")
    [note] = shell.capture().notes
    assert "tools.py is newer" in note
    assert "%dscache reload" in note


def test_a_second_look_at_many_unchanged_modules_parses_none(code):
    for number in range(100):
        code.load(f"def f():\n    return {number}", f"many_{number}")
    first, parsed = modules.states(), source.parse.cache_info().misses
    assert (modules.states(), source.parse.cache_info().misses) == (first, parsed)


def test_a_comment_is_no_edit(shell, code):
    shell.run(CELL)
    edit(code, "One step", "Two steps")
    assert (state("tools"), shell.capture().notes) == (("current", ""), ())


@pytest.mark.parametrize("reload", ["importlib", "%autoreload 2", "%autoreload 2 --full", "dscache"])
@pytest.mark.parametrize(
    ("old", "new", "name", "line"),
    [
        ("lower", "upper", "tools.clean", "+    return os.path.join(Cutter().cut(text).upper())"),
        (".strip()", ".title()", "tools.Cutter.cut", "+    return (lambda: text[:LIMIT] + os.sep.title())()"),
        ("= 3", "= 4", "tools.LIMIT", "3 -> 4"),
    ],
)
def test_each_kind_of_reload_gives_the_key_of_a_fresh_import(shell, code, reload, old, new, name, line):
    if reload.startswith("%"):
        pytest.importorskip("IPython.extensions.autoreload", reason="that of IPython 7 needs Python 3.11 or older")
        shell.run("%load_ext autoreload")
        if "--full" in reload and "--full" not in shell.find_line_magic("autoreload").__doc__:
            pytest.skip("this IPython has one mode only")
        shell.run(reload)
    shell.run(CELL)
    shell.run("pass")
    before = shell.capture()
    edit(code, old, new)
    if reload == "dscache":
        assert reload_edited(shell.user_ns) == ["tools"]
    shell.run("import importlib; importlib.reload(tools)" if reload == "importlib" else "pass")
    after = shell.capture()
    [change] = compare(before.recipe, after.recipe)
    assert (change.name, change.detail.splitlines()[-1], after.notes) == (name, line, ())
    assert state("tools") == ("reloaded", "")
    del sys.modules["tools"]
    shell.run(CELL)
    assert shell.capture().recipe.key == after.recipe.key


def test_a_syntax_error_leaves_the_old_code_and_its_key(shell, code):
    shell.run(CELL)
    before = shell.capture().recipe.key
    edit(code, "def other():", "def other(:")
    with pytest.raises(DscacheError, match=r"tools\.py:5"):
        reload_edited(shell.user_ns)
    assert shell.capture().recipe.key == before
    assert "syntax error" in shell.capture().notes[0]


def test_an_error_while_reloading_leaves_the_old_code(shell, code):
    shell.run(CELL)
    edit(code, "LIMIT = 3", "LIMIT = 4; 1 / 0")
    with pytest.raises(DscacheError, match="ZeroDivisionError"):
        reload_edited(shell.user_ns)
    assert (sys.modules["tools"].LIMIT, state("tools")[0]) == (3, "edited")


def test_a_function_from_before_a_reload_keeps_its_key_and_gets_a_note(shell, code):
    shell.run("from tools import clean as fn")
    before = shell.capture().recipe.key
    edit(code, "lower", "upper")
    importlib.reload(sys.modules["tools"])
    assert shell.capture().recipe.key == before
    assert "tools.clean is from before" in shell.capture().notes[0]


def test_reloading_rebinds_imported_names_in_dependency_order(shell, code):
    code.write("a_top.py", "from tools import LIMIT\nDOUBLE = LIMIT * 2")
    code.write("relay.py", "from tools import *")
    shell.run("from relay import LIMIT as size, clean\nfrom a_top import DOUBLE\nLIMIT = 3")
    edit(code, "= 3", "= 4")
    edit(code, "* 2", "* 10", "a_top.py")
    assert reload_edited(shell.user_ns) == ["tools", "a_top"]
    assert [shell.user_ns[name] for name in ("size", "DOUBLE", "LIMIT")] == [4, 40, 3]
    assert shell.user_ns["clean"] is sys.modules["tools"].clean


def test_a_deleted_file_is_missing(shell, code):
    shell.run(CELL)
    before = shell.capture().recipe.key
    os.unlink("tools.py")
    assert (state("tools")[0], shell.capture().recipe.key) == ("missing", before)


@pytest.mark.parametrize("magic", ["", "%%time\n", "%%capture\n"])
def test_code_in_a_cell_has_the_key_of_the_same_code_in_a_file(shell, code, magic):
    shell.run(magic + TOOLS)
    assert fingerprint(shell.user_ns["clean"]) == fingerprint(code.load(TOOLS).clean)


def test_globals_in_a_notebook_leave_out_its_history(shell):
    shell.run("def fn(row):\n    return globals()[row]")
    before = shell.capture().recipe.key
    shell.run("1 + 1")
    assert shell.capture().recipe.key == before


def test_a_module_edited_before_tracking_began_is_not_taken_for_its_file(code):
    code.write("tools.py", TOOLS)
    script = """if True:
        import importlib, tools
        open("tools.py", "w").write(%r)
        from dscache.keys import describe
        old = describe(tools.clean, {})
        assert "newer" in old.notes[0]
        assert describe(importlib.reload(tools).clean, {}).recipe.key != old.recipe.key
    """
    subprocess.run([sys.executable, "-B", "-c", script % TOOLS.replace("lower", "upper")], check=True)


@pytest.mark.parametrize(
    "cell",
    [
        "from tools import LIMIT\ndef fn(row):\n    return LIMIT",
        "from tools import LIMIT as size\nfn = lambda row, size=size: size",
        "from tools import *\ndef fn(row):\n    return LIMIT",
        "LIMIT = 1\nfrom tools import *\ndef fn(row):\n    return LIMIT",
        "from string import digits as LIMIT\nfrom tools import *\ndef fn(row):\n    return LIMIT",
        "import tools\nDOUBLE = tools.LIMIT * 2\ndef fn(row):\n    return DOUBLE",
        "%%time\nfrom relay import LIMIT\ndef fn(row):\n    return LIMIT",
        "from relay import cut as fn",
        "import relay\ndef fn(row):\n    return relay.DOUBLE",
        "import functools\nfrom tools import LIMIT\nfn = functools.partial(round, ndigits=LIMIT)",
    ],
)
def test_an_edit_to_a_constant_that_was_imported_with_from_gets_a_note(shell, code, cell):
    code.write("relay.py", "from tools import LIMIT\nDOUBLE = LIMIT * 2\ndef cut(text):\n    return text[:LIMIT]")
    shell.run(cell)
    assert ("tools" in shell.capture().recipe.modules, shell.capture().notes) == (True, ())
    edit(code, "= 3", "= 4")
    [note] = shell.capture().notes
    assert "tools.py is newer" in note


def test_a_name_that_was_imported_and_then_assigned_is_the_notebooks_own(shell, code):
    shell.run("from tools import LIMIT\ndef fn(row):\n    return LIMIT")
    shell.run("LIMIT = 3")
    edit(code, "= 3", "= 4")
    assert (shell.capture().recipe.modules, shell.capture().notes) == ((), ())
    reload_edited(shell.user_ns)
    assert shell.user_ns["LIMIT"] == 3


def test_a_star_import_takes_over_only_the_names_that_it_brings(shell, code):
    code.write("sizes.py", "__all__ = ['WIDTH']\nWIDTH = HEIGHT = 3")
    shell.run("WIDTH = HEIGHT = 3")
    shell.run("from sizes import *")
    edit(code, "= 3", "= 4", "sizes.py")
    assert reload_edited(shell.user_ns) == ["sizes"]
    assert (shell.user_ns["WIDTH"], shell.user_ns["HEIGHT"]) == (4, 3)


def test_a_constant_that_another_kind_of_reload_left_behind_gets_a_note_until_it_is_renewed(shell, code):
    code.write("sizes.py", "SIZES, NAMES = [1], ['a']")
    shell.run_cell("from sizes import NAMES, SIZES\ndef fn(row):\n    return SIZES, NAMES", store_history=False)
    edit(code, "[1]", "[2]", "sizes.py")
    importlib.reload(sys.modules["sizes"])
    [note] = shell.capture().notes
    assert "SIZES was imported before sizes was reloaded" in note
    assert reload_edited(shell.user_ns) == []
    assert (shell.user_ns["SIZES"], shell.capture().notes) == ([2], ())


def test_a_module_that_made_a_value_from_an_edited_one_is_reloaded_too(shell, code):
    code.write("derived.py", "from tools import LIMIT\nDOUBLE = LIMIT * 2")
    code.write("patient.py", "from tools import LIMIT\ndef double():\n    return LIMIT * 2")
    shell.run("from derived import DOUBLE\nfrom patient import double")
    edit(code, "= 3", "= 4")
    assert reload_edited(shell.user_ns) == ["tools", "derived"]
    assert (shell.user_ns["DOUBLE"], shell.user_ns["double"]()) == (8, 8)


def test_a_map_at_the_top_of_a_reloaded_module_gives_the_edited_rows(shell, code):
    code.write("rows.json", '[{"text": "a"}]')
    code.write(
        "prep.py",
        """
        import datasets
        def mark(row):
            return {"text": row["text"] + "1"}
        data = datasets.Dataset.from_json("rows.json").map(mark)
        """,
    )
    shell.run("%load_ext dscache\nimport prep")
    for old, new in ("12", "23"):
        edit(code, old, new, "prep.py")
        shell.run("%dscache reload")
        assert shell.user_ns["prep"].data["text"][0] == f"a{new}"


@pytest.mark.parametrize("decorator", ["property", "functools.cached_property"])
def test_a_property_that_autoreload_patched_has_the_key_of_a_fresh_import(shell, code, decorator):
    pytest.importorskip("IPython.extensions.autoreload", reason="that of IPython 7 needs Python 3.11 or older")
    code.write("prep.py", f"import functools\nclass Prep:\n    @{decorator}\n    def tag(self):\n        return 'old'")
    cell = "import prep\ndef fn(row):\n    return prep.Prep().tag"
    shell.run("%load_ext autoreload\n%autoreload 2")
    shell.run(cell)
    edit(code, "old", "newer", "prep.py")
    shell.run("assert fn(0) == 'newer'")
    patched = shell.capture().recipe.key
    del sys.modules["prep"]
    shell.run(cell)
    assert shell.capture().recipe.key == patched


@pytest.mark.parametrize("name", ["double", "name_of"])
def test_a_file_with_a_long_chain_of_branches_has_keys_that_follow_its_edits(code, name):
    def text(last):
        branches = "".join(f"    elif n == {n}:\n        return {n}\n" for n in (*range(1, 400), last))
        return f"def name_of(n):\n    if n < 0:\n        return 0\n{branches}def double(n):\n    return n * {last}\n"

    def key(text):
        return describe(getattr(code.load(text), name), {}).recipe.key

    assert key(text(500)) == key("# A comment\n" + text(500)) != key(text(501))
    edit(code, "501", "502", "work.py")
    assert state("work") == ("edited", "")
