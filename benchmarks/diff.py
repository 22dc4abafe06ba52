"""The diff of two versions of a light function, beside its first run. Run: python benchmarks/diff.py [SCALE]

The target is a diff in a fifth of the first run's time.
"""

import io
import os
import sys
from contextlib import redirect_stderr

import datasets
from common import Peak, corpus, light, on_disk, scratch, timed

import dscache

ROWS = 1_000_000


def edited(row):
    return {"clean": row["text"].strip().lower().replace("python", "Python")}


def measure(title, first_run):
    with Peak() as peak:
        seconds = timed(dscache.diff, "cleaned")
    found = dscache.diff("cleaned")
    print(
        f"{title:<34}{seconds:6.2f} s {seconds / first_run:6.1%} of a first run {peak.bytes / 1e6:5.0f} MB, "
        f"{found.rows_changed:,} of {found.rows_compared:,} rows changed"
    )


def main(scale=1.0):
    datasets.disable_progress_bars()
    rows = int(ROWS * scale)
    with scratch() as folder, redirect_stderr(io.StringIO()):
        os.environ["DSCACHE_DIR"] = os.path.join(folder, "cache")
        data, grown = (on_disk(corpus(count), folder) for count in (rows, rows + rows // 100))
        dscache.cached_map(corpus(10), light, name="warm")

        def step(dataset, function):
            dscache.cached_map(dataset, function, name="cleaned", desc="clean")

        first_run = timed(step, data, light)
        print(f"{f'First run, {rows:,} rows':<34}{first_run:6.2f} s")
        seconds, report = timed(step, data, edited), dscache.history()[-1]
        print(f"{'The run after an edit':<34}{seconds:6.2f} s  {report.effect}")
        measure("Diff, on the same input", first_run)
        step(grown, light)
        measure("Diff, with an append", first_run)
        step(shuffled := grown.shuffle(seed=0), edited)
        measure("Diff, with a shuffle", first_run)
        del shuffled  # Until here, as a notebook's variable would.


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
