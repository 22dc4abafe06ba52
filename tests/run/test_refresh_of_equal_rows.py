"""Rows that make equal calls keep their own answers when some of them are refreshed."""

import tempfile
import uuid

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from support import last, on_disk

from dscache import cached_map
from dscache.cli import main


def sample(row):
    return {"answer": f"{row['prompt']} {uuid.uuid4().hex}"}


def sample_batch(batch):
    return {"answer": [f"{prompt} {uuid.uuid4().hex}" for prompt in batch["prompt"]]}


def answers(data, function=sample, **options):
    return cached_map(data, function, **options)["answer"][:]


@pytest.mark.forks
@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("chosen", [[2], [3, 1]])
@pytest.mark.parametrize("options", [{}, {"function": sample_batch, "batched": True, "per_row": True}, {"num_proc": 2}])
def test_only_the_chosen_rows_change(has_ids, chosen, options, tmp_path):
    data = on_disk(Dataset.from_dict({"prompt": ["Why?"] * 5} | ({"id": range(5)} if has_ids else {})), tmp_path)
    expected = answers(data, **options)
    for row, answer in zip(chosen, answers(data.select(chosen), mode="refresh", **options)):
        expected[row] = answer
    assert (answers(data, **options), last().status) == (expected, "hit")


def test_a_column_that_is_added_later_moves_no_answer():
    data = Dataset.from_dict({"id": range(4), "prompt": ["Why?"] * 4})
    expected = answers(data)
    (expected[2],) = answers(data.select([2]), mode="refresh")
    assert answers(data.add_column("more", [0] * 4)) == expected


ACTIONS = st.one_of(st.sampled_from(["a", "b", "gc"]), st.sets(st.integers(0, 7), min_size=1))


@settings(max_examples=30)
@given(st.lists(ACTIONS, min_size=2, max_size=6))
def test_each_row_keeps_its_latest_answer_through_appends_refreshes_and_clean_ups(actions):
    prompts = list("aab")
    with tempfile.TemporaryDirectory() as folder:

        def data():
            return Dataset.from_dict({"id": range(len(prompts)), "prompt": prompts})

        expected = answers(data(), cache_dir=folder)
        for action in actions:
            if action == "gc":
                main(["gc", "--cache-dir", folder])
            elif isinstance(action, str):
                prompts.append(action)
            else:
                chosen = sorted({row % len(prompts) for row in action})
                for row, answer in zip(chosen, answers(data().select(chosen), mode="refresh", cache_dir=folder)):
                    expected[row] = answer
            found = answers(data(), cache_dir=folder)
            assert (found[: len(expected)], last().rows_computed) == (expected, len(found) - len(expected))
            assert len(set(found)) == len(found)
            expected = found
