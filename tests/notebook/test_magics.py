import re
import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from support import calls, calls_so_far, last, numbers, run
from traitlets.config import Config

import dscache
from dscache.notebook import shell
from dscache.notebook.magic_line import words

SETUP = """
%load_ext dscache
from pathlib import Path
from datasets import Dataset, DatasetDict
from support import called, numbers
data = numbers(4)
def double(row):
    called()
    return {"x": 2 * row["n"]}
"""


def test_a_cell_behaves_as_it_would_without_the_magic(kernel):
    kernel.run(SETUP)
    output = kernel.run("%%cached_map --name '<b>{data}$x'\n%env GREETING=hi\nout = data.map(double)\nlen(out)")
    assert (output.value, kernel.run("out[1]['x']").value) == ("4", "2")
    assert "<b>{data}$x  miss" in output.text
    assert "&lt;b&gt;{data}" in output.html
    assert kernel.run("%%cached_map\nimport asyncio\nawait asyncio.sleep(0)\ndata.map(double);").value == ""
    assert "Nothing in this cell went through dscache" in kernel.run("%%cached_map\n1").text

    error = kernel.run(
        "%%cached_map\n\ndef bad(row):\n    return {'x': 1 / (row['n'] - 2)}\ndata.map(bad)", fails=True
    ).error
    assert "----> 4     return" in error
    assert "(at row 2)" in error
    assert "settle.py" not in error
    error = kernel.run("%%cached_map\ndata.map(double, input_columns='m')", fails=True).error
    assert error.startswith("BadValue: input_columns names 'm'")

    assert {"--refresh", "--reuse-previous"} <= set(kernel.complete("%%cached_map --re"))
    assert "double" in kernel.complete("%dscache why dou")
    assert "--max-size" in kernel.complete("%dscache gc --m")
    assert "panel" in kernel.complete("%dscache pa")


def test_an_interrupt_in_a_kernel_shows_progress_and_resumes(kernel):
    kernel.run(SETUP)
    cell = "%%cached_map\nimport time\nout = numbers(150).map(lambda row: time.sleep(0.01) or double(row))"
    sent = []

    def interrupt(output):
        if "running" in output.text and not sent:
            sent.append(kernel.manager.interrupt_kernel())

    assert "before it stopped" in kernel.run(cell, fails=True, on_message=interrupt).text
    assert 0 < calls_so_far() < 150
    assert "partial" in kernel.run(cell).text
    assert calls() <= 151


def test_async_functions_and_workers_run_cell_code_in_a_kernel(kernel):
    kernel.run(SETUP)
    cell = """
        %%cached_map
        import asyncio, os
        class Scale:
            factor = 3
        async def ask(row):
            await asyncio.sleep(0)
            return {"x": row["n"] * Scale.factor}
        results = [data.map(ask)["x"][:]]
        for method in ["spawn", "fork"] if hasattr(os, "fork") else ["spawn"] * 2:
            os.environ["DSCACHE_START_METHOD"] = method
            results.append(data.map(ask, num_proc=2, load_from_cache_file=False)["x"][:])
        results
    """
    assert kernel.run(cell).value == str([[0, 3, 6, 9]] * 3)


