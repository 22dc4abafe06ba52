"""A version that differs only in ways that cannot matter lends its rows: in every mode, and to every kind of step."""

import pytest
from datasets import DatasetDict
from support import calls, last, numbers

from dscache import cached_filter, cached_map, explain, from_generator

DATA = numbers(6)
SOURCE = """
from support import called

{constant} = 3

def {helper}({parameter}):
    called()
    return {parameter} * {constant}

def {step}(row):
    return {{"m": {helper}(row["n"])}}

def {step}_batch(batch):
    return {{"m": [{helper}(n) for n in batch["n"]]}}

def {step}_keep(row):
    return {helper}(row["n"]) > 6

async def {step}_async(row):
    return {{"m": {helper}(row["n"])}}

def {step}_rows(numbers):
    yield from ({{"m": {helper}(n)}} for n in numbers)
"""
A = {"constant": "K", "helper": "times", "parameter": "n", "step": "scale"}
B = {"constant": "FACTOR", "helper": "multiply", "parameter": "number", "step": "enlarge"}
TRIPLED = [0, 3, 6, 9, 12, 15]


@pytest.fixture
def step(code):
    return lambda names, kind="": getattr(code.load(SOURCE.format(**names)), names["step"] + kind)


KINDS = {
    "map": ("", lambda fn: cached_map(DATA, fn)["m"][:]),
    "async": ("_async", lambda fn: cached_map(DATA, fn)["m"][:]),
    "workers": ("", lambda fn: cached_map(DATA, fn, num_proc=2)["m"][:]),
    "per row": ("_batch", lambda fn: cached_map(DATA, fn, batched=True, batch_size=4, per_row=True)["m"][:]),
    "splits": ("", lambda fn: cached_map(DatasetDict(train=DATA), fn)["train"]["m"][:]),
    "filter": ("_keep", lambda fn: [0, 3, 6] + [3 * n for n in cached_filter(DATA, fn)["n"]]),
    "generator": ("_rows", lambda fn: from_generator(fn, gen_kwargs={"numbers": list(range(6))})["m"][:]),
    "stream": ("", lambda fn: [row["m"] for row in cached_map(DATA.to_iterable_dataset(), fn)]),
}


@pytest.mark.parametrize("name", KINDS)
def test_renaming_everything_is_a_hit_that_outlives_the_earlier_version(name, step, cache):
    kind, run = KINDS[name]
    run(step(A, kind))
    (earlier,) = cache.glob("recipes/*")
    calls()
    assert run(step(B, kind)) == TRIPLED
    assert last().status == "hit"
    assert "Only names changed, so" in " ".join(last().notes)
    for path in earlier.glob("chunks/*"):
        path.unlink()
    assert run(step(B, kind)) == TRIPLED
    assert calls() == 0


def test_a_rename_back_finds_the_rows_that_were_added_meanwhile(step):
    cached_map(DATA, step(A))
    cached_map(numbers(8), step(B))
    assert calls() == 8
    assert cached_map(numbers(9), step(A))["m"][:] == [3 * n for n in range(9)]
    assert calls() == 1


def test_modes_that_make_no_call_count_the_rows(step, cache):
    cached_map(DATA, step(A))
    calls()
    assert explain(DATA, step(B)).status == "hit"
    assert len(list(cache.glob("recipes/*"))) == 1
    assert cached_map(DATA, step(B), mode="cached-only")["m"][:] == TRIPLED
    assert calls() == 0


@pytest.mark.parametrize("mode", ["refresh", "verify"])
def test_modes_that_call_again_still_do(mode, step):
    cached_map(DATA, step(A))
    calls()
    cached_map(DATA, step(B), mode=mode)
    assert calls() == 6


def test_a_refresh_decides_which_rows_a_rename_gets(code):
    text = "import uuid\ndef draw({0}):\n    return {{'id': uuid.uuid4().hex + {0}['text']}}"
    first = cached_map(DATA, code.load(text.format("a")).draw)["id"][:]
    fresh = cached_map(DATA.select([0, 1]), code.load(text.format("a")).draw, mode="refresh")["id"][:]
    assert cached_map(DATA, code.load(text.format("b")).draw)["id"][:] == fresh + first[2:]
    cached_map(DATA.select([0]), code.load(text.format("c")).draw, mode="refresh")
    assert not set(cached_map(DATA, code.load(text.format("c")).draw)["id"]) & {*first, *fresh}


def test_a_rename_takes_its_rows_from_the_remote(step, tmp_path, monkeypatch):
    monkeypatch.setenv("DSCACHE_REMOTE", str(tmp_path / "remote"))
    cached_map(DATA, step(A))
    calls()
    assert cached_map(DATA, step(B | {"step": "scale"}), cache_dir=tmp_path / "other")["m"][:] == TRIPLED
    assert calls() == 0


def test_a_version_without_marks_gains_them_on_its_next_hit(step, cache):
    cached_map(DATA, step(A))
    for mark in cache.glob("recipes/*/*.canonical"):
        mark.unlink()
    cached_map(DATA, step(A))
    cached_map(DATA, step(B))
    assert calls() == 6


@pytest.mark.parametrize(
    "run",
    [
        lambda fn: cached_map(DATA, fn.row, fn_kwargs={"a": 5, "b": 1})["m"][0],
        lambda fn: cached_map(DATA, fn.row, fn_kwargs={"a": 5, "b": 1}, ignore="fn_kwargs")["m"][0],
        lambda fn: from_generator(fn.rows, gen_kwargs={"a": [5], "b": [1]})["m"][0],
    ],
)
def test_parameters_that_the_step_fills_by_name_cannot_swap(run, code):
    text = "def row(row, {0}, {1}):\n return {{'m': {0} - {1}}}\ndef rows({0}, {1}):\n yield {{'m': {0}[0] - {1}[0]}}"
    assert [run(code.load(text.format(*names))) for names in ("ab", "ba")] == [4, -4]


