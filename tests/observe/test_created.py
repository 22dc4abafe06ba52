"""A call is reused only while the files that it created are there."""

import hashlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import called, calls, last, numbers

from dscache import cached_filter, cached_map, from_generator


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("out")


def written():
    return sorted(os.listdir("out"))


def through_a_rename(path):
    Path(f"{path}.part").write_text("x")
    os.replace(f"{path}.part", path)


WRITERS = {
    "text": lambda path: Path(path).write_text("x"),
    "touch": lambda path: Path(path).touch(),
    "folder": os.mkdir,
    "numpy": lambda path: np.save(path, np.zeros(2)),
    "native": lambda path: pq.write_table(pa.table({"n": [1]}), path),
    "rename": through_a_rename,
    "program": lambda path: subprocess.run([sys.executable, "-Sc", "import sys; open(sys.argv[1], 'w')", path]),
}


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_a_deleted_file_costs_its_own_call(writer):
    def export(row):
        called()
        writer(f"out/{row['n']}")

    cached_map(numbers(4), export)
    files, _ = written(), calls()
    cached_map(numbers(4), export)
    assert calls() == 0
    os.replace(f"out/{files[2]}", "elsewhere")
    cached_map(numbers(4), export)
    assert (calls(), written()) == (1, files)
    assert f"{files[2]} is gone" in str(last())


def export_batch(batch, name):
    for n, text in zip(batch["n"], batch["text"]):
        called()
        Path("out", name(n, text)).write_text(text)
    return {"size": [len(text) for text in batch["text"]]}


@pytest.mark.forks
@pytest.mark.parametrize("name", [lambda n, _: f"{n}.txt", lambda _, text: hashlib.md5(text.encode()).hexdigest()])
@pytest.mark.parametrize("options", [{}, {"per_row": True}, {"num_proc": 2}])
def test_batches_write_their_files_again(name, options):
    options = {"batched": True, "batch_size": 3, "fn_kwargs": {"name": name}, **options}
    cached_map(numbers(9), export_batch, **options)
    files, _ = written(), calls()
    cached_map(numbers(9), export_batch, **options)
    assert calls() == 0
    os.remove(f"out/{files[4]}")
    cached_map(numbers(9), export_batch, **options)
    assert written() == files


def test_filters_and_generators_write_their_files_again():
    def keep(row):
        return Path(f"out/kept-{row['n']}").write_text("x")

    def parts(names):
        Path("out", names[0]).write_text("x")
        yield {"n": 1}

    for _ in range(2):
        shutil.rmtree("out")
        os.mkdir("out")
        cached_filter(numbers(2), keep)
        from_generator(parts, gen_kwargs={"names": ["a", "b"]})
        assert written() == ["a", "b", "kept-0", "kept-1"]


def test_undoing_an_edit_brings_the_earlier_files_back():
    def export(row, mark):
        Path(f"out/{row['n']}.txt").write_text(mark)

    for mark in ("old", "new", "old"):
        cached_map(numbers(3), export, fn_kwargs={"mark": mark})
        assert [Path("out", name).read_text() for name in written()] == [mark] * 3


def test_a_file_that_every_call_overwrites_only_has_to_exist():
    def report(row):
        called()
        Path("status.txt").absolute().write_text(row["text"])  # The folder's name ends in 0, like the first id.

    cached_map(numbers(5), report)
    calls()
    cached_map(numbers(5), report)
    assert calls() == 0
    os.remove("status.txt")
    cached_map(numbers(5), report)
    assert os.path.exists("status.txt")


def test_logs_and_scratch_files_need_not_be_there():
    def work(row):
        called()
        with open("out/calls.log", "a") as log:
            log.write(row["text"])
        logging.FileHandler("out/logging.log", "w").close()
        with tempfile.NamedTemporaryFile(dir="out", delete=False) as file:
            pass
        Path(file.name).write_text(row["text"])
        Path("out/scratch.txt").write_text(row["text"])
        return {"size": len(Path("out/scratch.txt").read_text())}

    cached_map(numbers(5), work)
    calls()
    shutil.rmtree("out")
    cached_map(numbers(5), work)
    assert calls() == 0


def test_a_file_that_no_row_names_counts_for_the_first_call_too():
    def export(row, mark):
        (path := Path("out", hashlib.md5(row["text"].encode()).hexdigest())).write_text(mark)
        return {"size": len(path.read_text())}

    for mark in ("old", "new", "old"):
        cached_map(numbers(3), export, fn_kwargs={"mark": mark})
        assert [Path("out", name).read_text() for name in written()] == [mark] * 3


@pytest.mark.parametrize("target", ["out/{}_%02d.txt", "out/{}"], ids=["numbered files", "a folder"])
def test_the_files_of_a_program_are_written_again(target):
    code = "import sys; [open(sys.argv[1] % n if '%' in sys.argv[1] else f'{sys.argv[1]}/{n}', 'w') for n in (1, 2)]"

    def export(row):
        os.makedirs(f"out/{row['n']}", exist_ok=True)
        subprocess.run([sys.executable, "-Sc", code, target.format(row["n"])], check=True)

    cached_map(numbers(3, start=10), export)
    files = sorted(path for path in Path("out").rglob("*") if path.is_file())
    files[3].unlink()
    cached_map(numbers(3, start=10), export)
    assert (len(files), files[3].exists()) == (6, True)


def test_a_log_with_a_header_costs_no_call():
    def work(row):
        called()
        is_new = not os.path.exists("usage.csv")
        with open("usage.csv", "a") as log:
            log.write("text\n" * is_new + row["text"])

    cached_map(numbers(5), work)
    calls()
    cached_map(numbers(5), work)
    os.remove("usage.csv")
    cached_map(numbers(5), work)
    assert calls() == 0
