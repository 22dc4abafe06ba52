"""Random pipelines and passes give what stock streams give, and a repeated pass makes no call."""

import asyncio
import itertools
import os

import numpy as np
from datasets import Dataset, IterableDataset, interleave_datasets
from datasets.distributed import split_dataset_by_node
from hypothesis import given, settings
from hypothesis import strategies as st
from support import called, calls

import dscache


def measure(row):
    called()
    return {"length": len(row["text"]), "pair": (int(row["n"]), None)}


def edit_row(row):
    called()
    row["text"] = str(row["text"]) + "!"
    row["vector"] = np.full(2, row["n"], np.float16)
    return row


def numbered(row, index):
    called()
    return {"index": index}


def double(batch):
    called()
    return {"n": [2 * int(n) for n in batch["n"]]}


def twice(batch):
    called()
    return {name: [value for value in column for _ in range(2)] for name, column in batch.items()}


async def ask(n):
    called()
    await asyncio.sleep(0)
    return {"answer": [int(n)] * 2}


def is_kept(row):
    called()
    return row["n"] % 3 != 0


def are_kept(batch, indices):
    called()
    return [(int(n) + index) % 4 != 0 for n, index in zip(batch["n"], indices)]


STEPS = {
    "measure": ("map", measure, {}, {}),
    "edit": ("map", edit_row, {"remove_columns": ["extra"]}, {}),
    "numbered": ("map", numbered, {"with_indices": True}, {}),
    "batches": ("map", double, {"batched": True, "batch_size": 4}, {}),
    "full batches": ("map", double, {"batched": True, "batch_size": 3, "drop_last_batch": True}, {}),
    "per row": ("map", double, {"batched": True, "batch_size": 5}, {"per_row": True}),
    "twice": ("map", twice, {"batched": True, "batch_size": 3}, {}),
    "twice per row": ("map", twice, {"batched": True, "batch_size": 4}, {"per_row": True}),
    "async": ("map", ask, {"input_columns": "n"}, {}),
    "filter": ("filter", is_kept, {}, {}),
    "batch filter": ("filter", are_kept, {"batched": True, "batch_size": 4, "with_indices": True}, {}),
}
OTHERS = {
    "take": lambda stream: stream.take(13),
    "skip": lambda stream: stream.skip(3),
    "shuffle": lambda stream: stream.shuffle(seed=1, buffer_size=5),
    "numpy": lambda stream: stream.with_format("numpy"),
    "node": lambda stream: split_dataset_by_node(stream, 1, 2),
    "interleave": lambda stream: interleave_datasets([stream, stream.skip(1)]),
}


def generate(parts):
    for part in parts:
        yield from ({"n": n, "text": "ab" * (n % 5), "extra": [n]} for n in part)


def build(numbers, from_arrow, names, *, cached):
    parts = [tuple(numbers[::2]), tuple(numbers[1::2])]
    if from_arrow:
        stream = Dataset.from_list(list(generate(parts))).to_iterable_dataset(2)
    else:
        stream = IterableDataset.from_generator(generate, gen_kwargs={"parts": parts})
    for name in names:
        if name in OTHERS:
            stream = OTHERS[name](stream)
            continue
        method, function, options, ours = STEPS[name]
        if cached:
            stream = getattr(dscache, f"cached_{method}")(stream, function, **options, **ours)
        else:
            stream = getattr(stream, method)(function, **options)
    return stream


def read(stream, epoch, stop, resumes):
    """The rows of a pass as text, which shows their types, and then those of a pass that resumes it."""
    stream.set_epoch(epoch)
    rows = list(itertools.islice(stream, stop))
    if resumes and stop:
        stream.load_state_dict(stream.state_dict())
        rows += list(stream)
    return repr(rows)


@settings(max_examples=1000 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 25)
@given(
    numbers=st.lists(st.integers(0, 20), min_size=6, max_size=40),
    from_arrow=st.booleans(),
    names=st.lists(st.sampled_from([*STEPS, *OTHERS]), min_size=1, max_size=4),
    passes=st.lists(st.tuples(st.integers(0, 2), st.none() | st.integers(1, 20), st.booleans()), max_size=2),
)
def test_a_cached_stream_yields_what_stock_does_and_pays_once(tmp_path_factory, numbers, from_arrow, names, passes):
    os.environ["DSCACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    for epoch, stop, resumes in [*passes, (0, None, False)]:
        resumes = resumes and "async" not in names  # Where stock resumes an async map depends on its timing.
        try:
            expected = read(build(numbers, from_arrow, names, cached=False), epoch, stop, resumes)
        except Exception:  # Stock refuses some of these pipelines.
            return
        assert read(build(numbers, from_arrow, names, cached=True), epoch, stop, resumes) == expected
    calls()
    assert read(build(numbers, from_arrow, names, cached=True), 0, None, False) == expected
    if "interleave" not in names and not {"take", "shuffle"} <= set(names):  # Threads fetch until they are stopped.
        assert calls() == 0
