"""Data and stopwatches for the benchmarks."""

import gc
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
from datasets import Dataset

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import Peak, bytes_in, on_disk

__all__ = ["Peak", "bytes_in", "corpus", "light", "on_disk", "scratch", "timed"]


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


def light(row):
    return {"clean": row["text"].strip().lower()}


def scratch():
    return tempfile.TemporaryDirectory(prefix="dscache-bench-", ignore_cleanup_errors=True)


def timed(function, *arguments):
    gc.collect()
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started