@pytest.fixture
def cell(tmp_path, monkeypatch, capsys):
    """Runs a cell in a shell without a front end, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    ipython = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))

    def run_cell(code, fails=False):
        assert ipython.run_cell(code, store_history=True).success != fails, capsys.readouterr().out
        return "".join(capsys.readouterr())

    run_cell(SETUP)
    yield run_cell
    run_cell("%unload_ext dscache")
    InteractiveShell.clear_instance()


def test_terminal_ipython_gets_text_and_help(cell):
    assert cell("%%cached_map\nout = data.map(double)").startswith("out  miss      4 rows computed")
    assert "--depends-on" in cell("%%cached_map?")
    assert "reload" in cell("%dscache")
    assert "needs a notebook" in cell("%dscache panel")


def test_the_extension_reloads_and_unloads(cell):
    stock = vars(type(numbers(1)))["map"]
    cell("%reload_ext dscache\n%dscache on")
    assert cell("out = data.map(double)").count("miss") == 1
    cell("%unload_ext dscache")
    assert vars(type(numbers(1)))["map"] is stock
    cell("%%cached_map\npass", fails=True)
    cell("%load_ext dscache")


def test_on_and_off(cell):
    cell("%dscache on")
    assert cell("out = DatasetDict(a=data).filter(double)").startswith("out  miss")
    cell("%dscache off")
    assert cell("out = data.map(double)") == ""


def test_flags_reach_the_steps(cell):
    cell('Path("my file").write_text("a")\nfrom concurrent.futures import ThreadPoolExecutor')
    for line, status in [("", "miss"), ("--cached-only", "hit"), ("--refresh", "miss"), ("--verify  # checks", "miss")]:
        assert cell(f"%%cached_map {line}\nout = data.map(double)").split()[1] == status
    for line in ['--depends-on Path("my file")', "--depends-on \"Path('my file')\" --executor ThreadPoolExecutor(2)"]:
        calls()
        for content in (line, line):
            cell(f'Path("my file").write_text({content!r})')
            cell(f"%%cached_map {line}\nout = data.map(double)")
        assert calls() == 4
    assert "1 failed" in cell("%%cached_map --on-error=skip\nout = data.map(lambda row: {'x': 1 / row['n']})")


def test_a_name_to_ignore_has_to_match_in_one_step_of_the_cell(cell):
    body = "\nmemo = {}\nfirst = data.map(double)\nsecond = data.map(lambda row: {'x': memo.setdefault(row['n'], 1)})"
    assert "note" not in cell("%%cached_map --ignore memo" + body)
    assert "Did you mean 'memo'" in cell("%%cached_map --ignore meno" + body, fails=True)


def test_a_dry_run_stops_at_the_first_step_that_is_not_a_hit(cell):
    cell("%%cached_map\nfirst = data.map(double)")
    text = cell("%%cached_map --dry-run\nfirst = data.map(double)\nsecond = numbers(6).map(double)\nprint('reached')")
    assert "2 of 6 rows would be computed" in text
    assert ("reached" in text, calls(), last().name) == (False, 4, "first")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%%cached_map --refesh\n1", "Did you mean '--refresh'"),
        ("%%cached_map --refresh --verify\n1", "exclude each other"),
        ("%%cached_map --depends-on missing\n1", "NameError"),
        ("%%cached_map --on-error ignore\n1", "invalid choice"),
        ("%dscache lss", "invalid choice"),
        ("%dscache gc --max-size lots", "not a size"),
        ("%dscache rm nothing", "no step 'nothing'"),
    ],
)
def test_a_bad_first_line_is_one_clear_error(cell, line, message):
    text = cell(line, fails=True)
    assert message in text
    assert "Traceback" not in text


def test_words_keep_expressions_whole():
    assert words("--depends-on f(a, 'b )') [1, 2]  --name \u201cmy step\u201d # note") == [
        "--depends-on",
        "f(a, 'b )')",
        "[1, 2]",
        "--name",
        '"my step"',
    ]


def test_the_cell_routes_generators_and_saves_but_not_a_librarys_own_calls(cell):
    before = len(dscache.history())
    cell(
        "%%cached_map\nrows = Dataset.from_generator(lambda: iter(data))\nrows.save_to_disk('out')\n"
        "rows.flatten_indices().class_encode_column('text');"
    )
    assert [report.name for report in dscache.history()[before:]] == ["rows", "out"]


def test_the_management_commands_work_in_a_cell(cell):
    cell("%%cached_map\nout = data.map(double)")
    assert "first run" in cell("%dscache why out")
    assert "out" in cell("%dscache ls")
    assert "live process" in cell("%dscache gc --max-size 0")
    assert "Removed 1 version" in cell("%dscache rm out")
    assert "miss" in cell("%%cached_map\nassert out[1]['x'] == 2\nout = data.map(double)")


@pytest.mark.parametrize(("disabled", "expected"), [("", "1 True\n"), ("1", "0 False\n")])
def test_enable_covers_a_projects_modules_and_a_variable_turns_all_off(disabled, expected, tmp_path):
    (tmp_path / "project.py").write_text("def prepare(data):\n    return data.map(lambda row, i: {'i': i}, True)\n")
    script = """
        import os, dscache, project, support
        dscache.enable()
        assert project.prepare(support.numbers(2))["i"][:] == [0, 1]
        dscache.disable()
        project.prepare(support.numbers(3))
        count = len(dscache.history())
        assert len(dscache.cached_filter(support.numbers(2), lambda row: row["n"], name="kept")) == 1
        print(count, bool(os.listdir(os.environ["DSCACHE_DIR"])))
    """
    assert run(tmp_path, script, env={"DSCACHE_DISABLE": disabled})[0] == expected


@pytest.mark.loads_torch
def test_a_cached_cell_awaits_what_an_earlier_cell_started_and_can_be_interrupted(kernel):
    kernel.run(SETUP + "import asyncio, time\nawait asyncio.sleep(0)\nready = asyncio.Event()")
    kernel.run("task = asyncio.ensure_future(ready.wait())\nawait asyncio.sleep(0)")
    output = kernel.run("%%cached_map\nready.set()\nawait task\nout = data.map(double)\nlen(out)")
    assert (output.text.split()[:2], output.value) == (["out", "miss"], "4")
    kernel.run("%%capture\n%%cached_map\nnested = await asyncio.sleep(0, 7)")
    assert kernel.run("nested").value == "7"

    def interrupt(output):
        if output.stream and not sent:
            sent.append(kernel.manager.interrupt_kernel())

    sent, cell = [], "%%cached_map\nawait asyncio.sleep(0)\nprint('begun', flush=True) or time.sleep(100)"
    assert "KeyboardInterrupt" in kernel.run(cell, fails=True, on_message=interrupt).error


@pytest.mark.parametrize("interactivity", ["all", "last", "last_expr", "last_expr_or_assign", "none"])
def test_a_cached_cell_shows_the_values_that_a_plain_cell_shows(cell, interactivity):
    cell(f"import asyncio; get_ipython().ast_node_interactivity = {interactivity!r}")
    bodies = ["11\n22", "11\nx = 33", "x = 1\nx += 43", "for n in (55, 66):\n    n", "11\n22;  # quiet", "77  # loud;"]
    for body in [*bodies, "await asyncio.sleep(0, 88)\nawait asyncio.sleep(0, 99)"]:
        plain, cached = (re.findall(r"Out\[\d+\]: (.*)", cell(first + body)) for first in ("", "%%cached_map\n"))
        assert cached == plain, body


def test_the_private_names_of_ipython_are_where_we_expect_them(cell):
    ipython = InteractiveShell.instance()
    assert not shell.is_running_a_cell(ipython), "IPython has changed: see notebook/shell.py"
    assert cell("from dscache.notebook import shell; print(shell.is_running_a_cell(get_ipython()))") == "True\n"
    assert shell.parse(ipython, "x = 1")[0].body


# What a preview or a dry run leaves behind.

STEPS = """
from types import SimpleNamespace
def shout(row):
    return {"text": row["text"] + "!"}
