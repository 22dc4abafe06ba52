import pytest
from IPython.core.interactiveshell import InteractiveShell
from support import calls, last, numbers

import dscache
from dscache import cached_map, cli

CHARS = "ds = ds.map(lambda r: {'chars': len(r['text'])})\n"
WORDS = "ds = ds.map(lambda r: {'words': len(r['text'].split())})\n"
TWICE = "ds = ds.map(lambda r: {'twice': 2 * r['n']})\n"


@pytest.fixture
def cell():
    """Runs a cached cell that starts from `ds = raw`, and returns the reports of its steps."""
    shell = InteractiveShell.instance()
    shell.run_cell(
        "%load_ext dscache\nfrom support import called, numbers\nraw = numbers(40)\n"
        "def scale(row, by):\n    called()\n    return {'n': row['n'] * by}"
    ).raise_error()

    def run(code, flags="", start="ds = raw\n"):
        before = len(dscache.history())
        shell.run_cell(f"%%cached_map {flags}\n{start}{code}", store_history=True).raise_error()
        return dscache.history()[before:]

    run.shell = shell
    yield run
    shell.run_cell("%unload_ext dscache")
    InteractiveShell.clear_instance()


def test_the_steps_of_a_chain_have_names_of_their_own(cell, capsys):
    scaled = "ds = ds.map(scale, fn_kwargs={'by': %d})\n"
    chain = CHARS + scaled % 2 + scaled % 3 + "ds = ds.filter(lambda r: r['n'] > 9, desc='Keep large')\n" + WORDS
    reports = cell(chain)
    assert [it.name for it in reports] == ["ds:lambda", "ds:scale", "ds:scale-2", "ds:Keep-large", "ds:lambda-2"]
    assert {report.reason for report in reports} == {"first run"}
    edited = cell(chain.replace("> 9", "> 20"))[3]
    assert edited.effect.endswith("0 rows came and 2 went: %dscache diff ds:Keep-large")
    for name in ("ds", "ds:Keep-large", "Keep-large"):
        assert dscache.diff(name).columns == {"kept": 2}
    capsys.readouterr()
    cli.main(["why", "ds"])
    assert "ds:scale-2" in capsys.readouterr().out


def test_an_inserted_step_is_no_edit_of_its_neighbour(cell):
    cell(CHARS + TWICE)
    new, chars, twice = cell(WORDS + CHARS + TWICE.replace("2 *", "3 *"))
    assert (new.name, new.reason, new.changes) == ("ds:lambda-3", "first run", ())
    assert (chars.name, chars.status) == ("ds:lambda", "hit")
    assert twice.name == "ds:lambda-2" and "3 *" in str(twice) and "2 *" in str(twice) and twice.rows_changed == 39


def test_a_step_in_a_new_cell_is_no_edit_of_the_one_in_the_next(cell):
    cell(CHARS)
    assert cell(WORDS)[0].reason == "first run"
    (edited,) = cell(CHARS.replace("len(", "1 + len("))
    assert edited.name == "ds:lambda" and edited.rows_changed == 40


def test_a_lambda_that_is_rewritten_under_a_name_of_its_own_is_an_edit(cell):
    cell(CHARS.replace("ds =", "out ="))
    (edited,) = cell(WORDS.replace("ds =", "out ="))
    assert edited.name == "out" and "'chars'" in str(edited)


def test_a_preview_stops_the_cell_at_the_first_step_with_work(cell, capsys):
    cell(CHARS)
    chain = CHARS + "out = ds.map(scale, fn_kwargs={'by': 2})\nprint('reached')"
    assert [report.status for report in cell(chain, "--preview 3")] == ["hit"]
    shown = capsys.readouterr().out
    assert "3 of 40 rows computed for a preview" in shown and "output n: 78" in shown
    assert calls() == 3 and "reached" not in shown and "out" not in cell.shell.user_ns
    assert cell(chain)[1].rows_reused == 3
    cell(chain, "--preview")
    assert "nothing to preview" in capsys.readouterr().out
    with pytest.raises(ValueError, match="exclude each other"):
        cell(chain, "--preview --refresh")


def test_a_first_run_says_so_even_if_another_step_has_made_some_of_its_calls():
    def double(row):
        return {"twice": 2 * row["n"]}

    cached_map(numbers(3), double, name="train")
    cached_map(numbers(100, start=2), double, name="test")
    assert (last().reason, last().changes) == ("first run", ())


def test_a_step_that_returned_none_does_not_lead_to_its_own_input():
    data = numbers(3)
    for is_done in (False, True):
        cached_map(data, lambda row, is_done: {"x": 1} if is_done else None, fn_kwargs={"is_done": is_done})
    assert last().rows_changed == 3


def test_the_changed_words_of_a_long_text_are_shown_and_no_secret_is_stored(cache):
    secret = "hf_" + "aB3" * 12
    for ending in ("one word", "three words"):
        config = {"prompt": "Read it all. " * 900 + f"Use {secret}.\nAnswer with {ending}. " + "Thanks. " * 900}
        cached_map(numbers(1), lambda row, config: {"size": len(config["prompt"])}, fn_kwargs={"config": config})
    old, new = last().changes[0].detail.splitlines()[-2:]
    assert old.startswith("- …") and "\\nAnswer with one word. Thanks." in old and len(old) < 120
    assert new == "+" + old[1:].replace("one word", "three words")
    assert not any(secret.encode() in path.read_bytes() for path in cache.rglob("*") if path.is_file())
