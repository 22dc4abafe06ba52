"""dscache beside stock `datasets` and beside the limit, as ratios within one run.

    python benchmarks/bench.py [NAME ...]

Each figure is the median of a few tries. The sides take turns, and each cold try has new cache folders.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
from common import Peak, cold, corpus, light, main, on_disk, race, scratch, timed
from datasets import Dataset, Image, concatenate_datasets
from datasets.fingerprint import Hasher

import dscache
from dscache.fs import contents

ROWS = 200_000
APPEND_TRIES = 2
TOKENIZER = "google-bert/bert-base-uncased"
BENCHMARKS = {}


def benchmark(function):
    BENCHMARKS[function.__name__] = function
    return function


def light_batch(batch):
    return {"clean": [text.strip().lower() for text in batch["text"]]}


def bare(data, function):
    return lambda _: pa.array([function({"text": text}) for text in data.data["text"].to_pylist()])


def bare_batches(data, function):
    texts = data.data["text"]
    batches = range(0, len(data), 1000)
    return lambda _: [function({"text": texts[start : start + 1000].to_pylist()}) for start in batches]


@benchmark
def rowwise(home):
    data = on_disk(corpus(ROWS), home)
    sides = cold(data, light) | {"bare loop": bare(data, light)}
    with contextlib.suppress(ImportError):
        import polars

        texts = polars.from_arrow(data.data["text"])
        sides["polars"] = lambda _: texts.map_elements(lambda text: light({"text": text})["clean"], polars.String)
    race("Row-wise light text function, cold", "6x", sides)


@benchmark
def batched(home):
    data = on_disk(corpus(ROWS), home)
    loop = bare_batches(data, lambda batch: pa.table(light_batch(batch)))
    race("The same batched, cold", "1x", cold(data, light_batch, batched=True) | {"bare loop": loop}, 7)
    unshuffled = cold(data, light_batch, batched=True)["dscache"]
    sides = cold(data.shuffle(seed=0), light_batch, batched=True) | {"unshuffled": unshuffled}
    race("The same batched and shuffled, cold", "3x", sides, 5)


def tokenizing():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    return lambda batch: tokenizer(batch["text"], truncation=True)


@benchmark
def tokenize(home):
    data, function = on_disk(corpus(ROWS // 4), home), tokenizing()
    sides = cold(data, function, batched=True) | {"tokenizer alone": bare_batches(data, function)}
    race("Batched tokenizing, cold", "1.1x", sides, 5)


@benchmark
def filtering(home):
    def long(row):
        return len(row["text"]) > 60

    data = on_disk(corpus(ROWS), home)
    race("Row-wise filter, cold", "1x", cold(data, long, "filter") | {"bare loop": bare(data, long)}, 7)


def image_files(folder, count=2000, size=500_000):
    paths = [f"{folder}/{number}.jpg" for number in range(count)]
    for path in paths:
        Path(path).write_bytes(os.urandom(size))
    return Dataset.from_dict({"image": paths, "n": range(count)}).cast_column("image", Image())


@benchmark
def column(home):
    def caption(row):
        return {"caption": f"photo {row['n']}"}

    data = on_disk(image_files(home), home)
    for work, given in (("", data), (", after a filter", data.filter(lambda n: n % 10, input_columns="n"))):
        race(f"A small column on 1 GB of images{work}", "20x", cold(given, caption))
        with scratch() as folder:
            dscache.cached_map(given, caption, cache_dir=folder)
            written = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
        print(f"| Bytes written, as a share of the images | | {written / data.data.nbytes:.3%} | | under 1% | |")


def millisecond():
    """Numbers that take about that long to add up."""
    return range(int(100 / min(timed(sum, range(100_000)) for _ in range(20))))


def spin(numbers):
    return lambda row: {"x": sum(numbers) + len(row["text"])}


@benchmark
def append(home):
    whole, function = corpus(20_200), spin(millisecond())
    before = on_disk(whole.select(range(20_000)), home)
    after = concatenate_datasets([before, on_disk(whole.select(range(20_000, 20_200)), home)])
    dscache.cached_map(before, function, cache_dir=f"{home}/warm")
    copies = [shutil.copytree(f"{home}/warm", f"{home}/copy{number}") for number in range(APPEND_TRIES)]
    sides = cold(after, function) | {"new rows alone": lambda _: [function({"text": ""}) for _ in range(200)]}
    sides["dscache"] = lambda _: dscache.cached_map(after, function, cache_dir=copies.pop())
    race("Rerun after 1% more rows, 1 ms a row", "50x", sides, APPEND_TRIES)


def hits(work, target, data, function, home, **options):
    sides = {
        "dscache": lambda _: dscache.cached_map(data, function, cache_dir=f"{home}/warm", **options),
        "stock": lambda _: data.map(function, **options),
    }
    for side in [*sides.values()] * 2:
        side(None)
    race(work, target, sides, 9)


@benchmark
def hit(home):
    for rows in (ROWS, 10 * ROWS):
        hits(f"Full hit, {rows:,} rows", "0.1x", on_disk(corpus(rows), home), light_batch, home, batched=True)


@benchmark
def tokenizer_hit(home):
    hits("Full hit with a tokenizer", "3x", on_disk(corpus(ROWS // 10), home), tokenizing(), home, batched=True)


def synced(action):
    def run(folder):
        action(f"{folder}/out")
        for path in Path(folder, "out").iterdir():
            with open(path, "r+b") as file:
                os.fsync(file.fileno())

    return run


@benchmark
def save(home):
    os.mkdir(f"{home}/images")
    data = image_files(f"{home}/images")
    getattr(os, "sync", int)()
    sides = {"dscache": lambda out: dscache.save_to_disk(data, out), "stock": data.save_to_disk}
    sides["copying the files"] = lambda out: shutil.copytree(f"{home}/images", out)
    race("`save_to_disk` of 1 GB of image files", "1.2x", {name: synced(side) for name, side in sides.items()}, 5)


@benchmark
def workers(home):
    data, function = on_disk(corpus(10_000), home), spin(numbers := millisecond())
    sides = {"two": cold(data, function, num_proc=2)["dscache"], "one": cold(data, function)["dscache"]}
    with ProcessPoolExecutor(2) as pool:
        sides["two bare processes"] = lambda _: list(pool.map(sum, [numbers] * len(data), chunksize=100))
        race("CPU-bound, `num_proc=2` against one process", "1.7x", sides)


@benchmark
def short_steps(home):
    """With the libraries loaded that make a new process slow to start. The second row spawns, as Windows does."""
    with contextlib.suppress(ImportError):
        import torch  # noqa: F401
    data = on_disk(corpus(2000), home)
    steps = [cold(data, tokenizing(), batched=True, batch_size=250, num_proc=2), cold(data, light, num_proc=2)]
    steps.append(cold(data, lambda row: len(row["text"]) > 60, "filter", num_proc=2))

    def in_turn(name):
        return lambda folder: [step[name](tempfile.mkdtemp(dir=folder)) for step in steps]

    sides = {name: in_turn(name) for name in ("dscache", "stock")}
    race("Three short steps with `num_proc=2`, after importing torch and transformers", "0.67x", sides, 5)
    os.environ["DSCACHE_START_METHOD"] = "spawn"
    race("The same with spawned workers", "0.67x", sides, 5)


@benchmark
def small_files(home):
    def size_of(row):
        return {"size": len(Path(row["path"]).read_bytes())}

    paths = [f"{home}/{number}.txt" for number in range(20_000)]
    for path in paths:
        Path(path).write_text(path * 20)
    sides = cold(on_disk(Dataset.from_dict({"path": paths}), home), size_of)
    ours = sides["dscache"]
    sides["dscache"] = lambda folder: (contents._recent.clear(), ours(folder))  # As in a new process.
    race("One small file read for each row, cold", "0.5x", sides, 5)


@benchmark
def hook(home):
    from IPython.core.interactiveshell import InteractiveShell

    for number in range(200):
        Path(home, f"helper{number}.py").write_text(f"def clean(text):\n    return text * {number}\n")
    sys.path.insert(0, home)
    shell = InteractiveShell.instance()

    def hooks_of(setup):
        before = {event: list(callbacks) for event, callbacks in shell.events.callbacks.items()}
        shell.run_cell(setup)
        shell.run_cell("\n".join(f"import helper{number}" for number in range(200)))
        added = [(e, call) for e, calls in shell.events.callbacks.items() for call in calls if call not in before[e]]
        return lambda _: [call(*[None] * ("cell" in event)) for event, call in added]

    sides = {"dscache": hooks_of("%load_ext dscache"), "autoreload": hooks_of("%load_ext autoreload\n%autoreload 2")}
    race("The hook's cost a cell against `%autoreload 2`", "over 1x", sides, 20)


@benchmark
def hashing(_):
    for work, value, target in (
        ("1 GiB array", np.random.default_rng(0).integers(0, 255, 2**30, np.uint8), "20x"),
        ("million-entry dict", {f"word{number}": number for number in range(10**6)}, "10x"),
    ):

        def function(row, value=value):
            return value[row]

        race(
            f"Hashing a captured {work}",
            target,
            {"dscache": lambda _: dscache.fingerprint(function), "stock": lambda _: Hasher.hash(function)},
            2,
        )
        with Peak() as peak:
            dscache.fingerprint(function)
        print(f"| Extra memory for that | | {peak.bytes / 2**20:.0f} MiB | | under 64 MiB | |")


@benchmark
def reading(home):
    data = on_disk(corpus(ROWS // 2), home)
    results = {name: side(home) for name, side in cold(data, light).items()}
    rows = np.random.default_rng(0).integers(0, len(data), 20_000).tolist()
    ways = {
        "iteration": lambda result: sum(1 for _ in result),
        "random access": lambda result: [result[row] for row in rows],
    }
    with contextlib.suppress(ImportError):
        from torch.utils.data import DataLoader

        ways["`DataLoader`, 2 workers"] = lambda result: sum(1 for _ in DataLoader(result, 64, True, num_workers=2))
    for way, read in ways.items():
        sides = {name: lambda _, result=result, read=read: read(result) for name, result in results.items()}
        race(f"Reading a result: {way}", "0.83x", sides)


if __name__ == "__main__":
    main(BENCHMARKS.values())
