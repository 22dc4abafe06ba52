"""`accept`: a harmless change keeps the rows, and `distinct`: equal calls share them."""

import json
import random
import re
import shutil

import pytest
from datasets import Dataset
from support import called, calls, last, numbers

from dscache import CacheMiss, DscacheError, cached_filter, cached_map, explain, from_generator
from dscache.cli import main
from dscache.run import accept


def double(row, patience, factor=2):
    called()
    return {"m": row["n"] * factor}


def run(count=100, patience=1, factor=2, **options):
    """The calls that it took."""
    cached_map(numbers(count), double, fn_kwargs={"patience": patience, "factor": factor}, **options)
    return calls()


def token(patience, factor=2):
    return explain(numbers(100), double, fn_kwargs={"patience": patience, "factor": factor}).accept_token


def test_an_accepted_change_lasts_survives_gc_and_travels(cache, tmp_path, capsys):
    run()
    assert run(50, patience=2, accept=token(2)) == 8
    assert (last().status, last().rows_reused) == ("hit", 50)
    main(["gc", "--keep", "1"])
    shutil.copytree(cache, tmp_path / "elsewhere")
    assert run(patience=2) == run(99, patience=2, cache_dir=tmp_path / "elsewhere") == 0
    capsys.readouterr()
    main(["why", "--json"])
    assert "fn_kwargs" in json.loads(capsys.readouterr().out)["accepted"][0]["change"]


def test_the_token_is_offered_before_computing_if_the_rows_took_long(monkeypatch):
    run()
    assert last().accept_token is None
    assert "--accept" not in str(explain(numbers(100), double, fn_kwargs={"patience": 2}))
    monkeypatch.setattr(accept, "WORTH_A_LINE_SECONDS", 0)
    run(patience=2)
    assert "The last version has all these rows" in str(last())
    assert f"--accept {last().accept_token}" in str(last())


def test_a_token_left_in_the_cell_never_covers_a_later_edit():
    run()
    run(patience=2, accept=(left := token(2)))
    assert run(101, patience=2, accept=left) == 1
    assert run(patience=3, accept=left) == 100
    assert "does nothing here" in str(last())


def test_a_change_that_matters_is_refused_and_leaves_nothing():
    run()
    with pytest.raises(DscacheError, match=r"refused.*row 14, the column 'm' is 28 before and 42 now"):
        run(factor=3, accept=token(1, 3))
    calls()
    assert run(factor=3) == 100


def test_a_refresh_undoes_it():
    run()
    run(patience=2, accept=token(2))
    assert run(10, patience=2, mode="refresh") == 10
    assert run(patience=2) == 90


def test_a_function_that_samples_is_accepted_with_a_note():
    def draw(row, patience):
        return {"x": random.SystemRandom().random()}

    before = cached_map(numbers(20), draw, fn_kwargs={"patience": 1})
    offered = explain(numbers(20), draw, fn_kwargs={"patience": 2}).accept_token
    assert cached_map(numbers(20), draw, fn_kwargs={"patience": 2}, accept=offered)["x"][:] == before["x"][:]
    assert "samples" in str(last())


def test_the_good_rows_of_a_run_that_skipped_some_are_carried_over():
    def ask(row, limit):
        assert row["n"] < limit
        return {"m": row["n"]}

    cached_map(numbers(100), ask, fn_kwargs={"limit": 90}, on_error="skip")
    forecast = explain(numbers(100), ask, fn_kwargs={"limit": 200}, reuse_previous=True)
    assert "found no rows" in str(forecast)
    cached_map(numbers(100), ask, fn_kwargs={"limit": 200}, accept=forecast.accept_token)
    assert (last().rows_reused, last().rows_computed) == (90, 10)


def test_observed_reads_still_count(tmp_path):
    def label(row, patience):
        return {"label": (tmp_path / "label.txt").read_text()}

    (tmp_path / "label.txt").write_text("old")
    cached_map(numbers(5), label, fn_kwargs={"patience": 1})
    offered = explain(numbers(5), label, fn_kwargs={"patience": 2}).accept_token
    cached_map(numbers(5), label, fn_kwargs={"patience": 2}, accept=offered)
    (tmp_path / "label.txt").write_text("new")
    assert cached_map(numbers(5), label, fn_kwargs={"patience": 2}, accept=offered)["label"][:] == ["new"] * 5


