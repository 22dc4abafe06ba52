"""The main jobs, as far as they depend on the operating system. `.ci/run windows` runs this file under Wine."""

import _thread
import asyncio
import json
import os
import subprocess
import sys
import threading
import time

import pytest
from datasets import DatasetDict, load_from_disk
from support import called, calls, calls_so_far, finish, last, numbers, picture, start, wait_for

import dscache
from dscache import cached_filter, cached_map, from_folder, save_to_disk
from dscache.cli import main

pytestmark = pytest.mark.once
STEP = """
    %%cached_map
    def prepare(row):
        called()
        return {"clean": cleaning.clean(row["text"])}

    out = numbers(ROWS).map(prepare)
    out[0]["clean"]
"""


def double(row):
    return {"m": row["n"] * 2}


def command(capsys, *words):
    capsys.readouterr()
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_a_notebook_reuses_rows_across_a_reload_an_interrupt_and_a_restart(kernel):
    def write(method, modified):
        (path := kernel.folder / "cleaning.py").write_bytes(
            f"def clean(text):\r\n  return 'Ж' + text.{method}\r\n".encode()
        )
        os.utime(path, (modified, modified))

    def step(rows):
        return kernel.run(STEP.replace("ROWS", str(rows))).value, calls()

    setup = "%load_ext dscache\nimport cleaning, time\nfrom support import called, numbers, switched"
    write("upper()", 1e9)
    kernel.run(setup)
    assert [step(5), step(5), step(7)] == [("'ЖROW 0'", 5), ("'ЖROW 0'", 0), ("'ЖROW 0'", 2)]
    write("title()", 2e9)
    kernel.run("%dscache reload")
    assert step(7) == ("'ЖRow 0'", 7)

    slow = "%%cached_map\nnumbers(30).map(lambda row: {'m': called() or time.sleep(0.1 * switched('slow'))})"
    kernel.run("import sys; sys._test_switch_slow = True")
    request = kernel.client.execute(slow, stop_on_error=False)
    wait_for(lambda: calls_so_far() >= 3)
    kernel.manager.interrupt_kernel()
    reply = kernel.client.get_shell_msg(timeout=60)
    assert (reply["parent_header"]["msg_id"], reply["content"]["ename"]) == (request, "KeyboardInterrupt")

    kernel.restart()
    kernel.run(setup)
    kernel.run(slow)
    assert calls() in (30, 31) and step(7) == ("'ЖRow 0'", 0)


@pytest.mark.slow
def test_spawned_workers_keep_their_rows_through_an_interrupt(monkeypatch):
    def work(row, rank):
        called()
        if row["n"] == 0:  # A program that reads its input must not get the worker's tasks.
            subprocess.run([sys.executable, "-S", "-c", "import sys; sys.stdin.read()"], timeout=60, check=True)
        time.sleep(0.1)
        return {"process": os.getpid()}

    def interrupt():
        wait_for(lambda: calls_so_far() >= 6, seconds=240)
        _thread.interrupt_main()

    monkeypatch.setenv("DSCACHE_START_METHOD", "spawn")
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        cached_map(numbers(40), work, num_proc=2, with_rank=True)
    processes = cached_map(numbers(40), work, num_proc=2, with_rank=True)["process"][:]
    assert len(processes) == 40 and os.getpid() not in processes and 40 <= calls() <= 42


def test_a_second_process_waits_for_the_first_and_its_result_survives_gc(tmp_path, cache, capsys):
    script = """
        import sys, dscache
        from support import called, numbers

        def slow(row):
            called()
            return {"m": row["n"] or len(input())}

        result = dscache.cached_map(numbers(3), slow)
        print("done", flush=True)
        sys.stdin.read()
    """
    first = start(tmp_path, script, stdin=subprocess.PIPE)
    wait_for(lambda: calls_so_far() or first.poll() is not None)
    second = start(tmp_path, script, stdin=subprocess.PIPE)
    assert "waiting" in second.stderr.readline().lower()
    print(file=first.stdin, flush=True)
    assert [process.stdout.readline() for process in (first, second)] == ["done\n"] * 2 and calls() == 3
    finish(first)
    command(capsys, "gc", "--max-size", "0")
    assert list(cache.glob("recipes/*/chunks/*.json"))
    second.kill()
    second.communicate()
    command(capsys, "gc", "--max-size", "0")
    assert not [*cache.glob("recipes/*"), *cache.glob("live/*")]


