import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from datasets import Dataset
from keys.verdicts import state_in
from support import last, numbers

from dscache import cached_map, explain, fingerprint
from dscache.execute.workers.pack import pack
from dscache.execute.workers.unpack import unpack
from dscache.keys import describe
from dscache.observe.hooks import observe

LAZY = """
NAME, OTHER = "small.txt", 1
_model = None
def model():
    global _model
    if _model is None:
        _model = {"weights": open(NAME).read()}
    return _model
def first(row):
    return {"out": model()["weights"] + row}
def second(row):
    return {"out": model()["weights"] * OTHER}
"""


def letters(rows):
    return Dataset.from_dict({"row": list(rows)})


def step(function, rows="ab", **options):
    """Map a function over some letters, and return the report."""
    cached_map(letters(rows), function, input_columns="row", **options)
    return last()


def forecast(function, rows="ab"):
    return explain(letters(rows), function, input_columns="row")


def run(function, rows="ab", **controls):
    """Call a function and check it for state, with no cache. The long tables use this, as it is many times quicker."""
    capture, state = describe(function, {}, **controls), []
    capture.clear_caches()
    for row in rows:
        with observe() as reads:
            function(row)
        state = capture.changed(reads)
    return capture, state


def key(function):
    return describe(function, {}).recipe.key


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("seen = set()\ndef fn(row): seen.add(row)", "work.seen"),
        ("n = 0\ndef fn(row):\n global n\n n += 1", "work.n"),
        ("last = None\ndef fn(row):\n global last\n last = row", "work.last"),
        ("last = None\ndef fn(row):\n global last\n last = (last or []) + [row]", "work.last"),
        ("top = None\ndef fn(row):\n global top\n if top is None or row < top: top = row", "work.top"),
        ("title = None\ndef fn(row):\n global title\n if row == 'b': title = row", "work.title"),
        ("ids = None\ndef fn(row):\n global ids\n words = set(row)\n if ids is None: ids = words", "work.ids"),
        ("top = None\ndef fn(row):\n global top\n for c in row:\n  if top is None: top = c", "work.top"),
        ("v = None\ndef fit(n, words):\n global v\n v = v or words\ndef fn(row): fit(1, [row])", "work.v"),
        ("v = None\ndef fit(*, words):\n global v\n v = v or words\ndef fn(row): fit(words=row)", "work.v"),
        ("class A:\n def go(self, row): self.v = self.v or row\na = A()\na.v = None\nfn = a.go", "A.v"),
        ("v = None\ndef go(row):\n global v\n v = v or row\nfn = (lambda f: lambda *a: f(*a))(go)", "work.v"),
        ("ids = {}\ndef fn(row):\n if row not in ids: ids[row] = len(ids)", "work.ids"),
        ("box = {}\ndef fn(row):\n if 'first' not in box: box['first'] = row", "work.box"),
        ("box = {'n': 0}\ndef fn(row):\n if 'm' not in box: box['m'] = 1\n [box][0]['n'] += 1", "work.box"),
        ("mode = None\ndef fn(row):\n global mode\n if 'a' not in row: mode = 1", "work.mode"),
        ("def fn(row, seen=[]): seen.append(row)", "work.fn.seen"),
        ("def fn(row): fn.n = getattr(fn, 'n', 0) + 1", "work.fn.n"),
        ("def make():\n n = 0\n def fn(row):\n  nonlocal n\n  n += 1\n return fn\nfn = make()", "n"),
        ("import random\nrng = random.Random(0)\ndef fn(row): rng.random()", "work.rng"),
        ("import numpy\nrng = numpy.random.default_rng(0)\ndef fn(row): rng.random()", "work.rng"),
        ("import numpy\nsums = numpy.zeros(2)\ndef fn(row): sums[0] += 1", "work.sums"),
        ("import itertools\nids = itertools.count()\ndef fn(row): next(ids)", "work.ids"),
        ("ids = iter([1, 2, 3])\ndef fn(row): next(ids)", "work.ids"),
        ("from collections import *\nwindow = deque(maxlen=2)\ndef fn(row): window.append(row)", "work.window"),
        ("from collections import *\nwords = Counter()\ndef fn(row): words.update(row)", "work.words"),
        ("from collections import *\nids = defaultdict(int)\ndef fn(row): ids[row]", "work.ids"),
        ("from types import *\nbox = SimpleNamespace(n=0)\ndef fn(row): box.n += 1", "work.box"),
        ("STATS = {'seen': []}\ndef fn(row): STATS['seen'].append(row)", "work.STATS['seen']"),
        ("class A:\n n = 0\ndef fn(row): A.n += 1", "work.A.n"),
        ("class A:\n def __call__(self, row): self.seen |= {row}\nfn = A()\nfn.seen = set()", "A.seen"),
        ("class A:\n def go(self, row): self.ids[row] = 1\na = A()\na.ids = {}\ndef fn(row): a.go(row)", "work.a.ids"),
        ("import functools\nfn = functools.partial(lambda row, seen: seen.add(row), seen=set())", None),
    ],
)
def test_changed_state_is_named_as_ignore_takes_it(code, text, name):
    [found] = run(code.load(text).fn)[1]
    assert found == (name or found)
    capture, state = run(code.load(text).fn, ignore=[found])
    assert (state, capture.unmatched) == ([], {})


