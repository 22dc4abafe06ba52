"""A seed counts however much was drawn after it, and a step with none still hits. Each run is a new process."""

import json

import pytest
from support import run

SCRIPT = """
import random
import numpy as np
{before}
import dscache
from datasets import Dataset
{after}
for _ in range(2):
    result = dscache.cached_map(Dataset.from_dict({{"n": [1]}}), lambda row: {{"out": {draw}}})
    print([result["out"][0], dscache.history()[-1].rows_computed])
"""
SHUFFLE = "np.random.shuffle(np.arange(1_000_000))"
DRAWS = "random.randbytes(4_000_000)"
SEEDINGS = {
    "number": (f"np.random.seed(%d); {SHUFFLE}", "np.random.rand()"),
    "array": (f"np.random.seed([%d] * 9); {SHUFFLE}", "np.random.rand()"),
    "state": ("np.random.set_state(np.random.RandomState(np.random.MT19937(%d)).get_state())", "np.random.rand()"),
    "generator": ("np.random.set_bit_generator(np.random.PCG64(%d))", "np.random.rand()"),
    "text": (f"random.seed('run %d'); {DRAWS}", "random.random()"),
    "long text": ("random.seed('run %d' * 100)", "random.random()"),
    "unwritten": (f"getattr(random, 'seed')(%d); {DRAWS}", "random.random()"),
}


def step(folder, draw, before="", after="", fresh=False):
    """The output, and how many rows were computed. The same step once more in that process must hit."""
    printed, _ = run(folder, SCRIPT.format(before=before, after=after, draw=draw), fresh=fresh)
    first, second = map(json.loads, printed.splitlines())
    assert second == [first[0], 0]
    return first


@pytest.mark.parametrize(("way", "when"), [*((way, "after") for way in SEEDINGS), ("text", "before")])
@pytest.mark.thorough
def test_another_seed_misses_and_the_same_script_hits(tmp_path, way, when):
    seeding, draw = SEEDINGS[way]
    fresh = when == "before" or way in ("state", "unwritten")  # A forked test process has called `seed()` already.
    one, two, again = (step(tmp_path, draw, fresh=fresh, **{when: seeding % seed}) for seed in (1, 2, 2))
    assert (two[1], again) == (1, [two[0], 0])
    assert one[0] != two[0]


@pytest.mark.parametrize(
    ("lines", "draw"),
    [(f"random.seed(1); {SHUFFLE}", "np.random.rand()"), (f"np.random.seed(1); {DRAWS}", "random.random()")],
    ids=["numpy", "random"],
)
def test_a_generator_that_was_never_seeded_has_no_seed_in_the_key(tmp_path, lines, draw):
    out, _ = step(tmp_path, draw)
    assert step(tmp_path, draw, after=lines, fresh=True) == [out, 0]
