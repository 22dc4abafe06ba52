"""Data and stopwatches for the benchmarks."""

import contextlib
import gc
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset

import dscache

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import Peak, bytes_in, on_disk

__all__ = ["Peak", "bytes_in", "on_disk"]

HEADER = "| Work | Stock | dscache | Speed-up | Target | Limit |\n|---|---|---|---|---|---|"


def corpus(rows, start=0):
    """Lines of Python's reference manual, each made unique by its number, beside an id and a label."""
    lines = [line for text in topics.values() for line in text.splitlines() if len(line.strip()) > 30]
    numbers = range(start, start + rows)
    columns = {
        "id": numbers,
        "text": [f"{lines[n % len(lines)]} {n}" for n in numbers],
        "label": [n % 4 for n in numbers],
    }
    return Dataset(pa.table(columns), fingerprint=f"corpus-{start}-{rows}")


def passages(rows, words=40):
    """Runs of that many words from Python's reference manual, beside an id."""
    every = " ".join(topics.values()).split()
    starts = np.random.default_rng(0).integers(0, len(every) - words, rows).tolist()
    columns = {"id": range(rows), "text": [" ".join(every[start : start + words]) for start in starts]}
    return Dataset(pa.table(columns), fingerprint=f"passages-{rows}")


def light(row):
    return {"clean": row["text"].strip().lower()}


def scratch():
    return tempfile.TemporaryDirectory(prefix="dscache-bench-", ignore_cleanup_errors=True)


def timed(function, *arguments):
    gc.collect()
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def race(work, target, sides, tries=3):
    """`sides` maps names to functions of a new folder. The first is dscache, the second what it is compared with."""
    times = {name: [] for name in sides}
    for _ in range(tries):
        for name, side in sides.items():
            with scratch() as folder:
                times[name].append(timed(side, folder))
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    ours, theirs, *_ = medians.values()
    limits = "; ".join(f"{name} {theirs / seconds:.1f}x" for name, seconds in list(medians.items())[2:])
    print(f"| {work} | {theirs:.3g} s | {ours:.3g} s | {theirs / ours:.2f}x | {target} | {limits} |", flush=True)


def cold(data, function, method="map", **options):
    ours = dscache.cached_map if method == "map" else dscache.cached_filter
    return {
        "dscache": lambda folder: ours(data, function, cache_dir=folder, **options),
        "stock": lambda folder: getattr(data, method)(function, cache_file_name=f"{folder}/stock.arrow", **options),
    }


def run(benchmark):
    """Call a benchmark with a new folder for its files, and without verdicts or progress bars."""
    datasets.disable_progress_bars()
    with scratch() as home, contextlib.redirect_stderr(io.StringIO()):
        os.environ["DSCACHE_DIR"] = f"{home}/cache"
        benchmark(home)


def main(benchmarks):
    """Run the benchmarks that the command line names, or all. Each gets a process, and pays for no other's imports."""
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    if len(sys.argv) == 2:
        run(by_name[sys.argv[1]])
        return
    print(HEADER, flush=True)
    for name in sys.argv[1:] or by_name:
        subprocess.run([sys.executable, sys.argv[0], name], check=True)