def test_state_in_keyword_arguments_is_found():
    def fn(row, seen):
        seen.add(row)

    assert state_in(step(fn, fn_kwargs={"seen": set()})) == "fn_kwargs['seen']"
    assert state_in(step(fn, fn_kwargs={"seen": set()}, ignore=["seen"])) == ""


@pytest.mark.parametrize(
    "text",
    [
        "m = None\ndef fn(row):\n global m\n m = m or [1]",
        "m = None\ndef fn(row):\n global m\n if m is None: m = str.upper\n return m(row)",
        "loaded = {}\ndef fn(row):\n if 'm' not in loaded: loaded['m'] = [1]\n return loaded['m']",
        "def fn(row):\n global m\n if 'm' not in globals(): m = [1]\n return m",
        "class A:\n def go(self, row):\n  self.m = self.m or [1]\n  m = self.m + [row]\na = A()\na.m = None\nfn = a.go",
        "m = None\ndef use(text, name):\n global m\n m = m or [name]\ndef fn(row): use(row, 'small')",
        "class A: pass\na = A()\ndef fn(row):\n if not hasattr(a, 'm'): a.m = [1]\n return a.m",
        "class A:\n def __call__(self, row): self.m = self.m or [[A]]\nfn = A()\nfn.m, fn.own = None, [fn]",
        "STATE = {'m': None}\ndef fn(row):\n if STATE['m'] is None: STATE['m'] = [1]",
        "m = None\ndef load(size):\n global m\n m = [size]\ndef fn(row):\n if m is None: load(1)",
        "m = None\ndef fn(row):\n global m\n if m is not None: return m\n m = [1]",
        "import threading\nown = threading.local()\ndef fn(row):\n if not hasattr(own, 'm'): own.m = [1]",
        "def fn(row):\n if not hasattr(fn, 'm'): fn.m = [1]",
        "class A:\n def __call__(self, row):\n  if not hasattr(self, 'm'): self.m = [1]\nfn = A()",
        "class A:\n __slots__ = ['m']\n def __call__(self, row): self.m = self.m or [1]\nfn = A()\nfn.m = None",
        "def make():\n m = None\n def fn(row):\n  nonlocal m\n  m = m or [1]\n return fn\nfn = make()",
        "import sqlite3\ndb = None\ndef fn(row):\n global db\n db = db or sqlite3.connect(':memory:')",
        "import functools\n@functools.cache\ndef load(row): return [row]\ndef fn(row): load(row)",
        "import functools\nclass A:\n @functools.cached_property\n def m(s): return [1]\na = A()\nfn = lambda r: a.m",
    ],
)
def test_a_lazy_value_is_not_state_and_keeps_the_key(code, text):
    fn = code.load(text).fn
    capture, state = run(fn)
    assert state == []
    assert key(fn) == capture.recipe.key == key(unpack(pack(fn)))
    assert run(fn)[1] == []


