import contextlib
import copy
import functools
import hashlib
import hmac
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
import tracemalloc
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import numbers

from dscache import UnhashableError, explain, fingerprint, register_hasher

ATOMS = st.none() | st.booleans() | st.integers(-2, 2) | st.sampled_from([0.0, -0.0, 1.0]) | st.text("ab", max_size=2)
VALUES = st.recursive(
    ATOMS | st.binary(max_size=1) | st.frozensets(ATOMS, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(ATOMS, inner, max_size=3)
        | inner.map(lambda value: SimpleNamespace(value=value))
    ),
    max_leaves=8,
)
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=200)
PINNED = '''
import dataclasses, enum, functools, re, typing
STOP, TAG = {"a", "the", "of"}, re.compile("<.*?>")
class Mode(enum.Enum):
    LOWER = 1
class Span(typing.NamedTuple):
    start: int = 0
@dataclasses.dataclass(frozen=True)
class Config:
    size: int = 3
    def cut(self, text):
        return text[Span().start : self.size]
@functools.lru_cache
def clean(word: str, *, mode=Mode.LOWER):
    """Tidy a word."""
    return f"{word!r:>{4}} {mode.name}" if (size := len(word)) in {1, 2} else str(size)
def fn(row, config=Config()):
    from string import capwords
    try:
        words = [clean(word) for word in TAG.sub("", row["text"]).split() if word not in STOP]
    except KeyError:
        words = []
    return {"words": sorted(words, key=lambda word: config.cut(capwords(word)))}
'''


def spelled(value):
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if isinstance(value, SimpleNamespace):
        return {"namespace": spelled(value.value)}
    if isinstance(value, list | tuple | dict):
        return type(value), [spelled(item) for item in (value.items() if isinstance(value, dict) else value)]
    return repr(value)


@SEEDED
@given(VALUES, VALUES)
def test_fingerprints_are_equal_exactly_when_values_are_the_same(left, right):
    assert (fingerprint(left) == fingerprint(right)) == (spelled(left) == spelled(right))


@SEEDED
@given(VALUES)
def test_sharing_does_not_count(value):
    assert fingerprint([value, value]) == fingerprint([copy.deepcopy(value), copy.deepcopy(value)])


def graph(edges):
    nodes = [SimpleNamespace(name=index) for index in range(len(edges))]
    for node, targets in zip(nodes, edges):
        node.out = [nodes[target] for target in targets]
    return nodes


@SEEDED
@given(*[st.lists(st.lists(st.integers(0, 3), max_size=2), min_size=4, max_size=4)] * 2)
def test_graphs_with_cycles_differ_by_any_edge(left, right):
    assert (fingerprint(graph(left)) == fingerprint(graph(right))) == (left == right)


@pytest.mark.parametrize("seed", ["1", "2"])
def test_fingerprints_are_the_same_on_every_python_and_hash_seed(code, seed):
    code.write("pinned.py", PINNED)
    script = "import pinned; from dscache import fingerprint as f; print(f(pinned.fn), f([1, {'a': (2.5, b'')}]))"
    printed = subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed})
    assert printed.decode().split() == ["4339d8451059a21a5a7da62a9c809377", "5aebeb4f9021c36ea1c7c58f4bee64f7"]


def test_importing_keys_imports_nothing_heavy():
    script = "import sys, dscache.keys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"IPython", "datasets", "numpy", "pyarrow", "dscache.store"} & set(loaded)


def test_a_million_entries_differ_by_one():
    table = {str(number): number for number in range(1_000_000)}
    before = fingerprint(table)
    table["777777"] = 0
    assert fingerprint(table) != before


class Link:
    def __init__(self, rest):
        self.rest = rest


@pytest.mark.once
def test_a_chain_100_000_deep_differs_by_its_last_link():
    chain = last = Link(1)
    for _ in range(100_000):
        chain = Link(chain)
    before = fingerprint(chain)
    last.rest = 2
    assert fingerprint(chain) != before


def test_a_chain_of_1_200_functions_differs_by_its_last(code):
    calls = "".join(f"def f{n + 1}(): return f{n}()\n" for n in range(1200))
    assert fingerprint(code.load("def f0(): return 1\n" + calls).f1200) != fingerprint(
        code.load("def f0(): return 2\n" + calls).f1200
    )


