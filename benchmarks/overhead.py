"""A first run beside a bare loop, stock `datasets` and other tools, on passages of 40 words.

    python benchmarks/overhead.py [ROWS]

In the first table, dscache's target is at most 1.5 times the bare loop's time. The second prints its targets.

Daft and CocoIndex are measured where they are installed, as by the extra `bench`.
"""

import contextlib
import importlib.util
import io
import os
import re
import sys
from pathlib import Path

import datasets
import pyarrow as pa
from common import HEADER, cold, on_disk, passages, race, scratch, timed

os.environ.update(DO_NOT_TRACK="1", DAFT_ANALYTICS_ENABLED="0", COCOINDEX_DISABLE_USAGE_TRACKING="1")
os.environ.update(DAFT_PROGRESS_BAR="0")
COCOINDEX_ROWS = 20_000  # Its time is scaled up from this many.


def lower(row):
    return {"out": row["text"].strip().lower()}


def split(row):
    return {"out": row["text"].lower().split()}


def scrub(row):
    return {"out": " ".join(re.sub(r"[^\w\s]", " ", row["text"]).casefold().split())}


def has_not(row):
    return "not" in row["text"].lower().split()


def overwrite_batch(batch):
    return {"text": [text.strip().lower() for text in batch["text"]]}


def split_batch(batch):
    return {"out": [text.lower().split() for text in batch["text"]]}


def lower_batch(batch):
    return {"out": [text.strip().lower() for text in batch["text"]]}


def bare(data, function):
    """Reads the column, calls the function and builds Arrow columns. It stores nothing."""

    def loop(_):
        for batch in data.data.table.to_batches(1000):
            outputs = [function({"text": text}) for text in batch["text"].to_pylist()]
            pa.array(outputs if function is has_not else [output["out"] for output in outputs])

    return loop


def with_polars(data, function):
    import polars

    kind = polars.List(polars.String) if function is split else polars.String
    texts = polars.from_arrow(data.data["text"])
    return lambda _: texts.map_elements(lambda text: function({"text": text})["out"], kind)


def with_daft(data, function):
    import daft

    kind = daft.DataType.list(daft.DataType.string()) if function is split else daft.DataType.string()
    apply = daft.func(lambda text: function({"text": text})["out"], return_dtype=kind)
    return lambda _: daft.from_arrow(data.data.table).with_column("out", apply(daft.col("text"))).collect()


def cocoindex_seconds(data, folder):
    import cocoindex

    @cocoindex.fn(memo=True)
    def words(text: str) -> list[str]:
        return split({"text": text})["out"]

    @cocoindex.fn
    def every(texts: list[str]) -> None:
        for text in texts:
            words(text)

    texts = data[:COCOINDEX_ROWS]["text"]
    os.environ["COCOINDEX_DB"] = str(Path(folder, "cocoindex"))
    app = cocoindex.App(cocoindex.AppConfig(name="bench"), every, texts=texts)
    return timed(app.update_blocking) * len(data) / len(texts)


def best(side, tries=3):
    times = []
    for _ in range(tries):
        with scratch() as folder:
            times.append(timed(side, folder))
    return min(times)


def row_by_row(data):
    print("| Function | Bare loop | dscache | Stock | polars | Daft |\n|---|---|---|---|---|---|")
    for function in (lower, split, scrub, has_not):
        sides = cold(data, function, "filter" if function is has_not else "map")
        loop, ours = map(min, zip(*((best(bare(data, function), 1), best(sides["dscache"], 1)) for _ in range(4))))
        times = [ours, best(sides["stock"], 1)]
        for name, make in (("polars", with_polars), ("daft", with_daft)):
            is_measured = importlib.util.find_spec(name) and function is not has_not
            times.append(best(make(data, function), 2) if is_measured else None)
        cells = [f"{seconds / loop:.2f}x" if seconds else "" for seconds in times]
        print(f"| `{function.__name__}` | {loop:.2f} s | {' | '.join(cells)} |", flush=True)
    if importlib.util.find_spec("cocoindex"):
        with scratch() as folder:
            print(f"\nCocoIndex, `split`: {cocoindex_seconds(data, folder) / best(bare(data, split), 1):.1f}x the loop")


def in_batches(data):
    print(f"\n{HEADER}")
    race("`overwrite_batch`", "1x", cold(data, overwrite_batch, batched=True), 7)
    for function in (lower_batch, split_batch):
        name = f"`{function.__name__}`"
        race(name, "1x", cold(data, function, batched=True), 7)
        race(f"{name}, on shuffled rows", "3x", cold(data.shuffle(seed=0), function, batched=True), 2)


if __name__ == "__main__":
    datasets.disable_progress_bars()
    with scratch() as home, contextlib.redirect_stderr(io.StringIO()):
        rows = on_disk(passages(int(sys.argv[1]) if sys.argv[1:] else 200_000), home)
        row_by_row(rows)
        in_batches(rows)
