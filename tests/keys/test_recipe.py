"""Controls, reasons for a miss, and secrets."""

import csv
import json
import random
from pathlib import Path

import pytest
from support import numbers

from dscache import cached_map, explain
from dscache.display.secrets import redact
from dscache.fs.files import digest_json
from dscache.keys import Recipe, compare, describe

CLEANING = """
import numpy as np
STOP, SIZES, LIMIT, TABLE = {"a", "b"}, {"en": 1, "fr": 2}, 3, np.zeros(3)
class Rule:
    depth = 1
def clean(text, end="."):
    # Case goes first.
    return text.lower(), STOP, dict(SIZES), LIMIT, TABLE, Rule().depth
def tokenize(row):
    return {"out": len(clean(row["text"]))}
"""
SECRET = "correct-horse-battery"


def stored(function, options=None, **controls):
    recipe = describe(function, options or {}, **controls).recipe
    return Recipe.from_json(json.loads(json.dumps(recipe.to_json())))


def changes(code, old, new):
    cached_map(numbers(1), code.load(CLEANING, "cleaning").tokenize)
    return explain(numbers(1), code.load(CLEANING.replace(old, new), "cleaning").tokenize).changes


def test_an_edited_helper_is_named_with_its_diff_and_its_callers_are_not(code):
    [change] = changes(code, "text.lower(), STOP", "text.casefold(), STOP")
    assert (change.kind, change.headline) == ("function", "cleaning.clean changed (cleaning.py:6)")
    assert [line[:22] for line in change.detail.splitlines()] == ["-    return text.lower", "+    return text.casef"]
    assert change.route == ("cleaning.tokenize", "cleaning.clean")


@pytest.mark.parametrize(
    ("old", "new", "name", "detail"),
    [
        ('"b"}', '"c"}', "STOP", "removed 'b'\nadded 'c'"),
        ('"fr": 2', '"fr": 5, "de": 6', "SIZES", "['fr']: 2 -> 5\nadded ['de']: 6"),
        ('"en": 1, "fr": 2', '"fr": 2, "en": 1', "SIZES", "the same entries in another order"),
        (", 3,", ", 3.0,", "LIMIT", "3 -> 3.0"),
        ("zeros(3)", "zeros(4, 'i1')", "TABLE", "ndarray of shape (3,), float64 -> ndarray of shape (4,), int8"),
        ("zeros(3)", "ones(3)", "TABLE", "ndarray of shape (3,), float64 has other content"),
        ("depth = 1", "depth = 2", "Rule", "depth: 1 -> 2"),
        ('end="."', 'end="!"', "clean", '-def clean(text, end="."):\n+def clean(text, end="!"):'),
    ],
)
def test_a_changed_value_is_named_with_what_differs(code, old, new, name, detail):
    [change] = changes(code, old, new)
    assert (change.name, change.detail, change.route[-1]) == (f"cleaning.{name}", detail, f"cleaning.{name}")


def test_what_an_edit_stops_reaching_is_not_a_reason(code):
    assert [change.name for change in changes(code, 'clean(row["text"])', "row")] == ["cleaning.tokenize"]


def test_a_changed_option_is_named():
    cached_map(numbers(1), batched=True, batch_size=2)
    [change] = explain(numbers(1), batched=True, batch_size=3).changes
    assert (change.kind, change.name, change.detail) == ("option", "batch_size", "2 -> 3")


def test_a_recipe_survives_json_and_holds_no_path_of_the_project(code):
    work = code.load("import pathlib\nHERE = pathlib.Path(__file__).parent\nfn = lambda row: (HERE, __file__)")
    recipe = describe(work.fn, {}).recipe
    assert (stored(work.fn), recipe.modules) == (recipe, ("work",))
    assert code.folder.parent.name not in json.dumps(recipe.to_json())


def test_a_fingerprint_stands_for_the_function_but_not_for_other_options():
    cached_map(numbers(1), lambda row, a: {"out": a}, fn_kwargs={"a": 1}, new_fingerprint="v1")
    assert explain(numbers(1), lambda row: row, new_fingerprint="v1").status == "hit"
    assert explain(numbers(1), lambda row: row, new_fingerprint="v1", batched=True).status == "miss"