def test_a_value_shared_at_every_level_is_hashed_once():
    value = [1]
    for _ in range(200):
        value = [value, value]
    assert fingerprint(value)


def test_strided_and_mapped_arrays_are_not_copied_whole(tmp_path):
    mapped = np.memmap(tmp_path / "array", "u1", "w+", shape=(8000, 8000))
    tracemalloc.start()
    digests = [fingerprint(view) for view in (mapped, mapped[:, ::2], mapped.reshape(2, -1)[:, ::-1])]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16_000_000
    assert digests[0] == fingerprint(np.zeros((8000, 8000), "u1"))


def test_arrays_differ_by_dtype_shape_and_objects():
    zeros = np.zeros(4, "i4")
    arrays = [zeros, zeros.view("f4"), zeros.reshape(2, 2), zeros[:0], zeros[0], zeros.astype("M8[s]"), np.array(0)]
    arrays += [np.array([{"a": 1}]), np.array([{"a": 2}]), np.array(["a"]), np.array(["a"], dtype="T")]
    assert len(set(map(fingerprint, arrays))) == len(arrays)


def test_arrow_data_counts_by_content_not_by_chunks():
    assert fingerprint(pa.chunked_array([["a"], ["b", None]])) == fingerprint(pa.array(["x", "a", "b", None])[1:])
    coded = [pa.table({"a": pa.array([word]).dictionary_encode()}) for word in "ab"]
    assert fingerprint(coded[0]) != fingerprint(coded[1])


def test_a_dataset_counts_by_its_rows(tmp_path):
    import datasets

    def saved(name, rows):
        dataset = datasets.Dataset.from_dict({"n": rows})
        dataset._fingerprint = "the-same"
        dataset.save_to_disk(tmp_path / name)
        return datasets.load_from_disk(tmp_path / name)

    one = saved("one", [1, 2])
    assert fingerprint(one) == fingerprint(saved("copy", [1, 2]))
    others = [saved("other", [1, 3]), one.select([1, 0]), one.select([0]), one.with_format("numpy")]
    assert len(set(map(fingerprint, [one, *others]))) == 5


def holding(value):
    client = SimpleNamespace(url="one", session=value)
    return lambda row: vars(client)


@pytest.mark.parametrize("make", [lambda: sqlite3.connect(":memory:"), lambda: (n for n in [1])])
def test_what_cannot_be_hashed_is_named_with_the_ways_out(make):
    with pytest.raises(
        UnhashableError, match=r"(?s)<lambda> -> client\.session.*ignore=.*hash_funcs=.*new_fingerprint="
    ):
        explain(numbers(1), holding(make()))


@pytest.mark.parametrize(
    "way_out",
    [
        {"ignore": ["client.session"]},
        {"ignore": ["session"]},
        {"ignore": ["client"]},
        {"hash_funcs": {sqlite3.Connection: lambda _: "db"}},
        {"hash_funcs": {"sqlite3.Connection": lambda _: "db"}},
        {"new_fingerprint": "v1"},
    ],
)
def test_each_way_out_works(way_out):
    assert explain(numbers(1), holding(sqlite3.connect(":memory:")), **way_out).reason == "first run"


def test_a_registered_hasher_decides_for_subclasses_too(code):
    class Client:
        def __init__(self, url):
            self.url, self.calls = url, iter(int, 1)

    class Special(Client):
        pass

    register_hasher(Client, lambda client: client.url)
    assert fingerprint(Special("a")) == fingerprint(Special("a")) != fingerprint(Special("b"))


def test_a_hasher_must_be_a_function():
    with pytest.raises(TypeError, match="a function"):
        register_hasher(int, "url")


def test_locks_do_not_count():
    held = threading.Lock()
    with held:
        assert fingerprint(held) == fingerprint(threading.Lock())


def test_native_wrappers_count_by_what_they_wrap():
    links = [Link(1), Link(2)]
    assert fingerprint(weakref.proxy(links[0])) != fingerprint(weakref.proxy(links[1]))
    assert fingerprint(functools.cmp_to_key(max)) != fingerprint(functools.cmp_to_key(min))


def test_a_fingerprint_covers_every_method_of_an_object(code):
    text = "class Model:\n def predict(self): return {}"
    assert fingerprint(code.load(text.format(1)).Model()) != fingerprint(code.load(text.format(2)).Model())


