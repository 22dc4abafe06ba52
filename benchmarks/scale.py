"""How time and memory grow with rows, recipes and appends.

    python benchmarks/scale.py

Each figure of the first table comes from a process of its own, so that memory freed earlier hides nothing.
"""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

import datasets
from common import Peak, bytes_in, corpus, light, on_disk, scratch, timed
from datasets import concatenate_datasets, load_from_disk

from dscache import cached_map
from dscache.cli import main

MILLION = 10**6


def measure(home, millions, phase):
    names = [*range(int(millions)), *[f"extra{millions}"] * (phase == "append")]
    data = concatenate_datasets([load_from_disk(f"{home}/{name}") for name in names])
    cached_map(corpus(10), light, cache_dir=f"{home}/warm-up")
    with Peak() as peak:
        seconds = timed(lambda: cached_map(data, light, cache_dir=f"{home}/cache{millions}"))
    print(f"{seconds:.3g} s, {peak.bytes / len(data):.0f} B a row", end="")


def rows(home):
    print("| Rows | Cold | Hit | 1% appended | Stored for reuse |\n|---|---|---|---|---|")
    for number in range(10):
        corpus(MILLION, number * MILLION).save_to_disk(f"{home}/{number}")
    for millions in (1, 3, 10):
        corpus(millions * MILLION // 100, 10 * MILLION).save_to_disk(f"{home}/extra{millions}")
        command = [sys.executable, __file__, home, str(millions)]
        cells = [subprocess.check_output([*command, phase], text=True) for phase in ("cold", "hit")]
        data = concatenate_datasets([load_from_disk(f"{home}/{number}") for number in range(millions)])
        outputs = cached_map(data, light, cache_dir=f"{home}/cache{millions}").data["clean"].nbytes
        beyond = (bytes_in(f"{home}/cache{millions}") - outputs) / len(data)
        cells += [subprocess.check_output([*command, "append"], text=True), f"{beyond:.1f} B a row"]
        print(f"| {millions * MILLION:,} | {' | '.join(cells)} |", flush=True)


def report(label, run, number):
    miss, hit = timed(run, number), min(timed(run, number) for _ in range(5))
    with contextlib.redirect_stdout(io.StringIO()):
        listing = min(timed(main, ["ls"]) for _ in range(3))
    files = sum(path.is_file() for path in Path(os.environ["DSCACHE_DIR"]).rglob("*"))
    print(f"| {label} | {miss * 1000:.0f} ms | {hit * 1000:.1f} ms | {listing * 1000:.0f} ms | {files:,} |")


def history(home):
    print("\n| Cache | Latest computing run | Hit | `dscache ls` | Files |\n|---|---|---|---|---|")
    whole = on_disk(corpus(30_000), home)
    ways = {
        "recipes of one step": (1000, lambda n: cached_map(whole.select(range(100)), light, depends_on=[n])),
        "appends of 100 rows to 10,000": (200, lambda n: cached_map(whole.select(range(10_000 + 100 * n)), light)),
    }
    for label, (count, run) in ways.items():
        os.environ["DSCACHE_DIR"] = f"{home}/{count}-runs"
        for number in range(count + 1):
            if number in (1, count):
                report(f"After {number:,} of {count:,} {label}", run, number)
            else:
                run(number)


if __name__ == "__main__":
    datasets.disable_progress_bars()
    with contextlib.redirect_stderr(io.StringIO()):
        if sys.argv[1:]:
            measure(*sys.argv[1:])
        else:
            with scratch() as home:
                rows(home)
                history(home)
