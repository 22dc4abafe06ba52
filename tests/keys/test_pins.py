"""Keys that are made of dscache's own functions and of options. If one moves, every user's stored step misses."""

import pytest
from datasets import Dataset, DatasetDict, Features, Value
from keys.case_runner import PINS, stored_keys

import dscache
from dscache import cached_filter, cached_map, from_generator

DATA = Dataset.from_dict({"n": [1, 2]})


def same(first, *_, **__):
    return None


def counting(stop=2):
    yield from ({"n": n} for n in range(stop))


STEPS = {
    "map with no function": lambda: cached_map(DATA),
    "batched map with no function": lambda: cached_map(DATA, batched=True),
    "map with no function that casts": lambda: cached_map(DATA, features=Features(n=Value("int8"))),
    "map with no function that removes": lambda: cached_map(DATA, remove_columns="n"),
    "filter with no function": lambda: cached_filter(DATA),
    "batched filter with no function": lambda: cached_filter(DATA, batched=True),
    "filter": lambda: cached_filter(DATA, same),
    "batch size": lambda: cached_map(DATA, same, batched=True, batch_size=7),
    "all rows in one batch": lambda: cached_map(DATA, same, batched=True, batch_size=None),
    "indices and rank": lambda: cached_map(DATA, same, with_indices=True, with_rank=True),
    "split": lambda: cached_map(DatasetDict(train=DATA), same, with_split=True),
    "input columns": lambda: cached_map(DATA, same, input_columns="n"),
    "keyword arguments": lambda: cached_map(DATA, same, fn_kwargs={"k": [1, "a"]}),
    "numpy format": lambda: cached_map(DATA.with_format("numpy"), same),
    "depends on": lambda: cached_map(DATA, same, depends_on=["v2"]),
    "new fingerprint": lambda: cached_map(DATA, same, new_fingerprint="v2"),
    "generator": lambda: from_generator(counting),
    "generator with arguments": lambda: from_generator(counting, gen_kwargs={"stop": 3}),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_keeps_its_released_key(name, cache):
    STEPS[name]()
    assert stored_keys(cache) == [PINS["steps"][name]]


@pytest.mark.parametrize("name", PINS["public_names"])
def test_a_public_name_keeps_its_released_fingerprint(name):
    """A step that calls one of them has it in its key. If one moves to another module, list it in `NAMES_IN_KEYS`."""
    assert dscache.fingerprint(getattr(dscache, name)) == PINS["public_names"][name]