def test_an_open_archive_counts_by_what_it_holds(tmp_path):
    def opened(last):
        np.savez(tmp_path / "table.npz", ids=[1, last])
        with np.load(tmp_path / "table.npz") as table:
            before = fingerprint(table)
            assert (table["ids"][1], fingerprint(table)) == (last, before)
            return before

    assert opened(2) == opened(2) != opened(3)


def test_a_subclass_of_a_thread_counts_by_what_it_adds():
    class Loader(threading.Thread):
        def load(self, size):
            self.table = [size]
            return self

    assert fingerprint(Loader().load(1)) == fingerprint(Loader().load(1)) != fingerprint(Loader().load(2))


def test_a_json_decoder_counts_by_its_hooks():
    assert fingerprint(json.JSONDecoder()) != fingerprint(json.JSONDecoder(parse_float=str))


@pytest.mark.parametrize("make", [hashlib.sha256, hashlib.blake2b, lambda salt: hmac.new(salt, digestmod="sha256")])
def test_a_salted_hash_counts_by_its_salt(make):
    assert fingerprint(make(b"a")) == fingerprint(make(b"a")) != fingerprint(make(b"b"))


def test_the_systems_generator_gets_the_note_for_random_draws():
    generator = random.SystemRandom()
    assert "random generator" in str(explain(numbers(1), lambda _: generator.random()))


def test_a_connection_that_a_method_does_not_use_is_no_obstacle():
    class Steps:
        def count(self, row):
            return self.size

        def look_up(self, row):
            return self.database.execute(row)

    steps = Steps()
    with contextlib.closing(sqlite3.connect(":memory:")) as steps.database:
        steps.size = 1
        explain(numbers(1), steps.count, depends_on=[1])
        with pytest.raises(UnhashableError, match=r"Steps\.database"):
            explain(numbers(1), steps.look_up)
        for name in ("self.database", "steps.database", "Steps.database"):
            assert explain(numbers(1), steps.look_up, ignore=[name]).reason == "first run"


def test_a_dataset_whose_file_was_replaced_counts_by_the_rows_that_it_shows(tmp_path):
    import datasets

    def saved(word):
        shutil.rmtree(tmp_path / "table", ignore_errors=True)
        datasets.Dataset.from_dict({"word": [word]}).save_to_disk(tmp_path / "table")
        return datasets.load_from_disk(tmp_path / "table")

    old, new = saved("old"), saved("new")
    assert fingerprint(old) != fingerprint(new)


@SEEDED
@given(st.frozensets(st.lists(ATOMS | st.tuples(ATOMS), max_size=3).map(tuple), max_size=4))
def test_tuples_hashed_in_bulk_get_the_digests_that_they_get_one_by_one(value):
    with mock.patch("dscache.keys.hash.plain_data.tuple_digests", return_value=None):
        singly = fingerprint(value)
    assert fingerprint(value) == singly


class Knot:
    def __init__(self, number):
        self.number, self.links = number, []


def ring(count):
    links = [Knot(number) for number in range(count)]
    for link in links:
        link.links = [links[(link.number + 1) % count], links[link.number * 7 % count]]
    return links


def test_linked_objects_take_little_memory_to_hash():
    links = ring(3000)
    tracemalloc.start()
    try:
        fingerprint(links)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak / len(links) < 2000


def test_objects_that_are_remembered_in_bulk_have_the_same_digests(monkeypatch):
    shared = [Knot(number) for number in range(20)]
    value = [[[[shared, shared[3]]]], ring(20), shared]
    digest = fingerprint(value)
    monkeypatch.setattr("dscache.keys.hash.hasher._KEPT_OBJECTS", 2)
    assert fingerprint(value) == digest


def test_too_many_objects_are_refused_but_plain_data_is_not(monkeypatch):
    monkeypatch.setattr("dscache.keys.hash.size.COUNTED_FROM", 10)
    monkeypatch.setattr("dscache.keys.hash.size.MOST_OBJECTS", 50)
    fingerprint([ring(40), [[number] for number in range(100)]])
    with pytest.raises(UnhashableError, match=r"over 50 objects(.|\n)*depends_on"):
        fingerprint(ring(60))
