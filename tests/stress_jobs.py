"""The steps that the stress script runs, each with what a plain loop gives."""

import asyncio
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from datasets import Dataset

import dscache

PART = 10  # The rows in a batch, and in a part of the generator.
PAUSE_SECONDS = 0.0002  # Lets the timer and the writer have their turns in the middle of a step.
KINDS = ("map", "batched", "per_row", "filter", "distinct", "async", "generator", "state", "late state", "save")
KINDS += ("stream", "stream per_row")
WORKERS = ("none", "none", "none", "processes", "threads")


def finish(n):
    """Note that the work for a row is done, in a way that is no part of a key."""
    time.sleep(PAUSE_SECONDS)
    os.write(sys.stress_log, b"%d\n" % n)


def label(row):
    finish(row["n"])
    return {"label": f"row {row['n']}"}


def labels(batch):
    return {"label": [label({"n": n})["label"] for n in batch["n"]]}


async def ask(row):
    await asyncio.sleep(PAUSE_SECONDS)
    return label(row)


def is_odd(row):
    finish(row["n"])
    return row["n"] % 2 == 1


def parts(starts):
    for start in starts:
        yield from ({"n": n, **label({"n": n})} for n in range(start, start + PART))


def running_total(first):
    """A new function that changes what it captured, from the row `first` on."""
    seen = []

    def add(row):
        finish(row["n"])
        if row["n"] >= first:
            seen.append(row["n"])
        return {"total": sum(seen)}

    return add


def streamed(data, function, **options):
    """A pass that is abandoned after a few rows, and then a whole one."""
    stream = dscache.cached_map(data.to_iterable_dataset(2), function, name="step", **options)
    list(stream.take(3))
    return Dataset.from_list(list(stream))


def labelled(numbers):
    return {"n": list(numbers), "label": [f"row {n}" for n in numbers]}


@dataclass(frozen=True)
class Job:
    kind: str
    rows: int
    workers: str

    @property
    def numbers(self):
        return [n % PART if self.kind == "distinct" else n for n in range(self.rows)]

    @property
    def first_change(self):
        return {"state": 0, "late state": PART}.get(self.kind)

    def run(self):
        """As running a cell, which makes its function anew."""
        with ThreadPoolExecutor(2) as threads:
            workers = {"processes": {"num_proc": 2}, "threads": {"executor": threads}}.get(self.workers, {})
            return self._step(Dataset.from_dict({"n": self.numbers}))(**workers)

    def _step(self, data):
        mapped = partial(dscache.cached_map, data, name="step")
        if self.first_change is not None:
            return partial(mapped, running_total(self.first_change))
        return {
            "map": partial(mapped, label),
            "batched": partial(mapped, labels, batched=True, batch_size=PART),
            "per_row": partial(mapped, labels, batched=True, batch_size=PART, per_row=True),
            "distinct": partial(mapped, label, distinct=True),
            "async": partial(mapped, ask, max_concurrency=4),
            "filter": partial(dscache.cached_filter, data, is_odd, name="step"),
            "generator": partial(
                dscache.from_generator, parts, gen_kwargs={"starts": self.numbers[::PART]}, name="step"
            ),
            "stream": lambda **_: streamed(data, label),
            "stream per_row": lambda **_: streamed(data, labels, batched=True, batch_size=PART, per_row=True),
            "save": lambda **_: dscache.save_to_disk(
                Dataset.from_dict(labelled(self.numbers)), "saved", max_shard_size=200
            ),
        }[self.kind]

    def expected(self):
        if self.kind == "filter":
            return {"n": [n for n in self.numbers if n % 2 == 1]}
        if self.first_change is not None:
            return {"n": self.numbers, "total": [sum(range(self.first_change, n + 1)) for n in self.numbers]}
        return labelled(self.numbers)

    @property
    def may_repeat(self):
        """How many finished rows a signal may cost: those of the calls that were running. None for any number."""
        if self.first_change is not None or self.kind in ("per_row", "stream per_row", "save"):
            # `per_row` makes calls for its check.
            return None
        if self.kind == "stream":
            return 1
        per_worker = {"batched": PART, "generator": PART, "async": 0}.get(self.kind, 1)
        return per_worker * (1 if self.workers == "none" else 2)
