"""A step that is run again after each small append."""

import time

from datasets import Dataset
from support import called, calls, last, numbers

from dscache import cached_map
from dscache.store import chunks


def test_a_further_append_reads_few_of_the_earlier_chunks_again(monkeypatch):
    def run(rows):
        return cached_map(numbers(rows), lambda row: {"double": 2 * row["n"]})

    for rows in range(1, 21):
        run(rows)
    time.sleep(0.05)  # A file's stamp is trusted once it is older than a tick of the clock.
    run(21)
    opened, read = set(), chunks.read_stream
    monkeypatch.setattr(chunks, "read_stream", lambda path, *rest: opened.add(path) or read(path, *rest))
    assert run(22)["double"][:] == list(range(0, 44, 2))
    assert (last().rows_computed, len(opened) <= 2) == (1, True)


def test_equal_rows_keep_their_own_results_through_appends_and_a_damaged_chunk(cache):
    def run(rows):
        data = Dataset.from_dict({"text": ["same"] * rows})
        return cached_map(data, lambda row: called() or {"stamp": f"{row['text']} {time.perf_counter_ns()}"})["stamp"][
            :
        ]

    results = [run(rows) for rows in range(1, 12)]
    assert [result == results[-1][: len(result)] for result in results] == [True] * 11
    assert (len(set(results[-1])), calls()) == (11, 11)
    newest = max(cache.rglob("chunks/*.arrow"))
    newest.write_bytes(bytes(newest.stat().st_size))
    assert (run(12)[:10], calls()) == (results[-1][:10], 2)
