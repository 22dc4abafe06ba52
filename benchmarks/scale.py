"""How time and memory grow with rows, appends, steps, columns and files.

    python benchmarks/scale.py               # 5 million rows, and the second table
    python benchmarks/scale.py rows 100      # only the first table, on 100 million rows
    python benchmarks/scale.py rows 100 map  # and only for one of its three steps
    python benchmarks/scale.py history 0.25  # only the second, at a quarter of its sizes

Each figure of the first table comes from a process of its own, so that memory freed earlier hides nothing.
"""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from common import Peak, corpus, light, on_disk, scratch, timed
from datasets import Dataset, concatenate_datasets

from dscache import cached_filter, cached_map, history
from dscache.fs.contents import checksum

MILLION = 10**6
MIB = 1 << 20
FILE_ROWS, BATCH_ROWS = MILLION, 1000  # `datasets` writes batches of that size.
SHUFFLED_ROWS = MILLION
DISK_BYTES_A_ROW = 330  # The input twice, a result, and what a resume sorts on disk.


def light_batch(batch):
    return {"clean": [text.strip().lower() for text in batch["text"]]}


def is_long(row):
    return len(row["text"]) > 70


STEPS = {
    "map": lambda data, **options: cached_map(data, light, **options),
    "per_row map": lambda data, **options: cached_map(data, light_batch, batched=True, per_row=True, **options),
    "filter": lambda data, **options: cached_filter(data, is_long, **options),
}


def write_files(folder, start, stop, file_rows):
    """The rows of `corpus`, made without a loop in Python."""
    lines = pa.array([text.rpartition(" ")[0] for text in corpus(10_000)["text"][:]])
    folder.mkdir(exist_ok=True)
    for first in range(start, stop, file_rows):
        numbers = np.arange(first, min(first + file_rows, stop))
        text = pc.binary_join_element_wise(lines.take(numbers % len(lines)), pa.array(numbers).cast(pa.string()), " ")
        table = pa.table({"id": numbers, "text": text, "label": numbers % 4})
        with pa.ipc.new_stream(str(folder / f"{first:012}.arrow"), table.schema) as writer:
            writer.write_table(table, BATCH_ROWS)


def measure(home, kind, folder, rows, order):
    """In a process of its own: one step on the first `rows` rows of a folder's files."""
    files = [path for path in sorted(Path(home, folder).glob("*.arrow")) if path.stem.isdigit()]
    data = concatenate_datasets([Dataset.from_file(str(path)) for path in files if int(path.stem) < int(rows)])
    data = data.shuffle(seed=0) if order == "shuffled" else data
    STEPS[kind](corpus(10), cache_dir=f"{home}/warm-up")
    with Peak() as peak:
        seconds = timed(lambda: STEPS[kind](data, cache_dir=f"{home}/cache"))
    print(json.dumps([seconds, peak.bytes, history()[-1].rows_computed]))


def in_process(home, kind, rows, folder="data", order="in order"):
    command = [sys.executable, __file__, "measure", str(home), kind, folder, str(rows), order]
    return json.loads(subprocess.check_output(command, text=True))