@pytest.fixture
def lazy(code):
    code.write("small.txt", "s")
    code.write("large.txt", "l")
    return code.load(LAZY)


def test_another_step_shares_a_lazy_model_and_inherits_its_reads(code, lazy):
    step(lazy.first)
    step(lazy.second)
    fresh = code.load(LAZY).second
    assert forecast(fresh).status == "hit"
    code.write("small.txt", "new")
    assert [change.name for change in forecast(fresh).changes] == ["small.txt"]


def test_a_model_loaded_under_old_settings_does_not_pass_for_a_new_one(code, lazy):
    step(code.load(LAZY.replace("small", "large")).first)
    step(lazy.first)
    lazy.NAME = "large.txt"
    assert forecast(lazy.first).status == "miss"
    assert "work._model was loaded before" in str(forecast(lazy.first))
    assert unpack(pack(lazy.first))("") == {"out": "s"}


@pytest.mark.parametrize("change", ["file", "in place", "replaced"])
def test_a_lazy_model_that_is_out_of_date_changes_the_key(code, lazy, change):
    step(lazy.first)
    if change == "file":
        code.write("small.txt", "new")
    elif change == "in place":
        lazy._model["weights"] = "new"
    else:
        lazy._model = {"weights": "new"}
    assert "work._model" in [change.name for change in forecast(lazy.first).changes]


def test_a_loader_with_arguments_is_not_shared_between_steps(code):
    text = "m = None\ndef get(name):\n global m\n m = m or name\n return {'out': m}\n"
    text += "a = lambda r: get('a')\nb = lambda r: get('b')"
    step(code.load(text).b)
    work = code.load(text)
    step(work.a)
    assert forecast(work.b).status == "miss"


def test_state_inside_a_lazy_value_is_state(code):
    work = code.load("seen = None\ndef fn(row):\n global seen\n seen = seen or set()\n seen.add(row)")
    assert state_in(step(work.fn)) == "work.seen"


@pytest.fixture
def library(code, monkeypatch):
    code.write(
        "site-packages/service.py",
        """
        import random
        class Client:
            def __init__(self):
                self.calls, self.history, self.last, self.rng, self.mode = 0, [], None, random.Random(0), "a"
            def ask(self, row):
                self.calls, self.last, self.extra = self.calls + 1, row, {"seen": True}
                self.history.append(row)
            def sample(self):
                return self.rng.random()
        """,
    )
    monkeypatch.syspath_prepend(code.folder / "site-packages")
    return lambda body: code.load(f"import service\nclient = service.Client()\ndef fn(row): {body}")


def test_a_lazy_library_object_that_counts_its_calls_keeps_its_key(code, library):
    work = code.load("import service\nc = None\ndef fn(row):\n global c\n c = c or service.Client()\n c.ask(row)")
    assert [state_in(step(work.fn, rows)) for rows in ("abc", "de")] == ["", ""]
    assert forecast(work.fn, "abcde").status == "hit"


def test_a_step_that_reads_a_library_objects_counter_sees_it_change(library):
    work = library("client.ask(row)\ndef count(row): return client.calls")
    before = fingerprint(work.count)
    step(work.fn)
    assert fingerprint(work.count) != before


def test_a_library_object_that_counts_its_calls_keeps_its_key(library):
    work = library("client.ask(row)")
    assert [state_in(step(work.fn, rows)) for rows in ("ab", "cd")] == ["", ""]
    assert forecast(work.fn, "abcd").status == "hit"
    work.client.mode = "b"
    assert forecast(work.fn).status == "miss"


@pytest.mark.parametrize("body", ["client.sample()", "client.mode = row", "client.ask(row); client.calls"])
def test_in_a_library_object_a_generator_and_what_the_function_names_are_state(library, body):
    assert state_in(step(library(body).fn)) == "work.client"


@pytest.mark.parametrize(("rows", "call"), [("a", "fit"), ("ab", "partial_fit")])
def test_fitting_an_estimator_is_state(rows, call):
    scaler = pytest.importorskip("sklearn.preprocessing").StandardScaler()
    assert run(lambda row: getattr(scaler, call)([[ord(row)]]), rows)[1] == ["scaler"]


