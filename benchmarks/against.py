"""The rows of bench.py for this tree and for an earlier commit, to see whether a change made any of them slower.

    python benchmarks/against.py COMMIT [NAME ...]

Two processes run this tree's benchmark, each with its own dscache. They take turns, so both meet the same slow spells
of the machine, and a row's figure is the median of the ratios of those pairs.
"""

import compileall
import contextlib
import io
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECONDS = 20  # Of pairs for each row.
FEWEST_PAIRS, MOST_PAIRS = 6, 200


def serve(name, source, numbers, pipe):
    """Run a benchmark, but time its dscache side whenever the other end asks, in place of each race."""
    sys.path.insert(0, str(source))
    os.environ["PYTHONPATH"] = str(source)  # For its workers.
    import bench
    import common

    def race(work, _target, sides, _tries=None):
        pipe.send(work)
        while pipe.recv():
            with bench.scratch() as folder:
                seconds = bench.timed(next(iter(sides.values())), folder)
            pipe.send(seconds)

    bench.race, bench.APPEND_TRIES = race, MOST_PAIRS
    bench.millisecond = lambda: numbers  # Both sides must have the same work.
    with contextlib.redirect_stdout(io.StringIO()):
        common.run(bench.BENCHMARKS[name])
    pipe.send(None)


def pairs_of(pipes):
    """Times for both sides, which go first in turn."""
    pairs, deadline = [], time.monotonic() + SECONDS
    while len(pairs) < FEWEST_PAIRS or (len(pairs) < MOST_PAIRS and time.monotonic() < deadline):
        seconds = {}
        for pipe in pipes[:: -1 if len(pairs) % 2 else 1]:
            pipe.send(True)
            seconds[pipe] = pipe.recv()
        pairs.append([seconds[pipe] for pipe in pipes])
    return pairs


def compare(name, earlier, numbers):
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for source in (earlier, ROOT / "src"):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(name, source, numbers, theirs)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    try:
        print_rows(pipes)
    finally:
        for pipe, process in zip(pipes, processes):
            pipe.close()  # This ends one that still waits, if the other has failed.
            process.join()


def print_rows(pipes):
    while all(works := [pipe.recv() for pipe in pipes]):
        pairs = pairs_of(pipes)
        before, now = map(statistics.median, zip(*pairs))
        low, ratio, high = statistics.quantiles([second / first for first, second in pairs], n=4)
        print(f"| {works[0]} | {before:.3g} s | {now:.3g} s | {ratio:.2f}x | {low:.2f}x to {high:.2f}x |", flush=True)
        for pipe in pipes:
            pipe.send(False)


if __name__ == "__main__":
    from bench import BENCHMARKS, millisecond, scratch

    commit, *names = sys.argv[1:]
    with scratch() as folder:
        archive = subprocess.check_output(["git", "archive", "--format=zip", commit, "src"], cwd=ROOT)
        zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
        for source in (Path(folder, "src"), ROOT / "src"):
            compileall.compile_dir(source, quiet=1)
        print(f"| Work | {commit} | This tree | Ratio | Middle half |\n|---|---|---|---|---|", flush=True)
        for name in names or BENCHMARKS:
            compare(name, Path(folder, "src"), millisecond())