def test_a_path_in_depends_on_stands_for_its_content(code):
    code.write("data/a.txt", "one")
    cached_map(numbers(1), depends_on=[Path("data")])
    code.write("data/a.txt", "two")
    [change] = explain(numbers(1), depends_on=[Path("data")]).changes
    assert (change.kind, change.name) == ("file", "data")
    with pytest.raises(ValueError, match="does not exist"):
        explain(numbers(1), depends_on=[Path("dta")])


@pytest.mark.parametrize("name", ["LIMIT", "cleaning.LIMIT", "clean", "cleaning.clean"])
def test_an_ignored_name_is_left_out(code, name):
    cached_map(numbers(1), code.load(CLEANING, "cleaning").tokenize, ignore=[name])
    edited = code.load(CLEANING.replace(", 3,", ", 4,"), "cleaning")
    assert explain(numbers(1), edited.tokenize, ignore=[name]).status == "hit"


def test_an_ignored_name_that_matches_nothing_comes_with_the_closest(code, monkeypatch):
    monkeypatch.setenv("BIRD", "owl")
    ignore = ["LIMTI", "BIRD", "data/words.txt", "words.csv", "numpy"]
    assert describe(code.load(CLEANING).tokenize, {}, ignore=ignore).unmatched == {"LIMTI": ["work.LIMIT"]}


@pytest.mark.parametrize(
    "text",
    [
        "API_KEY = '{}'\nfn = lambda row: API_KEY",
        "hfToken = b'{}'\nfn = lambda row: hfToken",
        "PASSWORDS = {{'{}'}}\nfn = lambda row: PASSWORDS",
        "CONFIG = dict(db=dict(password='{}'))\nfn = lambda row: CONFIG",
        "HEADERS = [('Authorization', '{}')]\nfn = lambda row: HEADERS",
        "URL = 'postgres://me:{}@localhost/db'\nfn = lambda row: URL",
        "URL = 'http://localhost/?api_key={}&n=1'\nfn = lambda row: URL",
        "X = 'Bearer {}'\nfn = lambda row: X",
        "X = 'sk-{}'\nfn = lambda row: X",
        "class C: pass\nc = C()\nc.secret = '{}'\nfn = lambda row: c",
        "HFTOKEN = '{}'\nfn = lambda row: HFTOKEN",
        "LABEL_STUDIO_TOKEN = '{}'\nfn = lambda row: LABEL_STUDIO_TOKEN",
        "C = dict(text_model=dict(api_key='{}'))\nfn = lambda row: C['text_model']['api_key']",
        "API_KEY = '{}'\nURL = 'http://localhost/v1/' + API_KEY\nfn = lambda row: URL",
        "URL = 'https://{}@localhost/repo'\nfn = lambda row: URL",
        "YAML = 'user: me\\npassword: {}'\nfn = lambda row: YAML",
        "ARGS = ['run', '--api-key', '{}']\nfn = lambda row: ARGS",
        "ARGS = ['run', '-v', '--token={}']\nfn = lambda row: ARGS",
        "def fn(row):\n return print(auth=('me', '{}'))",
        "def fn(row):\n api_keys = [\n  'one',\n  '{}']",
        "def fn(row):\n token = row.get('x') or '{}'",
        "def fn(row, token='{}'): pass",
        "def fn(row, token: str | None = '{}'): pass",
        "def fn(row):\n return print(api_key='{}')",
        "def fn(row):\n return {{'x-api-key': '{}'}}",
        "import os\ndef fn(row):\n return os.getenv('HF_TOKEN', '{}')",
    ],
)
def test_a_secret_counts_but_is_never_stored(code, text):
    before, after = (stored(code.load(text.format(SECRET + end)).fn) for end in "12")
    assert compare(before, after)
    assert SECRET not in json.dumps([before.to_json(), after.to_json(), repr(compare(before, after))])