def test_a_default_that_a_column_replaces_chooses_no_entry(code):
    text = "T = {{'a': 1, 'row 0': {0}}}\ndef fn(n, text='a'):\n return {{'m': T.get(text, 0)}}"
    found = [cached_map(DATA, code.load(text.format(n)).fn, input_columns=["n", "text"])["m"][0] for n in (2, 3)]
    assert found == [2, 3]


def test_an_outdated_cached_property_lends_nothing(code):
    text = """
    import functools
    class Settings:
        width = 2
        @functools.cached_property
        def limit(self):
            return self.width * 2
    settings = Settings()
    settings.limit
    def fn(row):
        return {"m": settings.limit}
    """
    changed = code.load(text)
    changed.Settings.width = 3
    cached_map(DATA, changed.fn)
    assert cached_map(DATA, code.load(text).fn)["m"][0] == 4


def test_a_function_with_state_lends_nothing_after_a_rename(code):
    text = "seen = []\ndef fn({0}):\n seen.append({0}['n'])\n return {{'m': len(seen)}}"
    cached_map(DATA, code.load(text.format("a")).fn)
    assert cached_map(DATA.select([4, 5]), code.load(text.format("b")).fn)["m"][:] == [1, 2]


STATE = """
from support import called

usage, memo, seen, FOLDER = {"tokens": 0}, {}, set(), "a"

def counts(row):
    called()
    usage["tokens"] += 1
    return {"m": row["n"]}

def remembers(row):
    called()
    if row["n"] not in memo:
        memo[row["n"]] = row["n"]
    return {"m": memo[row["n"]]}

def dedupes(row):
    called()
    usage["tokens"] += 1
    is_new = row["n"] // 4 not in seen
    if row["n"] > 3:
        seen.add(row["n"] // 4)
    return {"m": is_new}

def logs(row):
    called(FOLDER)
    return {"m": row["n"]}

class Client:
    def __init__(self):
        self.calls = 0

    def __call__(self, row):
        called()
        self.calls += 1
        return {"m": row["n"]}

client = Client()
"""


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("name", "ignore"), [("counts", "usage"), ("remembers", "memo"), ("logs", "FOLDER"), ("client", "self.calls")]
)
def test_adding_an_ignore_keeps_the_rows(name, ignore, restarts, code):
    module = code.load(STATE)
    cached_map(DATA, getattr(module, name))
    module = code.load(STATE) if restarts else module
    assert cached_map(numbers(7), getattr(module, name), ignore=[ignore])["m"][:] == list(range(7))
    assert calls() == 7
    assert "Only what is ignored changed" in " ".join(last().notes)


def test_ignoring_a_counter_does_not_hide_state_that_showed_later(code):
    cached_map(DATA, code.load(STATE).dedupes)
    assert cached_map(DATA.select([5]), code.load(STATE).dedupes, ignore=["usage"])["m"][:] == [True]


def test_an_ignore_that_may_matter_offers_a_token(code):
    module = code.load(STATE)
    cached_map(DATA, module.logs)
    module.FOLDER = "b"
    cached_map(DATA, module.dedupes)
    for function, ignore in ((module.logs, ["FOLDER"]), (module.dedupes, ["usage", "seen"])):
        report = explain(DATA, function, ignore=ignore)
        assert (report.status, bool(report.accept_token)) == ("miss", True)


def test_ignoring_the_clock_or_a_seed_keeps_the_rows(code):
    text = """
    import datetime, random
    random.seed(1)
    def fn(row):
        return {"m": datetime.date.today().toordinal() + random.random()}
    """
    first = cached_map(DATA, code.load(text).fn)["m"][:]
    for ignore in (["clock"], ["random"], ["clock", "random.seed"]):
        assert cached_map(DATA, code.load(text).fn, ignore=ignore)["m"][:] == first
        assert last().status == "hit"


def test_ignoring_a_file_keeps_the_rows_that_read_it_for_as_long_as_it_is_ignored(code):
    fn = code.load("def fn(row):\n with open('run.txt') as file:\n  return {'m': file.read()}").fn
    found = []
    for text, ignore in [("a", []), ("bb", ["run.txt"]), ("bb", [])]:
        code.write("run.txt", text)
        found.append(cached_map(DATA, fn, ignore=ignore)["m"][0])
    assert found == ["a", "a", "bb"]


@pytest.mark.parametrize("name", ["run.txt", "*.txt", "RUN_NAME"])
@pytest.mark.parametrize("options", [{}, {"batched": True, "per_row": True}])
def test_what_was_read_while_it_was_ignored_counts_again_without_the_ignore(code, monkeypatch, name, options):
    text = """
    import os
    def fn(row):
        with open("run.txt") as file:
            text = file.read() + os.environ["RUN_NAME"]
        return {"m": [text] * len(row["n"]) if isinstance(row["n"], list) else text}
    """
    fn, found = code.load(text).fn, []
    for file, variable, ignore in [("a", "1", [name]), ("bb", "2", [name]), ("bb", "2", []), ("bb", "2", [])]:
        code.write("run.txt", "a" if name == "RUN_NAME" else file)
        monkeypatch.setenv("RUN_NAME", variable if name == "RUN_NAME" else "1")
        found.append((cached_map(DATA, fn, ignore=ignore, **options)["m"][0], last().status, last().changes))
    new = "a2" if name == "RUN_NAME" else "bb1"
    assert [it[:2] for it in found] == [("a1", "miss"), ("a1", "hit"), (new, "miss"), (new, "hit")]
    assert [change.headline for change in found[2][2]] == [f"{name} counts again"]
