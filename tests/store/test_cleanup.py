"""What `gc` frees without costing a call."""

import os
import pickle
import subprocess
import sys

import pytest
from datasets import Dataset
from support import bytes_in, called, calls, numbers, start, switched

from dscache import cached_filter, cached_map, from_generator
from dscache.store import cleanup, leases
from dscache.store.cache import Cache
from dscache.store.inventory import LocalInventory

PAGE = 1000


def page(row):
    called()
    if row["n"] == 5 and switched("down"):
        raise ConnectionError
    return {"page": os.urandom(PAGE)}


def pages(data, **options):
    return cached_map(data, page, **options)["page"][:]


def collect(**limits):
    return cleanup.collect(LocalInventory(Cache.open()), **limits)


def test_rows_that_a_refresh_replaced_are_freed_also_while_the_new_ones_are_held(cache):
    pages(numbers(200))
    for _ in range(3):
        held = cached_map(numbers(200), page, mode="refresh")
    collect(), calls()
    assert bytes_in(cache) < 1.2 * 200 * PAGE
    assert (pages(numbers(200)), calls()) == (held["page"][:], 0)


def test_replaced_rows_stay_while_a_dataset_holds_them():
    old = cached_map(numbers(9), page)
    pages(numbers(9), mode="refresh")
    collect()
    assert pickle.loads(pickle.dumps(old))[:] == old[:]


def test_rows_that_no_finished_refresh_replaced_stay(monkeypatch):
    same = Dataset.from_dict({"n": [1] * 4})
    before = pages(numbers(9, start=100)), pages(same), pages(numbers(9, start=2))
    one = pages(same.select([0]), mode="refresh")
    monkeypatch.setattr(sys, "_test_switch_down", True, raising=False)
    with pytest.raises(ConnectionError):
        pages(numbers(9, start=2), mode="refresh")
    collect(), calls()
    assert (pages(numbers(9, start=100)), pages(numbers(9, start=2))) == (before[0], before[2])
    assert (pages(same), calls()) == (one + before[1][1:], 0)


def test_a_generators_replaced_parts_are_freed(cache):
    def rows():
        called()
        yield from ({"page": os.urandom(PAGE)} for _ in range(200))

    for _ in range(3):
        latest = from_generator(rows, mode="refresh")[:]
    collect(), calls()
    assert bytes_in(cache) < 1.2 * 200 * PAGE
    assert (from_generator(rows)[:], calls()) == (latest, 0)


def test_the_gathered_copies_of_earlier_shuffles_are_freed(cache):
    data = numbers(2000)
    pages(data)
    shuffled = [pages(data.shuffle(seed)) for seed in range(4)]
    assert bytes_in(cache) > 4 * 2000 * PAGE
    collect(), calls()
    assert bytes_in(cache) < 2.2 * 2000 * PAGE
    assert (pages(data.shuffle(0)), calls()) == (shuffled[0], 0)


KERNEL = """
    import pickle, dscache, support
    dropped = dscache.cached_map(support.numbers(3), lambda row: {"x": 1}, name="dropped")
    part = dscache.cached_map(support.numbers(3), lambda row: {"x": 2}, name="part").select(range(2))
    empty = dscache.cached_filter(support.numbers(3), lambda row: False, name="empty")
    del dropped
    print("ready", flush=True)
    input()
    print(*map(len, pickle.loads(pickle.dumps([part, empty]))))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows what another process has mapped")
def test_a_version_that_a_live_kernel_no_longer_holds_is_freed(tmp_path):
    process = start(tmp_path, KERNEL, stdin=subprocess.PIPE)
    assert process.stdout.readline() == "ready\n"
    assert [entry.label for entry in collect(max_size=0).removed] == ["dropped"]
    assert process.communicate("\n")[0] == "2 0\n"


def test_a_process_gives_up_the_versions_that_it_no_longer_holds(cache, monkeypatch):
    held = cached_filter(numbers(3), lambda row: row["n"] > 0)
    pages(numbers(3))
    monkeypatch.setattr(leases, "REVIEW_SECONDS", 0)
    latest = cached_map(numbers(3), lambda row: {"x": 1})
    monkeypatch.setattr(leases, "_own", lambda _: None)  # From here on, look at it as another machine does.
    monkeypatch.setattr(leases, "PROCESSES", cache / "none")
    assert len(leases.of_others(Cache.open()).whole) == len([held, latest])
