"""Cached streams beside stock ones, on Parquet files.

    python benchmarks/streams.py [time] [memory] [MILLIONS_OF_ROWS]

Times are the best of three tries, in CPU seconds if CPU_TIME=1. Memory is the peak of a process that makes one pass.
"""

import contextlib
import io
import os
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import datasets
import psutil
from common import corpus, light, scratch

import dscache

LIGHT_ROWS, COSTLY_ROWS, FILE_ROWS = 200_000, 20_000, 250_000
COSTLY_SECONDS = 0.0003
clock = time.process_time if os.environ.get("CPU_TIME") else time.perf_counter


def costly(row, rounds):
    total = 0
    for number in range(rounds):
        total += number
    return {"clean": row["text"].strip().lower(), "score": total % 7}


def costly_rounds():
    """How many rounds make `costly` take its time on this machine."""
    started = time.process_time()
    for _ in range(200):
        costly({"text": ""}, 10_000)
    return round(10_000 * 200 * COSTLY_SECONDS / (time.process_time() - started))


def write(folder, rows):
    for start in range(0, rows, FILE_ROWS):
        part = corpus(min(FILE_ROWS, rows - start), start)
        part.to_parquet(f"{folder}/{start:09}.parquet", batch_size=10_000)


def read(folder):
    return datasets.load_dataset("parquet", data_files=f"{folder}/*.parquet", streaming=True, split="train")


def seconds(stream):
    started = clock()
    with contextlib.redirect_stderr(io.StringIO()):
        deque(stream, maxlen=0)
    return clock() - started


def passes(rows, function, **options):
    """The best times of stock, of a first cached pass and a second one, and of stock with the light function."""
    tries = []
    with scratch() as data:
        write(data, rows)
        source = read(data)
        for _ in range(3):
            with scratch() as cache:
                ours = dscache.cached_map(source, function, cache_dir=cache, **options)
                tries.append(list(map(seconds, [source.map(function, **options), ours, ours, source.map(light)])))
    return map(min, zip(*tries))


def times():
    print("| Pass | Stock | dscache | Ratio | Target |\n|---|---|---|---|---|")
    stock, first, second, stock_light = passes(COSTLY_ROWS, costly, fn_kwargs={"rounds": costly_rounds()})
    lines = [("First, 0.3 ms a row", stock, first, "under 1.1")]
    lines += [("Second, beside stock's light one", stock_light, second, "under 2")]
    stock, first, second, _ = passes(LIGHT_ROWS, light)
    lines += [("First, light", stock, first, "under 2"), ("Second, light", stock, second, "")]
    for work, theirs, ours, target in lines:
        print(f"| {work} | {theirs:.3g} s | {ours:.3g} s | {ours / theirs:.2f}x | {target} |", flush=True)


def memory(millions):
    print("| Rows | Stock | First pass | Second pass |\n|---|---|---|---|")
    for rows in (1_000_000, millions * 1_000_000):
        with scratch() as data, scratch() as cache:
            write(data, rows)
            commands = ([sys.executable, Path(__file__), "pass", data, folder] for folder in ("", cache, cache))
            peaks = [subprocess.run(it, capture_output=True, text=True, check=True).stdout.strip() for it in commands]
        print(f"| {rows:,} | {' | '.join(peaks)} |", flush=True)


def one_pass(data, cache):
    source, process, peak = read(data), psutil.Process(), 0
    for number, _ in enumerate(dscache.cached_map(source, light, cache_dir=cache) if cache else source.map(light)):
        if number % 5000 == 0:
            peak = max(peak, process.memory_info().rss)
    print(f"{peak / 1e6:.0f} MB")


if __name__ == "__main__":
    datasets.disable_progress_bars()
    if sys.argv[1:2] == ["pass"]:
        one_pass(*sys.argv[2:])
    else:
        topics = {"time", "memory"}.intersection(sys.argv) or {"time", "memory"}
        if "time" in topics:
            times()
        if "memory" in topics:
            memory(next((int(word) for word in sys.argv[1:] if word.isdigit()), 10))
