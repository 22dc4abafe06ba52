"""`accept`: a harmless change keeps the rows, and `distinct`: equal calls share them."""

import json
import random
import re
import shutil
import time
from pathlib import Path

import pytest
from datasets import Dataset
from support import called, calls, last, numbers

from dscache import CacheMiss, DscacheError, cached_filter, cached_map, explain, from_generator, preview
from dscache.cli import main
from dscache.run.borrow import accept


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


def translations(*languages):
    return Dataset.from_dict({"text": [f"line {n}" for n in range(len(languages))], "language": list(languages)})


def to_french(row):
    return {"prompt": f"French: {row['text']}"}


def to_its_language(row):
    called()
    return {"prompt": f"{row['language']}: {row['text']}"}


def to_its_language_if_tagged(row):
    called()
    return {"prompt": f"{row['language'] if row['text'] == 'line 17' else 'French'}: {row['text']}"}


@pytest.mark.parametrize("function", [to_its_language, to_its_language_if_tagged])
@pytest.mark.parametrize("keeps_the_flag", [False, True])
def test_a_column_that_only_the_new_code_reads_counts_for_the_accepted_rows(function, keeps_the_flag):
    french, name = translations(*["French"] * 40), {"name": "prompts", "desc": "prompts"}
    cached_map(french, to_french, **name)
    offered = explain(french, function, **name).accept_token
    cached_map(french, function, accept=offered, **name)
    assert (last().status, calls()) == ("hit", 8)
    mixed = translations(*["French"] * 17, "German", *["French"] * 22)
    result = cached_map(mixed, function, **name, **({"accept": offered} if keeps_the_flag else {}))
    assert (result["prompt"][16:18], calls()) == (["French: line 16", "German: line 17"], 1)


@pytest.mark.parametrize("accepted", [range(200), range(100)], ids=["in the input", "in another input"])
def test_a_difference_that_the_cache_holds_is_refused(accepted):
    def clip(row, special):
        return {"m": 0 if row["n"] == special else row["n"]}

    data, now = numbers(200), {"fn_kwargs": {"special": 151}}
    cached_map(data, clip, fn_kwargs={"special": None})
    offered = explain(data, clip, **now).accept_token
    cached_map(data.select([151]), clip, **now)
    with pytest.raises(DscacheError, match="both versions have computed, the column 'm' is 151 before and 0 now"):
        cached_map(data.select(accepted), clip, accept=offered, **now)


@pytest.mark.parametrize(
    ("edit", "finding"),
    [
        (lambda n: {"m": float(n)}, "'m' has the type .*int64.* before and .*float64"),
        (lambda n: {"m": bool(n)}, "'m' has the type"),
        (lambda n: {"m": n, "more": None}, "'more' is new"),
        (lambda n: {}, "'m' is"),
    ],
)
def test_another_type_or_set_of_columns_is_refused(edit, finding):
    def label(row, make):
        return make(row["n"] % 2)

    cached_map(numbers(20), label, fn_kwargs={"make": lambda n: {"m": n}})
    offered = explain(numbers(20), label, fn_kwargs={"make": edit}).accept_token
    with pytest.raises(DscacheError, match=finding):
        cached_map(numbers(20), label, fn_kwargs={"make": edit}, accept=offered)


def test_a_column_that_varies_excuses_no_other():
    def ask(row, factor, patience=1):
        return {"m": row["n"] * factor, "at": time.time(), "id": random.SystemRandom().random()}

    def accept_for(**now):
        offered = explain(numbers(20), ask, fn_kwargs=now).accept_token
        cached_map(numbers(20), ask, fn_kwargs=now, accept=offered)

    cached_map(numbers(20), ask, fn_kwargs={"factor": 2})
    with pytest.raises(DscacheError, match="the column 'm'"):
        accept_for(factor=3)
    accept_for(factor=2, patience=2)
    assert last().status == "hit"


def test_a_file_for_each_row_that_only_the_new_code_reads_is_refused(tmp_path):
    def label(row, from_file):
        return {"label": Path(row["prompt"]).read_text() if from_file else "old"}

    data = prompts(*(str(tmp_path / f"{n}.txt") for n in range(20)))
    for path in data["prompt"]:
        Path(path).write_text("old")
    cached_map(data, label, fn_kwargs={"from_file": False})
    now = {"fn_kwargs": {"from_file": True}}
    with pytest.raises(DscacheError, match="each row now uses a file of its own"):
        cached_map(data, label, accept=explain(data, label, **now).accept_token, **now)


def test_neither_a_preview_nor_a_failed_verify_commits_it():
    def clip(row, special):
        return {"m": 0 if row["n"] == special else row["n"]}

    now = {"fn_kwargs": {"special": 51}}
    cached_map(numbers(200), clip, fn_kwargs={"special": None})
    offered = explain(numbers(200), clip, **now).accept_token
    preview(numbers(200), clip, rows=3, accept=offered, **now)
    with pytest.raises(DscacheError, match="row 51"):
        cached_map(numbers(200), clip, accept=offered, mode="verify", **now)
    assert cached_map(numbers(200), clip, **now)[51]["m"] == 0


def test_a_timestamp_inside_a_column_excuses_only_itself():
    def ask(row, factor, patience=1):
        return {"reply": {"m": row["n"] * factor, "at": time.time()}}

    cached_map(numbers(20), ask, fn_kwargs={"factor": 2})
    harmless, harmful = ({"fn_kwargs": now} for now in ({"factor": 2, "patience": 2}, {"factor": 3}))
    with pytest.raises(DscacheError, match=r"the column 'reply\.m'"):
        cached_map(numbers(20), ask, accept=explain(numbers(20), ask, **harmful).accept_token, **harmful)
    cached_map(numbers(20), ask, accept=explain(numbers(20), ask, **harmless).accept_token, **harmless)
    assert last().status == "hit"


def test_a_file_that_the_new_code_reads_in_a_rare_row_counts(tmp_path, monkeypatch):
    def rare(row):
        return {"m": row["n"] + (int(Path("bonus.txt").read_text()) if row["n"] == 37 else 0)}

    monkeypatch.chdir(tmp_path)
    name = {"name": "m", "desc": "m"}
    cached_map(numbers(200), lambda row: {"m": row["n"]}, **name)
    Path("bonus.txt").write_text("0")
    cached_map(numbers(200), rare, accept=explain(numbers(200), rare, **name).accept_token, **name)
    assert last().status == "hit"
    Path("bonus.txt").write_text("5")
    assert cached_map(numbers(200), rare, **name)[37]["m"] == 42


def test_a_step_that_saves_each_reply_can_be_accepted(tmp_path):
    def ask(row, patience):
        (tmp_path / f"{row['n']}.json").write_text(str(random.SystemRandom().random()))
        return {"m": row["n"]}

    now = {"fn_kwargs": {"patience": 2}}
    cached_map(numbers(40), ask, fn_kwargs={"patience": 1})
    cached_map(numbers(40), ask, accept=explain(numbers(40), ask, **now).accept_token, **now)
    assert last().rows_reused >= 32