def test_batches_filters_and_generators_can_be_accepted(monkeypatch):
    monkeypatch.setattr(accept, "WORTH_A_LINE_SECONDS", 0)

    def parts(starts, patience):
        yield from ({"n": n} for n in range(starts[0], starts[0] + 3))

    steps = [
        lambda patience, **more: cached_filter(
            numbers(40),
            lambda b, patience: [n > 9 for n in b["n"]],
            fn_kwargs={"patience": patience},
            batched=True,
            batch_size=4,
            **more,
        ),
        lambda patience, **more: from_generator(parts, gen_kwargs={"starts": [0, 10], "patience": patience}, **more),
    ]
    for step in steps:
        before = step(1)
        with pytest.raises(CacheMiss) as miss:
            step(2, mode="cached-only")
        offered = re.search(r"--accept (\w+)", str(miss.value))[1]
        assert (step(2, accept=offered).to_list(), last().status) == (before.to_list(), "hit")


def prompts(*texts):
    return Dataset.from_dict({"id": range(len(texts)), "prompt": list(texts)})


def answer(row):
    called()
    return {
        "answer": row["prompt"] + (str(row["id"]) if row["prompt"] == "own" else str(random.SystemRandom().random()))
    }


def test_equal_calls_cost_one_request():
    data = prompts(*"ab" * 50, "own", "own")
    answers = cached_map(data, answer, distinct=True)["answer"][:]
    assert (calls(), len(set(answers)), last().rows_computed, last().rows_reused) == (4, 4, 4, 98)
    assert cached_map(prompts(*"ba" * 70), answer, distinct=True)["answer"][:2] == answers[1::-1]
    assert calls() == 0


def test_equal_rows_share_a_place_in_a_batch():
    def lengths(batch):
        return {"size": [called() or len(prompt) for prompt in batch["prompt"]]}

    result = cached_map(prompts(*["a", "bb", "ccc"] * 30), lengths, batched=True, per_row=True, distinct=True)
    assert (result["size"][:], last().rows_computed) == ([1, 2, 3] * 30, 3)


def test_rows_equal_to_a_failed_one_are_reported_too():
    result = cached_map(prompts(*"1x1x2x"), lambda row: {"n": int(row["prompt"])}, distinct=True, on_error="skip")
    assert (result["n"][:], [failure.row for failure in last().failures]) == ([1, 1, 2], [1, 3, 5])


def test_a_first_call_that_fails_does_not_end_the_sharing():
    def ask(row):
        called()
        return {"n": int(row["prompt"])}

    cached_map(prompts(*"x" * 10, *"1" * 50), ask, distinct=True, on_error="skip")
    assert calls() == 11


def test_a_change_that_shows_only_in_the_longest_row_is_refused():
    def clip(row, most):
        return {"clipped": row["prompt"][:most]}

    data = prompts(*["ab"] * 41, "a long one", *["cd"] * 60)
    cached_map(data, clip, fn_kwargs={"most": 99})
    offered = explain(data, clip, fn_kwargs={"most": 4}).accept_token
    with pytest.raises(DscacheError, match="for row 41"):
        cached_map(data, clip, fn_kwargs={"most": 4}, accept=offered)


def test_a_file_that_only_the_new_code_reads_counts_for_the_accepted_rows(tmp_path):
    def label(row, from_file):
        return {"label": (tmp_path / "label.txt").read_text() if from_file else "old"}

    (tmp_path / "label.txt").write_text("old")
    cached_map(numbers(20), label, fn_kwargs={"from_file": False})
    now = {"fn_kwargs": {"from_file": True}}
    cached_map(numbers(20), label, accept=explain(numbers(20), label, **now).accept_token, **now)
    assert last().status == "hit"
    (tmp_path / "label.txt").write_text("newer")
    assert cached_map(numbers(20), label, **now)["label"][:] == ["newer"] * 20


def test_a_try_on_a_few_rows_does_not_hide_the_full_run():
    run()
    run(3, patience=2)
    assert run(patience=3, accept=token(3)) == 8
    assert run(patience=4, accept=token(4)) == 8


@pytest.mark.parametrize("option", [{"per_row": True}, {"row_index": "place"}])
def test_a_function_that_gives_several_rows_for_one_can_be_accepted(option):
    def split(batch, patience):
        pairs = [(letter, place) for place, prompt in enumerate(batch["prompt"]) for letter in prompt]
        places = {"place": [place for _, place in pairs]} if "row_index" in option else {}
        return {"letter": [letter for letter, _ in pairs], **places}

    data, stock = prompts("ab", "c", "", "def", "g"), {"batched": True, "remove_columns": ["id", "prompt"]}
    cached_map(data, split, fn_kwargs={"patience": 1}, **stock, **option)
    data, stock = data.shuffle(seed=0), {**stock, "fn_kwargs": {"patience": 2}, "batch_size": 2}
    result = cached_map(data, split, accept=explain(data, split, **stock, **option).accept_token, **stock, **option)
    assert (last().status, result.to_list()) == ("hit", data.map(split, **stock).to_list())
