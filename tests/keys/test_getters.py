"""What a cached getter holds belongs to the user."""

import functools
import random

import pytest
from support import last, numbers, tags

from dscache import cached_map, explain
from dscache.keys.walk.loaded import Getter

MODEL = """
import functools, json
from support import called
NAME, FACTOR = "model.json", 1
@functools.cache
def get_model():
    called("load")
    return {"size": json.load(open(NAME))}
def fn(row):
    return {"out": get_model()["size"] * FACTOR}
"""


@pytest.fixture
def work(code):
    code.write("model.json", "2")
    code.write("other.json", "7")
    return code.load(MODEL)


def out(function, rows=2, **options):
    return cached_map(numbers(rows), function, **options)["out"][:]


def test_a_loaded_object_stays_through_other_steps_and_keeps_the_key(work):
    assert (out(work.fn), out(work.fn), last().status) == ([2, 2], [2, 2], "hit")
    work.FACTOR = 3
    assert (out(work.fn), tags()) == ([6, 6], ["load"])


def test_an_object_from_a_call_by_hand_is_not_loaded_again(work):
    work.fn({})
    assert (out(work.fn), out(work.fn, 3), last().rows_computed, tags()) == ([2, 2], [2, 2, 2], 1, ["load"])


def test_a_change_after_a_step_is_used_kept_and_named(work):
    out(work.fn)
    model = work.get_model()
    model["size"] = 4
    assert (out(work.fn), work.get_model()) == ([4, 4], model)
    model["size"] = 5
    assert out(work.fn) == [5, 5]
    assert [(it.name, it.detail) for it in last().changes] == [("work.get_model()", "['size']: 4 -> 5")]
    work.get_model.cache_clear()
    assert (out(work.fn), last().status) == ([2, 2], "hit")


@pytest.mark.parametrize("change", ["setting", "file"])
def test_an_outdated_object_that_nobody_changed_is_loaded_again(code, work, change):
    work = code.load(MODEL.replace("get_model", "private_model"))  # This file takes `get_model()` into its hands.
    out(work.fn)
    if change == "file":
        code.write("model.json", "7")
    else:
        work.NAME = "other.json"
    assert explain(numbers(2), work.fn).status == "miss"
    assert out(work.fn) == [7, 7]


def test_an_outdated_object_that_the_user_holds_stays_with_a_note(work):
    out(work.fn)
    held = work.get_model()
    work.NAME = "other.json"
    assert out(work.fn) == [2, 2]
    assert "work.get_model.cache_clear()" in last().notes[0]
    assert work.get_model() is held
    work.get_model.cache_clear()
    assert out(work.fn) == [7, 7]


def test_rows_that_rely_on_an_earlier_load_depend_on_its_file(code, work):
    out(work.fn, 1)
    out(work.fn, 2)
    code.write("model.json", "7")
    assert out(code.load(MODEL).fn) == [7, 7]


def test_a_model_follows_the_settings_object_that_it_was_loaded_from(code):
    text = """
        from functools import cache
        @cache
        def settings(): return {"size": 1}
        @cache
        def network(): return [settings()["size"]]
        def fn(row): return {"out": network()[0]}
    """
    work = code.load(text)
    out(work.fn)
    work.settings()["size"] = 2
    assert out(work.fn) == [2, 2]


def test_a_getters_generator_is_state(code):
    work = code.load(
        "import functools, random\n@functools.cache\ndef rng(): return random.Random(0)\n"
        "def fn(row): return {'out': rng().random()}"
    )
    plain = random.Random(0)
    assert out(work.fn) + out(work.fn) == [plain.random() for _ in range(4)]
    assert "changes work.rng()" in last().notes[0]


def test_a_cached_property_stays_and_follows_its_object(code):
    text = """
        from functools import cached_property
        from support import called
        class Step:
            size = 1
            @cached_property
            def network(self):
                called()
                return [self.size]
            def __call__(self, row):
                return {"out": self.network[0]}
    """
    step = code.load(text).Step()
    assert (out(step), out(step, 3), last().rows_computed, len(tags())) == ([1, 1], [1, 1, 1], 1, 1)
    step.size = 2
    assert out(step) == [2, 2]


def test_a_held_connection_is_never_taken_for_unchanged(code):
    text = """
        import functools, sqlite3
        @functools.cache
        def get_db(): return sqlite3.connect(":memory:")
        db = get_db()
        def fn(row): return {"out": get_db().execute("pragma user_version").fetchone()[0]}
    """
    work = code.load(text)
    assert out(work.fn) == [0, 0]
    work.db.execute("pragma user_version = 3")
    assert out(work.fn) == [3, 3]
    assert "cannot be hashed" in last().notes[0]
    work.db.close()


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("typed", [False, True])
def test_the_entries_of_a_cache_are_read_with_their_arguments(size, typed):
    cache = functools.lru_cache(size, typed)(lambda *args, **kwargs: {"given": (args, kwargs)})
    getter = Getter(cache)
    for args, kwargs in [((), {}), (("a",), {}), ((1, (2,)), {}), ((), {"a": 1}), ((1,), {"a": 2, "b": 3})]:
        cache(*args, **kwargs)
        assert len(entries := getter.entries()) == cache.cache_info().currsize
        assert all(getter.arguments(key) == value["given"] for key, value in entries.items())
