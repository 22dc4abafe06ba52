"""What a remote costs, against an S3 server on loopback. Run: python benchmarks/remote.py [SCALE]

It needs SeaweedFS's `weed` on PATH. The server shares this machine's cores and disk, which a real one does not.

The targets: a first run at most 5% slower than with no remote, and `pull` within 1.3 times a parallel `fs.get`.
"""

import io
import os
import shutil
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import datasets
from common import corpus, scratch, timed

import dscache
from dscache.cli import main as command
from dscache.fs import contents
from dscache.fs.files import scratch_folder

SLOW_ROWS, ROW_SECONDS = 12_000, 0.001
LARGE_ROWS, ROW_BYTES = 10_000, 100_000
LATENCY = 0.05
ROUNDS = 5
sync = getattr(os, "sync", int)  # Windows has none.


def slow(row):
    until = time.perf_counter() + ROW_SECONDS
    while time.perf_counter() < until:
        pass
    return {"clean": row["text"].lower()}


def large(batch):
    return {"blob": [os.urandom(ROW_BYTES) for _ in batch["id"]]}


def lower(batch):
    return {"clean": [text.lower() for text in batch["text"]]}


def step(data, function, cache, **options):
    with redirect_stderr(io.StringIO()):
        dscache.cached_map(data, function, cache_dir=cache, **options)
    assert not any("could not" in note for note in dscache.history()[-1].notes), dscache.history()[-1]


def pull(cache):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        assert command(["pull", "--cache-dir", str(cache)]) == 0


def as_new_machine(work, folder):
    """The seconds that `work` takes on an empty folder, with nothing remembered and the disk at rest."""
    for path in (folder, *scratch_folder().glob("remote-*")):
        shutil.rmtree(path, ignore_errors=True)
    sync()
    return timed(work, folder)


def use(bucket, name, endpoint):
    dscache.set_remote(f"{bucket.url}/{name}", storage_options={"endpoint_url": endpoint})


def first_run(bucket, direct, folder, scale):
    data = corpus(int(SLOW_ROWS * scale))
    dscache.set_remote(None)
    step(corpus(10), slow, folder / "warm")
    alone = as_new_machine(lambda cache: step(data, slow, cache), folder / "cache")
    use(bucket, "first", direct)
    shared = as_new_machine(lambda cache: step(data, slow, cache), folder / "cache")
    ratio = f"{shared / alone - 1:+.1%}"
    print(f"first run of {len(data):,} rows at 1 ms: {alone:.2f} s, with a remote {shared:.2f} s ({ratio})")


def download(bucket, direct, folder, scale):
    data, options = corpus(int(LARGE_ROWS * scale)), {"batched": True, "batch_size": 20}
    use(bucket, "large", direct)
    step(data, large, folder / "cache", **options)
    names = bucket.files.glob(f"{bucket.path}/large/recipes/*/chunks/*.arrow")

    def get(to):
        bucket.files.get(names, [str(to / Path(name).name) for name in names])

    ways = {
        "fs.get": get,
        "dscache pull": pull,
        "a step": lambda cache: step(data, large, cache, mode="cached-only", **options),
    }
    times = [{name: as_new_machine(work, folder / "cache") for name, work in ways.items()} for _ in range(ROUNDS)]
    best = {name: min(found[name] for found in times) for name in ways}
    shown = ", ".join(f"{name} {seconds:.2f} s ({seconds / best['fs.get']:.2f}x)" for name, seconds in best.items())
    print(f"download of {len(data) * ROW_BYTES / 1e9:.2g} GB in {len(names)} chunks: {shown}")
    as_new_machine(pull, folder / "cache")
    sync()
    contents._recent.clear()  # As in a new process.
    first, second = (timed(ways["a step"], folder / "cache") for _ in range(2))
    print(f"hits in a later process: the first {first:.2f} s, the second {second:.2f} s")


def far_away(bucket, folder, scale):
    bucket.link.latency = LATENCY
    for rows in (1_000, int(200_000 * scale)):
        data, figures = corpus(rows), []
        use(bucket, f"far-{rows}", bucket.endpoint)
        for name in ("first run", "second machine"):
            before = bucket.link.requests
            seconds = as_new_machine(lambda cache, data=data: step(data, lower, cache, batched=True), folder / "cache")
            figures.append(f"{name} {seconds:.2f} s, {bucket.link.requests - before} requests")
        print(f"{rows:,} rows with {LATENCY * 1000:.0f} ms a request: {'; '.join(figures)}")


def main(scale=1.0):
    if not (shutil.which("weed") or os.environ.get("DSCACHE_TEST_S3_PORT")):
        return print("Not measured: install SeaweedFS, so that `weed` is on PATH.")
    import buckets

    datasets.disable_progress_bars()
    with buckets.server() as port, buckets.Bucket(port) as bucket, scratch() as folder:
        os.environ.update(bucket.env)
        direct = f"http://{buckets.HOST}:{port}"  # The proxy that adds latency is too slow for a gigabyte.
        first_run(bucket, direct, Path(folder), scale)
        download(bucket, direct, Path(folder), scale)
        return far_away(bucket, Path(folder), scale)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
