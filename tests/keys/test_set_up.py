"""What is set up once is not state, what is state gets safe advice, and the user's objects end as in a plain loop."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import last, numbers

from dscache import cached_map

SERVICE = """
class Tool:
    def __init__(self):
        self.side, self.size, self.mode_ = "right", 0, "train"
    def set_mode(self, mode):
        self.mode_ = mode
    def set_next(self):
        self.mode_ += "+"
"""


@pytest.fixture
def load(code, monkeypatch):
    code.write("site-packages/toolkit.py", SERVICE)
    monkeypatch.syspath_prepend(code.folder / "site-packages")
    return lambda text: code.load(f"import toolkit\ntool = toolkit.Tool()\n{text}")


def statuses(function, **options):
    for _ in range(2):
        cached_map(numbers(3), function, **options)
        yield last().status


@pytest.mark.parametrize(
    "text",
    [
        "def fn(row):\n tool.side = 'left'\n return {'out': tool.side}",
        "def fn(row):\n tool.set_mode('eval')\n return {'out': tool.mode_}",
        "def use(it):\n it.side = 'left'\n return it.side\ndef fn(row): return {'out': use(tool)}",
        "class A:\n def __call__(self, row):\n  self.side = 'left'\n  return {'out': self.side}\nfn = A()\nfn.side = 0",
        "import functools\ndef f(row, it):\n it.side = 'left'\n return {'out': it.side}\n"
        "fn = functools.partial(f, it=tool)",
        "READY = False\ndef fn(row):\n global READY\n if not READY:\n  print(1)\n  READY = True\n return {'out': 1}",
        "done, m = False, None\ndef load():\n global done, m\n if done: return\n m, done = [1], True\n"
        "def fn(row):\n load()\n return {'out': m}",
    ],
)
def test_what_the_first_call_sets_up_keeps_the_key(load, text):
    assert list(statuses(load(text).fn)) == ["miss", "hit"]
    assert list(statuses(load(text).fn)) == ["hit", "hit"]


@pytest.mark.parametrize(
    "text",
    [
        "def fn(row):\n before = tool.side\n tool.side = 'left'\n return {'out': before}",
        "def peek(): return tool.side\ndef fn(row):\n was = peek()\n tool.side = 'left'\n return {'out': was}",
        "def use(it): it.side = 'left'\ndef fn(row):\n was = tool.side\n use(tool)\n return {'out': was}",
        "def fn(row):\n if row['n']: tool.side = 'left'\n return {'out': tool.side}",
        "def fn(row):\n tool.set_mode(row['text'])\n return {'out': 1}",
        "def fn(row):\n tool.set_next()\n return {'out': tool.mode_}",
        "def fn(row):\n if not tool.size: tool.size = 1\n tool.size += 1\n return {'out': tool.size}",
        "done = False\ndef fn(row):\n global done\n if not done:\n  done = True\n  return {'a': 0}\n return {'a': 1}",
        "done = False\ndef fn(row):\n global done\n n = 1\n if not done:\n  done, n = True, 0\n return {'out': n}",
    ],
)
def test_a_change_that_a_row_feeds_repeats_or_can_tell_is_state(load, text):
    cached_map(numbers(3), load(text).fn)
    assert "depend on each other" in last().notes[0]


@pytest.mark.loads_torch
def test_a_model_that_the_function_puts_in_eval_mode_counts_as_in_it(code):
    pytest.importorskip("torch")
    text = """
        import torch
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout())
        model[0].register_forward_hook(lambda layer, given, out: out * 2)
        def fn(row):
            with torch.no_grad():
                model.eval()
                return {"out": model(torch.ones(1)).item()}
    """
    assert list(statuses(code.load(text).fn)) == ["miss", "hit"]
    fresh = code.load(text)
    assert (list(statuses(fresh.fn)), fresh.model.training) == (["hit", "hit"], True)


@pytest.mark.parametrize(
    ("start", "body", "said"),
    [
        ("set()", "new = row['n'] not in it\n it.add(row['n'])\n return {'out': new}", "duplicates would get through"),
        ("{}", "new = row['n'] not in it\n it[row['n']] = True\n return {'out': new}", "duplicates would get through"),
        ("{'tokens': 0}", "it['tokens'] += 3\n return {'out': 1}", "is safe"),
        ("{}", "it['n'] = it.get('n', 0) + 1\n print(it)\n return {'out': 1}", "is safe"),
        ("[]", "it.append(row['n'])\n return {'out': 1}", "is safe"),
        ("{'n': 0}", "it['n'] += 1\n return {'out': it['n']}", "depend on the rows before"),
        ("{}", "if row['n'] not in it: it[row['n']] = len(it)\n return {'out': it[row['n']]}", "depend on the rows"),
        ("{}", "if row['n'] not in it: it[row['n']] = 5\n return {'out': it[row['n']]}", "only a memo"),
        ("random.Random(0)", "return {'out': it.random()}", "seeded from the row"),
    ],
)
def test_the_advice_fits_the_kind_of_state(code, start, body, said):
    cached_map(numbers(3), code.load(f"import random\nit = {start}\ndef fn(row):\n {body}").fn)
    assert said in (note := last().notes[0])
    assert ("ignore=[" in note) == (said in ("is safe", "only a memo"))


OBJECTS = """
import functools, random, types
seen, usage, rng, model, style = set(), {"n": 0}, random.Random(0), None, types.SimpleNamespace(side="right")
@functools.cache
def get_settings():
    return {"width": 2, "log": []}
@functools.lru_cache(2)
def get_part(name):
    return [name]
class Box:
    @functools.cached_property
    def table(self):
        return {"a": 1}
box = Box()
def snapshot():
    held = get_settings() if get_settings.cache_info().currsize else None
    return seen, usage, rng.getstate(), model, vars(style), held, get_part.cache_info().currsize, vars(box)
def fn(row):
    global model
    out = []
"""
STATEMENTS = [
    "style.side = 'left'",
    "out.append(row['n'] % 2 in seen); seen.add(row['n'] % 2)",
    "usage['n'] += row['n']",
    "out.append(rng.random())",
    "model = model or ['loaded']",
    "out.append(style.side)",
    "out.append(get_settings()['width'])",
    "get_settings()['log'].append(row['n'])",
    "out.append(get_part('a'))",
    "out.append(box.table['a'])",
]
BEFOREHAND = [
    "fn({'n': 9})",
    "get_settings()['width'] = 4",
    "get_part('b').append(1)",
    "box.table['a'] = 5",
    "box.table = {'a': 7}",
]


@pytest.mark.once
@settings(max_examples=25)
@given(st.lists(st.sampled_from(STATEMENTS), max_size=4), st.lists(st.sampled_from(BEFOREHAND), max_size=3))
def test_a_miss_leaves_the_users_objects_as_a_plain_loop_does(code, tmp_path_factory, statements, beforehand):
    body = "".join(f"    {line}\n" for line in [*statements, "return {'out': repr(out)}"])
    text, name = OBJECTS + body + "\n".join(beforehand), (cache := tmp_path_factory.mktemp("loop")).name
    plain = code.load(text, name)
    expected = [plain.fn(row)["out"] for row in numbers(3)], copy.deepcopy(plain.snapshot())
    work = code.load(text, name)
    assert (cached_map(numbers(3), work.fn, cache_dir=cache)["out"][:], work.snapshot()) == expected