@pytest.mark.parametrize("is_url", [False, True])
def test_repeated_saves_leave_only_the_dataset(tmp_path, is_url):
    folder, held = tmp_path / "out" / "saved", []
    for rows in (40, 41, 30):
        source = DatasetDict(train=cached_map(numbers(rows), double), test=numbers(rows // 10))
        held.append(save_to_disk(source, folder.as_uri() if is_url else folder, max_shard_size=400))
        assert load_from_disk(folder)["train"]["m"][:] == [2 * n for n in range(rows)]
    assert [saved["train"][-1]["n"] for saved in held] == [39, 40, 29]
    held.clear()
    save_to_disk(source, folder, max_shard_size=400)
    shards = {file["filename"] for split in load_from_disk(folder).values() for file in split.cache_files}
    assert {str(path) for path in folder.rglob("*.arrow")} == shards
    assert sorted(os.listdir(folder)) == ["dataset_dict.json", "test", "train"]
    assert os.listdir(folder.parent) == ["saved"]


def test_a_folder_of_photos_costs_only_what_changed(tmp_path):
    def measure(row):
        called()
        return {"area": row["image"].width * row["mask"].height, "words": len(row["text"].split())}

    def job():
        photos = from_folder(root, sidecars={"text": "{stem}.txt", "mask": "..\\masks\\{stem}.png"})
        return save_to_disk(cached_map(photos, measure), tmp_path / "saved")

    for folder in ("images", "masks"):
        (tmp_path / "Фото 1" / folder).mkdir(parents=True)
    for name in ("a", "é"):
        for folder in ("images", "masks"):
            picture(tmp_path / "Фото 1" / folder / f"{name}.png", seed=ord(name))
        (tmp_path / "Фото 1" / "images" / f"{name}.txt").write_bytes("Un café\r\n".encode())
    ((root := tmp_path / "Фото 1") / "metadata.csv").write_bytes(
        "file_name\r\nimages\\a\r\nimages\\é.PNG".encode("utf-16")
    )
    assert job().select_columns(["file_name", "text"])[1] == {"file_name": "images/é.png", "text": "Un café"}
    picture(root / "images" / "a.png", side=8)
    assert job()["area"][:] == [128, 256] and calls() == 2 + 1


@pytest.mark.loads_torch
def test_async_calls_a_generator_a_stream_and_a_refresh_work_while_earlier_results_are_mapped(capsys):
    async def ask(row):
        called()
        return {"m": await asyncio.sleep(0, row["n"])}

    def count():
        yield from ({"n": n} for n in range(4))

    generated = dscache.from_generator(count)
    held = [cached_map(generated, ask, mode=mode) for mode in (None, "refresh", None)]
    assert [result["m"][:] for result in held] == [[0, 1, 2, 3]] * 3 and calls() == 8
    stream = cached_map(generated.to_iterable_dataset(), lambda row: {"m": called() or row["n"]})
    assert list(stream) == list(stream) == list(held[0]) and calls() == 4
    for words in (["gc"], ["verify"], ["rm", "ask"]):
        command(capsys, *words)
    assert held[0]["m"][:] == cached_map(generated, ask)["m"][:] and calls() == 4


def test_a_file_that_the_function_reads_counts_from_the_working_folder(tmp_path, monkeypatch):
    def add(row):
        with open(os.path.abspath("offset.txt")) as file:
            return {"m": row["n"] + int(file.read())}

    (tmp_path / "pyproject.toml").touch()
    for folder, number in (("one", 1), ("one", 20), ("other", 300)):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "offset.txt").write_text(str(number))
        monkeypatch.chdir(tmp_path / folder)
        assert cached_filter(cached_map(numbers(3), add), lambda row: row["n"] > 1)["m"][:] == [2 + number]


@pytest.mark.parametrize("is_url", [False, True])
def test_a_folder_serves_as_the_remote(tmp_path, monkeypatch, capsys, is_url):
    (remote := tmp_path / "remote").mkdir()
    dscache.set_remote(remote.as_uri() if is_url else remote)
    cached_map(numbers(5), double)
    other = tmp_path / "other cache"
    monkeypatch.setenv("DSCACHE_DIR", other.as_uri() if is_url else str(other))
    assert cached_map(numbers(5), double)["m"][:] == [0, 2, 4, 6, 8] and last().rows_computed == 0
    assert list(other.glob("recipes/*")) and list(remote.glob("recipes/*"))
    command(capsys, "verify", "--remote")
    command(capsys, "gc", "--remote")
    command(capsys, "rm", "double", "--remote", "--yes")
    assert not list(remote.glob("recipes/*/chunks/*"))


def test_paths_leave_a_hundred_characters_for_the_cache_folder_on_windows(cache, monkeypatch):
    written, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda old, new: written.append(str(new)) or replace(old, new))
    cached_map(numbers(9), lambda batch: {"m": batch["n"]}, batched=True, per_row=True)  # Its check writes deepest.
    assert max(map(len, written)) - len(str(cache)) <= 259 - 100