def test_a_copy_of_a_secret_variable_is_hidden_too(code, cache, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    work = code.load("import os\nvalue = os.environ['SERVICE_TOKEN']\nfn = lambda row: {'out': len(value)}")
    cached_map(numbers(1), work.fn)
    [recipe] = cache.glob("recipes/*/recipe.json")
    assert SECRET not in recipe.read_text() + redact(f"401 for {SECRET}")


@pytest.mark.parametrize("name", ["tokenizer_name", "pad_token", "text_key", "author"])
def test_names_that_only_resemble_a_secret_are_shown(code, name):
    before, after = (code.load(f"{name} = '{value}'\ndef fn(row): return dict(out={name})").fn for value in "ab")
    cached_map(numbers(1), before)
    assert explain(numbers(1), after).changes[0].detail == "'a' -> 'b'"


def test_redaction_keeps_the_rest_of_an_error():
    assert redact(f"HTTPError: 401 with token={SECRET} on row 3") == "HTTPError: 401 with token=<hidden> on row 3"
    assert redact("KeyError: 'label'") == "KeyError: 'label'"


@pytest.mark.parametrize(
    "text",
    [
        "class C:\n def __init__(self, api_key): self._k = api_key\nc = C('{}')\nfn = lambda row: c",
        "class C:\n def __init__(s, token): s._k = token\n def __call__(s, row): return s._k\nfn = C('{}')",
        "CONFIG = dict(api_key='{}')\nk = CONFIG['api_key']\nfn = lambda row: k",
        "import functools\ndef ask(api_key, row): pass\nfn = functools.partial(ask, '{}')",
        "API_KEYS = ['{}']\nfirst = API_KEYS[0]\nfn = lambda row: first",
        "import types\nargs = types.SimpleNamespace(password='{}')\nit = ['-p', args.password]\nfn = lambda row: it",
        "def make(token):\n return lambda row, k=token: token\nfn = make('{}')",
    ],
)
def test_a_secret_is_hidden_wherever_a_value_carries_it(code, text):
    before, after = (stored(code.load(text.format(SECRET + end)).fn) for end in "12")
    assert compare(before, after)
    assert SECRET not in json.dumps([before.to_json(), after.to_json(), repr(compare(before, after))])


def test_a_config_in_fn_kwargs_counts_by_the_settings_that_are_read(code):
    fn = code.load("def fn(row, config): return dict(out=config['width'])").fn
    cached_map(numbers(1), fn, fn_kwargs={"config": {"width": "a", "rate": "b"}})
    assert explain(numbers(1), fn, fn_kwargs={"config": {"width": "a", "rate": "c"}}).status == "hit"
    [change] = explain(numbers(1), fn, fn_kwargs={"config": {"width": "b", "rate": "c"}}).changes
    assert change.detail == "['config']['width']: 'a' -> 'b'"


OVERLOOKED = {
    "random.seed": ("import random\nfn = lambda row: {'out': random.random() < 2}", "random.seed(3)"),
    "csv dialect bars": (
        "import csv\nfn = lambda row: {'out': next(csv.reader(['a'], 'bars')) if row['n'] > 9 else None}",
        "csv.register_dialect('bars', delimiter='|')",
    ),
}


@pytest.mark.parametrize("is_upgrade", [True, False])
@pytest.mark.parametrize("name", OVERLOOKED)
def test_what_version_0_1_could_overlook_gets_a_reason_and_a_token(code, cache, name, is_upgrade):
    text, setting = OVERLOOKED[name]
    random.seed()
    cached_map(numbers(2), code.load(text).fn)  # This gives the key that 0.1.0 had where it overlooked the setting.
    if is_upgrade:
        [path] = cache.glob("recipes/*/recipe.json")
        recipe = {field: it for field, it in json.loads(path.read_text()).items() if field not in ("seal", "rules")}
        path.write_text(json.dumps({"seal": digest_json(recipe), **recipe}))
    try:
        forecast = explain(numbers(2), code.load(f"{text}\n{setting}").fn)
    finally:
        random.seed()
        if "bars" in csv.list_dialects():
            csv.unregister_dialect("bars")
    assert forecast.changes[0].headline == f"{name} {'now counts' if is_upgrade else 'is new'}"
    assert (f"--accept {forecast.accept_token}" in str(forecast)) == is_upgrade