def measure(row):
    return {"size": len(row["text"])}
class Job:
    def run(self):
        if not self.is_done:
            self.ds, self.is_done = self.ds.map(shout), True
class Slotted:
    __slots__ = ("ds",)
def advance():
    global ds
    ds = ds.map(shout)
data.map(shout)
"""
PLACES = {
    "name": ("ds = data", "ds = ds.map(shout)", "ds"),
    "deleted": ("raw = data", "ds = raw.map(shout)\ndel raw", "ds"),
    "global": ("ds = data", "advance()", "ds"),
    "split": ("ds = DatasetDict(train=data)", "ds['train'] = ds['train'].map(shout)", "ds['train']"),
    "popped": ("ds = {'a': data}", "ds['b'] = ds.pop('a').map(shout)", "ds['b']"),
    "loop": ("ds = {'a': [data]}", "for parts in ds.values():\n    parts[0] = parts[0].map(shout)", "ds['a'][0]"),
    "list": ("ds = []", "ds.append(data.map(shout))\nassert len(ds) == 1", "ds[0]"),
    "attribute": ("state = SimpleNamespace(ds=data)", "state.ds = state.ds.map(shout)", "state.ds"),
    "method": ("job = Job(); job.ds, job.is_done = data, False", "job.run()", "job.ds"),
    "slot": ("job = Slotted(); job.ds = data", "job.ds = job.ds.map(shout)", "job.ds"),
    "class": ("Job.ds = data", "Job.ds = Job.ds.map(shout)", "Job.ds"),
}


@pytest.mark.parametrize(("start", "first", "place"), PLACES.values(), ids=PLACES)
def test_the_real_run_applies_each_step_once(start, first, place, cell):
    cell(f"%%cached_map\n{STEPS}\n{start}")
    body = f"{first}\n{place} = {place}.map(measure)"
    for flag in ("--dry-run", "--preview 1", ""):
        cell(f"%%cached_map {flag}\n{body}")
    assert cell(f"print({place}[0])").strip() == str({"n": 0, "text": "row 0!", "size": 6})


CHANGED_IN_PLACE = {
    "frame": ("x = pd.DataFrame({'a': [1]})", "x['a'] = x['a'] + 1", "int(x['a'][0])", "2"),
    "frame method": ("x = pd.Series([1])", "x.replace({1: 2, 2: 3}, inplace=True)", "int(x[0])", "2"),
    "array": ("x = np.ones(2, int)", "x *= 2", "int(x[0])", "2"),
    "rows": ("x = [{'a': 1}]", "for row in x:\n    row['a'] += 1", "x[0]['a']", "2"),
    "numpy draws": ("x = np.random.default_rng(0)", "y = x.random()", "y == np.random.default_rng(0).random()", "True"),
    "draws": ("x = random.Random(0)", "y = x.random()", "y == random.Random(0).random()", "True"),
}


@pytest.mark.parametrize(("start", "change", "shown", "expected"), CHANGED_IN_PLACE.values(), ids=CHANGED_IN_PLACE)
def test_the_real_run_changes_data_in_place_once(start, change, shown, expected, cell):
    cell(f"import random, numpy as np, pandas as pd\n{start}")
    for flag in ("--dry-run", "--preview 1", ""):
        cell(f"%%cached_map {flag}\n{change}\nout = data.map(double)")
    assert cell(f"print({shown})").strip() == expected


@pytest.mark.parametrize("ending", ["", "1 / 0"])
def test_a_dry_run_that_no_step_stops_changes_nothing_either(ending, cell):
    cell(f"%%cached_map\n{STEPS}\nds = data")
    text = cell(f"%%cached_map --dry-run\nds = ds.map(shout)\nprint(ds[0]['text'])\n{ending}", fails=bool(ending))
    assert "row 0!" in text and (ending or "as they were" in text)
    cell("assert ds is data")


def test_data_goes_back_and_what_was_defined_or_loaded_stays(cell):
    cell("""
        import weakref
        from collections import Counter
        from types import SimpleNamespace
        class Model:
            def __init__(self, inner=None):
                self.inner = inner
        count, words, tally, label, state = 1, ["a"], Counter(a=2), "old", SimpleNamespace(count=1, model=None)
        model, lazy = Model(), None
        wrapped = plain = Model()
        watch = weakref.ref(model)
    """)
    cell("""%%cached_map --preview
        import json
        LIMIT, label, unused = 3, "new", 1
        def cut(row):
            return {"text": row["text"][:LIMIT]}
        count += 1; words.append("b"); tally["a"] += 1; state.count += 1
        del model
        was_freed = Model(watch() is None)
        model, wrapped, state.model = Model("new"), Model(wrapped), Model()
        lazy = lazy or Model()
        data.set_format("numpy")
        some = data.select([0, 1])
        some.map(cut)
    """)
    cell("assert (count, words, tally, label, state.count) == (1, ['a'], {'a': 2}, 'old', 1) and wrapped is plain")
    cell("assert data.format['type'] is None and not {'some', 'unused'} & set(globals())")
    cell("assert json and cut(data[0]) == {'text': 'row'} and model.inner == 'new' and lazy and state.model")
    cell("assert was_freed.inner")


def test_a_preview_in_a_kernel_that_caches_every_cell_shows_its_diff_and_leaves_the_chain(kernel):
    kernel.run(SETUP)
    kernel.run("%dscache on")
    kernel.run(STEPS + "\nshell = get_ipython()")
    chain = "import asyncio\nawait asyncio.sleep(0)\nds = ds.map(shout)\nds = ds.map(measure)"
    kernel.run(f"ds = data\n{chain}")
    kernel.run("ds = data\ndef measure(row):\n    return {'size': -len(row['text'])}")
    assert "changed `size` in 2 of 2" in kernel.run(f"%%cached_map --preview 2\n{chain}").text
    kernel.run(chain)
    assert kernel.run("ds[0]").value == str({"n": 0, "text": "row 0!", "size": -6})
