"""Saves of files and of text, on the first day and the next. Run: python benchmarks/save.py [SCALE]

litdata is measured too where it is installed, as by the extra `bench`. That brings torchvision, so give it an
environment of its own.
"""

import importlib.util
import io
import os
import shutil
import sys
import time
from contextlib import redirect_stderr
from pathlib import Path

import datasets
from common import corpus, on_disk, scratch, timed

import dscache

LARGE_FILES, LARGE_BYTES = 400, 1_000_000
SMALL_FILES, SMALL_BYTES = 50_000, 1_000
TEXT_ROWS = 1_000_000
SHARDS = 30


def make_files(folder, count, size):
    folder.mkdir()
    paths = [str(folder / f"{number:06}.jpg") for number in range(count)]
    for path in paths:
        Path(path).write_bytes(os.urandom(size))
    getattr(os, "sync", int)()
    time.sleep(0.1)  # Files that were written this very moment are not trusted to stay as they are.
    return paths


def dataset_of(paths):
    return datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image(decode=False))


def save(data, out, **options):
    with redirect_stderr(io.StringIO()):
        dscache.save_to_disk(data, out, **options)


def synced(write, out):
    """A save is on the disk when it returns, so the others must be too."""
    write(str(out))
    if hasattr(os, "sync"):
        os.sync()


def file_as_row(path):
    return {"image": Path(path).read_bytes()}


def optimize(paths, out):
    import litdata

    litdata.optimize(file_as_row, paths, out, num_workers=1, chunk_bytes="500MB", verbose=False)


def show(work, seconds, baseline, compared):
    print(f"| {work} | {seconds:.3g} s | {seconds / baseline:.2f}x {compared} |", flush=True)


def first_save(home, paths, what):
    data = dataset_of(paths)
    copy = timed(synced, lambda out: shutil.copytree(Path(paths[0]).parent, out), home / "copy")
    print(f"| {what}: a plain copy | {copy:.3g} s | |")
    show(f"{what}: a first save", timed(save, data, home / "first"), copy, "the copy")
    show(f"{what}: stock `save_to_disk`", timed(synced, data.save_to_disk, home / "stock"), copy, "the copy")
    if importlib.util.find_spec("litdata"):
        importlib.import_module("litdata")
        seconds = timed(synced, lambda out: optimize(paths, out), home / "litdata")
        show(f"{what}: litdata's `optimize`, with the start of its worker", seconds, copy, "the copy")


def next_day(home, paths, what):
    out, options = home / "daily", {"max_shard_size": sum(map(os.path.getsize, paths)) // SHARDS}
    save(data := dataset_of(paths), out, **options)
    stats = min(timed(lambda: [os.stat(path).st_size for path in paths]) for _ in range(3))
    show(f"{what}: unchanged", min(timed(lambda: save(data, out, **options)) for _ in range(3)), stats, "a stat each")
    Path(paths[len(paths) // 2]).write_bytes(b"replaced")
    show(f"{what}: one replaced", timed(lambda: save(data, out, **options)), stats, "a stat each")


def text(home, rows):
    data, what = on_disk(corpus(rows), home), f"{rows:,} rows of text"
    stock = timed(synced, data.save_to_disk, home / "stock-text")
    show(f"{what}: a first save", timed(save, data, home / "out"), stock, "stock")
    show(f"{what}: unchanged", timed(save, data, home / "out"), stock, "stock")


def main(scale):
    print("| Work | Measured | Ratio |\n|---|---|---|")
    for count, size in ((int(LARGE_FILES * scale), LARGE_BYTES), (int(SMALL_FILES * scale), SMALL_BYTES)):
        with scratch() as folder:
            home, what = Path(folder), f"{count:,} files of {size // 1000:,} kB"
            os.environ.update(DSCACHE_DIR=f"{home}/cache", DATA_OPTIMIZER_CACHE_FOLDER=f"{home}/litdata-chunks")
            os.environ.update(DATA_OPTIMIZER_DATA_CACHE_FOLDER=f"{home}/litdata-data")
            paths = make_files(home / "files", count, size)
            first_save(home, paths, what)
            if size == SMALL_BYTES:
                next_day(home, paths, what)
                text(home, int(TEXT_ROWS * scale))


if __name__ == "__main__":
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # Or it may ask a registry for its latest version.
    datasets.disable_progress_bars()
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 1)