def test_a_library_object_with_links_to_itself_keeps_its_key(library):
    work = library("client.ask([print])")
    work.client.parts = [work.client.ask]
    assert (state_in(step(work.fn)), forecast(work.fn).status) == ("", "hit")


def test_caches_are_cleared_so_that_new_settings_apply(code):
    work = code.load("import functools\nK = 1\n@functools.cache\ndef load(): return K\nfn = lambda row: {'K': load()}")
    work.fn(0)
    work.K = 2
    assert cached_map(numbers(1), work.fn)["K"][:] == [2]


@pytest.mark.parametrize(
    "text",
    [
        "import random\nfn = lambda row: random.random()",
        "from random import choice\nfn = lambda row: choice(row)",
        "import numpy as np\nfn = lambda row: np.random.rand()",
        "from numpy.random import rand\nfn = lambda row: rand()",
    ],
)
def test_a_global_generator_gets_a_note_and_is_not_state(code, text):
    fn = code.load(text).fn
    capture, state = run(fn)
    assert (state, key(fn), key(unpack(pack(fn)))) == ([], capture.recipe.key, capture.recipe.key)
    assert "global random generator" in capture.notes[0]


def test_a_lazy_attribute_follows_the_settings_of_its_object(code):
    text = """
        class Step:
            def __init__(self, name): self.name, self.model = name, None
            def load(self): self.model = self.model or [self.name]
            def go(self, row): return {"out": self.load() or self.model}
            def peek(self, row): return {"out": self.model}
    """
    work = code.load(text)
    step(work.Step("small").peek)
    step(work.Step("large").go)
    used = work.Step("small")
    assert (state_in(step(used.go)), forecast(used.go).status) == ("", "hit")
    assert forecast(used.peek).status == "miss"
    used.name = "large"
    assert forecast(used.go).status == "miss"


@pytest.mark.parametrize(
    "body",
    [
        "global m; m = m or [self.name]",
        "Step.m = Step.m or [self.name]",
        "self.box['m'] = self.box['m'] or [self.name]",
    ],
)
def test_a_value_that_a_method_keeps_elsewhere_follows_the_settings_of_its_object(code, body):
    def make(name):
        step = code.load(f"m = None\nclass Step:\n m = None\n def get(self, row): {body}").Step()
        step.name, step.box = name, {"m": None}
        return step

    fresh, step = key(make("large").get), make("small")
    capture, state = run(step.get)
    assert (state, key(step.get)) == ([], capture.recipe.key)
    step.name = "large"
    assert key(step.get) != fresh


@pytest.mark.parametrize(
    "text", ["seen = set()\ndef fn(row): seen.add(row)", "m = None\ndef fn(row):\n global m\n m = m or [1]"]
)
def test_a_look_from_another_thread_sees_a_change_and_leaves_no_trace(code, text):
    fn = code.load(text).fn
    capture = describe(fn, {})
    assert capture.looks_unchanged()
    fn("a")
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(capture.looks_unchanged).result()
    assert key(fn) != capture.recipe.key


def test_a_librarys_bookkeeping_looks_unchanged(library):
    fn = library("client.ask(row)").fn
    capture = describe(fn, {})
    fn("a")
    assert capture.looks_unchanged()


def test_a_counter_in_a_module_that_is_imported_by_name_is_state(code):
    code.write("counting.py", "COUNT = 0\ndef count():\n global COUNT\n COUNT += 1\n return COUNT")
    fn = code.load("import importlib\ndef fn(row): return {'out': importlib.import_module('counting').count()}").fn
    assert cached_map(numbers(2), fn)["out"][:] == [1, 2]
    sys.modules["counting"].COUNT = 0
    assert cached_map(numbers(3), fn)["out"][:] == [1, 2, 3]
    assert "counting.COUNT" in str(last())


def test_all_state_is_named_at_once(code):
    work = code.load("seen, last = set(), None\ndef fn(row):\n global last\n last = row\n seen.add(row)")
    assert sorted(re.findall(r"work\.\w+", state_in(step(work.fn, "a")))) == ["work.last", "work.seen"]