def as_if_killed(cache):
    """Leave what a run leaves that is killed near its end: most chunks, and no result."""
    manifests = sorted(cache.glob("recipes/*/chunks/*.json"), key=os.path.getmtime)
    for path in [*manifests[-max(len(manifests) // 20, 2) :], *cache.glob("recipes/*/results/*")]:
        path.unlink()


def show(label, figures, baseline, against="the first run"):
    seconds, peak, computed = figures
    cells = [
        label,
        f"{computed:,}",
        f"{seconds:.3g} s",
        f"{seconds / baseline:.1%} of {against}",
        f"{peak / MIB:.0f} MiB",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def rows_table(home, millions, kinds):
    rows = int(millions * MILLION)
    grown = rows + rows // 100
    if (free := shutil.disk_usage(home).free) < (needed := DISK_BYTES_A_ROW * rows):
        sys.exit(
            f"This needs {needed / 1e9:.0f} GB in {home}, which has {free / 1e9:.0f}. Set TMPDIR to a larger disk."
        )
    write_files(home / "data", 0, rows, FILE_ROWS)
    write_files(home / "data", rows, grown, FILE_ROWS)
    print(f"| {rows:,} rows | Computed | Time | Ratio | Memory added |\n|---|---|---|---|---|")
    for kind in kinds:
        first = in_process(home, kind, rows)
        show(f"{kind}: first run", first, first[0])
        show(f"{kind}: hit", in_process(home, kind, rows), first[0])
        show(f"{kind}: 1% appended", in_process(home, kind, grown), first[0])
        if kind == "map":
            rewritten(home, grown)
        as_if_killed(home / "cache")
        show(f"{kind}: resume", in_process(home, kind, grown), first[0])
        shutil.rmtree(home / "cache")
    shuffled(home, min(rows, SHUFFLED_ROWS))


def rewritten(home, rows):
    write_files(folder := home / "rewritten", 0, rows, FILE_ROWS * 7 // 10)
    reading = timed(lambda: [checksum(path) for path in folder.iterdir()])
    show("map: all files rewritten", in_process(home, "map", rows, folder.name), reading, "reading them")
    shutil.rmtree(folder)


def shuffled(home, rows):
    first = in_process(home, "map", rows)
    figures = in_process(home, "map", rows, order="shuffled")
    show(f"map: {rows:,} rows shuffled, {figures[0] / rows * 1e6:.1f} µs each", figures, first[0], "their first run")


def best(work, tries=7):
    return min(timed(work) for _ in range(tries))


def compare(label, seconds, baseline):
    print(f"| {label} | {seconds * 1000:.3g} ms | {baseline * 1000:.3g} ms | {seconds / baseline:.2f} |", flush=True)


def appends(home, count):
    whole = on_disk(corpus(10_000 + 100 * (count + 8)), home)

    def run(appended, cache):
        return cached_map(whole.select(range(10_000 + 100 * appended)), light, cache_dir=home / cache)

    for cache, last in (("once", 1), ("often", count)):
        for appended in range(last + 1):
            run(appended, cache)
    more = {"often": iter(range(count + 1, count + 8)), "once": iter(range(2, 9))}
    seconds = [best(lambda cache=cache: run(next(more[cache]), cache)) for cache in more]
    compare(f"A further append after {count}, and after a few", *seconds)
    compare(
        f"A hit after {count} appends, and after one", best(lambda: run(count, "often")), best(lambda: run(1, "once"))
    )


def chain(home, count):
    def overwrite(row, step):
        return {"label": row["label"] + step}

    def add(row, step):
        return {f"column {step}": row["label"] + step}

    for function, label in ((overwrite, "overwrites a column"), (add, "adds a column each time")):
        data, times = on_disk(corpus(100), home), []
        for step in range(count + 5):
            started = time.perf_counter()
            data = cached_map(data, function, fn_kwargs={"step": step}, name=f"step {step}")
            times.append(time.perf_counter() - started)
        compare(f"Step {count} of a chain that {label}, and step 10", min(times[count - 5 :]), min(times[5:15]))


def columns(home, count):
    def hit(width):
        data = on_disk(Dataset.from_dict({f"c{column}": range(100) for column in range(width)}), home)
        return best(lambda: cached_map(data, lambda row: {"copy": row["c0"]}), 3)

    compare(f"A hit on {count:,} columns, and ten on {count // 10:,}", hit(count), 10 * hit(count // 10))

    def first_run(width):
        return cached_map(corpus(10), lambda row: dict.fromkeys(map(str, range(width)), row["id"]), mode="refresh")

    many, few = best(lambda: first_run(count), 2), best(lambda: first_run(count // 10), 2)
    compare(f"A run that returns {count:,} columns, and ten of {count // 10:,}", many, 10 * few)


def files(home, count):
    def load(row):
        with open(row["path"]) as file:
            return {"content": file.read()}

    paths = [str(home / f"{number}.txt") for number in range(count)]
    for path in paths:
        Path(path).write_text(path)
    time.sleep(0.05)  # A file is trusted by its stamp only once the clock has moved on.
    data = on_disk(Dataset.from_dict({"path": paths}), home)
    cached_map(data, load)
    with Peak() as peak:
        hit = best(lambda: cached_map(data, load), 3)
    label = f"A hit over {count:,} files ({peak.bytes / MIB:.0f} MiB added), and a `stat` of each"
    compare(label, hit, best(lambda: all(map(os.stat, paths)), 3))


def history_table(home, share):
    os.environ["DSCACHE_DIR"] = str(home / "history")
    print("\n| Two things | The first | The second | Ratio |\n|---|---|---|---|")
    for table, count in ((appends, 200), (chain, 190), (columns, 2000), (files, 50_000)):
        table(home, int(count * share))


def main(table=None, size=None, *kinds):
    with scratch() as home:
        if table != "history":
            rows_table(Path(home), float(size or 5), kinds or STEPS)
        if table != "rows":
            history_table(Path(home), float(size or 1))


if __name__ == "__main__":
    datasets.disable_progress_bars()
    with contextlib.redirect_stderr(io.StringIO()):
        measure(*sys.argv[2:]) if sys.argv[1:2] == ["measure"] else main(*sys.argv[1:])
